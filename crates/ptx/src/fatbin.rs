//! Finds the PTX in a fatbin, which is the container that nvcc puts a file's kernels in.

use std::io::Read;

/// The first bytes of a fatbin.
pub const MAGIC: [u8; 4] = 0xba55_ed50_u32.to_le_bytes();
/// The size of a fatbin's header.
pub const HEADER_SIZE: usize = 16;
/// More PTX than this is a library's. It would take longer to unpack than its kernels take to run.
pub const LARGEST_PTX: usize = 8 << 20;

const KIND_PTX: u64 = 1;
const FLAG_LZ4: u64 = 0x2000;
const FLAG_ZSTD: u64 = 0x8000;

/// PTX as it is stored, which is cheap to keep until one of its kernels is launched.
pub struct PackedPtx {
    bytes: Vec<u8>,
    flags: u64,
    unpacked_size: usize,
}

/// The size of the whole fatbin that begins with `header`.
pub fn size(header: &[u8; HEADER_SIZE]) -> Option<usize> {
    field(header, 6, 2)?.checked_add(field(header, 8, 8)?)?.try_into().ok()
}

/// The PTX that is nearest to a GPU of `architecture`, such as 90, without being newer than it.
pub fn find_ptx(fatbin: &[u8], architecture: u32) -> Option<PackedPtx> {
    let (mut rest, mut best) = (fatbin.get(field(fatbin, 6, 2)? as usize..)?, None);
    while let Some(header_size) = field(rest, 4, 4).filter(|&size| size > 0) {
        let (header, after) = rest.split_at_checked(header_size as usize)?;
        let (payload, next) = after.split_at_checked(field(header, 8, 8)? as usize)?;
        let target = field(header, 28, 4)?;
        let is_nearer = best.is_none_or(|(nearest, _, _)| target > nearest);
        if field(header, 0, 2)? == KIND_PTX && target <= architecture.into() && is_nearer {
            best = Some((target, header, payload));
        }
        rest = next;
    }
    let (_, header, payload) = best?;
    let flags = field(header, 40, 8)?;
    let (bytes, unpacked_size) = match flags & (FLAG_LZ4 | FLAG_ZSTD) {
        0 => (payload, payload.len()),
        _ => (payload.get(..field(header, 16, 4)? as usize)?, field(header, 56, 8)? as usize),
    };
    (unpacked_size <= LARGEST_PTX).then(|| PackedPtx { bytes: bytes.into(), flags, unpacked_size })
}

impl PackedPtx {
    /// PTX that a program has given as text.
    pub fn from_text(text: &[u8]) -> Option<Self> {
        let unpacked_size = text.len();
        (unpacked_size <= LARGEST_PTX).then(|| Self { bytes: text.into(), flags: 0, unpacked_size })
    }

    /// The text, unless it is damaged.
    pub fn unpack(&self) -> Option<String> {
        let mut text = Vec::new();
        if self.flags & FLAG_ZSTD != 0 {
            let decoder = ruzstd::decoding::StreamingDecoder::new(&self.bytes[..]).ok()?;
            decoder.take(self.unpacked_size as u64).read_to_end(&mut text).ok()?;
        } else if self.flags & FLAG_LZ4 != 0 {
            text = lz4_flex::decompress(&self.bytes, self.unpacked_size).ok()?;
        } else {
            text.clone_from(&self.bytes);
        }
        Some(String::from_utf8_lossy(&text).into_owned())
    }
}

/// The little-endian number of `size` bytes at `offset`.
fn field(bytes: &[u8], offset: usize, size: usize) -> Option<u64> {
    let bytes = bytes.get(offset..offset + size)?;
    Some(bytes.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte)))
}
