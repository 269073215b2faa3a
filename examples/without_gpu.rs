//! A program with a kernel of its own, which runs on a GPU, and without one on the simulator:
//!
//! ```sh
//! cargo build -p curail-sim
//! CURAIL_DRIVER=sim CURAIL_SIM_PROFILE=jetson-nano CURAIL_SIM_SEED=7 cargo run --example without_gpu
//! ```

use curail::{Arg, Buffer, Context, LaunchConfig, MemoryKind, Module, Stream};

const PTX: &[u8] = include_bytes!("../c-examples/without_gpu/square.ptx");

fn main() -> curail::Result<()> {
    let context = Context::primary(0)?;
    let (copy, work) = (Stream::new(&context)?, Stream::new(&context)?);
    // SAFETY: the PTX is this program's own.
    let square = unsafe { Module::load(&context, PTX) }?.kernel("square")?;

    let n = 1000_u32;
    let mut numbers: Vec<u32> = (0..n).collect();
    let input = Buffer::new(&context, MemoryKind::Device, numbers.len())?;
    let output = Buffer::new(&context, MemoryKind::Device, numbers.len())?;

    copy.upload(&input, &numbers)?;
    let args = [Arg::input(&input), Arg::output(&output), Arg::value(&n)];
    // SAFETY: the kernel reads n integers and writes n integers.
    unsafe { work.launch(&square, LaunchConfig::linear(numbers.len()), &args) }?;
    copy.download(&mut numbers, &output)?;

    assert!(numbers.into_iter().eq((0..n).map(|i| i * i)));
    println!("{n} squares are right");
    Ok(())
}
