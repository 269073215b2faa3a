//! Sends some numbers to the GPU and back, with nothing but the raw bindings.
//!
//! `cargo run -p curail-sys --example round_trip [DRIVER]`, where `DRIVER` may be the path of the
//! simulator.

use curail_sys::{Driver, RawError, call};

fn main() -> Result<(), RawError> {
    let driver = match std::env::args_os().nth(1) {
        // SAFETY: the user has named it as a driver.
        Some(path) => unsafe { Driver::load_from(path) }?,
        None => Driver::load()?,
    };
    let (sent, mut landed) = ([1u32, 2, 3, 4], [0u32; 4]);
    let (size, stream) = (size_of_val(&sent), curail_sys::CU_STREAM_PER_THREAD);
    let (mut device, mut context, mut memory) = (0, std::ptr::null_mut(), 0);

    // SAFETY: the pointers are to live locals, and both arrays outlive the wait for their copies.
    unsafe {
        call!(driver.cuDeviceGet(&mut device, 0))?;
        call!(driver.cuDevicePrimaryCtxRetain(&mut context, device))?;
        call!(driver.cuCtxSetCurrent(context))?;
        call!(driver.cuMemAlloc_v2(&mut memory, size))?;
        call!(driver.cuMemcpyHtoDAsync_v2(memory, sent.as_ptr().cast(), size, stream))?;
        call!(driver.cuMemcpyDtoHAsync_v2(landed.as_mut_ptr().cast(), memory, size, stream))?;
        call!(driver.cuStreamSynchronize(stream))?;
        call!(driver.cuMemFree_v2(memory))?;
    }
    assert_eq!(landed, sent);
    println!("{landed:?} came back through {driver:?}");

    // A function that is newer than the driver is an ordinary error.
    let mut id = 0;
    // SAFETY: the context is live, and the pointer is to a live local.
    match unsafe { call!(driver.cuCtxGetId(context, &mut id)) } {
        Ok(()) => println!("the context's id is {id}"),
        Err(error) => println!("{error}"),
    }
    Ok(())
}
