//! Runs the blocks of a launch, a slice at a time.
//!
//! Blocks start in the order of their indices, as on a GPU. One usually ends before the next starts. While
//! those that have started wait, more start, up to as many as the device holds.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use super::cluster::{Cluster, Pause, index_at};
use super::program::Program;
use super::threads::{Lanes, Launch, Slice, WARP};
use super::touched::{Touch, Touched};
use crate::device::Device;
use crate::fault::{Fault, Result};

/// How many warp instructions a slice may have. That is up to about a millisecond.
const SLICE: Range<i64> = 4_000..32_000;

/// How a slice has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// Every thread has exited.
    Done,
    /// The grid has more to do.
    Preempted,
    /// Every thread waits, for a clock or for a write from outside the grid.
    Waiting,
}

/// A launch that has begun.
pub struct Grid {
    program: Arc<Program>,
    launch: Launch,
    variables: Vec<Lanes>,
    random: fastrand::Rng,
    touched: Touched,
    clusters: Clusters,
    /// How many warp instructions it has executed.
    pub instructions: u64,
}

#[derive(Default)]
struct Clusters {
    /// How many have started.
    started: u64,
    resident: VecDeque<Box<Cluster>>,
    spare: Option<Box<Cluster>>,
}

impl Grid {
    /// The shape must be one that a device takes.
    pub fn new(program: Arc<Program>, launch: Launch) -> Self {
        let variables = launch.variables.iter().map(|&address| [address; WARP]).collect();
        let random = fastrand::Rng::with_seed(launch.seed);
        Self {
            program,
            launch,
            variables,
            random,
            touched: Touched::default(),
            clusters: Clusters::default(),
            instructions: 0,
        }
    }

    /// Runs one slice.
    pub fn run(&mut self, device: &mut dyn Device) -> std::result::Result<Status, Box<Fault>> {
        let (program, fuel) = (&*self.program, self.random.i64(SLICE));
        let slice = &mut Slice {
            launch: &self.launch,
            constants: &program.constants,
            variables: &self.variables,
            shared_arrays: &program.shared_arrays,
            device,
            touched: &mut self.touched,
            random: &mut self.random,
            regions: Vec::new(),
            texture: None,
            fuel,
            has_polled: false,
            has_progressed: false,
        };
        let status = self.clusters.run(program, slice);
        self.instructions += (fuel - slice.fuel) as u64;
        status
    }

    /// Gives all the global memory that it has touched, if the launch [is recorded](Launch::is_recorded).
    pub fn for_each_touch(&self, visit: impl FnMut(Touch)) {
        self.touched.for_each(visit);
    }
}

impl Clusters {
    fn run(&mut self, program: &Program, slice: &mut Slice) -> Result<Status> {
        let (mut unchanged, mut has_finished_one) = (0, false);
        loop {
            if self.resident.is_empty() {
                self.start_another(program, slice)?;
            }
            let Some(mut cluster) = self.resident.pop_front() else { return Ok(Status::Done) };
            let pause = cluster.run(program, slice)?;
            unchanged = if std::mem::take(&mut slice.has_progressed) { 0 } else { unchanged + 1 };
            if pause == Pause::Done {
                (self.spare, has_finished_one) = (Some(cluster), true);
                continue;
            }
            self.resident.push_back(cluster);
            // A cluster that polls for a whole slice may be waiting in a loop that was not recognised.
            let may_wait = pause == Pause::Waiting || slice.has_polled && !has_finished_one;
            let has_started_one = may_wait && self.start_another(program, slice)?;
            if pause == Pause::OutOfFuel {
                return Ok(Status::Preempted);
            } else if !has_started_one && unchanged >= self.resident.len() {
                return Ok(Status::Waiting);
            }
        }
    }

    fn start_another(&mut self, program: &Program, slice: &mut Slice) -> Result<bool> {
        let Launch { shape, cluster: size, resident_blocks, .. } = *slice.launch;
        let counts = [0, 1, 2].map(|axis| shape.grid[axis] / size[axis]);
        let room = (resident_blocks / size.iter().product::<u32>()).max(1) as usize;
        if self.started == counts.map(u64::from).iter().product() || self.resident.len() >= room {
            return Ok(false);
        }
        let mut cluster = self.spare.take().unwrap_or_else(|| Cluster::new(slice).into());
        cluster.start(index_at(self.started, counts), program, slice)?;
        self.resident.push_front(cluster);
        self.started += 1;
        Ok(true)
    }
}
