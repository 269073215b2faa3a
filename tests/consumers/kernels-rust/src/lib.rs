use curail::{Buffer, Context, LaunchConfig, MemoryKind, Stream};

pub mod kernels {
    use super::Window;

    include!(concat!(env!("OUT_DIR"), "/kernels.rs"));
}

#[repr(C)]
#[derive(Clone, Copy, bytemuck::NoUninit)]
pub struct Window {
    pub first: u32,
    pub count: u32,
}

pub fn brightened(pixels: &[f32], gain: f32) -> curail::Result<Vec<f32>> {
    let context = Context::primary(0)?;
    let kernels = kernels::Kernels::load(&context)?;
    let stream = Stream::new(&context)?;
    let input = Buffer::new(&context, MemoryKind::Device, pixels.len())?;
    let output = Buffer::new(&context, MemoryKind::Device, pixels.len())?;
    let mut result = vec![0.0; pixels.len()];

    stream.upload(&input, pixels)?;
    let launch = kernels.on(&stream, LaunchConfig::linear(pixels.len()));
    // SAFETY: both buffers have `count` pixels.
    unsafe { launch.brighten(&input, &output, gain, pixels.len() as u32) }?;
    stream.download(&mut result, &output)?;
    Ok(result)
}

#[test]
fn pixels_are_scaled_and_clipped() {
    assert_eq!(brightened(&[0.0, 0.25, 0.75], 2.0).unwrap(), [0.0, 0.5, 1.0]);
}

#[test]
fn templates_structs_variables_and_textures_work() -> curail::Result<()> {
    let context = Context::primary(0)?;
    let (kernels, stream) = (kernels::Kernels::load(&context)?, Stream::new(&context)?);
    let launch = kernels.on(&stream, LaunchConfig::new([1; 3], [4, 1, 1]));
    let values = Buffer::new(&context, MemoryKind::Device, 4)?;
    let offset = kernels.modules[0].global::<i32>("offset")?;
    stream.upload(&values, &[0, 2, 3, 4])?;
    stream.upload(&offset, &[100])?;
    let (window, sum) = (Window { first: 1, count: 2 }, values.slice(..1)?);
    // SAFETY: the window is within the values.
    unsafe { launch.using(&[curail::Use::read(&offset)]).add_up_int(&values, window, &sum) }?;
    let mut result = [0];
    stream.download(&mut result, &sum)?;
    assert_eq!(result, [205]);

    let (texels, mut fetched) = ([[1.0, 2.0]; 4], [[0.0_f32; 2]; 4]);
    let [source, target] = [(); 2].map(|()| Buffer::new(&context, MemoryKind::Device, 4).unwrap());
    stream.upload(&source, &texels)?;
    // SAFETY: there is a texel and an output for each of the four threads.
    unsafe { launch.fetch(&curail::Texture::new(&source, Default::default())?, &target) }?;
    stream.download(&mut fetched, &target)?;
    assert_eq!(fetched, texels);
    Ok(())
}
