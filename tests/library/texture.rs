//! Textures and surfaces as the arguments of launches.

use curail::ErrorKind::{InvalidArgument, Unsupported, WrongContext};
use curail::MemoryKind::{Device, Managed, Pinned};
use curail::{Addressing, Buffer, Capture, Context, Rect, Surface, Texture, TextureOptions};
use curail_testing::order::{assert_held_up, assert_overtakes};
use curail_testing::sim::on_simulator;
use curail_testing::*;

const PLAIN: fn() -> TextureOptions = TextureOptions::new;

fn ramp(len: u32) -> Vec<u32> {
    (0..len).collect()
}

/// The texels of a texture of this size, row by row. With no rows it is a line.
fn texels(texture: &Texture, width: u32, rows: u32) -> Vec<u32> {
    let (stream, out) = (gpu().stream(), gpu().buffer(Device, (width * rows.max(1)) as usize));
    gpu().read_texture(&stream, texture, &out, [width, rows]).unwrap();
    download(&gpu().stream(), &out)
}

#[test]
fn a_surface_and_a_texture_over_one_array_are_ordered_across_streams() {
    everywhere(|| {
        let (gated, other, reader) = (gpu().stream(), gpu().stream(), gpu().stream());
        let (array, out) =
            (Buffer::array(&gpu().context, [30, 7]).unwrap(), gpu().buffer(Device, 210));
        let (surface, texture) =
            (Surface::new(&array).unwrap(), Texture::new(&array, PLAIN()).unwrap());
        other.upload(&array, &ramp(210)).unwrap();
        let gate = gpu().gate(&gated);
        gpu().add_to_surface(&gated, &surface, [30, 7], 100).unwrap();
        gpu().add_to_surface(&other, &surface, [30, 7], 1000).unwrap();
        gpu().read_texture(&reader, &texture, &out, [30, 7]).unwrap();
        assert_held_up(&reader);
        drop((array, surface, texture, gate));
        assert_eq!(download(&other, &out), (1100..1310).collect::<Vec<_>>());
    });
}

#[test]
fn launches_that_read_one_texture_run_together() {
    let (gated, other) = (gpu().stream(), gpu().stream());
    let texture = Texture::new(&holding(&other, Device, &ramp(8)), PLAIN()).unwrap();
    let outs = [0; 2].map(|_| holding(&other, Device, &[0; 8]));
    other.synchronize(PATIENCE).unwrap();
    let _gate = gpu().gate(&gated);
    gpu().read_texture(&gated, &texture, &outs[0], [8, 0]).unwrap();
    gpu().read_texture(&other, &texture, &outs[1], [8, 0]).unwrap();
    assert_overtakes(&other, &gated);
}

#[test]
fn a_texture_reads_a_line_a_pitched_buffer_or_an_image_in_any_memory() {
    everywhere(|| {
        let stream = gpu().stream();
        for kind in [Device, Pinned, Managed] {
            let line = holding(&stream, kind, &ramp(256));
            assert_eq!(texels(&Texture::new(&line, PLAIN()).unwrap(), 256, 0), ramp(256));
            let image = Texture::new(&line.slice(128..).unwrap(), PLAIN().image(2, 0, 64));
            assert_eq!(
                texels(&image.unwrap(), 3, 3),
                [128, 129, 129, 192, 193, 193, 192, 193, 193]
            );

            let (pitched, _) = Buffer::<u32>::pitched(&gpu().context, kind, 5, 3).unwrap();
            stream.upload_2d(&pitched, &ramp(15), Rect::new(5, 3)).unwrap();
            assert_eq!(texels(&Texture::new(&pitched, PLAIN()).unwrap(), 5, 3), ramp(15));
        }
    });
}

#[test]
fn a_borrowed_texture_or_surface_declares_its_buffer_and_is_left_alone() {
    let (stream, array) = (gpu().stream(), Buffer::<u32>::array(&gpu().context, [2, 2]).unwrap());
    let (texture, surface) =
        (Texture::new(&array, PLAIN()).unwrap(), Surface::new(&array).unwrap());
    // SAFETY: the objects outlive their use.
    let lent = unsafe {
        (Texture::borrow(&array, texture.as_raw()), Surface::borrow(&array, surface.as_raw()))
    };
    gpu().spin(&stream, std::time::Duration::from_millis(10));
    gpu().add_to_surface(&stream, &lent.1.unwrap(), [2, 2], 3).unwrap();
    assert_eq!(texels(&lent.0.unwrap(), 2, 2), [3; 4]);
    gpu().add_to_surface(&stream, &surface, [2, 2], 1).unwrap();
    assert_eq!(texels(&texture, 2, 2), [4; 4]);
    // SAFETY: zero is refused.
    assert_fails(unsafe { Texture::borrow(&array, 0) }, InvalidArgument, &["zero"]);
}

