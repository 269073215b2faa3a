//! Data, files and devices to try things on.

use std::path::PathBuf;

use curail::{Arg, Buffer, Kernel, LaunchConfig, MemoryKind, Pod, Rect, Stream};

pub const KINDS: [MemoryKind; 4] =
    [MemoryKind::Device, MemoryKind::Pinned, MemoryKind::WriteCombined, MemoryKind::Managed];

/// Runs `body` on the chosen driver, and then on each simulated Jetson.
pub fn everywhere(body: impl Fn()) {
    if !super::is_child() {
        body();
    }
    super::sim::on_simulator("jetson-nano", &body);
    super::sim::on_simulator("jetson-orin", &body);
}

/// A new buffer, to which `values` are being uploaded.
pub fn holding<T: Pod>(stream: &Stream, kind: MemoryKind, values: &[T]) -> Buffer<T> {
    let buffer = Buffer::new(stream.context(), kind, values.len()).unwrap();
    stream.upload(&buffer, values).unwrap();
    buffer
}

/// What a 2D copy should make of `target`.
pub fn with_rows(mut target: Vec<u8>, source: &[u8], rect: Rect) -> Vec<u8> {
    for row in 0..rect.rows {
        target[row * rect.target_pitch..][..rect.width]
            .copy_from_slice(&source[row * rect.source_pitch..][..rect.width]);
    }
    target
}

/// A folder for the running test, which is removed when dropped.
pub struct Scratch(pub PathBuf);

impl Scratch {
    pub fn new() -> Self {
        let name = format!("curail-{}-{:?}", std::process::id(), std::thread::current().id());
        let folder = std::env::temp_dir().join(name.replace(['(', ')'], ""));
        std::fs::create_dir_all(&folder).unwrap();
        Self(folder)
    }

    pub fn write(&self, name: &str, contents: &[u8]) -> PathBuf {
        let path = self.0.join(name);
        std::fs::write(&path, contents).unwrap();
        path
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        drop(std::fs::remove_dir_all(&self.0));
    }
}

/// Launches `add_scalar` over a few numbers in this shape, and checks its result.
pub fn add_with(kernel: &Kernel, config: LaunchConfig) -> curail::Result<()> {
    let stream = super::gpu().stream();
    let numbers = holding(&stream, MemoryKind::Device, &[1u32, 2, 3]);
    let args = [Arg::input(&numbers), Arg::output(&numbers), Arg::value(&10u32), Arg::value(&3u64)];
    // SAFETY: the kernel reads and writes three elements.
    unsafe { stream.launch(kernel, config, &args) }?;
    assert_eq!(super::download(&stream, &numbers), [11, 12, 13]);
    Ok(())
}
