//! A program with a kernel of its own, which runs on a GPU, and without one on the simulator:
//!
//! ```sh
//! cargo build -p curail-sim
//! CURAIL_DRIVER=sim CURAIL_SIM_PROFILE=jetson-nano CURAIL_SIM_SEED=7 cargo run --example without_gpu
//! ```

use std::ffi::{c_char, c_void};

use curail::{Arg, Buffer, Context, LaunchConfig, MemoryKind, Module, Stream};

const PTX: &[u8] = include_bytes!("../c-examples/without_gpu/square.ptx");

fn main() -> curail::Result<()> {
    offer_cpu_kernels()?;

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

/// The start of `curail_sim_launch` in `curail_sim.h`.
#[repr(C)]
struct Launch {
    arguments: *const *const c_void,
    grid: [u32; 3],
    block: [u32; 3],
}

/// One call does the work of the whole grid.
unsafe extern "C" fn square_on_cpu(launch: &Launch) -> u32 {
    // SAFETY: these are the kernel's three parameters.
    let (input, output, n) = unsafe {
        (
            *(*launch.arguments).cast::<*const u32>(),
            *(*launch.arguments.add(1)).cast::<*mut u32>(),
            *(*launch.arguments.add(2)).cast::<u32>(),
        )
    };
    for i in 0..n.min(launch.grid[0] * launch.block[0]) as usize {
        // SAFETY: both buffers hold n integers, and the simulator's device memory is ordinary.
        unsafe { *output.add(i) = (*input.add(i)).wrapping_pow(2) };
    }
    0
}

/// Does nothing on a real driver.
fn offer_cpu_kernels() -> curail::Result<()> {
    type CpuKernel = unsafe extern "C" fn(&Launch) -> u32;
    type Register = unsafe extern "C" fn(*const c_char, CpuKernel) -> i32;
    if let Some(address) = curail::sys::driver()?.symbol("curail_sim_register_kernel") {
        // SAFETY: this is the function's type in `curail_sim.h`.
        let register = unsafe { std::mem::transmute::<*mut c_void, Register>(address) };
        // SAFETY: the name ends in a zero byte.
        unsafe { register(c"square".as_ptr(), square_on_cpu) };
    }
    Ok(())
}