#[test]
fn a_graph_keeps_its_textures_and_all_are_destroyed_in_the_end() {
    on_simulator("discrete", || {
        let (stream, out) = (gpu().stream(), gpu().buffer(Device, 4));
        let array = Buffer::<u32>::array(&gpu().context, [2, 2]).unwrap();
        let capture = Capture::begin(&[&stream]).unwrap();
        gpu().add_to_surface(&stream, &Surface::new(&array).unwrap(), [2, 2], 5).unwrap();
        gpu().read_texture(&stream, &Texture::new(&array, PLAIN()).unwrap(), &out, [2, 2]).unwrap();
        let graph = capture.end().unwrap();
        drop(array);
        for sum in [5, 10] {
            gpu().context.trim().unwrap();
            stream.replay(&graph).unwrap();
            assert_eq!(download(&stream, &out), [sum; 4]);
        }
        assert_eq!(sim::count("textures", -1), 2);
        drop(graph);
        eventually("all is freed", || sim::count("textures", -1) + sim::count("arrays", -1) == 0);
    });
}

#[test]
fn a_texture_that_cannot_be_is_refused_with_the_cause() {
    let (context, line) = (&gpu().context, gpu().buffer::<u32>(Device, 1024));
    line.set_label("luma");
    let refuses = |buffer: &Buffer<u32>, options, kind, words: &[&str]| {
        assert_fails(Texture::new(buffer, options), kind, words);
    };
    refuses(
        &line,
        PLAIN().image(64, 17, 0),
        InvalidArgument,
        &["luma", "too small", "hold 16 rows"],
    );
    refuses(&line, PLAIN().image(2000, 0, 0), InvalidArgument, &["too small", "hold 0 rows"]);
    refuses(&line, PLAIN().image(64, 2, 32), InvalidArgument, &["within a pitch of 128"]);
    refuses(&line, PLAIN().image(3, 2, 3), InvalidArgument, &["not a multiple of 32"]);
    refuses(&line, PLAIN().image(usize::MAX, 2, usize::MAX), InvalidArgument, &[]);
    refuses(&line.slice(1..).unwrap(), PLAIN(), InvalidArgument, &["multiple of 512"]);
    refuses(&line.slice(..0).unwrap(), PLAIN(), InvalidArgument, &["0 bytes"]);
    refuses(&line, PLAIN().normalized_coordinates(true), InvalidArgument, &["by index"]);
    let tall = gpu().buffer(Device, 8 * 70_000);
    refuses(&tall, PLAIN().image(8, 0, 0), InvalidArgument, &["70000", "the device's"]);

    let array = Buffer::<u32>::array(context, [4, 4]).unwrap();
    refuses(&array, PLAIN().linear_filter(true), Unsupported, &["filter", "1 x U32"]);
    refuses(&array, PLAIN().normalized_values(true), Unsupported, &["8 or 16 bits"]);
    refuses(&array, PLAIN().addressing([Addressing::Wrap; 3]), InvalidArgument, &["normalized"]);
    refuses(&array, PLAIN().image(4, 4, 0), InvalidArgument, &["shape of its own"]);
    refuses(&array.slice(4..).unwrap(), PLAIN(), InvalidArgument, &["all of an array"]);
    let floats = Texture::new(&array.cast::<f32>().unwrap(), PLAIN());
    assert_fails(floats, InvalidArgument, &["1 x U32", "1 x F32"]);
    assert_fails(Surface::new(&line), InvalidArgument, &["all of an array"]);
    let opaque = Buffer::opaque(context, 1, || ()).unwrap();
    assert_fails(Texture::new(&opaque, PLAIN()), InvalidArgument, &["opaque"]);
}

#[test]
fn a_texture_is_refused_in_another_context() {
    on_simulator("two-gpus", || {
        let far = Gpu::new(Context::primary(1).unwrap());
        let texture = Texture::new(&gpu().buffer::<u32>(Pinned, 4), PLAIN()).unwrap();
        let launched = far.read_texture(&far.stream(), &texture, &far.buffer(Device, 4), [4, 0]);
        assert_fails(launched, WrongContext, &["texture", "device 0", "device 1"]);
    });
}

#[test]
fn a_line_may_be_as_long_as_the_driver_allows_for_its_format() {
    in_own_process(|| {
        // The device attribute, which is deprecated, allows only 2^28 texels of any format.
        let line = gpu().buffer::<u32>(Device, (1 << 28) + 1);
        assert!(Texture::new(&line, TextureOptions::new()).is_ok());
        let bytes = line.cast::<u8>().unwrap();
        assert_fails(Texture::new(&bytes, TextureOptions::new()), InvalidArgument, &["1073741824"]);
    });
}
