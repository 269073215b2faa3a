//! Reads a trace file, however it was saved, and says whose it is.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use super::profiler::nsight;
use crate::text;
use curail_analysis::trace::format::VERSION;
use flate2::bufread::MultiGzDecoder;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::error::Category;

const LARGEST_FILE: u64 = 512 << 20;

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
pub const FOREIGN: &str = "it is not a curail trace, or one of PyTorch's profiler or of Nsight Systems; make \
                           one with `curail run --trace file.json` or CURAIL_TRACE=file.json";

pub enum TraceText {
    Ours(String),
    /// In the Chrome trace format, but not ours.
    Other(String),
    Database(Vec<u8>),
}

/// An error completes the sentence "cannot read FILE: ".
pub fn read(path: &Path) -> Result<TraceText, String> {
    let bytes = load(path).map_err(|error| error.to_string())?;
    if bytes.starts_with(nsight::MAGIC) {
        return Ok(TraceText::Database(bytes));
    } else if bytes.starts_with(nsight::REPORT_MAGIC) {
        return Err(
            "it is a report of Nsight Systems; export it with `nsys export --type sqlite`, and \
                    explain the result"
                .into(),
        );
    }
    // This follows a byte-order mark, as Windows PowerShell saves text as UTF-16.
    let json = without_non_numbers(encoding_rs::UTF_8.decode(&bytes).0.trim_start());
    drop(bytes);
    is_ours(&json)
        .map(|is_ours| if is_ours { TraceText::Ours(json) } else { TraceText::Other(json) })
}

/// PyTorch's profiler writes a rate that it cannot work out as `NaN` or `inf`, which JSON does not allow.
/// This makes those null, outside strings.
fn without_non_numbers(json: &str) -> String {
    const NON_NUMBERS: [&str; 9] =
        ["-Infinity", "Infinity", "-inf", "inf", "-nan", "nan", "-NaN", "NaN", "NAN"];
    let (mut clean, mut copied) = (String::with_capacity(json.len()), 0);
    let (mut is_in_string, mut is_escaped) = (false, false);
    for (at, byte) in json.bytes().enumerate() {
        if is_in_string {
            (is_in_string, is_escaped) = (is_escaped || byte != b'"', !is_escaped && byte == b'\\');
        } else if byte == b'"' {
            is_in_string = true;
        } else if at >= copied
            && b"-IiNn".contains(&byte)
            && let Some(word) = NON_NUMBERS.iter().find(|word| json[at..].starts_with(**word))
        {
            clean.extend([&json[copied..at], "null"]);
            copied = at + word.len();
        }
    }
    clean + &json[copied..]
}

fn load(path: &Path) -> io::Result<Vec<u8>> {
    let file = File::open(path)?;
    let (stated_size, mut file, mut bytes) =
        (file.metadata()?.len(), BufReader::new(file), Vec::new());
    // A pipe states no size, and a compressed file the wrong one.
    if stated_size <= LARGEST_FILE && file.fill_buf()?.starts_with(&GZIP_MAGIC) {
        let unpacked = MultiGzDecoder::new(file).take(LARGEST_FILE + 1).read_to_end(&mut bytes);
        unpacked.map_err(|why| {
            io::Error::other(format!("its compression is damaged or cut short: {why}"))
        })?;
    } else if stated_size <= LARGEST_FILE {
        file.take(LARGEST_FILE + 1).read_to_end(&mut bytes)?;
    }
    if stated_size.max(bytes.len() as u64) > LARGEST_FILE {
        return Err(io::Error::other(format!(
            "it is larger than the limit of {} MiB, when unpacked; trace a shorter run, or lower \
             CURAIL_TRACE_RECORDS",
            LARGEST_FILE >> 20
        )));
    }
    Ok(bytes)
}

/// A pass of its own, since the version may come last and decides how to read the rest.
fn is_ours(json: &str) -> Result<bool, String> {
    #[derive(Deserialize)]
    struct Marked {
        curail: Option<Mark>,
        #[serde(rename = "traceEvents")]
        events: Option<IgnoredAny>,
    }
    #[derive(Deserialize)]
    struct Mark {
        format: u64,
    }

    if json.is_empty() {
        return Err("it is empty; a trace is written when the program exits or flushes it".into());
    }
    let marked = match json.as_bytes()[0] {
        b'{' => serde_json::from_str(json),
        b'[' => serde_json::from_str(json).map(|events| Marked { curail: None, events }),
        _ => return Err(FOREIGN.into()),
    };
    match marked {
        Ok(Marked { curail: Some(Mark { format: VERSION }), .. }) => Ok(true),
        Ok(Marked { curail: Some(Mark { format }), .. }) => Err(format!(
            "it has format version {format}, and this command reads version {VERSION}; use \
             the curail that wrote it, or a newer one"
        )),
        Ok(Marked { events: Some(_), .. }) => Ok(false),
        Ok(_) => Err(FOREIGN.into()),
        Err(error) if error.classify() == Category::Eof => Err(format!(
            "it is truncated at line {}; copy it again, or let the program finish writing it",
            error.line()
        )),
        Err(error) => Err(damaged(&error)),
    }
}

pub fn damaged(why: &dyn std::fmt::Display) -> String {
    format!("it is damaged: {}", text::shorten(&why.to_string(), 300))
}
