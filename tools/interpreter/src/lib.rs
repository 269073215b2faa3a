//! Executes PTX on the CPU, for the simulator.
//!
//! [`Code`] is the files of a module, linked. A [`Program`] is one of its kernels, compiled to a list of
//! operations that each work on the 32 threads of a warp. A [`Grid`] is one launch of a program. It runs
//! in slices, between which the simulator can run other work. Whatever lies outside the kernel, such as
//! global memory, it asks a [`Device`] for.

mod compile;
mod device;
mod fault;
mod float;
mod link;
mod run;
mod texture;

pub use device::{Access, Device, Region};
pub use fault::{Fault, FaultKind};
pub use link::{Code, Item};
pub use run::grid::{Grid, Status};
pub use run::program::{Program, Site};
pub use run::threads::Launch;
pub use run::touched::Touch;
pub use texture::{AddressMode, Channel, Texture};
