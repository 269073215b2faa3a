//! Finds the PTX in an image, which is what a program gives the driver to load.
//!
//! An image is PTX as text, a cubin of machine code, or a fatbin, in which nvcc puts both for several
//! GPUs. The runtime API passes a wrapper that points to a fatbin.

use std::ffi::{CStr, c_void};
use std::io::Read;

/// The first bytes of a fatbin.
pub const FATBIN_MAGIC: [u8; 4] = 0xba55_ed50_u32.to_le_bytes();
const WRAPPER_MAGIC: [u8; 4] = 0x4662_43b1_u32.to_le_bytes();
const ELF_MAGIC: [u8; 4] = *b"\x7fELF";
const HEADER_SIZE: usize = 16;
/// The version of a wrapper for a program that was built with `-rdc=true`.
const LINKED: u32 = 2;

const KIND_PTX: u64 = 1;
const FLAG_LZ4: u64 = 0x2000;
const FLAG_ZSTD: u64 = 0x8000;
/// No data grows by more than this factor when LZ4 unpacks it.
const LZ4_RATIO: usize = 255;

#[repr(C)]
struct Wrapper {
    magic: [u8; 4],
    version: u32,
    fatbin: *const c_void,
    /// For linked code, the fatbins of the files that it was linked from, up to a null. Only those
    /// have PTX.
    sources: *const *const c_void,
}

/// One file's PTX as it is stored, which is cheap to keep until one of its kernels is launched.
pub struct PackedPtx {
    bytes: Vec<u8>,
    flags: u64,
    /// Its size as text.
    pub size: usize,
}

/// The bytes of each image that `pointer` stands for. A cubin's are only its first four.
///
/// # Safety
/// It must point to a whole image or wrapper, which outlives the result.
pub unsafe fn images_at<'a>(pointer: *const c_void) -> Vec<&'a [u8]> {
    // SAFETY: the caller's promise. Text ends with a zero, and no magic number has one.
    let starts_with =
        |magic: [u8; 4]| (0..4).all(|at| unsafe { *pointer.cast::<u8>().add(at) } == magic[at]);
    // SAFETY: the caller's promise, for each kind of image.
    unsafe {
        if starts_with(WRAPPER_MAGIC) {
            let wrapper = &*pointer.cast::<Wrapper>();
            if wrapper.version != LINKED || wrapper.sources.is_null() {
                return images_at(wrapper.fatbin);
            }
            let sources = (0..).map(|at| *wrapper.sources.add(at)).take_while(|at| !at.is_null());
            sources.flat_map(|source| images_at(source)).collect()
        } else if starts_with(FATBIN_MAGIC) {
            let size = size_of_fatbin(&*pointer.cast::<[u8; HEADER_SIZE]>());
            vec![std::slice::from_raw_parts(pointer.cast(), size.unwrap_or(HEADER_SIZE))]
        } else if starts_with(ELF_MAGIC) {
            vec![&ELF_MAGIC]
        } else {
            vec![CStr::from_ptr(pointer.cast()).to_bytes()]
        }
    }
}

/// Whether the image is PTX as text, if it is anything.
pub fn is_text(image: &[u8]) -> bool {
    !image.starts_with(&FATBIN_MAGIC) && !image.starts_with(&ELF_MAGIC)
}

/// Whether [`images_at`] would stay within the bytes of a file, once a zero has been put after them.
pub fn is_whole(file: &[u8]) -> bool {
    match file.starts_with(&FATBIN_MAGIC) {
        true => size_of_fatbin(file).is_some_and(|size| size <= file.len()),
        false => !file.starts_with(&WRAPPER_MAGIC),
    }
}

fn size_of_fatbin(header: &[u8]) -> Option<usize> {
    let size = field(header, 6, 2)?.checked_add(field(header, 8, 8)?)?;
    isize::try_from(size).ok()?.try_into().ok()
}

/// The PTX in `image` for a GPU of `architecture`, such as 90. That is the newest which is not newer than
/// the GPU, or else the oldest. A fatbin may have it for several files. A damaged one gives none.
pub fn find_ptx(image: &[u8], architecture: u32) -> Vec<PackedPtx> {
    if is_text(image) {
        return vec![PackedPtx { bytes: image.into(), flags: 0, size: image.len() }];
    }
    let all =
        image.starts_with(&FATBIN_MAGIC).then(|| members(image)).flatten().unwrap_or_default();
    let distance =
        |target: u64| (target > architecture.into(), target.abs_diff(architecture.into()));
    let best = all.iter().map(|&(target, ..)| target).min_by_key(|&target| distance(target));
    let chosen = all.into_iter().filter(|&(target, ..)| Some(target) == best);
    let packed = chosen.map(|(_, header, payload)| {
        let flags = field(header, 40, 8)?;
        let (bytes, size) = match flags & (FLAG_LZ4 | FLAG_ZSTD) {
            0 => (payload, payload.len()),
            _ => (payload.get(..field(header, 16, 4)? as usize)?, field(header, 56, 8)? as usize),
        };
        Some(PackedPtx { bytes: bytes.into(), flags, size })
    });
    packed.collect::<Option<_>>().unwrap_or_default()
}

/// A member's architecture, its header and its payload.
type Member<'a> = (u64, &'a [u8], &'a [u8]);

/// The members of a fatbin that are PTX.
fn members(fatbin: &[u8]) -> Option<Vec<Member<'_>>> {
    let mut rest = fatbin.get(field(fatbin, 6, 2)? as usize..size_of_fatbin(fatbin)?)?;
    let mut found = Vec::new();
    while let Some(header_size) = field(rest, 4, 4).filter(|&size| size > 0) {
        let (header, after) = rest.split_at_checked(header_size as usize)?;
        let (payload, next) = after.split_at_checked(field(header, 8, 8)? as usize)?;
        if field(header, 0, 2)? == KIND_PTX {
            found.push((field(header, 28, 4)?, header, payload));
        }
        rest = next;
    }
    Some(found)
}

impl PackedPtx {
    /// The text, unless it is damaged or larger than a module may be.
    pub fn unpack(&self) -> Option<String> {
        (self.size <= crate::tree::LARGEST_MODULE).then_some(())?;
        let mut text = Vec::new();
        if self.flags & FLAG_ZSTD != 0 {
            let decoder = ruzstd::decoding::StreamingDecoder::new(&self.bytes[..]).ok()?;
            decoder.take(self.size as u64).read_to_end(&mut text).ok()?;
        } else if self.flags & FLAG_LZ4 != 0 {
            text = lz4_flex::decompress(&self.bytes, self.size.min(LZ4_RATIO * self.bytes.len()))
                .ok()?;
        } else {
            text.clone_from(&self.bytes);
        }
        Some(String::from_utf8_lossy(&text).trim_end_matches('\0').into())
    }
}

/// The little-endian number of `size` bytes at `offset`.
fn field(bytes: &[u8], offset: usize, size: usize) -> Option<u64> {
    let bytes = bytes.get(offset..offset + size)?;
    Some(bytes.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte)))
}
