//! The thread that watches unfinished work for callbacks, futures and releases.
//!
//! It polls, because after a fault the driver never calls back.

use std::time::Instant;

use super::sweep::Sweep;
use super::waitlist::Waitlist;
use crate::error::Result;
use crate::stream::Tickets;
use crate::sync::{Condvar, Mutex};
use crate::wait::nap_after;
use crate::{os, spawn};

/// Says whether it is done.
type Poll = Box<dyn FnMut() -> bool + Send>;
type Continuation = Box<dyn FnOnce(Result<()>) + Send>;

enum Task {
    Poll(Poll),
    After(Tickets, Continuation),
}

struct Inbox {
    tasks: Vec<Task>,
    started: bool,
}

static INBOX: Mutex<Inbox> = Mutex::new(Inbox { tasks: Vec::new(), started: false });
static ARRIVED: Condvar = Condvar::new();

/// Makes sure that the thread runs, for a caller that can still refuse its own call.
pub(crate) fn start() -> Result<()> {
    let mut inbox = INBOX.lock();
    if !inbox.started {
        spawn::spawn("curail-monitor", serve)?;
        inbox.started = true;
    }
    Ok(())
}

/// Runs `poll` on the monitor again and again, until it says that it is done.
pub(crate) fn watch(poll: impl FnMut() -> bool + Send + 'static) {
    add(Task::Poll(Box::new(poll)));
}

/// Runs `then` on the monitor once all the work is over, with the failure that ended it, if any.
pub(crate) fn after(work: Tickets, then: impl FnOnce(Result<()>) + Send + 'static) {
    add(Task::After(work, Box::new(then)));
}

fn add(task: Task) {
    if os::is_forked() {
        return std::mem::forget(task);
    }
    INBOX.lock().tasks.push(task);
    ARRIVED.notify_one();
    // Without a thread the task stays in the inbox, until a later call has more luck.
    let _ = start();
}

fn serve() {
    let (mut polls, mut waiting) = (Vec::new(), Waitlist::new());
    let mut last_news = Instant::now();
    loop {
        let mut inbox = INBOX.lock();
        if inbox.tasks.is_empty() {
            let is_idle = polls.is_empty() && waiting.is_empty();
            inbox = ARRIVED.wait(inbox, (!is_idle).then(|| nap_after(last_news.elapsed())));
        }
        let arrived = std::mem::take(&mut inbox.tasks);
        drop(inbox);
        if !arrived.is_empty() {
            last_news = Instant::now();
        }
        for task in arrived {
            match task {
                Task::Poll(poll) => polls.push(poll),
                Task::After(work, then) => waiting.add(work, then),
            }
        }
        let served = os::unless_exiting(|| {
            let sweep = Sweep::of(waiting.awaited(usize::MAX));
            waiting.take_over(&sweep).into_iter().for_each(|(then, outcome)| then(outcome));
            polls.retain_mut(|poll| !poll());
        });
        if !served {
            // Dropping them could call the driver, and a leak checker would report forgotten ones.
            let keep = move || polls.is_empty() && waiting.is_empty();
            return INBOX.lock().tasks.push(Task::Poll(Box::new(keep)));
        }
    }
}
