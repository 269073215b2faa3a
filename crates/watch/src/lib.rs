//! The library that `curail run` puts in front of the CUDA driver. `docs/run.md` is its manual.
//!
//! It is preloaded under the driver's name, passes every call on, and keeps a model of what the
//! program has asked for. Each module imports only from those above it:
//!
//! | Module | Job |
//! |---|---|
//! | `process`, `log` | The real driver, and the folder through which findings reach the command |
//! | `site` | Call stacks, native and Python |
//! | `call` | One call of the program's |
//! | `guard` | Protects the pages that the GPU is using, so that the CPU's accesses show |
//! | `model` | Contexts, streams, memory and kernels, their order, and the races between them |
//! | `timeline` | Times operations with events |
//! | `host` | The fault handler, and the C library's functions that would trip over a guard |
//! | `submit` | The one path of an operation through all of that |
//! | `hooks` | What each function of the driver means to the model |
//! | `exports` | The exported functions, and `cuGetProcAddress` |

#![cfg(target_os = "linux")]

mod process;

mod log;

mod site;

mod call;

mod guard;

mod model;

mod timeline;

mod host;

mod submit;

#[macro_use]
mod hooks;

mod exports;

/// The program may fault inside its own allocator, and the handler of that fault allocates.
#[global_allocator]
static ALLOCATOR: dlmalloc::GlobalDlmalloc = dlmalloc::GlobalDlmalloc;
