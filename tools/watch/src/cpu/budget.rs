//! Limits how much the watching of the CPU may slow the program.
//!
//! A change of a page's protection stops all of the process's threads for a moment. A program whose
//! threads do little but short round trips would spend most of its time on those changes. The budget
//! counts in such changes.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use crate::site::Site;

/// Any run may make this many changes, and more for each millisecond that it has lasted.
const AT_FIRST: u64 = 20_000;
const PER_MILLISECOND: u64 = 5;
/// Beyond the budget, each line of the program is still watched this many times, and then ever less
/// often.
const FIRST_USES: u64 = 16;

/// Takes `cost` from the budget, if it has that much.
fn spend(cost: usize) -> bool {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    static SPENT: AtomicU64 = AtomicU64::new(0);
    let budget = AT_FIRST + PER_MILLISECOND * START.elapsed().as_millis() as u64;
    let spend = |spent| Some(spent + cost as u64).filter(|&total| total <= budget);
    SPENT.fetch_update(Relaxed, Relaxed, spend).is_ok()
}

/// Whether to watch the memory of work that was queued at `site`.
pub fn allows(site: &Site, cost: usize) -> bool {
    spend(cost) || {
        let uses = site.uses_over_budget.fetch_add(1, Relaxed);
        uses < FIRST_USES || uses.is_power_of_two()
    }
}
