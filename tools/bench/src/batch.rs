//! 1,024 scattered uploads, until done.

use anyhow::{Result, ensure};
use curail::{Buffer, Wait, sys};

use crate::report::{Goal, Report};
use crate::rig::*;

const ITEMS: usize = 1024;
const ROUNDS: usize = 5;
const ORDERS: [u32; 3] = [
    sys::CU_MEMCPY_SRC_ACCESS_ORDER_STREAM,
    sys::CU_MEMCPY_SRC_ACCESS_ORDER_DURING_API_CALL,
    sys::CU_MEMCPY_SRC_ACCESS_ORDER_ANY,
];

/// Where item `index` lies: out of order, with a gap after each.
fn scattered(index: usize, size: usize, step: usize) -> usize {
    index * step % ITEMS * 2 * size
}

pub fn measure(rig: &mut Rig, report: &mut Report) -> Result<()> {
    ensure!(rig.driver.has("cuMemcpyBatchAsync_v2"), "the baseline needs a CUDA 13 driver");
    for (name, size, goal) in [("256b", 256, 15.0), ("4k", 4 << 10, 2.5), ("64k", 64 << 10, 2.5)] {
        let runs = if size < 64 << 10 { 21 } else { 5 };
        let [ours, theirs @ ..]: [f64; 4] = in_turns(ROUNDS, |which| {
            run(rig, size, runs, which.checked_sub(1).map(|n| ORDERS[n]))
        })?;
        let theirs = theirs.into_iter().fold(f64::INFINITY, f64::min);
        report.figure(format!("batch_{name}_curail_us"), ours * 1e6);
        report.figure(format!("batch_{name}_driver_us"), theirs * 1e6);
        report.ratio(format!("batch_{name}_vs_driver_batch"), theirs / ours, Goal::AtLeast(goal));
    }
    Ok(())
}

/// Through curail, or the driver with this access order. Neither is timed making its list.
fn run(rig: &mut Rig, size: usize, runs: usize, order: Option<u32>) -> Result<f64> {
    let (stream, raw) = (rig.stream()?, rig.raw_streams[0]);
    let target = |index| rig.device.slice(scattered(index, size, 389)..)?.slice(..size);
    let targets: Vec<Buffer> = (0..ITEMS).map(target).collect::<curail::Result<_>>()?;
    let mut start = 0;
    let seconds = median_of(runs, || {
        start = rig.rotate(2 * ITEMS * size).start;
        let sources =
            (0..ITEMS).map(|index| &rig.source[start + scattered(index, size, 613)..][..size]);
        let Some(order) = order else {
            let items: Vec<_> = targets.iter().zip(sources).collect();
            return time(|| {
                Ok(stream.upload_batch(&items).and_then(|()| stream.synchronize(Wait::FOREVER))?)
            });
        };
        let mut to: Vec<u64> = targets.iter().map(Buffer::as_raw).collect();
        let mut from: Vec<u64> =
            sources.map(|source| source.as_ptr().expose_provenance() as u64).collect();
        let mut sizes = vec![size; ITEMS];
        let mut attributes =
            sys::CUmemcpyAttributes { srcAccessOrder: order, ..Default::default() };
        time(|| {
            let (to, from, sizes) = (to.as_mut_ptr(), from.as_mut_ptr(), sizes.as_mut_ptr());
            cu!(
                rig.driver,
                cuMemcpyBatchAsync_v2(to, from, sizes, ITEMS, &mut attributes, &mut 0, 1, raw)
            );
            cu!(rig.driver, cuStreamSynchronize(raw));
            Ok(())
        })
    })?;
    let landed = rig.read_back(rig.device.as_raw(), 2 * ITEMS * size)?;
    for index in 0..ITEMS {
        let sent = &rig.source[start + scattered(index, size, 613)..][..size];
        ensure!(&landed[scattered(index, size, 389)..][..size] == sent, "item {index} went wrong");
    }
    Ok(seconds)
}
