//! Frames from one process to another: through a channel, through shared memory and a flag that are
//! written by hand, and through the host's memory.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd};
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicU64, Ordering::*};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use curail::MemoryKind::{Device, Pinned};
use curail::{
    Arg, Buffer, BufferOptions, Delivery, Kernel, LaunchConfig, Publisher, PublisherOptions,
    Stream, Subscriber, Wait,
};

use crate::report::{Goal, Report};
use crate::rig::*;

/// The argument by which the benchmark is the subscriber.
pub const CHILD: &str = "--subscriber";
const PATIENCE: Duration = Duration::from_secs(20);
/// Handovers by hand and by the channel take turns.
const HANDOVERS: u64 = 600;
const SMALL: usize = 256;
/// The words of a 4K frame in RGB24.
const FRAME: usize = 3840 * 2160 * 3 / 4;
const FRAMES: u64 = 600;
const SLOTS: usize = 4;

/// What both processes map: some counters, and then a ring of frames.
struct HostMemory {
    start: *mut u8,
}

#[repr(C)]
struct Counters {
    sent: AtomicU64,
    answered: AtomicU64,
    /// When the last answer was ready.
    answered_ns: AtomicU64,
}

impl HostMemory {
    const SIZE: usize = 2 * MIB + SLOTS * 4 * FRAME;

    fn map(path: &Path) -> Result<Self> {
        let file =
            File::options().read(true).write(true).create(true).truncate(false).open(path)?;
        file.set_len(Self::SIZE as u64)?;
        let (anywhere, rights) = (std::ptr::null_mut(), libc::PROT_READ | libc::PROT_WRITE);
        // SAFETY: the mapping is a new one, and is never unmapped.
        let start = unsafe {
            libc::mmap(anywhere, Self::SIZE, rights, libc::MAP_SHARED, file.as_raw_fd(), 0)
        };
        ensure!(start != libc::MAP_FAILED, "no shared memory");
        Ok(Self { start: start.cast() })
    }

    fn counters(&self) -> &Counters {
        // SAFETY: the mapping starts with them, and they are atomic.
        unsafe { &*self.start.cast() }
    }

    fn slots(&self, rig: &Rig) -> Result<Vec<Buffer<u32>>> {
        // SAFETY: the frames are within the mapping, and the counters order their uses.
        let ring = unsafe {
            Buffer::register(&rig.context, self.start.add(2 * MIB).cast(), SLOTS * FRAME, || ())
        }?;
        (0..SLOTS).map(|slot| Ok(ring.slice(slot * FRAME..(slot + 1) * FRAME)?)).collect()
    }
}

fn spin_until(counter: &AtomicU64, count: u64) -> Result<()> {
    let start = Instant::now();
    while counter.load(Acquire) < count {
        ensure!(start.elapsed() < PATIENCE, "the other process has stopped");
    }
    Ok(())
}

/// By a clock that all processes share.
fn now_ns() -> u64 {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a live local.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut now) };
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

/// What each side has. Its work is to add a number to some words.
struct Side<'a> {
    rig: &'a Rig,
    stream: Stream,
    kernel: Kernel,
    host: HostMemory,
    own: Buffer<u32>,
}

impl<'a> Side<'a> {
    fn new(rig: &'a Rig, folder: &Path) -> Result<Self> {
        let (stream, kernel) = (rig.stream()?, rig.module.kernel("add_scalar")?);
        let (host, own) =
            (HostMemory::map(&folder.join("memory"))?, Buffer::new(&rig.context, Device, FRAME)?);
        own.synchronize(curail::Access::Write, Wait::FOREVER)?;
        Ok(Self { rig, stream, kernel, host, own })
    }

    fn add(&self, to: &Buffer<u32>, from: &Buffer<u32>, value: u64, len: usize) -> Result<()> {
        let (value, n) = (value as u32, len as u64);
        let args = [Arg::input(from), Arg::output(to), Arg::value(&value), Arg::value(&n)];
        // SAFETY: both buffers have at least n words.
        Ok(unsafe { self.stream.launch(&self.kernel, LaunchConfig::linear(len), &args) }?)
    }

    /// The same for a few words in raw calls, until it is done.
    fn add_by_hand(&self, to: &Buffer<u32>, from: &Buffer<u32>, value: u64) -> Result<()> {
        let (raw, values) =
            (self.rig.raw_streams[0], [from.as_raw(), to.as_raw(), value, SMALL as u64]);
        self.rig.launch_raw(self.kernel.as_raw(), raw, [1, SMALL as u32], values)?;
        cu!(self.rig.driver, cuStreamSynchronize(raw));
        Ok(())
    }
}

