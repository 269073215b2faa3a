//! What the host's threads were doing.

use std::collections::HashMap;

use super::model::CallKind::{self, *};
use super::model::{Trace, TracedOperation};
use super::spans::{Cover, Span};

pub struct Host {
    inside: HashMap<(u64, CallKind), Cover>,
    /// For each operation, when its thread had handed over the one before.
    previous_submission: Vec<f64>,
}

impl Host {
    pub fn new(trace: &Trace) -> Self {
        let mut spans = HashMap::<_, Vec<_>>::new();
        for call in &trace.calls {
            spans
                .entry((call.thread, call.kind))
                .or_default()
                .push(Span::new(call.start, call.end));
        }
        let mut last = HashMap::new();
        let previous_submission = trace.operations.iter().map(|operation| {
            last.insert(operation.thread, operation.submitted).unwrap_or(operation.submitted)
        });
        Self {
            previous_submission: previous_submission.collect(),
            inside: spans.into_iter().map(|(key, spans)| (key, Cover::from_iter(spans))).collect(),
        }
    }

    /// Whether the operation's thread has waited since it handed over the one before.
    pub fn waited_before(&self, trace: &Trace, operation: usize) -> bool {
        let TracedOperation { thread, submitted, .. } = trace.operations[operation];
        let since = Span::new(self.previous_submission[operation], submitted);
        self.inside.get(&(thread, Wait)).is_some_and(|waits| waits.within(since) > 0.0)
    }

    /// Shares out the time in which `operation` was `late` among the calls that its thread made
    /// meanwhile. `None` stands for everything else that the thread did.
    pub fn shares(
        &self,
        trace: &Trace,
        operation: usize,
        late: Span,
    ) -> [(Option<CallKind>, f64); 5] {
        // A wait is to blame for the work that follows it too, which could have gone on during it.
        let window = Span::new(late.start.min(self.previous_submission[operation]), late.end);
        let thread = trace.operations[operation].thread;
        let mut rest = window.length();
        let kinds = [Some(Allocate), Some(CreateStream), Some(Wait), Some(Stage), None];
        kinds.map(|kind| {
            let time = kind.map_or(rest, |kind| {
                self.inside.get(&(thread, kind)).map_or(0.0, |calls| calls.within(window).min(rest))
            });
            rest -= time;
            (kind, time / window.length())
        })
    }
}
