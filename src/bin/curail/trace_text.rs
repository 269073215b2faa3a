//! Reads the text of a trace file, however it was saved, and checks its version.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use curail_analysis::text;
use curail_analysis::trace::format::VERSION;
use serde::Deserialize;
use serde_json::error::Category;

const LARGEST_FILE: u64 = 512 << 20;

/// An error completes the sentence "cannot read FILE: ".
pub fn read(path: &Path) -> Result<String, String> {
    let mut json = decode(load(path)?)?;
    json.drain(..json.len() - json.trim_start_matches('\u{feff}').trim_start().len());
    check_version(&json).map(|()| json)
}

fn load(path: &Path) -> Result<Vec<u8>, String> {
    let file = File::open(path).map_err(|error| error.to_string())?;
    let mut bytes = Vec::new();
    let stated_size = file.metadata().map_or(0, |metadata| metadata.len());
    if stated_size <= LARGEST_FILE {
        // A pipe states no size.
        file.take(LARGEST_FILE + 1).read_to_end(&mut bytes).map_err(|error| error.to_string())?;
    }
    if stated_size.max(bytes.len() as u64) > LARGEST_FILE {
        return Err(format!(
            "it is larger than the limit of {} MiB; trace a shorter run, or lower \
             CURAIL_TRACE_RECORDS",
            LARGEST_FILE >> 20
        ));
    }
    Ok(bytes)
}

/// Windows PowerShell saves text as UTF-16.
fn decode(bytes: Vec<u8>) -> Result<String, String> {
    let unit = match bytes[..] {
        [0xff, 0xfe, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] => u16::from_be_bytes,
        [0x1f, 0x8b, ..] => return Err("it is compressed; unpack it with gunzip".into()),
        // Bytes of another encoding can only be in labels, or the JSON is broken anyway.
        _ => {
            return Ok(String::from_utf8(bytes)
                .unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into_owned()));
        }
    };
    let units = bytes.chunks_exact(2).map(|pair| unit([pair[0], pair[1]]));
    Ok(char::decode_utf16(units).map(|c| c.unwrap_or(char::REPLACEMENT_CHARACTER)).collect())
}

/// A pass of its own, since the version may come last and decides how to read the rest.
fn check_version(json: &str) -> Result<(), String> {
    #[derive(Deserialize)]
    struct Marked {
        curail: Option<Mark>,
    }
    #[derive(Deserialize)]
    struct Mark {
        format: u64,
    }
    const FOREIGN: &str = "it is not a curail trace; make one with CURAIL_TRACE=file.json";

    if json.is_empty() {
        return Err("it is empty; a trace is written when the program exits or flushes it".into());
    }
    if !json.starts_with('{') {
        return Err(FOREIGN.into());
    }
    match serde_json::from_str(json) {
        Ok(Marked { curail: Some(Mark { format: VERSION }) }) => Ok(()),
        Ok(Marked { curail: Some(Mark { format }) }) => Err(format!(
            "it has format version {format}, and this command reads version {VERSION}; use \
             the curail that wrote it, or a newer one"
        )),
        Ok(Marked { curail: None }) => Err(FOREIGN.into()),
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