pub fn subscribe(folder: &Path) -> Result<()> {
    let rig = Rig::new(MIB)?;
    let side = Side::new(&rig, folder)?;
    let (Counters { sent, answered, answered_ns }, slots) =
        (side.host.counters(), side.host.slots(&rig)?);
    let shared = Buffer::<u32>::import(&rig.context, std::io::stdin().as_fd(), SMALL)?;
    let result = Buffer::<u32>::new(&rig.context, Pinned, SMALL)?;
    let subscriber =
        Subscriber::connect(&rig.context, folder.join("channel"), Delivery::Every, PATIENCE)?;
    for number in 1..=HANDOVERS {
        if number % 2 == 1 {
            spin_until(sent, number)?;
            side.add_by_hand(&result, &shared, 1)?;
        } else {
            side.add(&result, &subscriber.receive(PATIENCE)?.buffer.cast()?, 1, SMALL)?;
            side.stream.synchronize(PATIENCE)?;
        }
        answered_ns.store(now_ns(), Relaxed);
        ensure!(
            *result.map(PATIENCE)? == [number as u32 + 1; SMALL],
            "handover {number} went wrong"
        );
        answered.store(number, Release);
    }

    let check_last = |number: u64| {
        side.stream.copy(&result, &side.own.slice(FRAME - SMALL..)?)?;
        ensure!(*result.map(PATIENCE)? == [number as u32 + 1; SMALL], "frame {number} went wrong");
        answered.store(number, Release);
        Ok(())
    };
    for _ in 0..FRAMES {
        side.add(&side.own, &subscriber.receive(PATIENCE)?.buffer.cast()?, 1, FRAME)?;
    }
    check_last(HANDOVERS + FRAMES)?;
    for number in HANDOVERS + FRAMES + 1..=HANDOVERS + 2 * FRAMES {
        spin_until(sent, number)?;
        side.stream.copy(&side.own, &slots[number as usize % SLOTS])?;
        side.add(&side.own, &side.own, 1, FRAME)?;
        check_last(number)?;
    }
    Ok(())
}

fn publish(
    side: &Side,
    publisher: &Publisher,
    shared: &Buffer<u32>,
    report: &mut Report,
) -> Result<()> {
    let (Counters { sent, answered, answered_ns }, slots) =
        (side.host.counters(), side.host.slots(side.rig)?);
    publisher.wait_for_subscribers(1, PATIENCE)?;
    let mut numbers = 1..;
    let [by_hand, by_channel] = in_turns(HANDOVERS as usize / 2, |which| {
        let (number, slot) = (numbers.next().unwrap_or(0), publisher.acquire(PATIENCE)?);
        let (words, start) = (slot.buffer().cast()?, now_ns());
        if which == 0 {
            side.add_by_hand(shared, &side.own, number)?;
            sent.store(number, Release);
        } else {
            side.add(&words, &side.own, number, SMALL)?;
            slot.publish(4 * SMALL, 0, &[])?;
        }
        spin_until(answered, number)?;
        Ok((answered_ns.load(Relaxed) - start) as f64 / 1e9)
    })?;
    report.figure("handover_by_hand_us", by_hand * 1e6);
    report.figure("handover_by_channel_us", by_channel * 1e6);
    report.ratio("handover_vs_manual", by_channel / by_hand, Goal::AtMost(1.15));

    let through_the_channel = time(|| {
        for number in numbers.by_ref().take(FRAMES as usize) {
            let slot = publisher.acquire(PATIENCE)?;
            side.add(&slot.buffer().cast()?, &side.own, number, FRAME)?;
            slot.publish(4 * FRAME, 0, &[])?;
        }
        spin_until(answered, HANDOVERS + FRAMES)
    })?;
    let frame = Buffer::new(&side.rig.context, Device, FRAME)?;
    let through_the_host = time(|| {
        for number in numbers.by_ref().take(FRAMES as usize) {
            side.add(&frame, &side.own, number, FRAME)?;
            spin_until(answered, number - SLOTS as u64)?;
            side.stream.copy(&slots[number as usize % SLOTS], &frame)?;
            side.stream.synchronize(Wait::FOREVER.spinning())?;
            sent.store(number, Release);
        }
        spin_until(answered, HANDOVERS + 2 * FRAMES)
    })?;
    report.figure("frames_4k_by_channel_per_s", FRAMES as f64 / through_the_channel);
    report.figure("frames_4k_through_host_per_s", FRAMES as f64 / through_the_host);
    Ok(())
}

pub fn measure(rig: &mut Rig, report: &mut Report) -> Result<()> {
    let folder = Path::new("/dev/shm").join(format!("curail-bench-{}", std::process::id()));
    std::fs::create_dir(&folder)?;
    let measured = (|| {
        let options = PublisherOptions::new(4 * FRAME).slots(SLOTS);
        let (side, publisher) = (
            Side::new(rig, &folder)?,
            Publisher::new(&rig.context, folder.join("channel"), options)?,
        );
        let shared = Buffer::new(&rig.context, BufferOptions::from(Device).shareable(true), SMALL)?;
        let mut child = Command::new(std::env::current_exe()?)
            .arg(CHILD)
            .arg(&folder)
            .stdin(shared.export()?)
            .spawn()?;
        let published =
            publish(&side, &publisher, &shared, report).inspect_err(|_| drop(child.kill()));
        ensure!(child.wait()?.success() || published.is_err(), "the subscriber failed");
        published
    })();
    std::fs::remove_dir_all(&folder)?;
    measured
}
