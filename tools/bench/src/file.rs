//! Loading 4 GiB of 256 tensors from a safetensors file, against three loaders and against the disk.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context as _, Result, ensure};
use curail::{Buffer, Context, MemoryKind, Stream, Wait};
use safetensors::tensor::Metadata;
use serde_json::json;

use crate::report::{Goal, Report};
use crate::rig::*;

/// The argument by which the benchmark loads a file as the first thing that a process does.
pub const CHILD: &str = "--first-load";
const TENSOR: usize = 16 * MIB;
const TENSORS: usize = 256;
/// The disk is slow, and a smaller file gives the same rate.
const TENSORS_ON_DISK: usize = 64;

struct Model(PathBuf);

impl Model {
    fn new(rig: &Rig, folder: &Path, tensors: usize) -> Result<Self> {
        let model = Self(folder.join(format!("curail-bench-{}.safetensors", std::process::id())));
        let describe = |index: usize| {
            let offsets = [index * TENSOR, (index + 1) * TENSOR];
            (index.to_string(), json!({"dtype": "U8", "shape": [TENSOR], "data_offsets": offsets}))
        };
        let header = serde_json::Value::from_iter((0..tensors).map(describe)).to_string();
        let header = format!("{header:<0$}", header.len().next_multiple_of(8));
        let mut file = File::create(&model.0)?;
        file.write_all(&(header.len() as u64).to_le_bytes())?;
        file.write_all(header.as_bytes())?;
        (0..tensors).try_for_each(|index| file.write_all(contents(rig, index)))?;
        file.sync_all()?;
        Ok(model)
    }

    /// The seconds of one load, which is verified if asked.
    fn time_load(&self, rig: &Rig, verifies: bool) -> Result<f64> {
        let (stream, mut tensors) = (rig.stream()?, Vec::new());
        let seconds = time(|| load(&stream, &self.0).map(|loaded| tensors = loaded))?;
        let mut landed = vec![0; if verifies { TENSOR } else { 0 }];
        for (name, tensor) in tensors.iter().filter(|_| verifies) {
            stream.download(&mut landed, tensor)?;
            ensure!(landed == contents(rig, name.parse()?), "tensor {name} went wrong");
        }
        Ok(seconds)
    }

    fn leave_the_page_cache(&self) -> Result<()> {
        let file = File::open(&self.0)?;
        // SAFETY: the descriptor is open.
        let result =
            unsafe { libc::posix_fadvise(file.as_raw_fd(), 0, 0, libc::POSIX_FADV_DONTNEED) };
        ensure!(result == 0, "the file stays in the page cache");
        Ok(())
    }

    /// The seconds in which eight threads read `size` bytes past the page cache, with no GPU.
    fn time_direct_read(&self, size: usize) -> Result<f64> {
        const THREADS: usize = 8;
        let file = File::options().read(true).custom_flags(libc::O_DIRECT).open(&self.0)?;
        let read = |first: usize| {
            let mut room = vec![0u8; 4 * MIB + 4096];
            let start = room.as_ptr().align_offset(4096);
            let mut offsets = (first * 4 * MIB..size).step_by(THREADS * 4 * MIB);
            offsets.try_for_each(|at| file.read_exact_at(&mut room[start..][..4 * MIB], at as u64))
        };
        time(|| {
            std::thread::scope(|scope| {
                let all: Vec<_> =
                    (0..THREADS).map(|first| scope.spawn(move || read(first))).collect();
                all.into_iter().try_for_each(|thread| Ok(thread.join().expect("no panic")?))
            })
        })
    }
}

impl Drop for Model {
    fn drop(&mut self) {
        drop(std::fs::remove_file(&self.0));
    }
}

/// No two tensors have the same.
fn contents(rig: &Rig, index: usize) -> &[u8] {
    &rig.source[index * 3 * MIB..][..TENSOR]
}

