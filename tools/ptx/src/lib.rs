//! Device code: the containers that it comes in, its one parser, and what is derived from the parser's tree.
//!
//! | Module | Job |
//! |---|---|
//! | [`image`] | Finds the PTX in what a program gives the driver: text, a fatbin, or the runtime API's wrapper |
//! | [`tree`] | A parsed module. The simulator's interpreter compiles its programs from this |
//! | [`link`] | Which function or variable a name means, in a module of several files |
//! | [`footprint`] | The bytes that a launch touches and the time that it waits, without running it |
//! | [`cubin`] | What machine code shows of a kernel's constants, atomic operations and tensor maps |

pub mod cubin;
pub mod footprint;
pub mod image;
pub mod link;
mod parse;
pub mod tree;

/// Why some PTX cannot be read or run.
#[derive(Clone, Debug)]
pub struct Error {
    /// The line of the PTX, counting from 1.
    pub line: u32,
    /// A phrase.
    pub what: String,
}

/// The shape of a launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shape {
    /// The number of blocks in x, y and z.
    pub grid: [u32; 3],
    /// The number of threads of a block in x, y and z.
    pub block: [u32; 3],
}
