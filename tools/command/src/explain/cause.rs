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
    IndependentWork,
    Allocation,
    StreamCreation,
    Connections,
    SlowHost,
    Unknown,
}

impl Cause {
    pub fn code_and_title(self) -> (&'static str, &'static str) {
        match self {
            Self::SecondContext => ("second-context", "Two contexts take turns on the GPU"),
            Self::LegacyStream => {
                ("legacy-stream", "The legacy default stream serialises the work")
            }
            Self::OneCopyEngine => {
                ("one-copy-engine", "Uploads and downloads share one copy engine")
            }
            Self::KernelFillsGpu => ("kernel-fills-gpu", "A kernel fills the GPU"),
            Self::CopyBound => {
                ("copy-bound", "Copies take far longer than the kernels that could hide them")
            }
            Self::HostWait => ("host-wait", "The host waits inside the loop"),
            Self::Staging => {
                ("pageable-memory", "Copies to or from pageable memory hold up the work")
            }
            Self::SharedBuffer => {
                ("shared-buffer", "Streams depend on each other through a buffer")
            }
            Self::EventWait => {
                ("event-wait", "A stream waits for another at the program's request")
            }
            Self::StreamOrder => ("stream-order", "Copies and kernels queue on the same stream"),
            Self::IndependentWork => {
                ("independent-kernels", "Independent kernels queue on the same stream")
            }
            Self::Allocation => ("allocation-in-loop", "Memory is allocated inside the loop"),
            Self::StreamCreation => {
                ("stream-creation-in-loop", "Streams are created inside the loop")
            }
            Self::Connections => {
                ("too-many-streams", "More streams are busy than the driver has hardware queues")
            }
            Self::SlowHost => ("slow-host", "The host submits work too slowly"),
            Self::Unknown => ("unknown", "The cause is unknown"),
        }
    }

    /// Whether it can be told from set-up only by its coming again and again.
    pub fn needs_a_loop(self) -> bool {
        matches!(
            self,
            Self::HostWait
                | Self::Allocation
                | Self::StreamCreation
                | Self::SlowHost
                | Self::Unknown
        )
    }
}
