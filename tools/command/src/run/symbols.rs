//! Turns a call stack into the place in the user's own code.

use std::collections::HashMap;
use std::fmt;
use std::path::Path;

use crate::text::plain;
use addr2line::Loader;
use cpp_demangle::{DemangleOptions, Symbol};
use curail_protocol::StackFrame;
use serde::Serialize;

/// How the names of the libraries begin that stand between the user's code and the driver.
const RUNTIME_LIBRARIES: [&str; 8] =
    ["libc.so", "libc-", "libpthread", "libstdc++", "libcurail.so", "libc10", "libffi", "ld-linux"];
/// Parts of the paths of their sources.
const RUNTIME_SOURCES: [&str; 14] = [
    "/usr/include/",
    "/include/c++/",
    "/include/crt/",
    "/include/cccl/",
    "/include/thrust/",
    "/include/cub/",
    "/include/cuda/",
    "/cuda_runtime.h",
    ".stub.c",
    "/curail.h",
    "/cuda_runtime_api.h",
    "/rustc/",
    "/.cargo/registry/",
    "/.cargo/git/",
];
/// How the names of functions begin that are never the user's, whatever file they are said to be in.
const GENERATED: [&str; 7] = [
    "__device_stub",
    "__wrapper__device_stub",
    "__cuda",
    "libcudart_static",
    "curail::",
    "curail_sys::",
    "curail_order::",
];
/// The same, for code without line numbers.
const RUNTIME_FUNCTIONS: [&str; 9] =
    ["cuda", "thrust::", "cub::", "curail_", "std::", "core::", "alloc::", "__gnu_cxx::", "__libc"];

/// The crates below curail's library, by their places within its folder.
const CURAILS_CRATES: [&str; 3] = ["/crates/sys", "/crates/order", "/crates/analysis"];

#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct Place {
    pub file: Option<String>,
    pub line: Option<u32>,
    pub function: Option<String>,
    pub library: Option<String>,
    /// Within the library. It is given only if the line is not known.
    pub address: Option<u64>,
}

#[derive(Default)]
pub struct Symbols {
    files: HashMap<String, Option<Loader>>,
    places: HashMap<(String, u64), Vec<Place>>,
}

impl Symbols {
    /// The innermost place that is the user's. The host has a stub with the name of a launch's `kernel`.
    pub fn users_place(&mut self, frames: &[StackFrame], kernel: Option<&str>) -> Place {
        // A stack of Python's ends at the user's frame.
        if let Some(outermost @ StackFrame::Python { .. }) = frames.last() {
            return self.places_of(outermost).remove(0);
        }
        let places: Vec<_> = frames.iter().flat_map(|frame| self.places_of(frame)).collect();
        // An inlined function of curail's may have only a bare name, so it is known by its folder.
        let curails_folder =
            places.iter().filter(|it| it.is_curails()).find_map(Place::crate_folder);
        let is_users = |place: &&Place| {
            !place.is_runtimes()
                && (curails_folder.is_none() || place.crate_folder() != curails_folder)
                && (kernel.is_none() || place.function.as_deref() != kernel)
        };
        places.iter().find(is_users).or(places.first()).cloned().unwrap_or_default()
    }

    /// The lines of Python's libraries that lead from the user's line to the call, outermost first.
    pub fn library_stack(&mut self, frames: &[StackFrame]) -> Vec<Place> {
        let of_python =
            frames.iter().rev().filter(|frame| matches!(frame, StackFrame::Python { .. }));
        of_python.skip(1).flat_map(|frame| self.places_of(frame)).collect()
    }

    /// One for each function that is inlined at the frame's instruction, innermost first.
    pub fn places_of(&mut self, frame: &StackFrame) -> Vec<Place> {
        match frame.clone() {
            StackFrame::Python { file, line, function } => {
                vec![Place {
                    file: Some(file),
                    line: Some(line),
                    function: Some(function),
                    ..Place::default()
                }]
            }
            StackFrame::Native { file, address } => {
                let look_up = |(file, _): &(String, u64)| {
                    let loader =
                        self.files.entry(file.clone()).or_insert_with(|| Loader::new(file).ok());
                    look_up(loader.as_ref(), file, address)
                };
                self.places.entry((file, address)).or_insert_with_key(look_up).clone()
            }
        }
    }
}

