//! The events of PyTorch's profiler, whose format is that of the Kineto library.
//!
//! Its older form has capitals in its categories, and names for some of its rows. Both forms tie the
//! work on the GPU to the call that queued it by a number, the *correlation*.

use std::borrow::Cow;
use std::ops::Range;

use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::explain::link::LATEST_TIME;
use crate::explain::model::WorkKind;
use crate::text;

/// A profiler's trace.
#[derive(Default, Deserialize)]
pub struct ProfilerTrace<'a> {
    #[serde(rename = "traceEvents", borrow)]
    pub(super) events: Vec<ProfilerEvent<'a>>,
    #[serde(rename = "deviceProperties", alias = "computeProperties", default)]
    pub(super) devices: Vec<ProfilerDevice>,
    #[serde(rename = "schemaVersion")]
    pub(super) schema: Option<IgnoredAny>,
    #[serde(skip)]
    pub(super) is_from_nsight: bool,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct ProfilerDevice {
    pub(super) id: Number,
    pub(super) name: String,
    pub(super) num_sms: Number,
    /// Only Nsight Systems says.
    pub(super) copy_engines: Option<u32>,
    pub(super) max_threads_per_multiprocessor: Number,
    pub(super) regs_per_multiprocessor: Number,
    pub(super) shared_mem_per_multiprocessor: Number,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct ProfilerEvent<'a> {
    #[serde(borrow)]
    pub(super) ph: Cow<'a, str>,
    #[serde(borrow)]
    pub(super) cat: Cow<'a, str>,
    #[serde(borrow)]
    pub(super) name: Cow<'a, str>,
    pub(super) pid: Number,
    pub(super) tid: Number,
    pub(super) ts: Number,
    pub(super) dur: Number,
    pub(super) args: Option<Box<ProfilerArgs>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct ProfilerArgs {
    pub(super) device: Number,
    pub(super) context: Number,
    pub(super) stream: Number,
    pub(super) correlation: Number,
    #[serde(rename = "External id", alias = "external id")]
    pub(super) operator: Number,
    pub(super) bytes: Number,
    pub(super) grid: Number,
    pub(super) block: Number,
    #[serde(rename = "registers per thread")]
    pub(super) registers: Number,
    #[serde(rename = "shared memory")]
    pub(super) shared_bytes: Number,
    pub(super) wait_on_stream: Number,
    #[serde(rename = "wait_on_cuda_event_record_corr_id")]
    pub(super) wait_on_record: Number,
}

/// A number as any version writes it: plain, as text such as "stream 7", or as the sides of a grid.
/// Programs add keys of their own, so anything else is no error.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(from = "Written")]
pub(super) struct Number(pub(super) Option<f64>);

#[derive(Deserialize)]
#[serde(untagged)]
enum Written {
    Plain(f64),
    Text(String),
    Sides([f64; 3]),
    Other(IgnoredAny),
}

impl From<Written> for Number {
    fn from(written: Written) -> Self {
        Self(match written {
            Written::Plain(number) => Some(number),
            Written::Text(text) => text.rsplit(' ').next().and_then(|last| last.parse().ok()),
            Written::Sides(sides) => Some(sides.iter().product()),
            Written::Other(_) => None,
        })
    }
}

impl Number {
    pub(super) fn whole(self) -> Option<u64> {
        self.0.filter(|&number| number >= 0.0).map(|number| number as u64)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Category {
    Work(WorkKind),
    Call,
    Operator,
    Synchronisation,
}

impl ProfilerEvent<'_> {
    pub(super) fn category(&self) -> Option<Category> {
        let is = |names: &[&str]| names.iter().any(|name| self.cat.eq_ignore_ascii_case(name));
        let copy = match &self.name {
            name if name.contains("Hto") && !name.contains("HtoH") => WorkKind::Upload,
            name if name.contains("toH") && !name.contains("HtoH") => WorkKind::Download,
            _ => WorkKind::Memory,
        };
        Some(match () {
            () if self.ph != "X" => return None,
            () if is(&["kernel"]) => Category::Work(WorkKind::Kernel),
            () if is(&["graph"]) => Category::Work(WorkKind::Graph),
            () if is(&["gpu_memcpy", "memcpy"]) => Category::Work(copy),
            () if is(&["gpu_memset", "memset"]) => Category::Work(WorkKind::Memory),
            () if is(&["cuda_runtime", "cuda_driver", "runtime"]) => Category::Call,
            () if is(&["cpu_op", "operator", "user_annotation"]) => Category::Operator,
            () if is(&["cuda_sync"]) => Category::Synchronisation,
            () => return None,
        })
    }

    pub(super) fn argument(&self, which: fn(&ProfilerArgs) -> Number) -> Option<u64> {
        which(self.args.as_ref()?).whole()
    }

    /// Its device and its stream.
    pub(super) fn row(&self) -> (u64, u64) {
        let device = self.argument(|args| args.device).or(self.pid.whole());
        (device.unwrap_or(0), self.argument(|args| args.stream).or(self.tid.whole()).unwrap_or(0))
    }

    pub(super) fn span(&self, origin: f64) -> Result<Range<f64>, String> {
        let fault = |what| format!("the event \"{}\" {what}", text::label(&self.name));
        let (start, length) = self.ts.0.zip(self.dur.0).ok_or_else(|| fault("has no time"))?;
        let is_sane =
            [start - origin, length].iter().all(|time| (0.0..=LATEST_TIME).contains(time));
        is_sane
            .then_some(start - origin..start - origin + length)
            .ok_or_else(|| fault("has a time that is out of range"))
    }
}
