//! Sends video frames through the edge kernels, and checks each result against the CPU.

use curail::{
    Arg, Buffer, Context, ErrorKind, LaunchConfig, MemoryKind, Module, Pipeline, PipelineOptions,
    Wait,
};

const WIDTH: usize = 97;
const HEIGHT: usize = 41;
const PIXELS: usize = WIDTH * HEIGHT;
const FRAMES: usize = 10;

fn main() -> curail::Result<()> {
    let context = Context::primary(0)?;
    let ptx = std::fs::read(std::env::args_os().nth(1).expect("the path of frames.ptx")).unwrap();
    // SAFETY: a CUDA compiler made the PTX.
    let module = unsafe { Module::load(&context, &ptx) }?;
    let kernels = [module.kernel("grey")?, module.kernel("sobel")?];
    let grey = Buffer::<u8>::new(&context, MemoryKind::Device, PIXELS)?;
    let pipeline: Pipeline = Pipeline::new(&context, PipelineOptions::new(3 * PIXELS, PIXELS))?;

    let submit = |index| {
        let slot = pipeline.acquire(Wait::FOREVER)?;
        slot.upload(&frame(index))?;
        let (width, height) = (WIDTH as u32, HEIGHT as u32);
        let stages = [(slot.input(), &grey), (&grey, slot.output())];
        for (kernel, (from, to)) in kernels.iter().zip(stages) {
            let args = [Arg::input(from), Arg::output(to), Arg::value(&width), Arg::value(&height)];
            // SAFETY: each kernel reads one frame and writes one.
            unsafe { slot.stream().launch(kernel, LaunchConfig::linear(PIXELS), &args) }?;
        }
        slot.submit(PIXELS)
    };
    std::thread::scope(|threads| {
        let producer = threads.spawn(|| {
            let outcome = (0..FRAMES).try_for_each(submit);
            pipeline.close();
            outcome
        });
        let (mut edges, mut results) = (vec![0; PIXELS], Vec::new());
        let end = loop {
            match pipeline.receive(&mut edges, Wait::FOREVER) {
                Ok(_) => results.push(edges.clone()),
                Err(error) => break error,
            }
        };
        pipeline.close();
        producer.join().unwrap()?;
        assert_eq!(end.kind(), ErrorKind::Closed, "{end}");
        assert!(results.into_iter().eq((0..FRAMES).map(|index| edges_on_cpu(&frame(index)))));
        println!("{FRAMES} frames are right");
        Ok(())
    })
}

fn frame(index: usize) -> Vec<u8> {
    (0..3 * PIXELS).map(|byte| (byte * (byte / 7 + index) % 41) as u8).collect()
}

fn edges_on_cpu(rgb: &[u8]) -> Vec<u8> {
    let edge = |pixel: usize| {
        let grey = |right, down| {
            let x = (pixel % WIDTH).saturating_add_signed(right).min(WIDTH - 1);
            let y = (pixel / WIDTH).saturating_add_signed(down).min(HEIGHT - 1);
            let [r, g, b] = [0, 1, 2].map(|channel| i32::from(rgb[3 * (y * WIDTH + x) + channel]));
            (77 * r + 150 * g + 29 * b + 128) >> 8
        };
        let column = |x| grey(x, -1) + 2 * grey(x, 0) + grey(x, 1);
        let row = |y| grey(-1, y) + 2 * grey(0, y) + grey(1, y);
        ((column(1) - column(-1)).abs() + (row(1) - row(-1)).abs()).min(255) as u8
    };
    (0..PIXELS).map(edge).collect()
}
