//! A device with one allocation, for running the interpreter by itself.

use std::ops::Range;
use std::sync::Arc;

use curail_interpreter::{Device, Grid, Launch, Program, Region, Texture};
use curail_ptx::Shape;
use curail_ptx::link::Code;
use curail_ptx::tree::Module;

/// The address by which kernels know the memory.
pub const START: u64 = 1 << 32;

pub struct Memory(pub Vec<u128>);

// SAFETY: the vector is borrowed for as long as a slice runs.
unsafe impl Device for Memory {
    fn region(&mut self, _: Range<u64>) -> Result<Region, String> {
        Ok(Region {
            start: START,
            size: size_of_val(&self.0[..]) as u64,
            host: self.0.as_mut_ptr().cast(),
            is_writable: true,
        })
    }

    fn texture(&mut self, _: u64) -> Option<Texture> {
        None
    }

    fn print(&mut self, _: &[u8]) {}

    fn allocate(&mut self, _: u64) -> u64 {
        0
    }

    fn free(&mut self, _: u64) -> bool {
        false
    }
}

/// `None` if the kernel cannot be read. Each argument takes the low bytes of its number.
pub fn launch(
    ptx: &str,
    kernel: &str,
    [blocks, threads]: [u32; 2],
    arguments: &[u64],
    is_recorded: bool,
) -> Option<Grid> {
    let code = Code { files: vec![Module::parse(ptx.into()).ok()?] };
    let item = code.find(kernel)?;
    let mut block = vec![0_u128; 16];
    for (place, argument) in code.function(item)?.parameter_layout().into_iter().zip(arguments) {
        let bytes = bytemuck::cast_slice_mut::<_, u8>(&mut block).get_mut(place)?;
        bytes.iter_mut().zip(argument.to_le_bytes()).for_each(|(byte, value)| *byte = value);
    }
    let program = Arc::new(Program::compile(&code, item).ok()?);
    let launch = Launch {
        shape: Shape { grid: [blocks, 1, 1], block: [threads, 1, 1] },
        cluster: [1; 3],
        shared_bytes: 0,
        arguments: block,
        variables: vec![START; program.variables.len()],
        workspace: 0,
        multiprocessors: 1,
        resident_blocks: 8,
        seed: 0,
        is_recorded,
    };
    Some(Grid::new(program, launch))
}
