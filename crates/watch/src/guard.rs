//! Protects the pages that the GPU is using, so that an access by the CPU faults.
//!
//! The GPU has page tables of its own, and is not disturbed. A guard only raises the alarm: whether the
//! access is a race is for the model to say.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut, Range};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex, MutexGuard};

use curail_order::OpId;

use crate::process::lock;

/// Beyond this many for operations, the oldest is lifted. Each one splits a mapping of the process's.
const MOST_GUARDS: usize = 512;

// SAFETY: `sysconf` has no preconditions.
pub static PAGE: LazyLock<u64> =
    LazyLock::new(|| unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as u64);

/// No driver call is made under this lock, so a thread that faults in one can take it.
static GUARDS: Mutex<Vec<Guard>> = Mutex::new(Vec::new());
/// The first and the last address that have ever been protected.
static SPAN: [AtomicU64; 2] = [AtomicU64::new(u64::MAX), AtomicU64::new(0)];
static CHANGES: AtomicU64 = AtomicU64::new(0);
static IS_ANY_OPEN: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// Whether the thread has the lock, or is taking it. A signal's handler must then do without.
    static IS_LOCKING: Cell<bool> = const { Cell::new(false) };
}

/// The guards, locked.
struct Guards(ManuallyDrop<MutexGuard<'static, Vec<Guard>>>);

impl Guards {
    fn lock() -> Self {
        IS_LOCKING.set(true);
        Self(ManuallyDrop::new(lock(&GUARDS)))
    }
}

impl Drop for Guards {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        unsafe { ManuallyDrop::drop(&mut self.0) };
        IS_LOCKING.set(false);
    }
}

impl Deref for Guards {
    type Target = Vec<Guard>;

    fn deref(&self) -> &Vec<Guard> {
        &self.0
    }
}

