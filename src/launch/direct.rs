//! The short way for an ordinary launch.
//!
//! The driver's launch evicts our code from the CPU's first cache, so each launch pays for every
//! line of it. This way has one pass over the arguments, and no case but the usual one. At anything
//! else it gives up, having changed nothing, and the launch is made in full.

use std::cell::Cell;
use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::{ptr, slice};

use super::enqueue::enqueue;
use super::{Arg, ArgKind, LaunchConfig};
use crate::context::Core;
use crate::error::Result;
use crate::hint::{likely, usually, usually_some};
use crate::memory::Use;
use crate::mode;
use crate::module::Kernel;
use crate::order::{Claim, Claiming};
use crate::stream::{LEDGER, Locked, Stream, Turn, raw};
use crate::sys::CUdeviceptr;

pub(crate) const MOST_ARGUMENTS: usize = 32;
/// What a parameter may have where the driver does not tell.
const ANY_SIZE: usize = 0;

/// A launch, as Rust or C gives it. Its objects are read only while the ledger is locked, which
/// keeps those behind C's handles alive at no cost. After that the ledger knows of the launch, and
/// a release waits for it.
pub(crate) trait Launchable {
    fn config(&self) -> LaunchConfig;
    fn kernel<'a>(&'a self, ledger: &'a Locked) -> Option<&'a Kernel>;
    fn gather(&self, ledger: &Locked, into: &mut Gathered) -> Option<()>;
}

impl Launchable for (&Kernel, &LaunchConfig, &[Arg<'_>]) {
    #[inline(always)]
    fn config(&self) -> LaunchConfig {
        *self.1
    }

    #[inline(always)]
    fn kernel<'a>(&'a self, _: &'a Locked) -> Option<&'a Kernel> {
        Some(self.0)
    }

    #[inline(always)]
    fn gather(&self, _: &Locked, into: &mut Gathered) -> Option<()> {
        for Arg(kind) in self.2 {
            match *kind {
                ArgKind::Pointer(declared, _) => into.pointer(declared)?,
                ArgKind::Indirect(declared) => into.indirect(declared)?,
                ArgKind::Value(bytes) => into.value(bytes.as_ptr().cast(), bytes.len())?,
            }
        }
        Some(())
    }
}

/// The arguments so far. Each method gives `None` if its argument is not ordinary.
pub(crate) struct Gathered<'a> {
    core: &'a Core,
    claims: &'a mut [MaybeUninit<Claim>; MOST_ARGUMENTS],
    claimed: usize,
    /// One for each of `sizes`.
    parameters: &'a mut [MaybeUninit<*const c_void>],
    sizes: &'a [usize],
    passed: usize,
    /// One for each claim, for a parameter to point to.
    addresses: &'a [Cell<MaybeUninit<CUdeviceptr>>; MOST_ARGUMENTS],
}

impl Gathered<'_> {
    #[inline(always)]
    pub(crate) fn pointer(&mut self, declared: Use) -> Option<()> {
        let address = declared.allocation.place.address + declared.offset as u64;
        self.indirect(declared)?;
        let place = &self.addresses[self.claimed - 1];
        place.set(MaybeUninit::new(address));
        self.value(place.as_ptr().cast(), size_of_val(&address))
    }

    #[inline(always)]
    pub(crate) fn indirect(&mut self, declared: Use) -> Option<()> {
        usually(declared.allocation.is_plain_in(self.core))?;
        usually(self.claimed < MOST_ARGUMENTS)?;
        self.claims[self.claimed].write(declared.claim());
        self.claimed += 1;
        Some(())
    }

    /// The bytes must live as long as the [`Launchable`].
    #[inline(always)]
    pub(crate) fn value(&mut self, bytes: *const c_void, size: usize) -> Option<()> {
        let expected = *usually_some(self.sizes.get(self.passed))?;
        usually(likely(expected == size) || expected == ANY_SIZE)?;
        self.parameters[self.passed].write(bytes);
        self.passed += 1;
        Some(())
    }
}

impl Stream {
    /// `None` if nothing has been done. An error names neither the operation nor the kernel.
    ///
    /// # Safety
    /// As for [`launch`](Self::launch).
    #[inline(always)]
    pub(crate) unsafe fn launch_directly(&self, launch: impl Launchable) -> Option<Result<()>> {
        usually(mode::is_ordinary())?;
        usually(self.lane.is_for_this_thread())?;
        let (core, stream): (&Core, _) = (self.core(), self.queue().handle.0);
        let _current = usually_some(core.enter_to_queue().ok())?;
        let mut turn = self.lane.turn.lock();
        usually(turn.capture.is_none())?;
        usually(!self.lane.is_exposed() || takes_work_as_it_is(self, &turn))?;

        let ledger = LEDGER.lock();
        let Kernel(kernel) = launch.kernel(&ledger)?;
        usually(ptr::eq(&**kernel.context.core(), core))?;
        let sizes = kernel.parameters.as_deref().unwrap_or(&[ANY_SIZE; MOST_ARGUMENTS]);
        let mut parameters = [MaybeUninit::uninit(); MOST_ARGUMENTS];
        let mut gathered = Gathered {
            core,
            claims: &mut [const { MaybeUninit::uninit() }; MOST_ARGUMENTS],
            claimed: 0,
            parameters: usually_some(parameters.get_mut(..sizes.len()))?,
            sizes,
            passed: 0,
            addresses: &[const { Cell::new(MaybeUninit::uninit()) }; MOST_ARGUMENTS],
        };
        launch.gather(&ledger, &mut gathered)?;
        usually(likely(gathered.passed == sizes.len()) || kernel.parameters.is_none())?;

        let (function, parameters) = (kernel.function.0, gathered.parameters.as_mut_ptr().cast());
        // SAFETY: that many have been written.
        let claims =
            unsafe { slice::from_raw_parts(gathered.claims.as_ptr().cast(), gathered.claimed) };
        turn.pen.submit_claims(
            ledger,
            claims,
            #[inline(always)]
            // SAFETY: the caller vouches for the arguments. A module stays loaded until the work
            // that the ledger knew of at its release is over.
            || unsafe { enqueue(core, function, || launch.config(), stream, parameters) },
        )
    }
}

#[inline(never)]
fn takes_work_as_it_is(stream: &Stream, turn: &Turn) -> bool {
    !stream.lane.is_marker_wanted(turn)
        && matches!(raw::is_capturing(stream.core(), stream.queue().handle.0), Ok(false))
}
