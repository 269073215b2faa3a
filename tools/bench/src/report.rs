//! What was measured, as a table or as JSON.

use anyhow::Result;
use serde_json::{Map, Value, json};

use crate::rig::Rig;

#[derive(Clone, Copy)]
pub enum Goal {
    AtLeast(f64),
    AtMost(f64),
    /// The ratio says more about the driver and the host than about curail.
    None,
}

/// Rates in GB/s, up and down.
pub struct SweepRow {
    pub size: usize,
    pub curail: [f64; 2],
    pub driver: [f64; 2],
    pub pinned: [f64; 2],
}

pub struct Report {
    pub gpu: String,
    commit: String,
    driver: i32,
    threads: usize,
    ratios: Vec<(String, f64, Goal)>,
    figures: Vec<(String, f64)>,
    pub sweep: Vec<SweepRow>,
}

impl Report {
    pub fn new(rig: &Rig) -> Result<Self> {
        Ok(Self {
            gpu: rig.context.device().info()?.name,
            commit: std::env::var("CURAIL_COMMIT").unwrap_or_else(|_| "unknown".into()),
            driver: rig.driver.version(),
            threads: curail::transfer_threads()?,
            ratios: Vec::new(),
            figures: Vec::new(),
            sweep: Vec::new(),
        })
    }

    pub fn ratio(&mut self, key: impl Into<String>, value: f64, goal: Goal) {
        self.ratios.push((key.into(), value, goal));
    }

    /// `key` ends in the unit.
    pub fn figure(&mut self, key: impl Into<String>, value: f64) {
        self.figures.push((key.into(), value));
    }

    pub fn print_table(&self) {
        let Self { gpu, commit, driver, threads, .. } = self;
        println!("{gpu}, driver {driver}, {threads} transfer threads, commit {commit}\n");
        if !self.sweep.is_empty() {
            println!(
                "{:>12} {:>26} {:>26}",
                "GB/s", "up: curail driver pinned", "down: curail driver pinned"
            );
        }
        for SweepRow { size, curail, driver, pinned } in &self.sweep {
            let [up, down] = [0, 1]
                .map(|way| format!("{:8.3} {:8.3} {:8.3}", curail[way], driver[way], pinned[way]));
            println!("{size:>10} B {up} {down}");
        }
        for (key, value) in &self.figures {
            println!("{key:<36} {value:10.3}");
        }
        println!();
        for (key, value, goal) in &self.ratios {
            let (goal, met) = match *goal {
                Goal::AtLeast(bound) => (format!("at least {bound}"), *value >= bound),
                Goal::AtMost(bound) => (format!("at most {bound}"), *value <= bound),
                Goal::None => (String::new(), true),
            };
            println!("{key:<36} {value:10.3}  {goal}{}", if met { "" } else { "  MISSED" });
        }
    }

    pub fn print_json(&self) {
        let ratios: Map<String, Value> =
            self.ratios.iter().map(|(key, value, _)| (key.clone(), json!(value))).collect();
        let figures: Map<String, Value> =
            self.figures.iter().map(|(key, value)| (key.clone(), json!(value))).collect();
        let row = |row: &SweepRow| {
            let way = |way: usize| json!({"curail": row.curail[way], "driver": row.driver[way], "pinned": row.pinned[way]});
            json!({"bytes": row.size, "up_gb_s": way(0), "down_gb_s": way(1)})
        };
        let sweep: Vec<Value> = self.sweep.iter().map(row).collect();
        let Self { gpu, commit, driver, threads, .. } = self;
        let report = json!({
            "gpu": gpu, "commit": commit, "driver": driver, "threads": threads,
            "ratios": ratios, "figures": figures, "sweep": sweep,
        });
        println!("{report:#}");
    }
}
