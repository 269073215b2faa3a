//! Where a managed allocation is attached, on a device without concurrent managed access.

/// Identifies a stream for ever, whereas a closed stream's id is given out again.
pub(crate) type StreamSerial = u64;

/// An attachment to make, or the one that an operation requires.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AttachMode {
    /// To the host alone.
    Host,
    /// To the operation's own stream.
    Stream,
    /// To every stream.
    Global,
    /// To the operation's stream if no other is using the memory, and otherwise to every stream.
    Suitable,
}

/// Where an allocation is attached now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AttachState {
    /// To the host alone.
    Host,
    /// To one stream.
    Stream(StreamSerial),
    /// To every stream.
    Global {
        /// The stream that had it before, which need not wait for the change.
        owner: Option<StreamSerial>,
    },
    /// The memory is borrowed, or an attachment has failed.
    Unknown,
}

impl AttachState {
    /// Whether this is what an operation on `stream` requires.
    pub(crate) fn satisfies(self, required: AttachMode, stream: StreamSerial) -> bool {
        match (self, required) {
            (Self::Stream(owner), AttachMode::Stream | AttachMode::Suitable) => owner == stream,
            (Self::Global { .. }, AttachMode::Global | AttachMode::Suitable) => true,
            (state, required) => state == Self::Host && required == AttachMode::Host,
        }
    }

    /// Whether work on `stream` must wait for the operation that made this attachment.
    pub(crate) fn must_be_awaited(self, required: AttachMode, stream: StreamSerial) -> bool {
        required != AttachMode::Suitable || self != Self::Global { owner: Some(stream) }
    }

    /// The state after `stream` has attached the memory in `mode`.
    pub(crate) fn changed(self, mode: AttachMode, stream: StreamSerial) -> Self {
        match (mode, self) {
            (AttachMode::Host, _) => Self::Host,
            (AttachMode::Stream, _) => Self::Stream(stream),
            (_, Self::Stream(owner)) => Self::Global { owner: Some(owner) },
            _ => Self::Global { owner: None },
        }
    }
}
