//! Works out how long a kernel waits on purpose, by spinning on a clock or by sleeping.

use super::program::*;
use super::thread::{Thread, compute};
use crate::Shape;

/// This bounds the time that the following takes. A longer kernel's later waits are left out.
const MOST_STEPS: u32 = 200_000;
/// A loop that would spin for longer waits for something else.
const LONGEST_SPIN: u64 = 1 << 44;

#[derive(Clone)]
struct Timed<'a> {
    thread: Thread<'a>,
    next: usize,
    now: u64,
}

impl Program {
    /// The nanoseconds that the launch's first thread waits, as far as its parameters alone decide that.
    pub fn idle_time(&self, shape: Shape, parameters: &[u8]) -> u64 {
        if !self.may_idle {
            return 0;
        }
        let (positions, registers) =
            ([[0; 3], shape.block, [0; 3], shape.grid], vec![None; self.registers]);
        let arguments = Arguments { parameters, variables: &[] };
        let mut timed =
            Timed { thread: Thread { positions, arguments, registers }, next: 0, now: 0 };
        let (mut steps, mut last_reading) = (MOST_STEPS, None);
        while let Some(reading) = self.run_to_clock(&mut timed, &mut steps) {
            if last_reading.replace(reading) == Some(reading) {
                // The thread spins, so the clock goes on to the first time at which it would stop.
                let mut spins_after = |wait: u64| {
                    let mut trial = Timed { now: timed.now.saturating_add(wait), ..timed.clone() };
                    self.read_clock(&mut trial);
                    self.run_to_clock(&mut trial, &mut steps) == Some(reading)
                };
                if spins_after(LONGEST_SPIN) {
                    break;
                }
                let (mut short, mut enough) = (0, LONGEST_SPIN);
                while short < enough {
                    let wait = short.midpoint(enough);
                    if spins_after(wait) { short = wait + 1 } else { enough = wait }
                }
                timed.now = timed.now.saturating_add(enough);
            }
            self.read_clock(&mut timed);
        }
        timed.now
    }

    fn read_clock(&self, timed: &mut Timed) {
        let targets = &self.instructions[timed.next].targets;
        targets.iter().for_each(|&target| timed.thread.registers[target] = Some(timed.now));
        timed.next += 1;
    }

    /// Runs up to the next reading of the clock, and returns that instruction. `None` if the thread ends
    /// first, or if its way depends on something unknown.
    fn run_to_clock(
        &self,
        Timed { thread, next, now }: &mut Timed,
        steps: &mut u32,
    ) -> Option<usize> {
        loop {
            *steps = steps.checked_sub(1)?;
            let Instruction { guard, targets, action, .. } = self.instructions.get(*next)?;
            let (runs, mut result) = (thread.read(*guard).map(|on| on != 0), None);
            *next += 1;
            match *action {
                _ if runs == Some(false) => continue,
                Action::Jump(_) | Action::Return if runs.is_none() => return None,
                Action::Jump(target) => *next = target,
                Action::Return => return None,
                Action::ReadClock => {
                    *next -= 1;
                    return Some(*next);
                }
                Action::Sleep(time) => *now = now.saturating_add(thread.read(time)? as u32 as u64),
                Action::LoadParameter(integer, address) if runs.is_some() => {
                    thread.load_parameter(integer, address, targets);
                    continue;
                }
                Action::Compute(operator, integer, sources) if runs.is_some() => {
                    result = compute(operator, integer, sources.map(|source| thread.read(source)));
                }
                _ => {}
            }
            targets.iter().for_each(|&target| thread.registers[target] = result);
        }
    }
}
