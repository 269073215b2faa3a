//! Which of the two checks a run has had, and why.

use std::fmt;

use curail_protocol::Counter;
use serde::Serialize;

use crate::run::process::Process;

#[derive(Serialize)]
pub struct Method {
    pub name: MethodName,
    /// Why the fast check was used, if it was not asked for.
    reason: Option<&'static str>,
    /// How to get the exact check in that case.
    remedy: Option<&'static str>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum MethodName {
    Exact,
    Fast,
}

impl Method {
    pub fn of(processes: &[Process], is_fast_wanted: bool) -> Self {
        // A process in which the driver failed to start has made no calls that were watched.
        let mut watched = processes.iter().filter(|it| it.count(Counter::Calls) > 0).peekable();
        let is_exact = watched.peek().is_some() && watched.all(|it| it.count(Counter::IsExact) > 0);
        let is_unasked = !is_exact && !is_fast_wanted && !processes.is_empty();
        Self {
            name: if is_exact { MethodName::Exact } else { MethodName::Fast },
            reason: is_unasked.then_some("only the simulator can record kernels"),
            remedy: is_unasked.then_some("set CURAIL_DRIVER=sim for the exact check"),
        }
    }
}

/// Ends the report's first line.
impl fmt::Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.name, self.reason.zip(self.remedy)) {
            (MethodName::Exact, _) => write!(f, "(exact check)"),
            (MethodName::Fast, None) => write!(f, "(fast check)"),
            (MethodName::Fast, Some((reason, remedy))) => {
                write!(f, "(fast check, because {reason}; {remedy})")
            }
        }
    }
}
