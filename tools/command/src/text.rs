//! Labels and quantities, as people read them.

use std::fmt::Write;

/// The most characters of a label that are shown.
const LONGEST_LABEL: usize = 120;

/// Spells out whatever a terminal, an XML parser or a bidirectional layout would act on.
pub fn plain(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        let steers_layout =
            matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}')
                || matches!(c, '\u{2066}'..='\u{2069}' | '\u{fffe}' | '\u{ffff}');
        if c.is_control() || steers_layout {
            let _ = write!(shown, "{}", c.escape_default());
        } else {
            shown.push(c);
        }
    }
    shown
}

/// A label from a file, made harmless and short.
pub fn label(text: &str) -> String {
    plain(&shorten(text, LONGEST_LABEL))
}

/// At most this many characters of `text`, with an ellipsis if there are more.
pub fn shorten(text: &str, characters: usize) -> String {
    if text.chars().nth(characters).is_none() {
        return text.to_owned();
    }
    text.chars().take(characters.saturating_sub(1)).chain(['…']).collect()
}

/// A time given in microseconds, to three figures.
pub fn duration(micros: f64) -> String {
    let (value, unit) = match micros {
        ..999.5 => (micros, "µs"),
        ..999_500.0 => (micros / 1e3, "ms"),
        _ => (micros / 1e6, "s"),
    };
    let decimals = usize::from(value < 99.95) + usize::from(value < 9.995);
    format!("{value:.decimals$} {unit}")
}

/// A number of bytes, in binary units.
pub fn size(bytes: f64) -> String {
    let power = (bytes.max(1.0).log2() as usize / 10).min(4);
    let value = bytes / 1024f64.powi(power as i32);
    let decimals = usize::from(power > 0);
    format!("{value:.decimals$} {}", ["B", "KiB", "MiB", "GiB", "TiB"][power])
}

/// The share that `part` is of `whole`.
pub fn percent(part: f64, whole: f64) -> String {
    format!("{:.0}%", if whole > 0.0 { 100.0 * part / whole } else { 0.0 })
}

/// "1 stream", "2 streams".
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Breaks `text` into lines that fit a terminal. `lead` begins the first, and indents the others.
pub fn wrap(lead: &str, text: &str) -> String {
    const WIDTH: usize = 96;
    let indent = lead.chars().count();
    let (mut lines, mut column) = (lead.to_owned(), indent);
    for word in text.split(' ') {
        let length = word.chars().count();
        if column > indent && column + length >= WIDTH {
            let _ = write!(lines, "\n{:indent$}", "");
            column = indent;
        } else if column > indent {
            lines.push(' ');
            column += 1;
        }
        lines.push_str(word);
        column += length;
    }
    lines
}
