//! The plain and the atomic accesses to one buffer.

use curail_order::{Access, Claim, Conflict, History, OpId, Record};

use super::MemoryAccess;

pub(super) struct BufferHistory<T> {
    plain: History<T>,
    /// The atomic reads, and the atomic writes. Both are recorded as reads, because an atomic write
    /// need not be ordered with the one before it, and so cannot stand in for that one.
    atomic: Option<Box<[History<T>; 2]>>,
    first_sweep: usize,
}

impl<T: Clone> BufferHistory<T> {
    pub(super) fn new(first_sweep: usize) -> Self {
        Self { plain: History::new(first_sweep), atomic: None, first_sweep }
    }

    pub(super) fn each_mut(&mut self) -> impl Iterator<Item = &mut History<T>> {
        let atomic = self.atomic.iter_mut().flat_map(|both| both.iter_mut());
        std::iter::once(&mut self.plain).chain(atomic)
    }

    /// Records the access and reports its conflicts. Returns how many more things there are to remember.
    pub(super) fn record(
        &mut self,
        access: &MemoryAccess,
        record: &Record<T>,
        matters: impl Fn(OpId) -> bool + Copy,
        mut found: impl FnMut(Conflict<T>),
    ) -> usize {
        let MemoryAccess { claim, is_atomic, .. } = access;
        self.atomic_conflicts(claim, *is_atomic, matters, &mut found);
        if !is_atomic {
            return self.plain.record(claim, record, matters, found);
        }
        self.plain.conflicts(claim, matters, found);
        let new = || Box::new([self.first_sweep; 2].map(History::new));
        let own =
            &mut self.atomic.get_or_insert_with(new)[usize::from(claim.access == Access::Write)];
        own.record(&Claim { access: Access::Read, ..claim.clone() }, record, matters, |_| {})
    }

    /// Reports what a plain access would conflict with.
    pub(super) fn conflicts(
        &mut self,
        claim: &Claim,
        matters: impl Fn(OpId) -> bool + Copy,
        mut found: impl FnMut(Conflict<T>),
    ) {
        self.atomic_conflicts(claim, false, matters, &mut found);
        self.plain.conflicts(claim, matters, found);
    }

    fn atomic_conflicts(
        &mut self,
        claim: &Claim,
        is_atomic: bool,
        matters: impl Fn(OpId) -> bool + Copy,
        found: &mut impl FnMut(Conflict<T>),
    ) {
        let Some([reads, writes]) = self.atomic.as_deref_mut() else { return };
        let any = Claim { access: Access::Write, ..claim.clone() };
        if claim.access == Access::Write {
            reads.conflicts(&any, matters, &mut *found);
        }
        if claim.access == Access::Read || !is_atomic {
            writes.conflicts(&any, matters, |it| found(Conflict { access: Access::Write, ..it }));
        }
    }
}
