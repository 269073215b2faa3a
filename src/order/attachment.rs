//! Where a managed allocation is attached, on a device without concurrent managed access.

/// Identifies a lane for ever, unlike its slot.
pub(super) type LaneSerial = u64;

/// An attachment to make, or the one that an operation requires.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reach {
    Host,
    /// The stream that makes the attachment.
    Stream,
    Global,
    /// The narrowest that lets this stream use the memory without waiting for other streams.
    Suitable,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Attachment {
    Host,
    Stream(LaneSerial),
    /// `owner` could use the memory before, so it need not wait for the attachment.
    Global {
        owner: Option<LaneSerial>,
    },
    /// Borrowed, or an attachment failed.
    Unknown,
}

impl Attachment {
    /// Whether it is what an operation on `lane` requires.
    pub(super) fn satisfies(self, required: Reach, lane: LaneSerial) -> bool {
        match (self, required) {
            (Self::Stream(owner), Reach::Stream | Reach::Suitable) => owner == lane,
            (Self::Global { .. }, Reach::Global | Reach::Suitable) => true,
            (attachment, required) => attachment == Self::Host && required == Reach::Host,
        }
    }

    /// Whether work on `lane` must wait for the operation that made this attachment.
    pub(super) fn is_news_to(self, required: Reach, lane: LaneSerial) -> bool {
        required != Reach::Suitable || self != Self::Global { owner: Some(lane) }
    }

    pub(super) fn changed(self, reach: Reach, lane: LaneSerial) -> Self {
        match (reach, self) {
            (Reach::Host, _) => Self::Host,
            (Reach::Stream, _) => Self::Stream(lane),
            (_, Self::Stream(owner)) => Self::Global { owner: Some(owner) },
            _ => Self::Global { owner: None },
        }
    }
}
