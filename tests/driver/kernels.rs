use std::ptr::null_mut;

use curail_testing::raw::*;

const SHAPES: [(u32, u32); 5] = [(1, 1), (1, 7), (3, 50), (2, 256), (40, 128)];

fn noise(size: usize) -> Vec<u8> {
    (0..size as u32).map(|i| (i.wrapping_mul(2_654_435_761) >> 19) as u8).collect()
}

#[test]
fn broken_ptx_is_refused_with_a_log() {
    let _gpu = Gpu::take();
    let cut = &TESTING_PTX[..TESTING_PTX.rfind('}').unwrap()];
    for broken in [cut, &TESTING_PTX.replacen(".param", "param", 1)] {
        let (code, log) = load(broken).unwrap_err();
        assert_eq!(code, CUDA_ERROR_INVALID_PTX);
        assert!(log.contains("line"), "{log}");
    }
}

#[test]
fn ptx_may_have_windows_line_ends_but_no_byte_order_mark() {
    let _gpu = Gpu::take();
    assert!(load(&TESTING_PTX.replace('\n', "\r\n")).is_ok());
    assert_eq!(load(&format!("\u{feff}{TESTING_PTX}")).unwrap_err().0, CUDA_ERROR_INVALID_IMAGE);
}

#[test]
fn an_unknown_kernel_is_not_found() {
    let gpu = Gpu::take();
    let result = cu!(cuModuleGetFunction(&mut null_mut(), gpu.testing, c"absent".as_ptr()));
    assert_eq!(result, CUDA_ERROR_NOT_FOUND);
    let result = cu!(cuModuleGetFunction(&mut null_mut(), gpu.testing, c"".as_ptr()));
    assert_eq!(result, CUDA_ERROR_INVALID_VALUE);
}

#[test]
fn parameters_have_offsets_and_sizes_up_to_the_last() {
    needs!(has("cuFuncGetParamInfo"));
    let gpu = Gpu::take();
    let add_scalar = function(gpu.testing, c"add_scalar");
    let info = |index| {
        let (mut offset, mut size) = (0, 0);
        (cu!(cuFuncGetParamInfo(add_scalar, index, &mut offset, &mut size)), offset, size)
    };
    assert_eq!([info(2), info(3)], [(CUDA_SUCCESS, 16, 4), (CUDA_SUCCESS, 24, 8)]);
    assert_eq!(info(4).0, CUDA_ERROR_INVALID_VALUE);
}

#[test]
fn an_empty_or_oversized_launch_is_invalid() {
    let gpu = Gpu::take();
    for shape in [(0, 1), (1, 0), (1, 1025)] {
        assert_eq!(launch_as(gpu.spin, shape, stream(), &[0]), CUDA_ERROR_INVALID_VALUE);
    }
}

#[test]
fn a_light_kernels_occupancy_is_bounded_by_threads() {
    let gpu = Gpu::take();
    let blocks: i32 = get!(cuOccupancyMaxActiveBlocksPerMultiprocessor(gpu.spin, 256, 0));
    assert_eq!(blocks, attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR) / 256);
}

#[test]
fn copy_rows_is_exact_at_any_alignment_and_shape() {
    let _gpu = Gpu::take();
    let (kernel, stream, bytes) =
        (function(load(BUILTIN_PTX).unwrap(), c"curail_copy_rows"), stream(), noise(20_000));
    let (source, target) = (upload(&bytes, stream), device_memory(bytes.len()));
    // The offset and pitch of the target, those of the source, the width and the rows.
    let cases = [
        [0, 0, 0, 0, 19_999, 1],
        [3, 1024, 19, 2048, 1000, 9],
        [1, 100, 5, 64, 61, 150],
        [0, 5, 1, 3, 2, 999],
    ];
    for (shape, [to, to_pitch, from, from_pitch, width, rows]) in
        SHAPES.into_iter().flat_map(|shape| cases.map(|case| (shape, case)))
    {
        ok!(cuMemsetD8Async(target, 0, bytes.len(), stream));
        let arguments = [target + to, to_pitch, source + from, from_pitch, width, rows, 1, 0, 0];
        assert_eq!(launch_as(kernel, shape, stream, &arguments), CUDA_SUCCESS);
        let mut expected = vec![0; bytes.len()];
        for (row, x) in (0..rows).flat_map(|row| (0..width).map(move |x| (row, x))) {
            expected[(to + row * to_pitch + x) as usize] =
                bytes[(from + row * from_pitch + x) as usize];
        }
        assert!(download(target, bytes.len(), stream) == expected, "{shape:?} {arguments:?}");
    }
}

#[test]
fn copy_items_is_exact_at_any_alignment_and_shape() {
    let _gpu = Gpu::take();
    let (kernel, stream, bytes) =
        (function(load(BUILTIN_PTX).unwrap(), c"curail_copy_items"), stream(), noise(20_000));
    let (source, target) = (upload(&bytes, stream), device_memory(bytes.len()));
    let items = [
        [0, 16, 4096],
        [4099, 35, 4095],
        [9001, 5, 777],
        [10_000, 1, 300],
        [11_005, 21, 3],
        [12_000, 0, 0],
    ];
    let table = items.iter().flat_map(|&[to, from, size]| [target + to, source + from, size]);
    let table = upload(&table.flat_map(u64::to_ne_bytes).collect::<Vec<_>>(), stream);
    let mut expected = vec![0; bytes.len()];
    for [to, from, size] in items.map(|item| item.map(|number| number as usize)) {
        expected[to..to + size].copy_from_slice(&bytes[from..from + size]);
    }
    for shape in SHAPES {
        ok!(cuMemsetD8Async(target, 0, bytes.len(), stream));
        assert_eq!(launch_as(kernel, shape, stream, &[table, items.len() as u64]), CUDA_SUCCESS);
        assert!(download(target, bytes.len(), stream) == expected, "{shape:?}");
    }
}

#[test]
fn grey_and_sobel_give_the_values_worked_out_from_their_definitions() {
    let _gpu = Gpu::take();
    let (frames, stream) = (load(FRAMES_PTX).unwrap(), stream());
    let (rgb, out) =
        (upload(&[255, 0, 0, 0, 255, 0, 0, 0, 255, 255, 255, 255], stream), device_memory(6));
    launch(function(frames, c"grey"), stream, &[rgb, out, 2, 2]);
    assert_eq!(download(out, 4, stream), [77, 149, 29, 255]);

    let grey = upload(&[0, 10, 200, 1, 10, 200], stream);
    launch(function(frames, c"sobel"), stream, &[grey, out, 3, 2]);
    assert_eq!(download(out, 6, stream), [42, 255, 255, 40, 255, 255]);
}
