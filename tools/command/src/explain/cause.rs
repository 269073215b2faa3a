//! The reasons why work does not overlap. Codes are stable: scripts and the manual rely on them.

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cause {
    SecondContext,
    LegacyStream,
    OneCopyEngine,
    KernelFillsGpu,
    CopyBound,
    HostWait,
    Staging,
    SharedBuffer,
    EventWait,
    StreamOrder,
    Allocation,
    StreamCreation,
    Connections,
    SlowHost,
    Unknown,
}

pub struct Remedy {
    pub code: &'static str,
    pub title: &'static str,
    pub remedy: &'static str,
}

impl Cause {
    pub fn advice(self) -> Remedy {
        let (code, title, remedy) = match self {
            Self::SecondContext => (
                "second-context",
                "Two contexts take turns on the GPU",
                "Use the primary context everywhere, and hand it to any library that would create \
                 its own.",
            ),
            Self::LegacyStream => (
                "legacy-stream",
                "The legacy default stream serialises the work",
                "Move that work to streams of its own, or make the other streams non-blocking.",
            ),
            Self::OneCopyEngine => (
                "one-copy-engine",
                "Uploads and downloads share one copy engine",
                "They can overlap kernels but never each other. Queue the next upload before the \
                 current download, as the pipeline does, or copy less with shared memory.",
            ),
            Self::KernelFillsGpu => (
                "kernel-fills-gpu",
                "A kernel fills the GPU",
                "More streams cannot help, since the GPU is fully used. Make the kernel faster; \
                 give urgent work a stream of higher priority.",
            ),
            Self::CopyBound => (
                "copy-bound",
                "Copies take far longer than the kernels that could hide them",
                "Move fewer bytes: keep data on the GPU between steps, use smaller types, and \
                 batch small copies. `curail doctor --measure` gives the link's rate.",
            ),
            Self::HostWait => (
                "host-wait",
                "The host waits inside the loop",
                "Queue the next item before waiting for this one, or wait once after the loop. \
                 The pipeline does so for you.",
            ),
            Self::Staging => (
                "pageable-memory",
                "The host is busy copying to or from pageable memory",
                "Keep the data in pinned buffers, or register its memory. Failing that, use the \
                 pipeline, and more transfer threads if there are idle cores.",
            ),
            Self::SharedBuffer => (
                "shared-buffer",
                "Streams depend on each other through a buffer",
                "Give each item in flight its own buffer or range, and declare only the bytes \
                 that each operation touches, as reads where it only reads.",
            ),
            Self::EventWait => (
                "event-wait",
                "A stream waits for another at the program's request",
                "Record the event right after the work that is needed, or drop the wait and let \
                 declared buffers order the work.",
            ),
            Self::StreamOrder => (
                "stream-order",
                "Copies and kernels queue on the same stream",
                "A stream does one thing at a time. Split the work into pieces and spread them \
                 over three or more streams, or use the pipeline.",
            ),
            Self::Allocation => (
                "allocation-in-loop",
                "Memory is allocated inside the loop",
                "Allocate before the loop, or release each buffer so that the pool can reuse it.",
            ),
            Self::StreamCreation => (
                "stream-creation-in-loop",
                "Streams are created inside the loop",
                "Create a few streams before the loop, or release each so that it can be reused.",
            ),
            Self::Connections => (
                "too-many-streams",
                "More streams are busy than the driver has connections",
                "Use fewer streams, or raise CUDA_DEVICE_MAX_CONNECTIONS (up to 32) before the \
                 program starts.",
            ),
            Self::SlowHost => (
                "slow-host",
                "The host submits work too slowly",
                "Give each operation more to do, replay a graph or batch the copies, and move \
                 other work off the submitting thread.",
            ),
            Self::Unknown => (
                "unknown",
                "The cause is unknown",
                "Look for what curail cannot see: another process on the GPU, or CUDA calls made \
                 outside a scope. Nsight Systems shows those.",
            ),
        };
        Remedy { code, title, remedy }
    }
}
