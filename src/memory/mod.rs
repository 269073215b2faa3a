//! Memory before it is a buffer: the driver's allocations, the pools, and staging.

pub(crate) mod cache;
pub(crate) mod exportable;
pub(crate) mod managed;
pub(crate) mod place;
pub(crate) mod pool;
pub(crate) mod recovery;
pub(crate) mod registration;
pub(crate) mod slab;
pub(crate) mod staging;
pub(crate) mod unpooled;
