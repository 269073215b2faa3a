use std::ffi::{c_char, c_void};

/// `curail_sim_launch` of `curail_sim.h`.
#[repr(C)]
struct Launch {
    arguments: *const *const c_void,
    grid: [u32; 3],
    block: [u32; 3],
    shared_bytes: u32,
    sleep: extern "C" fn(u64),
}

unsafe extern "C" fn scale(launch: &Launch) -> u32 {
    // SAFETY: the kernel's parameters are a float and the address of an integer.
    unsafe {
        let factor = *(*launch.arguments).cast::<f32>();
        let value = *(*launch.arguments.add(1)).cast::<*mut u32>();
        *value = (factor * *value as f32) as u32;
    }
    0
}

/// Does nothing on a real driver.
pub fn register() -> curail::Result<()> {
    type Register =
        unsafe extern "C" fn(*const c_char, unsafe extern "C" fn(&Launch) -> u32) -> i32;
    if let Some(address) = curail::sys::driver()?.symbol("curail_sim_register_kernel") {
        // SAFETY: this is the function's type in `curail_sim.h`.
        unsafe { std::mem::transmute::<*mut c_void, Register>(address)(c"scale".as_ptr(), scale) };
    }
    Ok(())
}