impl DerefMut for Guards {
    fn deref_mut(&mut self) -> &mut Vec<Guard> {
        &mut self.0
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Reason {
    /// This operation uses the pages.
    InFlight(OpId),
    /// Without concurrent managed access, the CPU must keep off them now.
    Attachment,
}

struct Guard {
    pages: Range<u64>,
    denies_reads: bool,
    reason: Reason,
    /// Whether it has let the driver through, and is still to be closed again.
    is_open: bool,
}

/// Whether any guard has ever been near these bytes. This takes no lock.
#[inline]
pub fn may_cover(bytes: &Range<u64>) -> bool {
    bytes.start < SPAN[1].load(Relaxed) && SPAN[0].load(Relaxed) < bytes.end
}

/// Goes up whenever a page gets rights back.
pub fn changes() -> u64 {
    CHANGES.load(Relaxed)
}

/// Keeps the CPU from writing `pages`, and from reading them if it `denies_reads`.
pub fn add(pages: Range<u64>, denies_reads: bool, reason: Reason) {
    let mut guards = Guards::lock();
    let stream = |reason| if let Reason::InFlight(op) = reason { Some(op.stream) } else { None };
    let is_alike = |guard: &&mut Guard| {
        (&guard.pages, guard.denies_reads, stream(guard.reason))
            == (&pages, denies_reads, stream(reason))
    };
    if let Some(earlier) = guards.iter_mut().find(is_alike) {
        return earlier.reason = reason;
    }
    widen_span(&pages);
    guards.push(Guard { pages: pages.clone(), denies_reads, reason, is_open: false });
    tighten(&guards, &pages);
    let mut for_operations = (0..guards.len()).filter(|&at| stream(guards[at].reason).is_some());
    if for_operations.clone().count() > MOST_GUARDS
        && let Some(oldest) = for_operations.next()
    {
        let lifted = guards.remove(oldest);
        restore(&guards, &lifted.pages);
    }
}

/// Makes these the pages that are guarded for their attachment. They are in order, and apart.
pub fn set_attachments(wanted: &[Range<u64>]) {
    let mut is_kept = vec![false; wanted.len()];
    lift(|pages, reason| {
        let at = wanted.partition_point(|other| other.start < pages.start);
        let stays = reason == Reason::Attachment && wanted.get(at) == Some(pages);
        stays.then(|| is_kept[at] = true);
        reason == Reason::Attachment && !stays
    });
    let mut guards = Guards::lock();
    for (pages, _) in wanted.iter().zip(is_kept).filter(|(_, is_kept)| !is_kept) {
        widen_span(pages);
        guards.push(Guard {
            pages: pages.clone(),
            denies_reads: true,
            reason: Reason::Attachment,
            is_open: false,
        });
        protect(pages.clone(), libc::PROT_NONE);
    }
}

fn widen_span(pages: &Range<u64>) {
    SPAN[0].fetch_min(pages.start, Relaxed);
    SPAN[1].fetch_max(pages.end, Relaxed);
}

/// Lifts the guards that are `wanted`, which it gets the pages and the reason of.
pub fn lift(mut wanted: impl FnMut(&Range<u64>, Reason) -> bool) {
    let mut guards = Guards::lock();
    let lifted: Vec<_> =
        guards.extract_if(.., |guard| wanted(&guard.pages, guard.reason)).collect();
    lifted.iter().for_each(|guard| restore(&guards, &guard.pages));
}

pub fn lift_within(bytes: &Range<u64>) {
    lift(|pages, _| overlap(pages, bytes));
}

/// Lets the program have `bytes`. Returns the reasons of the guards that were in its way, and whether
/// it writes, which shows if they had let it read.
pub fn let_through(bytes: &Range<u64>, mut writes: bool) -> (Vec<Reason>, bool) {
    let mut guards = Guards::lock();
    writes |= !guards.iter().any(|guard| guard.denies_reads && overlap(&guard.pages, bytes));
    let is_in_way =
        |guard: &mut Guard| overlap(&guard.pages, bytes) && (writes || guard.denies_reads);
    let lifted: Vec<_> = guards.extract_if(.., is_in_way).collect();
    lifted.iter().for_each(|guard| restore(&guards, &guard.pages));
    (lifted.iter().map(|guard| guard.reason).collect(), writes)
}

/// Whether a guard keeps the CPU from `bytes`.
pub fn denies(bytes: &Range<u64>, writes: bool) -> bool {
    !IS_LOCKING.get()
        && Guards::lock()
            .iter()
            .any(|guard| overlap(&guard.pages, bytes) && (writes || guard.denies_reads))
}

/// Lets the driver, or a graph's host function, have `bytes` until the next [`close_again`]. Returns
/// whether a guard was in its way.
pub fn open(bytes: &Range<u64>) -> bool {
    let (mut guards, mut opened) = (Guards::lock(), Vec::new());
    for guard in guards.iter_mut().filter(|guard| !guard.is_open && overlap(&guard.pages, bytes)) {
        guard.is_open = true;
        opened.push(guard.pages.clone());
        IS_ANY_OPEN.store(true, Relaxed);
    }
    opened.iter().for_each(|pages| restore(&guards, pages));
    !opened.is_empty()
}

#[inline]
pub fn is_any_open() -> bool {
    IS_ANY_OPEN.load(Relaxed)
}

pub fn close_again() {
    let mut guards = Guards::lock();
    IS_ANY_OPEN.store(false, Relaxed);
    for at in 0..guards.len() {
        if std::mem::take(&mut guards[at].is_open) {
            tighten(&guards, &guards[at].pages);
        }
    }
}

/// The child of a fork does nothing more on the GPU, so it gets all of its pages back.
pub mod fork {
    use super::*;

    thread_local! {
        static HELD: Cell<Option<ManuallyDrop<Guards>>> = const { Cell::new(None) };
    }

    pub extern "C" fn before() {
        HELD.set(Some(ManuallyDrop::new(Guards::lock())));
    }

    pub extern "C" fn in_parent() {
        drop(HELD.take().map(ManuallyDrop::into_inner));
    }

    pub fn in_child() {
        let guards = HELD.take().map(ManuallyDrop::into_inner);
        guards.iter().flat_map(|guards| guards.iter()).for_each(|guard| restore(&[], &guard.pages));
    }
}

fn overlap(one: &Range<u64>, other: &Range<u64>) -> bool {
    one.start < other.end && other.start < one.end
}

/// Gives `pages` all the rights that `guards` leave them.
fn restore(guards: &[Guard], pages: &Range<u64>) {
    CHANGES.fetch_add(1, Relaxed);
    protect(pages.clone(), libc::PROT_READ | libc::PROT_WRITE);
    tighten(guards, pages);
}

/// Takes from `pages` the rights that `guards` deny.
fn tighten(guards: &[Guard], pages: &Range<u64>) {
    for (denies_reads, rights) in [(false, libc::PROT_READ), (true, libc::PROT_NONE)] {
        let closed =
            guards.iter().filter(|guard| !guard.is_open && guard.denies_reads == denies_reads);
        for guard in closed.filter(|guard| overlap(&guard.pages, pages)) {
            protect(guard.pages.start.max(pages.start)..guard.pages.end.min(pages.end), rights);
        }
    }
}

fn protect(pages: Range<u64>, rights: i32) {
    // SAFETY: the pages are the program's, and hold nothing of ours. Its accesses to them are
    // handled. If this fails, an access goes unseen.
    unsafe { libc::mprotect(pages.start as *mut _, (pages.end - pages.start) as usize, rights) };
}
