//! Work from one buffer to another that can be queued or captured, and what it does to the bytes.

use std::ffi::c_void;
use std::ops::Range;
use std::ptr::{from_ref, null_mut};

use curail::{Arg, Buffer, LaunchConfig, Rect, Stream, Use, Volume, sys};

use curail_testing::*;

/// How a launch reaches the driver.
#[derive(Clone, Copy, PartialEq)]
pub enum Route {
    Declared,
    /// The output is passed as a bare address, which curail must find.
    OutputAsValue,
    /// A mistake: the input is passed as an address that is not to be ordered.
    HiddenInput,
    Scope,
}

pub enum Kind {
    Launch {
        salt: u32,
        delay_ns: u64,
        route: Route,
    },
    Copy,
    Copy2d(Rect),
    /// Two of every three of those rows, as slices.
    Copy3d(Rect),
    /// The same rows, as the items of a batch.
    CopyBatch(Rect),
    Fill(u8),
    /// With a value that the driver cannot repeat.
    WideFill([u8; 3]),
}

pub struct Operation {
    pub kind: Kind,
    to: Range<usize>,
    from: Range<usize>,
}

/// Rows that fit in both lengths. Now and then they are thin, and as many as fit.
pub fn random_rect(random: &mut Random, target_len: usize, source_len: usize) -> Rect {
    let (widest, widest_gap, most_rows) =
        [(3, 4, 5000), (40, 80, 20), (40, 80, 20)][random.below(3)];
    let width = 1 + random.below(target_len.min(source_len).min(widest));
    let [target_pitch, source_pitch] = [0; 2].map(|_| width + random.below(widest_gap));
    let more = ((target_len - width) / target_pitch).min((source_len - width) / source_pitch);
    Rect { width, rows: 1 + more.min(most_rows), target_pitch, source_pitch }
}

/// The target's and the source's bytes of each row.
pub fn rows(rect: Rect) -> impl Iterator<Item = [Range<usize>; 2]> {
    let pitches = [rect.target_pitch, rect.source_pitch];
    (0..rect.rows).map(move |row| pitches.map(|pitch| row * pitch..row * pitch + rect.width))
}

impl Operation {
    pub fn new(random: &mut Random, target_len: usize, source_len: usize) -> Self {
        let (mut to, mut from) = (random.range(target_len), random.range(source_len));
        let kind = match random.below(24) {
            0..12 => Kind::Launch {
                salt: random.below(256) as u32,
                delay_ns: [0, 0, 20_000, 300_000][random.below(4)],
                route: [Route::Scope, Route::OutputAsValue, Route::Declared, Route::Declared]
                    [random.below(4)],
            },
            12..16 => {
                let len = to.len().min(from.len());
                (to.end, from.end) = (to.start + len, from.start + len);
                Kind::Copy
            }
            16 => {
                let rect = random_rect(random, to.len(), from.len());
                Kind::Copy3d(Rect { rows: rect.rows.min(40) / 3 * 3, ..rect })
            }
            17..19 => Kind::Copy2d(random_rect(random, to.len(), from.len())),
            19 => {
                let rect = random_rect(random, to.len(), from.len());
                Kind::CopyBatch(Rect { rows: rect.rows.min(40), ..rect })
            }
            20 => {
                to.end -= to.len() % 3;
                Kind::WideFill([0; 3].map(|_| random.below(256) as u8))
            }
            _ => Kind::Fill(random.below(256) as u8),
        };
        Self { kind, to, from }
    }

    /// Whether a stream of any context can do it.
    pub fn is_copy(&self) -> bool {
        matches!(self.kind, Kind::Copy | Kind::Copy2d(_) | Kind::Copy3d(_) | Kind::CopyBatch(_))
    }

