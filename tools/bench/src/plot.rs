//! The sweep as a picture: rate against size, up and down.

use crate::report::{Report, SweepRow};

const PANEL: [f64; 2] = [380.0, 230.0];
const TOP: f64 = 62.0;
/// The sizes along the axis, as powers of two.
const BITS: [f64; 2] = [6.0, 30.0];
const TICKS: [(f64, &str); 6] = [
    (6.0, "64 B"),
    (10.0, "1 KiB"),
    (15.0, "32 KiB"),
    (20.0, "1 MiB"),
    (25.0, "32 MiB"),
    (30.0, "1 GiB"),
];

type Rates = fn(&SweepRow) -> [f64; 2];
const SERIES: [(&str, &str, Rates); 3] = [
    ("driver, pinned memory (the limit)", r##"stroke="#777" stroke-dasharray="5 4""##, |row| {
        row.pinned
    }),
    ("driver, pageable memory", r##"stroke="#d55e00""##, |row| row.driver),
    ("curail, pageable memory", r##"stroke="#0072b2""##, |row| row.curail),
];

pub fn svg(report: &Report) -> String {
    let fastest =
        report.sweep.iter().flat_map(|row| [row.pinned, row.curail]).flatten().fold(1.0, f64::max);
    let most = (fastest / 10.0).ceil() * 10.0;
    let gpu = report.gpu.replace(['<', '&'], "");
    let mut parts = vec![
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="900" height="330" font-family="sans-serif" font-size="12">"#.into(),
        r#"<rect width="900" height="330" fill="white"/>"#.into(),
    ];
    for (index, (name, style, _)) in SERIES.iter().rev().enumerate() {
        let x = 45 + 220 * index;
        parts.push(format!(
            r#"<path d="M{x} 16h28" stroke-width="2.5" {style}/><text x="{}" y="20">{name}</text>"#,
            x + 34
        ));
    }
    for (way, title) in ["Upload", "Download"].into_iter().enumerate() {
        let left = 45.0 + 445.0 * way as f64;
        let x = |bits: f64| left + (bits - BITS[0]) / (BITS[1] - BITS[0]) * PANEL[0];
        let y = |rate: f64| TOP + (1.0 - rate / most) * PANEL[1];
        parts.push(format!(
            r#"<text x="{left}" y="50" font-weight="bold">{title}, GB/s, on {gpu}</text>"#
        ));
        for rate in (0..=most as usize).step_by(10) {
            let y = y(rate as f64);
            parts.push(format!(r##"<path d="M{left} {y:.1}h{}" stroke="#ddd"/>"##, PANEL[0]));
            parts.push(format!(
                r#"<text x="{}" y="{:.1}" text-anchor="end">{rate}</text>"#,
                left - 6.0,
                y + 4.0
            ));
        }
        for (bits, text) in TICKS {
            parts.push(format!(
                r#"<text x="{:.1}" y="{}" text-anchor="middle">{text}</text>"#,
                x(bits),
                y(0.0) + 20.0
            ));
        }
        for (_, style, rates) in SERIES {
            let point = |row: &SweepRow| {
                format!("{:.1},{:.1}", x((row.size as f64).log2()), y(rates(row)[way]))
            };
            let points: Vec<String> = report.sweep.iter().map(point).collect();
            parts.push(format!(
                r#"<polyline points="{}" fill="none" stroke-width="2.5" {style}/>"#,
                points.join(" ")
            ));
        }
    }
    parts.join("\n") + "\n</svg>\n"
}
