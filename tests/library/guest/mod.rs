//! What the tests of the library as a guest in a process share: the host's side of things.

// Each test program uses only some of this.
#![allow(dead_code, unused_macros)]

use std::ptr::null_mut;
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};

use curail::sys::*;
use curail::{Error, Result, Stream};

use curail_testing::{Gpu, PATIENCE, one_thread};

/// A call that the host program makes on the driver, and that must succeed.
macro_rules! raw {
    ($name:ident($($argument:expr),*)) => {{
        let driver = curail::sys::driver().unwrap();
        // SAFETY: tests pass live locals, and handles that they have just made.
        assert_eq!(unsafe { driver.$name($($argument),*) }, 0, stringify!($name))
    }};
}

/// The same, giving what the call stores through its first parameter.
macro_rules! made {
    ($name:ident($($argument:expr),*)) => {{
        let mut output = Default::default();
        raw!($name(&mut output $(, $argument)*));
        output
    }};
}

pub mod tour;

/// All that the driver keeps for a thread.
#[derive(Debug, PartialEq, Eq)]
pub struct ThreadState {
    /// The current context comes first.
    pub contexts: Vec<CUcontext>,
    pub capture_mode: u32,
}

impl ThreadState {
    pub fn now() -> Self {
        let pop = || (!current().is_null()).then(|| made!(cuCtxPopCurrent_v2()));
        let contexts: Vec<CUcontext> = std::iter::from_fn(pop).collect();
        contexts.iter().rev().for_each(|&context| raw!(cuCtxPushCurrent_v2(context)));
        let mut capture_mode = CU_STREAM_CAPTURE_MODE_RELAXED;
        raw!(cuThreadExchangeStreamCaptureMode(&mut capture_mode));
        raw!(cuThreadExchangeStreamCaptureMode(&mut { capture_mode }));
        Self { contexts, capture_mode }
    }
}

pub fn current() -> CUcontext {
    made!(cuCtxGetCurrent())
}

/// A context such as a video decoder makes for itself. It is left current.
pub fn foreign_context() -> CUcontext {
    made!(cuCtxCreate_v2(0, 0))
}

/// A non-blocking stream of the current context.
pub fn foreign_stream() -> CUstream {
    made!(cuStreamCreateWithPriority(CU_STREAM_NON_BLOCKING, 0))
}

/// Ends the host's capture, which must be intact, and returns the graph.
pub fn end_capture(stream: CUstream) -> CUgraph {
    let mut graph = null_mut();
    raw!(cuStreamEndCapture(stream, &mut graph));
    assert!(!graph.is_null());
    graph
}

pub fn on_new_thread<T: Send>(body: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|scope| scope.spawn(body).join().unwrap())
}

/// Queues a kernel that ruins the context, so the test needs a process of its own.
pub fn fault(gpu: &Gpu, stream: &Stream) {
    // SAFETY: the kernel's one access is refused by the device.
    unsafe { stream.launch(gpu.kernel("fault"), one_thread(), &[]) }.unwrap();
}

/// A callback, and what it is told.
pub fn listener() -> (impl FnOnce(Result<()>) + Send + 'static, Heard) {
    let (sender, receiver) = channel();
    (move |status| drop(sender.send(status)), Heard(receiver))
}

pub struct Heard(Receiver<Result<()>>);

impl Heard {
    pub fn is_silent(&self) -> bool {
        matches!(self.0.recv_timeout(PATIENCE / 1000), Err(RecvTimeoutError::Timeout))
    }

    /// Whether the callback is gone without having been called.
    pub fn is_dropped(&self) -> bool {
        matches!(self.0.recv_timeout(PATIENCE), Err(RecvTimeoutError::Disconnected))
    }

    #[track_caller]
    pub fn status(self) -> Result<(), Error> {
        self.0.recv_timeout(PATIENCE).expect("the callback was never called")
    }
}
