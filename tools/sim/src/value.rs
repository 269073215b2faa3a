//! Stream memory operations: a stream writes a word, or waits until one has a value.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use curail_sys::*;

use crate::entry::*;
use crate::queue::{self, Work};
use crate::state::{Guard, Sim};
use crate::table::Handle;

#[derive(Clone, Copy)]
pub struct Value {
    address: usize,
    value: u32,
    /// How a wait compares. A write has none.
    comparison: Option<u32>,
}

impl Value {
    /// Memory that has been freed meanwhile holds nobody up.
    fn word(self, sim: &Sim) -> Option<&AtomicU32> {
        // SAFETY: the word is aligned, and lies in a live allocation.
        sim.memory
            .find(self.address)
            .map(|_| unsafe { AtomicU32::from_ptr(self.address as *mut u32) })
    }

    pub fn is_ready(self, sim: &Sim) -> bool {
        let Some((comparison, word)) = self.comparison.zip(self.word(sim)) else { return true };
        match (comparison, word.load(SeqCst)) {
            (CU_STREAM_WAIT_VALUE_GEQ, now) => now.wrapping_sub(self.value) as i32 >= 0,
            (CU_STREAM_WAIT_VALUE_EQ, now) => now == self.value,
            (CU_STREAM_WAIT_VALUE_AND, now) => now & self.value != 0,
            (_, now) => !(now | self.value) != 0,
        }
    }

    pub fn run(self, sim: &Sim) {
        self.word(sim)
            .filter(|_| self.comparison.is_none())
            .inspect(|word| word.store(self.value, SeqCst));
    }
}

fn submit(
    sim: &mut Guard,
    stream: Handle,
    address: usize,
    value: u32,
    comparison: Option<u32>,
) -> Result {
    let (stream, address) = (sim.stream_for_work(stream)?, sim.unaliased(address));
    valid(
        address.is_multiple_of(4)
            && sim
                .memory
                .find(address)
                .is_some_and(|found| found.holds(address, 4) && found.managed.is_none()),
    )?;
    queue::submit(sim, stream, Work::Value(Value { address, value, comparison }))
}

entry_points! {
    fn cuStreamWriteValue32_v2(sim, stream: Handle, address: usize, value: u32, _flags: u32) {
        submit(sim, stream, address, value, None)
    }

    fn cuStreamWaitValue32_v2(sim, stream: Handle, address: usize, value: u32, flags: u32) {
        submit(sim, stream, address, value, Some(flags & 3))
    }
}
