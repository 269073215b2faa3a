//! The raw layer's declarations, against two independent sources.

#[path = "sys/bindings.rs"]
mod bindings;
mod common;
#[path = "sys/header.rs"]
mod header;
