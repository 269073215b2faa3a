//! Contexts, streams and events, by their handles.

use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use curail_analysis::StreamKind;
use curail_order::OpId;
use curail_protocol::{ContextOrigin, Counter, Observed, StreamName};
use curail_sys::*;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::probe::Prober;
use super::waits::Wait;
use crate::log;
use crate::process::{ask, driver};
use crate::site::Site;

pub struct Context {
    pub id: u64,
    pub raw: usize,
    pub device: CUdevice,
    pub is_primary: bool,
    pub made: Arc<Site>,
    /// Whether green contexts stand for it too, so that other handles than `raw` mean it.
    pub has_aliases: AtomicBool,
    /// How many references to a primary context the program has been seen to take and keep.
    pub references: AtomicI64,
    pub has_concurrent_managed_access: bool,
    /// A GPU that walks the CPU's page tables would fault on a guard.
    pub can_guard: bool,
    pub prober: OnceLock<Option<Prober>>,
    /// The calls on its legacy stream, and those on all the streams that synchronise with that one.
    pub legacy_calls: CallCounts,
    pub blocking_calls: CallCounts,
}

pub struct Stream {
    pub id: u64,
    /// This is never null, so it means the same to every variant of a function.
    pub raw: usize,
    pub context: Arc<Context>,
    pub kind: StreamKind,
    pub label: String,
    pub made: Option<Arc<Site>>,
    pub calls: CallCounts,
}

/// How many calls that queue work have begun, and how many of those have returned.
#[derive(Default)]
pub struct CallCounts {
    pub begun: AtomicU64,
    pub returned: AtomicU64,
}

pub struct Event {
    pub context: Arc<Context>,
    pub made: Arc<Site>,
    pub state: EventState,
    /// Whether other processes may record it and wait for it.
    pub is_shared: bool,
}

#[derive(Clone)]
pub enum EventState {
    NeverRecorded,
    /// It completes with these operations. The second part is what a wait for it amounts to.
    Recorded(SmallVec<[OpId; 1]>, Option<Wait>),
    /// Another process or library records it.
    Foreign,
}

/// A stream's handle. For a default stream, also its context's and its thread's.
pub type StreamKey = (usize, usize, u64);

#[derive(Default)]
pub struct Handles {
    pub contexts: FxHashMap<usize, Arc<Context>>,
    pub streams: FxHashMap<StreamKey, Arc<Stream>>,
    pub events: FxHashMap<usize, Event>,
    /// How many streams the program itself has made.
    numbered: u64,
}

/// A number that nothing else in the process has.
pub fn new_id() -> u64 {
    static LAST: AtomicU64 = AtomicU64::new(0);
    LAST.fetch_add(1, Relaxed) + 1
}

pub fn attribute(device: CUdevice, which: CUdevice_attribute) -> i32 {
    // SAFETY: the pointer is to a live local.
    ask(|value| unsafe { driver().cuDeviceGetAttribute(value, which, device) }).unwrap_or(0)
}

impl Context {
    pub fn new(raw: CUcontext, device: CUdevice, is_primary: bool, made: Arc<Site>) -> Self {
        let has = |which| attribute(device, which) != 0;
        Self {
            id: new_id(),
            raw: raw.expose_provenance(),
            device,
            is_primary,
            made,
            has_aliases: false.into(),
            references: 0.into(),
            has_concurrent_managed_access: has(CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS),
            can_guard: !has(CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES),
            prober: OnceLock::new(),
            legacy_calls: CallCounts::default(),
            blocking_calls: CallCounts::default(),
        }
    }

    pub fn handle(&self) -> CUcontext {
        std::ptr::with_exposed_provenance_mut(self.raw)
    }

    pub fn origin(&self) -> ContextOrigin {
        ContextOrigin {
            device: self.device as u32,
            is_primary: self.is_primary,
            made: self.made.sent(),
        }
    }
}

impl Stream {
    pub fn handle(&self) -> CUstream {
        std::ptr::with_exposed_provenance_mut(self.raw)
    }

    pub fn name(&self) -> StreamName {
        StreamName { label: self.label.clone(), made: self.made.as_ref().map(|site| site.sent()) }
    }
}

impl Handles {
    /// Adds a context unless it is known, and reports it if its device has another.
    pub fn add_context(&mut self, new: Context) -> Arc<Context> {
        if let Some(known) = self.contexts.get(&new.raw) {
            return known.clone();
        }
        let others = self.contexts.values().filter(|other| other.device == new.device);
        if let Some(first) = others.min_by_key(|other| other.id) {
            let key = ("second context", first.made.id, new.made.id);
            log::report(key, || Observed::SecondContext([first.origin(), new.origin()]));
        }
        self.contexts.entry(new.raw).or_insert(new.into()).clone()
    }

    /// `maker` is where the stream was made, and whether one of NVIDIA's libraries did that.
    pub fn add_stream(
        &mut self,
        key: StreamKey,
        context: Arc<Context>,
        kind: StreamKind,
        maker: Option<(Arc<Site>, bool)>,
    ) -> Arc<Stream> {
        let mut label = match (kind, key.2, &maker) {
            (StreamKind::Legacy, ..) => "the default stream".into(),
            (_, thread @ 1.., _) => format!("the per-thread stream of thread {thread}"),
            (.., Some((_, false))) => {
                self.numbered += 1;
                format!("stream {}", self.numbered)
            }
            _ => "a library's own stream".to_owned(),
        };
        if context.device != 0 {
            label += &format!(" of GPU {}", context.device);
        }
        log::count(Counter::Streams);
        let made = maker.map(|(site, _)| site);
        let calls = CallCounts::default();
        let stream =
            Arc::new(Stream { id: new_id(), raw: key.0, context, kind, label, made, calls });
        self.streams.insert(key, stream.clone());
        stream
    }
}
