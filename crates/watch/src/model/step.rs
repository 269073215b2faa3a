//! One piece of work, and who does it.

use std::sync::Arc;

use curail_analysis::watch::{Deed, Party};
use curail_order::{Access, OpId};

use super::kernel::Kernel;
use super::memory::Touches;
use super::streams::Stream;
use crate::site::Site;

/// A copy, a launch or the like, or an access by the CPU. A graph's launch has one for each node.
pub struct Step {
    pub deed: Deed,
    pub kernel: Option<Arc<Kernel>>,
    pub site: Arc<Site>,
    pub touches: Touches,
}

/// A step as one operation has queued it.
#[derive(Clone)]
pub struct Queued {
    pub step: Arc<Step>,
    pub stream: Arc<Stream>,
    pub op: OpId,
}

impl Step {
    pub fn party(&self, stream: Option<&Stream>, access: Access) -> Party {
        Party {
            deed: self.deed,
            kernel: self.kernel.as_ref().map(|kernel| kernel.name.clone()),
            stream: stream.map(Stream::name),
            writes: access == Access::Write,
            site: self.site.sent(),
        }
    }

    /// What makes two steps the same, for the folding of findings.
    pub fn key(&self) -> (u32, Deed, Option<&str>) {
        (self.site.id, self.deed, self.kernel.as_ref().map(|kernel| &*kernel.name))
    }
}

impl Queued {
    pub fn party(&self, access: Access) -> Party {
        self.step.party(Some(&self.stream), access)
    }
}
