//! Objects by handle.

use std::ops::{Index, IndexMut};

/// What the caller sees as a pointer. It is never dereferenced, so any value is safe.
pub type Handle = usize;

const SPACING: usize = 64;

/// Each `KIND` has a range of handles to itself. The handle freed last is given out first, as an
/// allocator would.
pub struct Table<T, const KIND: usize> {
    slots: Vec<Option<T>>,
    free: Vec<usize>,
}

impl<T, const KIND: usize> Default for Table<T, KIND> {
    fn default() -> Self {
        Self { slots: Vec::new(), free: Vec::new() }
    }
}

impl<T, const KIND: usize> Table<T, KIND> {
    const BASE: usize = KIND << 36;

    fn slot(handle: Handle) -> Option<usize> {
        handle.checked_sub(Self::BASE).filter(|at| at % SPACING == 0).map(|at| at / SPACING)
    }

    pub fn insert(&mut self, value: T) -> Handle {
        let slot = self.free.pop().unwrap_or_else(|| {
            self.slots.push(None);
            self.slots.len() - 1
        });
        self.slots[slot] = Some(value);
        Self::BASE + slot * SPACING
    }

    pub fn remove(&mut self, handle: Handle) -> Option<T> {
        let slot = Self::slot(handle)?;
        let value = self.slots.get_mut(slot)?.take()?;
        self.free.push(slot);
        Some(value)
    }

    pub fn get(&self, handle: Handle) -> Option<&T> {
        self.slots.get(Self::slot(handle)?)?.as_ref()
    }

    pub fn get_mut(&mut self, handle: Handle) -> Option<&mut T> {
        self.slots.get_mut(Self::slot(handle)?)?.as_mut()
    }

    pub fn iter(&self) -> impl Iterator<Item = (Handle, &T)> {
        let slots = self.slots.iter().enumerate();
        slots.filter_map(|(slot, value)| Some((Self::BASE + slot * SPACING, value.as_ref()?)))
    }

    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.slots.iter().flatten()
    }

    pub fn find_all(&self, wanted: impl Fn(&T) -> bool) -> Vec<Handle> {
        self.iter().filter(|(_, value)| wanted(value)).map(|(handle, _)| handle).collect()
    }

    pub fn remove_all(&mut self, unwanted: impl Fn(&T) -> bool) {
        for handle in self.find_all(unwanted) {
            self.remove(handle);
        }
    }
}

impl<T, const KIND: usize> Index<Handle> for Table<T, KIND> {
    type Output = T;

    fn index(&self, handle: Handle) -> &T {
        self.get(handle).expect("the handle was checked")
    }
}

impl<T, const KIND: usize> IndexMut<Handle> for Table<T, KIND> {
    fn index_mut(&mut self, handle: Handle) -> &mut T {
        self.get_mut(handle).expect("the handle was checked")
    }
}