/// All that `examples/load_safetensors` does: the header, the allocation and the bytes, until done.
fn load(stream: &Stream, path: &Path) -> Result<Vec<(String, Buffer)>> {
    let (mut file, mut size) = (File::open(path)?, [0; 8]);
    file.read_exact(&mut size)?;
    let mut header = vec![0; u64::from_le_bytes(size) as usize];
    file.read_exact(&mut header)?;
    let metadata: Metadata = serde_json::from_slice(&header)?;
    let arena = Buffer::new(stream.context(), MemoryKind::Device, metadata.data_len())?;
    let (mut tensors, mut offsets) = (Vec::new(), Vec::new());
    for (name, info) in metadata.tensors() {
        tensors.push((name, arena.slice(info.data_offsets.0..info.data_offsets.1)?));
        offsets.push((8 + header.len() + info.data_offsets.0) as u64);
    }
    let items: Vec<_> = tensors.iter().map(|(_, tensor)| tensor).zip(offsets).collect();
    stream.upload_file(path, &items)?;
    stream.synchronize(Wait::FOREVER)?;
    Ok(tensors)
}

/// Prints the seconds that it takes to open the context, and then to load the file.
pub fn first_load(path: &Path) -> Result<()> {
    let mut stream = None;
    let opening = time(|| Ok(Stream::new(&Context::primary(0)?).map(|new| stream = Some(new))?))?;
    let loading = time(|| load(&stream.context("a stream")?, path).map(std::mem::forget))?;
    println!("opening {opening}\nloading {loading}");
    Ok(())
}

pub fn measure(rig: &mut Rig, report: &mut Report) -> Result<()> {
    let (model, size) = (Model::new(rig, Path::new("/dev/shm"), TENSORS)?, TENSORS * TENSOR);
    model.time_load(rig, true)?;
    // The pool does not keep so large a buffer, and freeing it must not fall into the next load.
    let loads = || {
        median_of(7, || {
            rig.context.trim()?;
            rig.stream()?.upload(&rig.device.slice(..64 * MIB)?, &rig.source[..64 * MIB])?;
            model.time_load(rig, false)
        })
    };
    let (by_default, threads) = (loads()?, curail::transfer_threads()?);
    curail::set_transfer_threads((std::thread::available_parallelism()?.get() - 1).min(64))?;
    let on_all_cores = loads();
    curail::set_transfer_threads(threads)?;
    let on_all_cores = on_all_cores?;
    report.figure("file_load_gb_s", gb_per_second(size, by_default));
    report.figure("file_load_on_all_cores_gb_s", gb_per_second(size, on_all_cores));

    let first = named_seconds(Command::new(std::env::current_exe()?).arg(CHILD).arg(&model.0))?;
    report.figure("file_first_load_gb_s", gb_per_second(size, first[1].1));
    report
        .figure("file_first_load_with_context_gb_s", gb_per_second(size, first[0].1 + first[1].1));

    let script = include_str!("../file_loaders.py");
    let theirs = named_seconds(Command::new("python3").args(["-c", script]).arg(&model.0))?;
    for (name, seconds) in &theirs {
        report.figure(format!("file_load_{name}_gb_s"), gb_per_second(size, *seconds));
    }
    let best = theirs.iter().map(|(_, seconds)| *seconds).fold(f64::INFINITY, f64::min);
    report.ratio("file_load_vs_best_loader", best / on_all_cores, Goal::AtLeast(1.1));
    Ok(())
}

pub fn from_disk(rig: &mut Rig, report: &mut Report) -> Result<()> {
    let (model, size) =
        (Model::new(rig, Path::new("/var/tmp"), TENSORS_ON_DISK)?, TENSORS_ON_DISK * TENSOR);
    let [ours, direct] = in_turns(3, |which| {
        model.leave_the_page_cache()?;
        if which == 0 { model.time_load(rig, true) } else { model.time_direct_read(size) }
    })?;
    report.figure("file_load_from_disk_gb_s", gb_per_second(size, ours));
    report.figure("disk_direct_read_gb_s", gb_per_second(size, direct));
    Ok(())
}
