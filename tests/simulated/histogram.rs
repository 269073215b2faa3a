//! The kernel of `histogram.cu`, in Rust. It needs `core` for the target, so its PTX is kept beside it:
//!
//! ```sh
//! RUSTC_BOOTSTRAP=1 rustc --edition 2024 --crate-type lib --target nvptx64-nvidia-cuda -C target-cpu=sm_75 \
//!     -O --emit asm=histogram_rust.ptx histogram.rs
//! ```

#![no_std]
#![feature(abi_ptx, asm_experimental_arch, stdarch_nvptx)]

use core::arch::{asm, nvptx};
use core::sync::atomic::{AtomicI32, Ordering::Relaxed};

#[inline(never)]
fn last_digit(number: u32) -> usize {
    (number % 10) as usize
}

/// # Safety
/// The pointers must be to `count` numbers, ten counters, and a sum for each warp.
#[unsafe(no_mangle)]
pub unsafe extern "ptx-kernel" fn histogram(
    numbers: *const u32,
    count: u32,
    digits: &[AtomicI32; 10],
    sums: *mut f32,
) {
    // SAFETY: the caller's promise, and the instructions touch only their operands.
    unsafe {
        let index =
            (nvptx::_block_idx_x() * nvptx::_block_dim_x() + nvptx::_thread_idx_x()) as usize;
        let threads = (nvptx::_grid_dim_x() * nvptx::_block_dim_x()) as usize;
        let mut sum = 0.0_f32;
        for i in core::iter::successors(Some(index), |i| Some(i + threads))
            .take_while(|&i| i < count as usize)
        {
            digits[last_digit(*numbers.add(i)) % 10].fetch_add(1, Relaxed);
            let mut root = *numbers.add(i) as f32;
            asm!("sqrt.rn.f32 {0}, {0};", inout(reg32) root);
            sum += root;
        }
        for delta in [16, 8, 4, 2, 1] {
            let other: f32;
            asm!("shfl.sync.down.b32 {}, {}, {}, 31, -1;", out(reg32) other, in(reg32) sum, in(reg32) delta);
            sum += other;
        }
        if index % 32 == 0 {
            *sums.add(index / 32) = sum;
        }
    }
}
