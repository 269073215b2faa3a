//! Scopes for other libraries' calls.

use std::mem::MaybeUninit;

use super::arguments::give;
use super::context::{CONTEXTS, curail_context};
use super::guard::guard;
use super::range::{Buffers, curail_use};
use super::status::curail_status;
use super::stream::{STREAMS, curail_stream};
use super::table::{Kind, Table};
use crate::Context;
use crate::base::os;
use crate::base::sync::Mutex;
use crate::driver::current::Current;
use crate::operations::scope::Scope;

/// A stretch of one thread's calls to other libraries, with a context current.
///
/// Scopes nest, and each ends on the thread that began it.
pub struct curail_scope;

enum OpenScope {
    Work(Box<Scope>),
    /// The context must outlive its time on the thread's stack.
    Context {
        current: Current,
        _kept: Context,
    },
}

// SAFETY: other threads only learn that the scope is not theirs; its own thread ends it.
unsafe impl Send for OpenScope {}

static SCOPES: Table<curail_scope, Mutex<Option<OpenScope>>> = Table::new(Kind::Scope);

/// Orders the work that you queue on the raw stream until `curail_scope_end`, such as TensorRT's,
/// cuBLAS's or a `<<<>>>` launch, by the `uses` that it declares.
///
/// The stream's context is current meanwhile, and calls that conflict get `CURAIL_ERROR_BUSY`, or
/// wait under `curail_buffer_set_busy_timeout`. The work must be on this stream, or joined back to it
/// before the end. In a capture it is captured.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn curail_scope_begin(
    stream: *mut curail_stream,
    uses: *const curail_use,
    count: usize,
    scope: Option<&mut MaybeUninit<*mut curail_scope>>,
) -> curail_status {
    guard("run a scope", |_| {
        let (stream, buffers) = (STREAMS.get(stream)?, Buffers::default());
        // SAFETY: the caller passes `count` uses.
        let uses = unsafe { buffers.uses(uses, count) }?;
        give(scope, || {
            Ok(SCOPES.insert(Mutex::new(Some(OpenScope::Work(stream.begin_scope(&uses)?.into())))))
        })
    })
}

/// Makes the context current until `curail_scope_end`, and orders nothing.
#[unsafe(no_mangle)]
pub extern "C" fn curail_context_enter(
    context: *mut curail_context,
    scope: Option<&mut MaybeUninit<*mut curail_scope>>,
) -> curail_status {
    guard("make the context current", |_| {
        let context = CONTEXTS.get(context)?.clone();
        give(scope, || {
            let open = OpenScope::Context { current: context.make_current()?, _kept: context };
            Ok(SCOPES.insert(Mutex::new(Some(open))))
        })
    })
}

/// Ends a scope, and restores the thread's own context. NULL is passed over.
///
/// The scope stays open if this is the wrong thread, or a later scope is open. After any other
/// failure it has ended.
#[unsafe(no_mangle)]
pub extern "C" fn curail_scope_end(scope: *mut curail_scope) -> curail_status {
    if scope.is_null() || os::is_forked() {
        return curail_status::CURAIL_OK;
    }
    guard("end the scope", |_| {
        let held = SCOPES.get(scope)?;
        let mut open = held.lock();
        match open.as_ref().ok_or_else(|| SCOPES.refuse(scope))? {
            OpenScope::Work(scope) => scope.current.check_innermost()?,
            OpenScope::Context { current, .. } => current.check_innermost()?,
        }
        let ending = open.take();
        drop(open);
        SCOPES.remove(scope)?;
        if let Some(OpenScope::Work(scope)) = ending { scope.end() } else { Ok(()) }
    })
}
