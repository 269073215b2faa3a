//! Puts a context's GPU times on the host's clock.
//!
//! The driver relates the two clocks nowhere. But no operation starts before it was submitted, and
//! one that finds its stream idle starts almost at once. So the offset is the smallest that keeps
//! every start after its submission, allowing for the clocks to drift apart.

/// Two quartz clocks agree to better than this.
const DRIFT: f64 = 100e-6;

/// Times are in nanoseconds.
pub(super) struct Alignment {
    /// Host time minus GPU time, at each GPU time at which an operation started.
    offsets: Vec<(f64, f64)>,
}

impl Alignment {
    /// Takes each operation's GPU time of start and host time of submission.
    pub(super) fn new(starts: impl Iterator<Item = (f64, f64)>) -> Self {
        let mut offsets: Vec<_> = starts.map(|(gpu, host)| (gpu, host - gpu)).collect();
        offsets.sort_by(|a, b| a.0.total_cmp(&b.0));
        for index in 1..offsets.len() {
            offsets[index].1 = offsets[index].1.max(least_at(offsets[index].0, offsets[index - 1]));
        }
        for index in (1..offsets.len()).rev() {
            let earlier = offsets[index - 1];
            offsets[index - 1].1 = earlier.1.max(least_at(earlier.0, offsets[index]));
        }
        Self { offsets }
    }

    /// Keeps the order of GPU times.
    pub(super) fn host_time(&self, gpu: f64) -> u64 {
        let later = self.offsets.partition_point(|&(time, _)| time < gpu);
        let neighbours = self.offsets[later.saturating_sub(1)..].iter().take(2);
        let offset = neighbours.map(|&known| least_at(gpu, known)).reduce(f64::max);
        (gpu + offset.unwrap_or(0.0)).round() as u64
    }
}

/// The least that the offset can be at `gpu`, given what it is at another time.
fn least_at(gpu: f64, (time, offset): (f64, f64)) -> f64 {
    offset - DRIFT * (gpu - time).abs()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_hour_of_drift_either_way_leaves_no_error_to_speak_of() {
        for rate in [1.0 - 50e-6, 1.0 + 50e-6] {
            let gpu = |host: f64| host * rate - 7e9;
            // Every tenth operation starts at once; the others queue for a millisecond.
            let submissions =
                (0..360_000).map(|n| (f64::from(n) * 1e7, f64::from(n % 10).min(1.0)));
            let starts: Vec<_> = submissions.map(|(at, queued)| (at + queued * 1e6, at)).collect();
            let alignment = Alignment::new(starts.iter().map(|&(start, at)| (gpu(start), at)));
            for (start, submitted) in starts {
                let aligned = alignment.host_time(gpu(start)) as f64;
                assert!(
                    aligned >= submitted && (aligned - start).abs() < 20e3,
                    "{start} {aligned}"
                );
            }
        }
    }
}
