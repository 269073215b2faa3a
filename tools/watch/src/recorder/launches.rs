//! The launches that are being recorded: their numbers, and the pages that have come for them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rustc_hash::FxHashMap;

use super::budget::Reservation;
use super::collection::Numbers;
use super::pages::{self, KERNEL_NUMBERS, Page};
use super::patching::{self, Grid};
use super::ring::Message;
use crate::model::recording::Recording;

/// How many launches are being recorded, in all contexts.
static IN_FLIGHT: AtomicUsize = AtomicUsize::new(0);

/// No driver queues this many launches, so more would mean that the GPU has stopped sending.
const MOST_IN_FLIGHT: usize = 1 << 16;
/// A launch with more pages that are only partly set is left to the background thread.
const QUICKLY_READ: usize = 32;

/// Those of one context whose pages have not all come.
#[derive(Default)]
pub struct Launches {
    /// By the first of their numbers.
    in_flight: BTreeMap<u32, Launch>,
    next_number: u32,
}

pub struct Launch {
    numbers: Numbers,
    recording: Arc<Recording>,
    reservation: Option<Reservation>,
    grids: Vec<Grid>,
    /// The pages that have come, by the kernel's number.
    pages: FxHashMap<u32, Vec<Page>>,
    /// The numbers of the kernels for whose accesses the table had no room.
    lost: Vec<u32>,
}

#[inline]
pub fn is_any_in_flight() -> bool {
    IN_FLIGHT.load(Relaxed) > 0
}

impl Launches {
    /// Gives a launch of this many kernels numbers that no other in flight has.
    pub fn add(
        &mut self,
        count: usize,
        recording: &Arc<Recording>,
        reservation: Reservation,
    ) -> Option<Numbers> {
        let count = u32::try_from(count.next_power_of_two())
            .ok()
            .filter(|_| self.in_flight.len() < MOST_IN_FLIGHT)?;
        // A kernel that runs for long keeps its number while all others are used again.
        let numbers = (0..=self.in_flight.len()).find_map(|_| {
            let first = self.next_number.next_multiple_of(count) % KERNEL_NUMBERS;
            let last_before = self.in_flight.range(..first + count).next_back();
            let taken_until = last_before.map_or(0, |(_, launch)| launch.numbers.end);
            self.next_number = taken_until.max(first + count);
            (taken_until <= first && count <= KERNEL_NUMBERS).then_some(first..first + count)
        })?;
        IN_FLIGHT.fetch_add(1, Relaxed);
        let (grids, pages, lost) = Default::default();
        let (recording, reservation) = (recording.clone(), Some(reservation));
        let launch =
            Launch { numbers: numbers.clone(), recording, reservation, grids, pages, lost };
        self.in_flight.insert(numbers.start, launch);
        Some(numbers)
    }

    /// Notes the kernels of the launch whose numbers begin with `first`.
    pub fn set_grids(&mut self, first: u32, grids: Vec<Grid>) {
        self.in_flight.entry(first).and_modify(|launch| launch.grids = grids);
    }

    /// Forgets a launch that the driver has refused.
    pub fn remove(&mut self, first: u32) {
        self.in_flight.remove(&first);
    }

    /// Leaves launches to the fast check. Their pages stay in the table, so their numbers stay taken.
    pub fn give_up(&mut self, numbers: Numbers) {
        for (_, launch) in self.in_flight.range_mut(numbers) {
            launch.recording.close();
            launch.reservation = None;
        }
    }

    /// Whether pages are still expected of the launch whose numbers begin with `first`.
    pub fn is_to_come(&self, first: u32) -> bool {
        self.in_flight.get(&first).is_some_and(|launch| !launch.recording.is_over())
    }

    /// Takes a message about the kernel with this `number`. Returns the launches whose pages have now all come.
    pub fn take(&mut self, number: u32, message: Message) -> Vec<Launch> {
        let launch = self.in_flight.range_mut(..=number).next_back().map(|(_, launch)| launch);
        match (message, launch) {
            (Message::Page(page), Some(it)) => it.pages.entry(number).or_default().push(page),
            (Message::Lost, Some(it)) => it.lost.push(number),
            (Message::End { count }, _) => {
                let firsts = self.in_flight.range(number..number + count).map(|(&first, _)| first);
                let firsts = Vec::from_iter(firsts);
                return firsts.iter().filter_map(|first| self.in_flight.remove(first)).collect();
            }
            (_, None) => {}
        }
        Vec::new()
    }
}

impl Launch {
    /// Whether a thread of the program's can complete it without being held up.
    pub fn is_quickly_read(&self) -> bool {
        self.pages.values().flatten().filter(|page| page.has_gaps()).nth(QUICKLY_READ).is_none()
    }

    pub fn complete(mut self) {
        let (first, count) = (self.numbers.start, self.numbers.len() as u32);
        let number = |grid: &Grid| first + grid.id as u32 % count;
        // A graph that is uploaded as it is launched names each node twice.
        self.grids.sort_by_key(|grid| (number(grid), grid.id));
        self.grids.dedup_by_key(|grid| grid.id);
        // Pages under other numbers are from kernels that were launched by these, and it is not known by which.
        if self.pages.keys().any(|page| self.grids.binary_search_by_key(page, number).is_err()) {
            return;
        }
        let ignored = patching::drivers_memory();
        // The accesses of kernels that share a number cannot be told apart.
        for grids in self.grids.chunk_by(|one, other| number(one) == number(other)) {
            if let [grid @ Grid { is_recorded: true, .. }] = grids
                && !self.lost.contains(&number(grid))
            {
                let pages = self.pages.remove(&number(grid)).unwrap_or_default();
                let accesses = pages::accesses(pages, grid.uses_atomic_results, &ignored);
                self.recording.add_kernel(grid.node, accesses);
            }
        }
    }
}

impl Drop for Launch {
    fn drop(&mut self) {
        self.recording.close();
        IN_FLIGHT.fetch_sub(1, Relaxed);
    }
}
