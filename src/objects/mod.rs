//! The handles that a program holds, and what they own. Nothing here queues work.

pub(crate) mod address_index;
pub(crate) mod alias;
pub(crate) mod allocation;
pub(crate) mod array;
pub(crate) mod borrow;
pub(crate) mod buffer;
pub(crate) mod busy;
pub(crate) mod completion;
pub(crate) mod context;
pub(crate) mod context_memory;
pub(crate) mod copy_kernels;
pub(crate) mod event;
pub(crate) mod format;
pub(crate) mod give_back;
mod image;
pub(crate) mod kernel;
pub(crate) mod module;
mod peers;
pub(crate) mod recording;
mod registry;
pub(crate) mod residence;
pub(crate) mod stream;
pub(crate) mod stream_state;
pub(crate) mod texture;
pub(crate) mod texture_options;
pub(crate) mod usage;
mod variable;
