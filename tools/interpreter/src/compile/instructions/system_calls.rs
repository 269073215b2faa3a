//! The functions that the driver gives every kernel: `printf`, `assert`, `malloc` and `free`.

use std::ops::Range;

use super::printf::{format, read_string};
use crate::compile::decoder::Decoder;
use crate::fault::{FaultKind, Result};
use crate::run::memory::LOCAL;
use crate::run::threads::{Threads, lanes};

/// It gets a lane, and that thread's arguments.
type SystemCall = fn(&mut Threads, usize, [u64; 5]) -> Result<u64>;

fn find(name: &str) -> Option<SystemCall> {
    Some(match name {
        "vprintf" => |threads, lane, [template, values, ..]| {
            let (text, count) = format(threads, lane, template, values)?;
            threads.slice.device.print(&text);
            Ok(count)
        },
        "__assertfail" => |threads, lane, [condition, file, line, function, _]| {
            let mut text = |address| {
                read_string(threads, lane, address, usize::MAX)
                    .map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
            };
            let what = format!(
                "fails the assertion `{}` in {}, at {}:{line}",
                text(condition)?,
                text(function)?,
                text(file)?
            );
            Err(threads.fault(lane, FaultKind::Assert, what))
        },
        "malloc" => |threads, _, [size, ..]| Ok(threads.slice.device.allocate(size)),
        "free" => |threads, lane, [address, ..]| {
            threads.slice.regions.clear();
            match address == 0 || threads.slice.device.free(address) {
                true => Ok(0),
                false => Err(threads.fault(
                    lane,
                    FaultKind::IllegalAddress,
                    format!("frees {address:#x}, which no kernel has allocated"),
                )),
            }
        },
        _ => return None,
    })
}

pub fn is_defined(name: &str) -> bool {
    find(name).is_some()
}

pub fn compile(
    decoder: &mut Decoder,
    name: &str,
    parameters: Vec<Range<usize>>,
    results: Vec<Range<usize>>,
) -> Option<()> {
    let function = find(name)?;
    decoder.effect(move |threads| {
        let frame = LOCAL + threads.frame.local as u64;
        for lane in lanes(threads.mask) {
            let mut arguments = [0; 5];
            for (argument, place) in arguments.iter_mut().zip(&parameters) {
                *argument =
                    threads.read_number(lane, frame + place.start as u64, place.len().min(8))?;
            }
            let result = function(threads, lane, arguments)?.to_le_bytes();
            for place in &results {
                threads.write_bytes(
                    lane,
                    frame + place.start as u64,
                    &result[..place.len().min(8)],
                )?;
            }
        }
        Ok(())
    });
    Some(())
}