fn look_up(loader: Option<&Loader>, library: &str, address: u64) -> Vec<Place> {
    let function = loader.and_then(|loader| loader.find_symbol(address)).map(demangled);
    let bare = Place {
        function,
        library: Some(library.into()),
        address: Some(address),
        ..Place::default()
    };
    let (mut frames, mut places) =
        (loader.and_then(|loader| loader.find_frames(address).ok()), Vec::new());
    while let Some(Ok(Some(frame))) = frames.as_mut().map(|frames| frames.next()) {
        let name = frame
            .function
            .and_then(|function| function.raw_name().ok().map(|name| demangled(&name)));
        let (file, line) =
            frame.location.and_then(|at| Some((at.file?.to_owned(), at.line?))).unzip();
        let address = bare.address.filter(|_| line.is_none());
        places.push(Place {
            file,
            line,
            function: name.or(bare.function.clone()),
            address,
            ..bare.clone()
        });
    }
    // With line tables alone, only the symbol says which crate a function of Rust's is in.
    if let Some(outermost) = places.last_mut().filter(|_| bare.is_curails()) {
        outermost.function.clone_from(&bare.function);
    }
    if places.is_empty() { vec![bare] } else { places }
}

/// The name of a function or a kernel as it is in the source, without its parameters.
pub fn demangled(name: &str) -> String {
    let options = DemangleOptions::new().no_params().no_return_type();
    let as_rust = addr2line::demangle(name, addr2line::gimli::DW_LANG_Rust);
    // A C++ name in a namespace can pass for an old one of Rust's, but only Rust's ends with a hash.
    let as_cpp = || {
        Symbol::new(name)
            .ok()
            .filter(|_| name.starts_with("_Z"))?
            .demangle_with_options(&options)
            .ok()
    };
    as_rust
        .filter(|_| name.starts_with("_R") || name.contains("17h"))
        .or_else(as_cpp)
        .unwrap_or_else(|| name.into())
}

impl Place {
    pub fn is_unknown(&self) -> bool {
        *self == Self::default()
    }

    /// Whether it is in curail's own library.
    pub fn is_curails(&self) -> bool {
        self.library_name().is_some_and(|name| name.starts_with("libcurail.so"))
            || self
                .function
                .as_ref()
                .is_some_and(|name| name.trim_start_matches('<').starts_with("curail::"))
    }

    fn is_runtimes(&self) -> bool {
        let begins = |text: Option<&str>, any: &[&str]| {
            text.is_some_and(|text| any.iter().any(|start| text.starts_with(start)))
        };
        let function = self.function.as_deref().map(|name| name.trim_start_matches('<'));
        begins(self.library_name(), &RUNTIME_LIBRARIES)
            || begins(function, &GENERATED)
            || match &self.file {
                Some(file) => {
                    self.library.is_some() && RUNTIME_SOURCES.iter().any(|part| file.contains(part))
                }
                None => begins(function, &RUNTIME_FUNCTIONS),
            }
    }

    /// The folder of its crate. The crates that curail's library is made of count as the library.
    fn crate_folder(&self) -> Option<&str> {
        let folder = self.file.as_ref()?.rsplit_once("/src/")?.0;
        Some(CURAILS_CRATES.iter().find_map(|it| folder.strip_suffix(it)).unwrap_or(folder))
    }

    fn library_name(&self) -> Option<&str> {
        self.library.as_deref()?.rsplit('/').next()
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = match (
            self.file.as_deref().zip(self.line),
            &self.function,
            self.library_name().zip(self.address),
        ) {
            (Some((file, line)), ..) => {
                let here = std::env::current_dir().unwrap_or_default();
                format!(
                    "{}:{line}",
                    Path::new(file).strip_prefix(here).unwrap_or(file.as_ref()).display()
                )
            }
            (_, Some(function), Some((library, _))) => {
                let template = function
                    .split_once('<')
                    .filter(|(name, rest)| !name.is_empty() && rest.len() > 40);
                let function = template.map_or(function.clone(), |(name, _)| format!("{name}<…>"));
                format!("{} in {library}", crate::text::shorten(&function, 100))
            }
            (_, None, Some((library, address))) => format!("{library}+{address:#x}"),
            _ => "an unknown place".into(),
        };
        f.write_str(&plain(&text))
    }
}
