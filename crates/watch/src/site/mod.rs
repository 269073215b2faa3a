//! Where in the program a call was made. The command turns the addresses into lines.

mod libraries;
mod native;
mod python;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Mutex};

use curail_analysis::watch::{Message, SiteId, StackFrame};
pub use native::Registers;
use rustc_hash::FxHashMap;

use self::libraries::{Libraries, Maker};
use crate::log;
use crate::process::lock;

/// Beyond this many distinct stacks, a new one counts as unknown. That keeps the memory flat.
const MOST_SITES: usize = 1 << 16;

type SitesByStack = FxHashMap<Box<[u64]>, Arc<Site>>;
static SITES: LazyLock<Mutex<SitesByStack>> = LazyLock::new(Mutex::default);

pub struct Site {
    pub id: SiteId,
    frames: Vec<StackFrame>,
    is_sent: AtomicBool,
}

impl Site {
    /// The stack of the call that this thread is in.
    pub fn here() -> Arc<Self> {
        Self::of(Registers::here())
    }

    pub fn of(registers: Registers) -> Arc<Self> {
        // Native frames would show only the interpreter and a framework, and take far longer.
        if let Some(frame) = python::users_frame() {
            return Self::intern(&frame.key(), || vec![frame.describe()]);
        }
        let (libraries, mut addresses) = (Libraries::current(), native::Addresses::new());
        // In a Python process this is a framework's own thread, which has no frame of the user's.
        let most = if python::is_loaded() { 4 } else { addresses.inline_size() };
        native::unwind(&libraries, registers, |address| {
            if matches!(libraries.maker_of(address), Maker::Other) {
                addresses.push(address);
            }
            addresses.len() < most
        });
        Self::intern(&addresses, || {
            addresses.iter().filter_map(|&at| libraries.frame(at)).collect()
        })
    }

    /// Its id, for a message that is about to be sent.
    pub fn sent(&self) -> SiteId {
        if !self.is_sent.swap(true, Relaxed) {
            log::send(&Message::Site(self.id, self.frames.clone()));
        }
        self.id
    }

    fn intern(key: &[u64], describe: impl FnOnce() -> Vec<StackFrame>) -> Arc<Self> {
        let mut sites = lock(&SITES);
        let key = if sites.len() < MOST_SITES || sites.contains_key(key) { key } else { &[] };
        if let Some(known) = sites.get(key) {
            return known.clone();
        }
        let frames = if key.is_empty() { Vec::new() } else { describe() };
        let site = Arc::new(Self { id: sites.len() as SiteId, frames, is_sent: false.into() });
        sites.insert(key.into(), site.clone());
        site
    }
}

/// Whether one of NVIDIA's libraries, such as cuBLAS, is making this call for reasons of its own.
pub fn is_called_by_vendor() -> bool {
    let (libraries, mut caller) = (Libraries::current(), Maker::Interposer);
    native::unwind(&libraries, Registers::here(), |address| {
        caller = libraries.maker_of(address);
        matches!(caller, Maker::Interposer | Maker::Runtime)
    });
    matches!(caller, Maker::Vendor | Maker::Driver)
}

/// Whether the thread that has these registers is in the driver, or has been called by it.
pub fn is_in_driver(registers: Registers) -> bool {
    let (libraries, mut is_found) = (Libraries::current(), false);
    native::unwind(&libraries, registers, |address| {
        is_found = matches!(libraries.maker_of(address), Maker::Driver);
        !is_found
    });
    is_found
}
