//! Decides what a step does to its bytes, and how sure that is, when it has not been recorded.

use std::ops::Range;
use std::sync::Arc;

use curail_analysis::races::RaceCheck;
use curail_order::{Access, OpId};
use curail_protocol::Guess;
use smallvec::SmallVec;

use super::memory::{Evidence, PointerPlace, Touch};
use super::probe::Probe;
use super::step::Step;
use crate::cpu::overlap;

/// A launch's probe, and what else may have changed its windows.
pub struct Probed {
    pub probe: Arc<Probe>,
    pub windows: SmallVec<[Window; 4]>,
}

pub struct Window {
    pub bytes: Range<u64>,
    pub other_writer: OtherWriter,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum OtherWriter {
    None,
    /// Another of the launch's pointers leads there, so a change does not show which is written through.
    Alias,
    /// A pointer of a launch that may run beside it leads there. A change then shows that there is a
    /// write, but not whose.
    Pointer,
    /// Something that is known to write there may run beside the launch, so a change shows nothing.
    Writer,
}

/// A touch as the race check takes it.
pub struct ClassifiedAccess<'a> {
    pub touch: &'a Touch,
    pub access: Access,
    pub is_atomic: bool,
    pub guess: Option<Guess>,
}

impl<'a> From<&'a Touch> for ClassifiedAccess<'a> {
    fn from(touch: &'a Touch) -> Self {
        let guess = match touch.evidence {
            Evidence::Exact => None,
            Evidence::SomeBytes => Some(Guess::TooManyRanges),
            Evidence::Constant(guess) => guess,
            Evidence::TensorMap { .. } => Some(Guess::WholeTensor),
            Evidence::Texture { is_handle_known: true } => Some(Guess::WholeTexture),
            Evidence::Texture { is_handle_known: false } => Some(Guess::TextureHandle),
            Evidence::Unlocated { .. } => Some(Guess::UnknownOffset),
            Evidence::Pointer { .. } => Some(Guess::Pointer),
        };
        Self { touch, access: touch.claim.access, is_atomic: touch.is_atomic, guess }
    }
}

impl Probed {
    /// Notes that `step` may run beside this launch. `own` is the probe of that step, if it has one.
    pub fn note_other_writer(&mut self, step: &Step, mut own: Option<&mut Self>) {
        for window in &mut self.windows {
            let meets = |bytes: &Range<u64>| overlap(bytes, &window.bytes);
            let own_windows = own.iter_mut().flat_map(|own| &mut own.windows);
            for ours in own_windows.filter(|ours| meets(&ours.bytes)) {
                ours.other_writer = ours.other_writer.max(OtherWriter::Pointer);
            }
            let others = step.touches.iter().filter(|touch| meets(&touch.span()));
            let others = others.map(|touch| match touch.evidence {
                _ if !touch.may_write() => OtherWriter::None,
                Evidence::Exact => OtherWriter::Writer,
                _ => OtherWriter::Pointer,
            });
            window.other_writer = others.fold(window.other_writer, OtherWriter::max);
        }
    }
}

/// The touches of `step` that are fair to claim. `check` has the operations before `op`.
pub fn judge<'a, N: Clone>(
    step: &'a Step,
    op: OpId,
    probed: Option<&Probed>,
    check: &mut RaceCheck<N>,
) -> SmallVec<[ClassifiedAccess<'a>; 4]> {
    let Some(kernel) = &step.kernel else {
        return step.touches.iter().map(ClassifiedAccess::from).collect();
    };
    let mut next_window = 0..probed.map_or(0, |probed| probed.windows.len());
    if let Some(Probed { probe, .. }) = probed {
        let changes = || next_window.clone().map(|window| probe.has_changed(window));
        let has_changed = changes().any(|change| change == Some(true));
        // The kernel may have written only to a window that has been closed.
        if has_changed || changes().all(|change| change.is_some()) {
            kernel.note_probe(has_changed);
        }
    }
    let judge_one = |touch: &'a Touch| {
        let Evidence::Pointer { word, place } = touch.evidence else {
            return Some(ClassifiedAccess {
                access: kernel.direction(touch, false)?,
                ..touch.into()
            });
        };
        let changed = probed
            .zip(next_window.next())
            .filter(|(it, at)| it.probe.has_changed(*at) == Some(true));
        let other = changed.map(|(it, at)| other_writer(op, touch, &it.windows[at], check));
        if other == Some(OtherWriter::None) {
            kernel.learn_write(word);
        }
        let access = kernel.direction(touch, other.is_some_and(|it| it < OtherWriter::Writer))?;
        // A change that may be another's write does not show that the pointer is a real one.
        let own = kernel.direction(touch, other.is_some_and(|it| it <= OtherWriter::Alias));
        let guess = match place {
            _ if kernel.works_at_offset(touch) => Guess::NeverWrites,
            PointerPlace::InStruct if own != Some(Access::Write) => Guess::Padding,
            PointerPlace::MaybeWritten => Guess::UnknownOffset,
            _ => Guess::Pointer,
        };
        // A probe cannot tell an atomic operation from a store.
        let is_atomic =
            access == Access::Write && kernel.code.as_ref().is_some_and(|it| it.has_atomics);
        Some(ClassifiedAccess { touch, access, is_atomic, guess: Some(guess) })
    };
    step.touches.iter().filter_map(judge_one).collect()
}

/// What else may have changed a window of `op`, now that the earlier operations are known.
fn other_writer<N: Clone>(
    op: OpId,
    touch: &Touch,
    window: &Window,
    check: &mut RaceCheck<N>,
) -> OtherWriter {
    let writers = check.conflicts(&touch.allocation.claim(window.bytes.clone(), Access::Read));
    if writers.into_iter().all(|writer| check.precedes(writer, op)) {
        window.other_writer
    } else {
        OtherWriter::Writer
    }
}
