//! The thread that watches unfinished work for callbacks, futures and releases.
//!
//! It polls, because after a fault the driver never calls back.

use std::sync::Arc;
use std::task::Poll;
use std::time::Instant;

use crate::error::{Error, ErrorKind, Result};
use crate::stream::{LEDGER, Ticket, Tickets};
use crate::sync::{Condvar, Mutex};
use crate::wait::nap_after;
use crate::{os, thread};

/// Looks at a sweep, and says whether it is done.
type Task = Box<dyn FnMut(&Sweep) -> bool + Send>;

struct Inbox {
    tasks: Vec<Task>,
    started: bool,
}

static INBOX: Mutex<Inbox> = Mutex::new(Inbox { tasks: Vec::new(), started: false });
static ARRIVED: Condvar = Condvar::new();

/// The state of all work at one moment, at the cost of a few polls for each busy stream.
pub(crate) struct Sweep {
    failures: Vec<(Ticket, Error)>,
}

impl Sweep {
    pub(crate) fn new() -> Self {
        let busy = LEDGER.lock().busy_lanes();
        let failure = |ticket: Ticket| {
            // One failed poll may be a passing fault, and must not be taken for the work's status.
            let error = ticket.timeline.refresh().or_else(|_| ticket.timeline.refresh()).err()?;
            Some((ticket, error))
        };
        Self { failures: busy.into_iter().filter_map(failure).collect() }
    }

    pub(crate) fn status(&self, ticket: &Ticket) -> Poll<Result<()>> {
        if ticket.is_finished() {
            return Poll::Ready(Ok(()));
        }
        // A dead context's lanes may have left the ledger, and so the sweep.
        if let Err(error) = ticket.timeline.queue.core.check_known_state() {
            return Poll::Ready(Err(error));
        }
        let failure =
            self.failures.iter().find(|(t, _)| Arc::ptr_eq(&t.timeline, &ticket.timeline));
        failure.map_or(Poll::Pending, |(_, error)| Poll::Ready(Err(error.clone())))
    }

    /// Whether the work can no longer touch memory: it has finished, or its context is dead.
    pub(crate) fn is_over(&self, ticket: &Ticket) -> bool {
        match self.status(ticket) {
            Poll::Ready(Err(error)) => {
                // Until it is published, its thread may yet hand the driver what it uses.
                matches!(error.kind(), ErrorKind::Fatal | ErrorKind::ContextLost)
                    && ticket.seq <= ticket.timeline.published()
            }
            status => status.is_ready(),
        }
    }

    /// `None` while any of the work goes on; then the failure that ended some of it, if any.
    pub(crate) fn outcome(&self, tickets: &[Ticket]) -> Option<Result<()>> {
        tickets.iter().all(|ticket| self.is_over(ticket)).then(|| {
            tickets.iter().try_for_each(|ticket| match self.status(ticket) {
                Poll::Ready(status) => status,
                Poll::Pending => Ok(()),
            })
        })
    }
}

/// Makes sure that the thread runs, for a caller that can still refuse its own call.
pub(crate) fn start() -> Result<()> {
    let mut inbox = INBOX.lock();
    if !inbox.started {
        thread::spawn("curail-monitor", serve)?;
        inbox.started = true;
    }
    Ok(())
}

/// Runs `task` on the monitor after every sweep, until it says that it is done.
pub(crate) fn watch(task: impl FnMut(&Sweep) -> bool + Send + 'static) {
    if os::is_forked() {
        return std::mem::forget(task);
    }
    INBOX.lock().tasks.push(Box::new(task));
    ARRIVED.notify_one();
    // Without a thread the task stays in the inbox, until a later call has more luck.
    let _ = start();
}

/// Runs `then` on the monitor once all the work is over, with the failure that ended it, if any.
pub(crate) fn after(tickets: Tickets, then: impl FnOnce(Result<()>) + Send + 'static) {
    let mut then = Some(then);
    watch(move |sweep| {
        let Some(outcome) = sweep.outcome(&tickets) else { return false };
        if let Some(then) = then.take() {
            then(outcome);
        }
        true
    });
}

fn serve() {
    let mut tasks = Vec::new();
    let mut last_news = Instant::now();
    loop {
        let mut inbox = INBOX.lock();
        if inbox.tasks.is_empty() {
            let nap = (!tasks.is_empty()).then(|| nap_after(last_news.elapsed()));
            inbox = ARRIVED.wait(inbox, nap);
        }
        if !inbox.tasks.is_empty() {
            last_news = Instant::now();
        }
        tasks.append(&mut inbox.tasks);
        drop(inbox);
        let served = os::unless_exiting(|| {
            let sweep = Sweep::new();
            tasks.retain_mut(|task| !task(&sweep));
        });
        if !served {
            // Dropping them could call the driver, and a leak checker would report forgotten ones.
            return INBOX.lock().tasks.append(&mut tasks);
        }
    }
}
