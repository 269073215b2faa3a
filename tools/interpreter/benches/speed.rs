//! How many warp instructions the interpreter executes in a second, on one core.

#[path = "../tests/common/mod.rs"]
mod common;

use std::time::Instant;

use common::{Memory, START, launch};
use curail_interpreter::Status;

const FRAMES: &str = include_str!("../../../kernels/frames.ptx");
const PIXELS: u64 = 1920 * 1080;

/// A kernel that repeats `body` eight times in each of 1,000 rounds.
fn looping(body: &str) -> String {
    format!(
        ".version 7.0 .target sm_70 .visible .entry k(.param .u64 memory) {{
        .reg .b32 i, r, s, x, y; .reg .b64 at, z; .reg .pred more;
        ld.param.u64 at, [memory]; mov.u32 r, %tid.x; mad.wide.u32 at, r, 4, at; mov.u32 i, 0;
        mov.f32 x, 1.5; mov.f32 y, 0.25; mov.f64 z, 0.25;
        AGAIN: {} add.u32 i, i, 1; setp.lt.u32 more, i, 1000; @more bra AGAIN; }}",
        body.repeat(8)
    )
}

/// Prints the best of three runs.
fn measure(name: &str, launches: &[(&str, &str, [u32; 2], &[u64])]) {
    let mut memory =
        Memory(vec![0x0123_4567_89ab_cdef_0246_8ace_1357_9bdf; 5 * PIXELS as usize / 16]);
    let mut run = || {
        let (start, mut instructions) = (Instant::now(), 0);
        for &(ptx, kernel, shape, arguments) in launches {
            let mut grid =
                launch(ptx, kernel, shape, arguments, false).expect("the kernel can be read");
            while grid.run(&mut memory).expect("the kernel is right") != Status::Done {}
            instructions += grid.instructions;
        }
        (start.elapsed(), instructions)
    };
    let (time, instructions) = run().min(run()).min(run());
    println!(
        "{name:<28} {:6.1} million a second, in {time:.2?}",
        instructions as f64 / 1e6 / time.as_secs_f64()
    );
}

fn main() {
    for (name, body) in [
        ("integer arithmetic", "mad.lo.u32 r, r, 3, i; shr.u32 s, r, 7; xor.b32 r, r, s;"),
        ("single precision", "fma.rn.f32 x, x, y, y; add.f32 x, x, y; mul.f32 x, x, y;"),
        ("double precision", "fma.rn.f64 z, z, 0.5, 0.25; add.f64 z, z, 1.0; mul.f64 z, z, 0.5;"),
        ("half precision, in pairs", "fma.rn.f16x2 x, x, y, y;"),
        ("global loads and stores", "ld.global.u32 s, [at]; st.global.u32 [at+4096], s;"),
        ("warp shuffles", "shfl.sync.bfly.b32 r, r, 1, 31, -1;"),
    ] {
        measure(name, &[(&looping(body), "k", [8, 256], &[START])]);
    }
    let (shape, [grey, edges]) =
        ([PIXELS as u32 / 256, 256], [3, 4].map(|planes| START + planes * PIXELS));
    measure(
        "a 1080p frame of the demo",
        &[
            (FRAMES, "grey", shape, &[START, grey, 1920, 1080]),
            (FRAMES, "sobel", shape, &[grey, edges, 1920, 1080]),
        ],
    );
}
