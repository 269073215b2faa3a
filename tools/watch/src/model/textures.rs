//! CUDA arrays, and the memory that texture and surface objects are made over.

use std::sync::Arc;

use curail_order::Access;
use rustc_hash::FxHashMap;

use super::memory::{Allocation, Allocations, Evidence, PitchedBytes, Touch, Touches};

pub struct Array {
    /// Its bytes begin at zero, and it is not among the allocations that have an address.
    pub allocation: Arc<Allocation>,
    pub row_bytes: usize,
    pub rows: usize,
}

/// What a texture or a surface object is made over.
#[derive(Clone, Copy)]
pub enum Backing {
    Memory(PitchedBytes),
    /// The array's handle.
    Array(usize),
}

/// An object's handle, and whether it is a surface. A texture and a surface may have the same handle.
pub type ObjectKey = (u64, bool);

#[derive(Default)]
pub struct Textures {
    pub arrays: FxHashMap<usize, Array>,
    pub objects: FxHashMap<ObjectKey, Backing>,
}

impl Textures {
    /// These bytes of an array, if the array is known.
    pub fn touch_array(&self, handle: usize, rows: PitchedBytes, access: Access) -> Option<Touch> {
        let allocation = self.arrays.get(&handle)?.allocation.clone();
        let claim = allocation.claim_rows(rows, access)?;
        Some(Touch { allocation, buffer: None, claim, evidence: Evidence::Exact, is_atomic: false })
    }

    /// All that an object is made over, if the object is known.
    pub fn touch_object(&self, key: ObjectKey, access: Access, memory: &Allocations) -> Touches {
        let mut touches = Touches::new();
        match self.objects.get(&key) {
            Some(&Backing::Memory(rows)) => memory.touch(&mut touches, rows, access),
            Some(&Backing::Array(handle)) => {
                touches.extend(self.touch_array(handle, PitchedBytes::line(0, usize::MAX), access));
            }
            None => {}
        }
        touches
    }
}
