//! A launch through the shared C library, made as `curail.h` makes it.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::{null, null_mut};

use anyhow::{Context, Result, ensure};
use curail::sys::{CU_EVENT_DISABLE_TIMING, CU_STREAM_NON_BLOCKING};
use libloading::Library;

use crate::launch::{BURST, Launcher, ROUNDS, burst, in_turn_by_hand};
use crate::report::{Goal, Report};
use crate::rig::*;

type Handle = *mut c_void;

/// `curail_launch_config`.
#[repr(C)]
struct Config(usize, [u32; 3], [u32; 3], [u32; 6]);

/// `curail_arg`.
#[repr(C)]
struct Arg {
    kind: [u32; 2],
    buffer: Handle,
    offset_size_flags: [u64; 3],
    access: [u32; 2],
    value: [usize; 2],
}

const LONG_BURST: usize = 6 * BURST;
const IN_TURN: usize = 8;
const READ: u32 = 1;
const WRITE: u32 = 2;

fn whole(buffer: Handle, access: u32) -> Arg {
    Arg { kind: [1, 0], buffer, offset_size_flags: [0, 0, 1], access: [access, 0], value: [0; 2] }
}

fn null_pointer() -> Arg {
    static NULL: u64 = 0;
    Arg { kind: [2, 0], value: [(&raw const NULL).expose_provenance(), 8], ..whole(null_mut(), 0) }
}

/// Looks a function up, with the parameter types that the header gives it.
macro_rules! function {
    ($library:expr, $name:literal, ($($type:ty),*) -> $result:ty) => {
        // SAFETY: the types are the header's, and the library is never unloaded.
        *unsafe { $library.get::<extern "C" fn($($type),*) -> $result>($name) }?
    };
}

pub fn measure(rig: &mut Rig, report: &mut Report) -> Result<()> {
    let program = std::env::current_exe()?;
    let near = ["libcurail.so", "../lib/libcurail.so"].map(|path| program.with_file_name(path));
    let path = near
        .iter()
        .find(|path| path.exists())
        .context("libcurail.so is not beside the benchmark")?;
    // SAFETY: loading curail runs no code of its own.
    let library = unsafe { Library::new(path) }?;
    let message = function!(library, "curail_error_message", () -> *const c_char);
    let open =
        function!(library, "curail_context_primary", (c_int, *const c_void, *mut Handle) -> u32);
    let load =
        function!(library, "curail_module_load", (Handle, *const u8, usize, *mut Handle) -> u32);
    let look_up =
        function!(library, "curail_kernel_load", (Handle, *const c_char, *mut Handle) -> u32);
    let new_stream =
        function!(library, "curail_stream_create", (Handle, *const c_void, *mut Handle) -> u32);
    let new_buffer = function!(library, "curail_buffer_create", (Handle, usize, *const c_void, *mut Handle) -> u32);
    let note_site = function!(library, "curail_note_site", (*const c_char, u32) -> ());
    let launch = function!(library, "curail_launch", (Handle, Handle, *const Config, *const Arg, usize) -> u32);
    let synchronize = function!(library, "curail_stream_synchronize", (Handle, u64, u32) -> u32);
    std::mem::forget(library);
    let check = |status: u32| {
        // SAFETY: the message is a C string.
        ensure!(status == 0, "{:?}", unsafe { CStr::from_ptr(message()) });
        Ok(())
    };

    let [mut context, mut module, mut kernel, mut stream] = [null_mut(); 4];
    let mut buffers = [null_mut(); 3];
    check(open(0, null(), &mut context))?;
    check(load(context, PTX.as_ptr(), PTX.len(), &mut module))?;
    check(look_up(module, c"nothing".as_ptr(), &mut kernel))?;
    check(new_stream(context, null(), &mut stream))?;
    buffers.iter_mut().try_for_each(|buffer| check(new_buffer(context, 1024, null(), buffer)))?;

    let launch_with = |stream, args: [Arg; 3]| {
        let config = Config(size_of::<Config>(), [1; 3], [32, 1, 1], [0; 6]);
        note_site(c"bench.c".as_ptr(), 1);
        check(launch(stream, kernel, &config, args.as_ptr(), args.len()))
    };
    let launch_on = |[a, b, c]: [Handle; 3]| {
        launch_with(stream, [whole(a, READ), whole(b, READ), whole(c, WRITE)])
    };
    let drain = || check(synchronize(stream, u64::MAX, 0));
    let launcher = Launcher::new(rig)?;
    let mut event = null_mut();
    cu!(rig.driver, cuEventCreate(&mut event, CU_EVENT_DISABLE_TIMING));
    let [bare, with_event, ours] = in_turns(ROUNDS, |which| match which {
        0 => launcher.bare(rig, BURST, None),
        1 => launcher.bare(rig, BURST, Some(event)),
        _ => burst(BURST, || launch_on(buffers), drain),
    })?;
    report.figure("launch_c_ns", ours * 1e9);
    report.ratio("launch_vs_raw", ours / bare, Goal::None);
    report.ratio("launch_vs_event", ours / with_event, Goal::AtMost(1.06));

    // Each launch reads what the one before wrote, and the stream has to poll its own progress.
    let [bare, chained] = in_turns(ROUNDS / 4, |which| {
        let next = || {
            let [a, b, c] = buffers;
            buffers = [b, c, a];
            launch_on(buffers)
        };
        if which == 0 {
            launcher.bare(rig, LONG_BURST, None)
        } else {
            burst(LONG_BURST, next, drain)
        }
    })?;
    report.figure("launch_chain_vs_raw", chained / bare);

    // Each launch writes the buffer that the stream before it wrote. Its other pointers are null.
    let (mut ours, mut theirs) = ([null_mut(); IN_TURN], [null_mut(); IN_TURN]);
    for (ours, theirs) in ours.iter_mut().zip(&mut theirs) {
        check(new_stream(context, null(), ours))?;
        cu!(rig.driver, cuStreamCreateWithPriority(theirs, CU_STREAM_NON_BLOCKING, 0));
    }
    let [by_hand, with_waits] = in_turns(ROUNDS, |which| {
        if which == 0 {
            return in_turn_by_hand(rig, &launcher, &theirs, event);
        }
        let mut turns = ours.into_iter().cycle();
        let next = || {
            let stream = turns.next().context("a stream")?;
            launch_with(stream, [null_pointer(), null_pointer(), whole(buffers[0], WRITE)])
        };
        burst(BURST, next, || check(synchronize(ours[(BURST - 1) % IN_TURN], u64::MAX, 0)))
    })?;
    report.figure("launch_with_wait_by_hand_ns", by_hand * 1e9);
    report.ratio("launch_with_wait_vs_manual", with_waits / by_hand, Goal::AtMost(1.15));
    Ok(())
}
