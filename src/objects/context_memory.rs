//! A context's pools and staging, as the user sees and steers them.

use super::context::Context;
use crate::base::call::Call;
use crate::base::error::Result;
use crate::base::thread;
use crate::driver::memory_kind::MemoryKind;
use crate::memory::pool::PoolStats;
use crate::memory::recovery;
use crate::memory::staging::StagingStats;

impl Context {
    /// The state of the pool for `kind`.
    pub fn pool_stats(&self, kind: MemoryKind) -> Result<PoolStats> {
        Call::new("read the pool's statistics")
            .on(&self.core().label, |_| Ok(self.pools().of(kind)?.stats()))
    }

    /// Sets how many released bytes the pool for `kind` keeps: by default a sixteenth of the
    /// device's memory, and at most 1 GiB. Does not block. Unless the pool is
    /// [stream-ordered](PoolStats::stream_ordered), the excess waits for a quiet device.
    pub fn set_pool_cap(&self, kind: MemoryKind, bytes: usize) -> Result<()> {
        Call::new("set the pool's cap")
            .on(&self.core().label, |_| self.pools().of(kind).map(|pool| pool.set_cap(bytes)))
    }

    /// How much staging memory the context holds, and what it has moved.
    pub fn staging_stats(&self) -> Result<StagingStats> {
        Call::new("read the staging statistics")
            .on(&self.core().label, |_| Ok(self.staging().stats()))
    }

    /// Sets the most pinned memory that staging holds: from 16 MiB to 4 GiB, in steps of 8 MiB,
    /// rounded down. The default is 64 MiB. Does not block.
    pub fn set_staging_limit(&self, bytes: usize) -> Result<()> {
        Call::new("set the staging limit")
            .on(&self.core().label, |_| self.staging().set_limit(bytes))
    }

    /// Gives all cached and staging memory back to the driver, and makes the frees that were put
    /// off. Memory that was released in flight stays pending.
    ///
    /// Blocks until running kernels end, and the driver holds up other threads' launches meanwhile.
    pub fn trim(&self) -> Result<()> {
        Call::new("trim the pools").on(&self.core().label, |_| {
            thread::refuse_waiting_in_callback()?;
            self.core().check_alive()?;
            recovery::trim(self.core());
            Ok(())
        })
    }
}
