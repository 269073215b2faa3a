//! What a capture learns while it is open.

use std::any::Any;
use std::collections::HashMap;
use std::sync::Arc;

use curail_order::{Claim, ResourceId, ToClaim, Tracker};

use super::allocation::Position;
use super::event::Event;
use super::usage::{OwnedUse, Use};
use crate::base::label::Label;
use crate::base::sync::Mutex;
use crate::diagnostics::check::Checker;
use crate::driver::event::RawEvent;
use crate::schedule::backend::{Fence, SharedTracker};

/// What a graph needs at each replay.
#[derive(Default)]
pub(crate) struct GraphContents {
    pub(crate) uses: Vec<OwnedUse>,
    /// Work outside the capture that the graph waits for, as events and as fences.
    pub(crate) events: Vec<Event>,
    pub(crate) fences: Vec<Fence>,
    /// Whether any of its work would be a barrier on an out-of-order stream.
    pub(crate) has_barrier: bool,
    /// Its kernels, textures and surfaces.
    kept: Vec<Arc<dyn Any + Send + Sync>>,
    /// Each buffer's resource in the capture's tracker, by its resource in the process's.
    resources: HashMap<ResourceId, ResourceId>,
    /// What those are aliases of, by the number of their memory.
    roots: HashMap<u64, ResourceId>,
}

/// Captured work is ordered by a tracker of its own, whose waits become the graph's edges. The
/// process's tracker sees the graph only when it is replayed.
pub(crate) struct Recording {
    pub(crate) label: Label,
    pub(crate) tracker: SharedTracker,
    pub(crate) checker: Checker,
    pub(crate) contents: Mutex<GraphContents>,
    /// The events recorded in the capture, except those that its tracker keeps.
    recorded: Mutex<Vec<Arc<RawEvent>>>,
}

impl Recording {
    pub(crate) fn new() -> Arc<Self> {
        Arc::new(Self {
            label: Label::new("graph"),
            tracker: SharedTracker::new(Tracker::new()),
            checker: Checker::new(),
            contents: Mutex::default(),
            recorded: Mutex::default(),
        })
    }

    /// Keeps an event that is recorded in the capture out of its pool.
    pub(crate) fn keep_until_ended(&self, event: Arc<RawEvent>) {
        self.recorded.lock().push(event);
    }

    /// Adds `uses` to the graph's, and returns their claims in the capture's tracker.
    pub(crate) fn add_uses(&self, uses: &[Use]) -> Vec<Claim> {
        let GraphContents { uses: all, resources, roots, .. } = &mut *self.contents.lock();
        all.extend(uses.iter().map(Use::owned));
        let translate = |declared: &Use| {
            let resource = *resources.entry(declared.resource()).or_insert_with(|| {
                let Position { memory, offset } = declared.allocation.position;
                let mut tracker = self.tracker.lock();
                let root = *roots.entry(memory).or_insert_with(|| tracker.add_resource(None));
                let resource =
                    tracker.add_alias(root, offset..offset + declared.allocation.place.size);
                tracker.set_policy(resource, declared.allocation.policy());
                resource
            });
            Claim { resource, ..declared.claim() }
        };
        uses.iter().map(translate).collect()
    }

    /// The claim of `declared` in the capture's tracker, unless the capture has no work on that memory.
    pub(crate) fn known_claim(&self, declared: &Use) -> Option<Claim> {
        let Position { memory, offset } = declared.allocation.position;
        Some(declared.claim().moved(*self.contents.lock().roots.get(&memory)?, offset))
    }

    /// Keeps something alive for as long as the graph lives.
    pub(crate) fn keep(&self, object: Arc<dyn Any + Send + Sync>) {
        let kept = &mut self.contents.lock().kept;
        if !kept.last().is_some_and(|last| Arc::ptr_eq(last, &object)) {
            kept.push(object);
        }
    }
}
