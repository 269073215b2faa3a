//! The names of result codes, and explanations that a code cannot carry.

use std::ffi::{CString, c_char};
use std::fmt::Display;
use std::io::Write;
use std::sync::LazyLock;

use crate::entry::{Out, Simulated, offer};
use curail_sys::*;

/// Says on standard error what went wrong.
pub fn complain(message: impl Display) {
    // With standard error closed there is nobody to tell.
    let _ = writeln!(std::io::stderr(), "curail-sim: {message}");
}

struct Description {
    code: i64,
    name: CString,
    text: CString,
}

static DESCRIPTIONS: LazyLock<Vec<Description>> = LazyLock::new(|| {
    let describe = |&(name, code): &(&str, i64)| {
        let words =
            name.strip_prefix("CUDA_ERROR_").or((name == "CUDA_SUCCESS").then_some("SUCCESS"))?;
        let text = CString::new(words.replace('_', " ").to_lowercase()).ok()?;
        Some(Description { code, name: CString::new(name).ok()?, text })
    };
    CONSTANTS.iter().filter_map(describe).collect()
});

fn look_up(
    code: CUresult,
    out: Out<*const c_char>,
    part: fn(&Description) -> &CString,
) -> CUresult {
    let found = DESCRIPTIONS.iter().find(|description| description.code == i64::from(code));
    let succeeds = found.is_some() && out.is_some();
    offer(out, found.map_or(std::ptr::null(), |description| part(description).as_ptr()));
    if succeeds { CUDA_SUCCESS } else { CUDA_ERROR_INVALID_VALUE }
}

// These two work in any state, so that every other failure can be reported.
impl Simulated {
    pub(crate) fn cuGetErrorName(code: CUresult, name: Out<*const c_char>) -> CUresult {
        look_up(code, name, |description| &description.name)
    }

    pub(crate) fn cuGetErrorString(code: CUresult, text: Out<*const c_char>) -> CUresult {
        look_up(code, text, |description| &description.text)
    }
}
