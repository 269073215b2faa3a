use curail_testing::{Scratch, gpu, pattern};
use safetensors::Dtype;
use safetensors::tensor::TensorView;

#[test]
fn every_tensor_is_loaded_and_a_broken_file_is_refused() {
    let bytes = pattern(3 << 20, 1);
    let shapes = [
        (Dtype::F32, vec![768, 1024]),
        (Dtype::U8, vec![3]),
        (Dtype::I64, vec![]),
        (Dtype::F16, vec![0]),
    ];
    let tensors = shapes.into_iter().enumerate().map(|(index, (kind, shape))| {
        let size = shape.iter().product::<usize>() * kind.bitsize() / 8;
        (format!("layer {index}"), TensorView::new(kind, shape, &bytes[..size]).unwrap())
    });
    let file = safetensors::serialize(tensors, None).unwrap();
    let scratch = Scratch::new();
    let path = scratch.write("model", &file);
    assert_eq!(super::load(&gpu().stream(), &path).unwrap().len(), 4);
    super::run(&path).unwrap();
    for broken in [&file[..file.len() - 1], &file[..20], &[], &bytes] {
        assert!(super::run(&scratch.write("broken", broken)).is_err());
    }
}
