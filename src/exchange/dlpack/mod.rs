//! Tensors to and from PyTorch, CuPy, JAX and other libraries, through [DLPack].
//!
//! [`Stream::import_tensor`](crate::Stream::import_tensor) makes a buffer over another library's tensor, and
//! [`Stream::export_tensor`](crate::Stream::export_tensor) makes a tensor over a buffer. Neither copies.
//!
//! The `DL` types have the same layout as those in `dlpack.h`, so you can cast a pointer to or from the
//! types of any other DLPack binding.
//!
//! [DLPack]: https://dmlc.github.io/dlpack/latest/

mod abi;
mod export;
mod import;
mod layout;
mod loan;
mod worker;

pub use abi::*;
pub use layout::TensorLayout;
