//! The state that an operation works on.

use curail_ptx::Shape;

use super::spin::Spin;
use super::touched::Touched;
use crate::device::{Device, Region};
use crate::fault::{Fault, FaultKind};
use crate::texture::Texture;

pub const WARP: usize = 32;

/// A register, with a value for each thread of a warp.
///
/// The bits above a value's type are unspecified, so an operation for which they matter clears or extends
/// them first. A predicate is the lowest bit.
pub type Lanes = [u64; WARP];

/// The lanes whose bits are set.
pub fn lanes(mut mask: u32) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then(|| mask.trailing_zeros() as usize % WARP)?;
        mask &= mask - 1;
        Some(lane)
    })
}

/// The lanes in which a predicate holds.
pub fn mask_of(predicate: &Lanes) -> u32 {
    predicate.iter().rev().fold(0, |mask, &value| mask << 1 | value as u32 & 1)
}

/// Where an operation gets an operand.
#[derive(Clone, Copy)]
pub enum Source {
    Register(usize),
    Constant(usize),
    /// The address of one of the module's variables, which differs between contexts.
    Variable(usize),
}

/// What a kernel is launched with.
pub struct Launch {
    /// The grid and the block.
    pub shape: Shape,
    /// The number of blocks of a cluster in x, y and z.
    pub cluster: [u32; 3],
    /// The size of the dynamic shared memory.
    pub shared_bytes: u32,
    /// The block of all the arguments.
    pub arguments: Vec<u128>,
    /// The address of each of [`Program::variables`](crate::Program::variables).
    pub variables: Vec<u64>,
    /// For a cooperative launch, the address of eight zeroed bytes in which its blocks meet. Otherwise zero.
    pub workspace: u64,
    /// The device's number of multiprocessors.
    pub multiprocessors: u32,
    /// How many blocks the device holds at once.
    pub resident_blocks: u32,
    /// Chooses the order of the warps, and the lengths of the slices.
    pub seed: u64,
    /// Whether to record the bytes that it touches.
    pub is_recorded: bool,
}

/// What all warps share while a grid runs for a slice.
pub struct Slice<'a> {
    pub launch: &'a Launch,
    pub constants: &'a [Lanes],
    pub variables: &'a [Lanes],
    pub shared_arrays: &'a [SharedArray],
    pub device: &'a mut dyn Device,
    pub touched: &'a mut Touched,
    pub random: &'a mut fastrand::Rng,
    /// What the device has answered in this slice.
    pub regions: Vec<Region>,
    pub texture: Option<(u64, Texture)>,
    /// How many more operations may run.
    pub fuel: i64,
    pub has_polled: bool,
    /// Whether any warp has done more than wait.
    pub has_progressed: bool,
}

pub struct SharedArray {
    pub name: String,
    /// Zero for the dynamic shared memory.
    pub size: usize,
}

impl SharedArray {
    /// The name of what a GPU sets aside in every block, for the use of NVIDIA's headers.
    pub const RESERVED: &str = "(reserved)";

    pub fn declared_size(&self) -> usize {
        if self.name == Self::RESERVED { 0 } else { self.size }
    }
}

#[derive(Clone, Default)]
pub struct BlockState {
    pub index: [u32; 3],
    /// The memory of each shared array, which is empty until the block first uses it.
    pub shared: Vec<Vec<u128>>,
}

/// The blocks that run together. In a launch without clusters, that is one.
#[derive(Default)]
pub struct ClusterState {
    pub blocks: Vec<BlockState>,
    /// How often each thread of each warp has arrived at the cluster's barrier. One that has exited has the most.
    pub arrivals: Vec<[u32; WARP]>,
}

/// What `cp.async` has read, and has not yet written.
pub struct PendingCopy {
    pub lane: usize,
    /// How many groups its thread has committed since.
    pub age: u64,
    pub target: u64,
    pub bytes: [u8; 16],
    pub size: usize,
}

/// What the threads bring to a shuffle or a vote.
#[derive(Default)]
pub struct Mailbox {
    pub values: Lanes,
    /// For each lane, the lanes that take part with it.
    pub members: [u32; WARP],
}

#[derive(Default)]
pub struct WarpState {
    /// Its block's place in the cluster, and its own among all the cluster's warps.
    pub rank: usize,
    pub number: usize,
    /// Its place in its block, and its threads' indices in x, y and z.
    pub index: usize,
    pub thread_indices: [Lanes; 3],
    /// The lanes that have not exited.
    pub alive: u32,
    /// A stack with the registers of each function that has been called.
    pub registers: Vec<Lanes>,
    pub local: [Vec<u128>; WARP],
    pub mailbox: Mailbox,
    pub copies: Vec<PendingCopy>,
    pub spin: Spin,
}

/// Where a call of a function has its registers, and its bytes of local memory.
#[derive(Clone, Copy, Default)]
pub struct Frame {
    pub registers: usize,
    pub registers_end: usize,
    pub local: usize,
    pub local_end: usize,
}

/// The threads of a warp that run an operation together.
pub struct Threads<'a, 'b> {
    pub slice: &'a mut Slice<'b>,
    pub cluster: &'a mut ClusterState,
    pub warp: &'a mut WarpState,
    pub frame: Frame,
    pub mask: u32,
    pub operation: usize,
}

impl Threads<'_, '_> {
    #[inline]
    pub fn read(&self, source: Source) -> &Lanes {
        match source {
            Source::Register(index) => &self.warp.registers[self.frame.registers + index],
            Source::Constant(index) => &self.slice.constants[index],
            Source::Variable(index) => &self.slice.variables[index],
        }
    }

    /// Other threads may use the same register's other lanes in another function.
    #[inline]
    pub fn register(&mut self, index: usize) -> &mut Lanes {
        &mut self.warp.registers[self.frame.registers + index]
    }

    #[inline]
    pub fn write(&mut self, target: usize, values: &Lanes) {
        match self.mask {
            u32::MAX => *self.register(target) = *values,
            mask => {
                let register = self.register(target);
                lanes(mask).for_each(|lane| register[lane] = values[lane]);
            }
        }
    }

    pub fn block_index(&self) -> [u32; 3] {
        self.cluster.blocks[self.warp.rank].index
    }

    pub fn first_lane(&self) -> usize {
        self.mask.trailing_zeros() as usize % WARP
    }

    /// An operand that all the threads agree on.
    pub fn uniform(&self, source: Source) -> u64 {
        self.read(source)[self.first_lane()]
    }

    #[cold]
    pub fn fault(&self, lane: usize, kind: FaultKind, what: impl Into<String>) -> Box<Fault> {
        let thread = self.warp.thread_indices.map(|indices| indices[lane] as u32);
        Box::new(Fault {
            kind,
            what: what.into(),
            thread,
            block: self.block_index(),
            operation: self.operation,
        })
    }
}
