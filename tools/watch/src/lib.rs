//! The library that `curail run` puts in front of the CUDA driver. `docs/run.md` is its manual.
//!
//! It is preloaded under the driver's name, passes every call on, and keeps a model of what the
//! program has asked for.
//!
//! # Rules for code that runs inside another's process
//!
//! A program without races must do just what it does alone. Where a finding and that rule conflict,
//! the rule wins, and a counter tells the report what was not checked.
//!
//! 1. **Protect a page only if every byte that the program has on it is in flight.** A system call on
//!    a protected page fails instead of faulting, so any other guard can break a correct program.
//! 2. **Put back what was there.** That goes for a page's protection, the signal mask, `errno`, the
//!    current context and the capture mode.
//! 3. **Give the driver's answers.** If a request is changed on its way, as a size is by rounding, the
//!    program still sees the results and the errors of its own request.
//! 4. **Keep no descriptor, and need no file once `main` has begun.** The program may close all
//!    descriptors, use them up, drop its privileges, or fill the disk.
//! 5. **Take no signal but a fault on a guard.** Every other signal goes where it would have gone.
//! 6. **Expect to be called from a signal handler.** A function that stands in front of the C library's
//!    looks up no symbol, and takes no lock if the handler has interrupted our own code.
//! 7. **Use our own allocator.** The program may fault inside `malloc`.
//! 8. **Never wait for the GPU on the program's behalf.** Its kernels may be waiting for the CPU. The
//!    exceptions wait for a bounded time, or where the program would wait anyway, as at a profiler's start.
//! 9. **Read the program's memory only as the driver would, or through the kernel.** A bad pointer must
//!    give the error that it gives alone.
//! 10. **Fail open.** After a panic, and in the child of a fork, all guards are lifted and calls are
//!     only passed on.
//! 11. **Let nothing wait behind a kernel of ours.** A persistent kernel may fill the GPU, and then wait for
//!     a copy or for the host. Our kernel would find no room, so it runs alone on a stream of our own. Only
//!     in a timed run may a probe instead go right before a kernel of the program's, which needs room too.
//!
//! # Modules
//!
//! Each module imports only from those above it:
//!
//! | Module | Job |
//! |---|---|
//! | `process`, `log`, `progress` | The real driver, the log through which findings reach the command, and a line for the terminal |
//! | `own_kernel`, `own_stream` | The kernels that this library adds to the program's, and a stream for them |
//! | `stalls` | Keeps a blocking free from starting between a launch and our event after it |
//! | `observer` | The bytes that a launch touches on the simulator, and which of the two checks is used |
//! | `site` | Call stacks, native and Python |
//! | `call` | One call of the program's |
//! | `cpu` | The means to see the CPU's accesses: guards on pages, and hardware watchpoints |
//! | `model` | Contexts, streams, memory and kernels, their order, and the races between them |
//! | `lookup` | Finds the context or the stream of a handle |
//! | `submission` | Tells whether another thread has queued work on a stream during a call |
//! | `recorder` | Records what kernels touch on a real GPU, through NVIDIA's Sanitizer API |
//! | `persistent` | Tells when a timed run's probe or timing event could block the work that a persistent kernel waits for |
//! | `probing` | Chooses the launches whose writes the fast check looks for, and when it looks |
//! | `timeline` | Times operations with events |
//! | `host` | The fault handler, and the C library's functions that would trip over a guard, start a profiler or delay the exit |
//! | `submit` | The one path of an operation through all of that |
//! | `hooks` | What each function of the driver means to the model |
//! | `exports` | The exported functions, and `cuGetProcAddress` |

#![cfg(target_os = "linux")]

mod process;

mod log;

mod progress;

mod own_kernel;

mod own_stream;

mod stalls;

mod observer;

mod site;

mod call;

mod cpu;

mod model;

mod lookup;

mod submission;

mod recorder;

mod persistent;

mod probing;

mod timeline;

mod host;

mod submit;

#[macro_use]
mod hooks;

mod exports;

/// The program may fault inside its own allocator, and the handler of that fault allocates.
#[global_allocator]
static ALLOCATOR: dlmalloc::GlobalDlmalloc = dlmalloc::GlobalDlmalloc;
