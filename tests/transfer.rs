//! Uploads and downloads of ordinary memory.

mod common;

use common::*;
use curail::MemoryKind;

#[test]
fn every_size_and_alignment_makes_the_round_trip() {
    let gpu = gpu();
    let (up, down) = (gpu.stream(), gpu.stream());
    for (seed, size) in [1, 63, 4097, 131_072, 131_073, 1_000_003, (9 << 20) + 5, (70 << 20) + 1]
        .into_iter()
        .enumerate()
    {
        let data = pattern(size + seed, seed as u64);
        let buffer = gpu.buffer::<u8>(MemoryKind::Device, size + 3).slice(3..).unwrap();
        up.upload(&buffer, &data[seed..]).unwrap();
        assert!(download(&down, &buffer) == data[seed..], "{size} bytes");
    }
}
