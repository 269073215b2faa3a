//! Which of the two checks a run has, and why.

use std::fmt;
use std::path::PathBuf;

use curail_protocol::Counter;
use serde::Serialize;

use crate::run::process::Process;
use crate::run::{Options, folder, sanitizer, trial};

/// What has been decided before the program starts.
pub enum Plan {
    Fast,
    Simulated,
    /// Kernels are recorded through this Sanitizer library.
    Patched(PathBuf),
    NoLibrary,
    /// This is the first of the libraries that were tried in vain.
    Unsupported(PathBuf),
}

#[derive(Serialize)]
pub struct Method {
    pub name: MethodName,
    /// Why the fast check was used, if it was not asked for.
    reason: Option<String>,
    /// How to get the exact check in that case.
    remedy: Option<&'static str>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum MethodName {
    Exact,
    Fast,
}

impl Plan {
    pub fn choose(options: &Options) -> Result<Self, String> {
        let named = options.sanitizer.as_ref().map(|path| {
            let file = path.canonicalize().map_err(|why| why.to_string());
            let file = file.and_then(|file| {
                Some(file).filter(|it| it.is_file()).ok_or("it is not a file".into())
            });
            file.map_err(|why| {
                format!("cannot use {} as the Sanitizer library: {why}", path.display())
            })
        });
        let libraries = match named.transpose()? {
            _ if options.is_fast() => return Ok(Self::Fast),
            _ if folder::is_simulated() => return Ok(Self::Simulated),
            Some(library) => vec![library],
            None => sanitizer::find_all(&options.command[0]),
        };
        for library in &libraries {
            if trial::passes(library)? {
                return Ok(Self::Patched(library.clone()));
            }
        }
        Ok(libraries.into_iter().next().map_or(Self::NoLibrary, Self::Unsupported))
    }

    pub fn library(&self) -> Option<PathBuf> {
        if let Self::Patched(library) = self { Some(library.clone()) } else { None }
    }

    /// Why a run by this plan has had the fast check, and how to get the exact one.
    fn excuse(&self) -> Option<(String, &'static str)> {
        match self {
            Self::Fast => None,
            Self::Simulated => Some((
                "the simulator was told not to record kernels".into(),
                "for the exact check, unset CURAIL_SIM_RECORDING",
            )),
            Self::NoLibrary => Some((
                "NVIDIA's Sanitizer library was not found".into(),
                "for the exact check, run `pip install nvidia-cuda-sanitizer-api` or give --sanitizer",
            )),
            Self::Unsupported(library) => Some((
                format!("{} cannot record kernels here", library.display()),
                "the exact check needs a GPU of compute capability 7.5 or later, on which compute-sanitizer works",
            )),
            Self::Patched(_) => Some((
                "the Sanitizer library did not start in the program".into(),
                "for the exact check, run without a profiler or another of NVIDIA's tools",
            )),
        }
    }
}

impl Method {
    pub fn of(processes: &[Process], plan: &Plan) -> Self {
        // A process in which the driver failed to start has made no calls that were watched.
        let watched = Vec::from_iter(processes.iter().filter(|it| it.count(Counter::Calls) > 0));
        let is_exact =
            !watched.is_empty() && watched.iter().all(|it| it.count(Counter::IsExact) > 0);
        let (reason, remedy) = plan.excuse().filter(|_| !is_exact && !watched.is_empty()).unzip();
        Self { name: if is_exact { MethodName::Exact } else { MethodName::Fast }, reason, remedy }
    }
}

/// Ends the report's first line.
impl fmt::Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.name, self.reason.as_ref().zip(self.remedy)) {
            (MethodName::Exact, _) => write!(f, "(exact check)"),
            (MethodName::Fast, None) => write!(f, "(fast check)"),
            (MethodName::Fast, Some((reason, remedy))) => {
                write!(f, "(fast check, because {}; {remedy})", crate::text::plain(reason))
            }
        }
    }
}