    pub fn apply(&self, target: &mut [u8], source: &[u8]) {
        let (target, source) = (&mut target[self.to.clone()], &source[self.from.clone()]);
        match self.kind {
            Kind::Launch { salt, .. } => {
                for (byte, input) in target.iter_mut().zip(source.iter().cycle()) {
                    *byte = byte.wrapping_mul(31).wrapping_add(*input).wrapping_add(salt as u8);
                }
            }
            Kind::Copy => target.copy_from_slice(source),
            Kind::Copy2d(rect) | Kind::CopyBatch(rect) => {
                rows(rect).for_each(|[to, from]| target[to].copy_from_slice(&source[from]));
            }
            Kind::Copy3d(rect) => {
                let copied = rows(rect).enumerate().filter(|(row, _)| row % 3 < 2);
                copied.for_each(|(_, [to, from])| target[to].copy_from_slice(&source[from]));
            }
            Kind::Fill(value) => target.fill(value),
            Kind::WideFill(value) => {
                target.chunks_mut(3).for_each(|part| part.copy_from_slice(&value))
            }
        }
    }

    pub fn queue(&self, stream: &Stream, target: &Buffer, source: &Buffer) {
        let (target, source) =
            (&target.slice(self.to.clone()).unwrap(), &source.slice(self.from.clone()).unwrap());
        match self.kind {
            Kind::Launch { salt, delay_ns, route } => {
                launch(stream, target, source, salt, delay_ns, route)
            }
            Kind::Copy => stream.copy(target, source),
            Kind::Copy2d(rect) => stream.copy_2d(target, source, rect),
            Kind::Copy3d(rect) => {
                let volume = Volume {
                    rect: Rect { rows: 2, ..rect },
                    slices: rect.rows / 3,
                    target_slice_pitch: 3 * rect.target_pitch,
                    source_slice_pitch: 3 * rect.source_pitch,
                };
                stream.copy_3d(target, source, volume)
            }
            Kind::CopyBatch(rect) => {
                let slice =
                    |[to, from]: [_; 2]| (target.slice(to).unwrap(), source.slice(from).unwrap());
                let items: Vec<(Buffer, Buffer)> = rows(rect).map(slice).collect();
                stream.copy_batch(&items.iter().map(|(to, from)| (to, from)).collect::<Vec<_>>())
            }
            Kind::Fill(value) => stream.fill(target, value),
            Kind::WideFill(value) => stream.fill(&target.cast().unwrap(), value),
        }
        .unwrap();
    }
}

/// Launches the kernel `mix`.
fn launch(
    stream: &Stream,
    output: &Buffer,
    input: &Buffer,
    salt: u32,
    delay_ns: u64,
    route: Route,
) -> curail::Result<()> {
    fn at<T>(value: &T) -> *mut c_void {
        from_ref(value).cast_mut().cast()
    }
    let (mix, from, to) = (gpu().kernel("mix"), input.as_raw(), output.as_raw());
    let sizes = [input.len() as u64, output.len() as u64];
    if route == Route::Scope {
        let mut args = [at(&from), at(&sizes[0]), at(&to), at(&sizes[1]), at(&salt), at(&delay_ns)];
        let (driver, mix, args) = (sys::driver()?, mix.as_raw(), args.as_mut_ptr());
        // SAFETY: the kernel touches the two declared buffers, whose sizes these are.
        let launched = unsafe {
            stream.scope(&[Use::read(input), Use::write(output)], |raw| {
                driver.cuLaunchKernel(mix, 2, 1, 1, 256, 1, 1, 0, raw, args, null_mut())
            })
        };
        return launched.map(|result| assert_eq!(result, sys::CUDA_SUCCESS));
    }
    let args = [
        if route == Route::HiddenInput { Arg::unordered(&from) } else { Arg::input(input) },
        Arg::value(&sizes[0]),
        if route == Route::OutputAsValue && !output.is_empty() {
            Arg::value(&to)
        } else {
            Arg::output(output)
        },
        Arg::value(&sizes[1]),
        Arg::value(&salt),
        Arg::value(&delay_ns),
    ];
    // SAFETY: the sizes are the buffers', and a hidden input outlives the program's work.
    unsafe { stream.launch(mix, LaunchConfig::linear(512), &args) }
}
