//! Random programs on several streams and threads give the result of a sequential replay.

mod common;

use std::ffi::c_void;
use std::ops::Range;
use std::ptr::{from_ref, null_mut};
use std::sync::{Mutex, MutexGuard};

use common::sim::{PROFILES, is_simulator};
use common::*;
use curail::{
    Arg, Buffer, Context, Device, LaunchConfig, MemoryKind, Policy, Rect, Stream, StreamOptions,
    Use, sys,
};

const BUFFERS: usize = 5;
const STEPS: usize = 120;
const KINDS: [MemoryKind; 6] = {
    use MemoryKind::*;
    [Device, Device, Managed, Managed, Pinned, WriteCombined]
};

/// A mistake that a program makes on purpose. Such programs keep to device memory, where a race
/// gives wrong bytes and nothing worse.
#[derive(Clone, Copy, PartialEq)]
enum Mistake {
    None,
    /// One launch does not declare its input.
    HideOneInput,
    ManualPolicy,
}

/// A buffer, and what a sequential replay of the calls so far leaves in it.
struct Twin {
    buffer: Buffer,
    replay: Vec<u8>,
}

impl Twin {
    fn slice(&self, range: &Range<usize>) -> Buffer {
        self.buffer.slice(range.clone()).unwrap()
    }

    fn compare(&self, range: Range<usize>, seen: &[u8]) -> Result<(), String> {
        match self.replay[range.clone()].iter().zip(seen).position(|(a, b)| a != b) {
            Some(at) => {
                Err(format!("byte {} of {:?} memory", range.start + at, self.buffer.kind()))
            }
            None => Ok(()),
        }
    }

    fn download(&self, stream: &Stream, range: Range<usize>) -> Result<(), String> {
        self.compare(range.clone(), &download(stream, &self.slice(&range)))
    }
}

/// A call is made with its buffers locked, which fixes its place in their replay. Calls on other
/// buffers go on meanwhile, on the same streams.
struct Program {
    streams: Vec<Stream>,
    /// On another simulated GPU, for copies.
    far: Option<Stream>,
    twins: Vec<Mutex<Twin>>,
    /// Copies of released buffers.
    witnesses: Mutex<Vec<Twin>>,
    mistake: Mistake,
}

impl Program {
    fn run(seed: u64, mistake: Mistake) -> Result<(), String> {
        let random = &mut Random::new(seed);
        let context = &gpu().context;
        let stream = |_| match random.below(16) {
            // SAFETY: the legacy stream lives as long as its context.
            0 => unsafe { Stream::borrow(context, null_mut()) },
            1 => Stream::with_options(context, StreamOptions::new().blocking(true)),
            _ => Stream::new(context),
        };
        let streams = (0..=seed % 8).map(stream).map(Result::unwrap).collect();
        let far = (is_simulator() && Device::count().unwrap() > 1)
            .then(|| Stream::new(&Context::primary(1).unwrap()).unwrap());
        let twins = (0..BUFFERS).map(|_| Mutex::new(allocate(random, mistake))).collect();
        let program = &Self { streams, far, twins, witnesses: Mutex::default(), mistake };

        let threads = 1 + seed % 3;
        let outcome = std::thread::scope(|scope| {
            let work = |thread| {
                let mut random = Random::new(seed << 8 | thread);
                let mut hide = mistake == Mistake::HideOneInput && thread == 1;
                scope.spawn(move || {
                    (0..STEPS / threads as usize)
                        .try_for_each(|_| program.step(&mut random, &mut hide))
                })
            };
            let workers: Vec<_> = (1..=threads).map(work).collect();
            workers.into_iter().try_for_each(|worker| worker.join().unwrap())
        });
        let check = |twin: &Twin| twin.download(&program.streams[0], 0..twin.replay.len());
        let outcome = outcome
            .and_then(|()| program.twins.iter().try_for_each(|twin| check(&twin.lock().unwrap())))
            .and_then(|()| program.witnesses.lock().unwrap().iter().try_for_each(check));
        program.streams.iter().for_each(|stream| stream.synchronize(PATIENCE).unwrap());
        outcome.map_err(|what| format!("seed {seed}: {what} differs from the replay"))
    }

    fn lock_two(&self, random: &mut Random) -> [MutexGuard<'_, Twin>; 2] {
        let first = random.below(BUFFERS - 1);
        let second = first + 1 + random.below(BUFFERS - 1 - first);
        let mut pair = [first, second].map(|index| self.twins[index].lock().unwrap());
        pair.rotate_left(random.below(2));
        pair
    }

    fn step(&self, random: &mut Random, hide: &mut bool) -> Result<(), String> {
        let stream = &self.streams[random.below(self.streams.len())];
        let [mut target, source] = self.lock_two(random);
        let (to, from) = (random.range(target.replay.len()), random.range(source.replay.len()));
        let mappable = target.buffer.kind() != MemoryKind::Device;
        match random.below(32) {
            0..12 => {
                let mix = Mix::new(random, source.slice(&from), target.slice(&to));
                let input = &source.replay[from];
                for (byte, input) in target.replay[to].iter_mut().zip(input.iter().cycle()) {
                    *byte = byte.wrapping_mul(31).wrapping_add(*input).wrapping_add(mix.salt as u8);
                }
                match random.below(3) {
                    0 => mix.launch_in_scope(stream),
                    _ => mix.launch(stream, !(random.below(8) == 0 && std::mem::take(hide))),
                }
            }
            12..17 => {
                let len = to.len().min(from.len());
                let (to, from) = (to.start..to.start + len, from.start..from.start + len);
                let stream = self.far.as_ref().filter(|_| random.below(2) == 0).unwrap_or(stream);
                stream.copy(&target.slice(&to), &source.slice(&from)).unwrap();
                target.replay[to].copy_from_slice(&source.replay[from]);
            }
            17..19 => {
                let width = 1 + random.below(to.len().min(from.len()).min(40));
                let [target_pitch, source_pitch] = [0; 2].map(|_| width + random.below(80));
                let rows = 1
                    + ((to.len() - width) / target_pitch)
                        .min((from.len() - width) / source_pitch)
                        .min(20);
                let rect = Rect { width, rows, target_pitch, source_pitch };
                stream.copy_2d(&target.slice(&to), &source.slice(&from), rect).unwrap();
                for row in 0..rows {
                    target.replay[to.start + row * target_pitch..][..width].copy_from_slice(
                        &source.replay[from.start + row * source_pitch..][..width],
                    );
                }
            }
            19..22 => {
                let value = random.below(256) as u8;
                stream.fill(&target.slice(&to), value).unwrap();
                target.replay[to].fill(value);
            }
            22..24 if mappable => {
                let bytes = pattern(to.len(), random.next());
                let mut view = target.slice(&to).map_mut(PATIENCE).unwrap();
                target.compare(to.clone(), &view)?;
                view.copy_from_slice(&bytes);
                target.replay[to].copy_from_slice(&bytes);
            }
            22..27 => {
                let bytes = pattern(to.len(), random.next());
                stream.upload(&target.slice(&to), &bytes).unwrap();
                target.replay[to].copy_from_slice(&bytes);
            }
            27..29 if mappable => {
                target.compare(to.clone(), &target.slice(&to).map(PATIENCE).unwrap())?;
            }
            29 => target.download(stream, to)?,
            30.. if self.mistake == Mistake::None => {
                let buffer = gpu().buffer(MemoryKind::Device, target.replay.len());
                stream.copy(&buffer, &target.buffer).unwrap();
                let Twin { replay, .. } = std::mem::replace(
                    &mut *target,
                    Twin { buffer: buffer.clone(), replay: vec![] },
                );
                self.witnesses.lock().unwrap().push(Twin { buffer, replay });
                *target = allocate(random, self.mistake);
            }
            _ => {}
        }
        Ok(())
    }
}

fn allocate(random: &mut Random, mistake: Mistake) -> Twin {
    let kind = KINDS[if mistake == Mistake::None { random.below(KINDS.len()) } else { 0 }];
    // Few sizes, so that memory is reused; the rare one is large enough to be prefetched.
    let size = if kind == MemoryKind::Managed && random.below(12) == 0 { 288 << 10 } else { 2048 };
    let buffer = gpu().buffer(kind, size);
    if mistake == Mistake::ManualPolicy {
        // SAFETY: the program races on device memory, which gives no more than wrong bytes.
        unsafe { buffer.set_policy(Policy::Manual) }.unwrap();
    }
    Twin { buffer, replay: vec![0; size] }
}

/// A launch of the kernel `mix`.
struct Mix {
    input: Buffer,
    output: Buffer,
    sizes: [u64; 2],
    salt: u32,
    delay_ns: u64,
}

impl Mix {
    fn new(random: &mut Random, input: Buffer, output: Buffer) -> Self {
        let sizes = [input.len() as u64, output.len() as u64];
        let delay_ns = [0, 0, 20_000, 300_000][random.below(4)];
        Self { input, output, sizes, salt: random.below(256) as u32, delay_ns }
    }

    fn launch(&self, stream: &Stream, declare_input: bool) {
        let address = self.input.as_raw();
        let args = [
            if declare_input { Arg::input(&self.input) } else { Arg::value(&address) },
            Arg::value(&self.sizes[0]),
            Arg::output(&self.output),
            Arg::value(&self.sizes[1]),
            Arg::value(&self.salt),
            Arg::value(&self.delay_ns),
        ];
        // SAFETY: the sizes are the buffers', and a hidden input outlives the program's work.
        unsafe { stream.launch(gpu().kernel("mix"), LaunchConfig::linear(512), &args) }.unwrap();
    }

    fn launch_in_scope(&self, stream: &Stream) {
        fn at<T>(value: &T) -> *mut c_void {
            from_ref(value).cast_mut().cast()
        }
        let Self { input, output, sizes, salt, delay_ns } = self;
        let (from, to) = (input.as_raw(), output.as_raw());
        let mut args = [at(&from), at(&sizes[0]), at(&to), at(&sizes[1]), at(salt), at(delay_ns)];
        let (driver, mix) = (sys::driver().unwrap(), gpu().kernel("mix").as_raw());
        // SAFETY: the kernel touches the two declared buffers, whose sizes these are.
        let launched = unsafe {
            stream.scope(&[Use::read(input), Use::write(output)], |raw| {
                driver.cuLaunchKernel(
                    mix,
                    2,
                    1,
                    1,
                    256,
                    1,
                    1,
                    0,
                    raw,
                    args.as_mut_ptr(),
                    null_mut(),
                )
            })
        };
        assert_eq!(launched.unwrap(), sys::CUDA_SUCCESS);
    }
}

fn check_seeds(seeds: Range<u64>) {
    seeds.for_each(|seed| Program::run(seed, Mistake::None).unwrap());
    assert!(gpu().context.take_error().is_none());
}

#[test]
fn random_programs_equal_a_sequential_replay() {
    check_seeds(0..96);
}

#[test]
fn random_programs_equal_their_replay_with_attachment_forced() {
    in_own_process_with(&[("CURAIL_FORCE_ATTACH", "1")], || check_seeds(100..148));
}

#[test]
fn random_programs_equal_their_replay_on_every_profile() {
    for (profile, seed) in PROFILES.into_iter().zip(["1", "2", "3", "4"]) {
        let settings =
            [("CURAIL_DRIVER", "sim"), ("CURAIL_SIM_PROFILE", profile), ("CURAIL_SIM_SEED", seed)];
        in_own_process_with(&settings, || check_seeds(200..248));
    }
}

#[test]
fn the_replay_catches_one_undeclared_read() {
    assert!((0..1000).any(|seed| Program::run(seed, Mistake::HideOneInput).is_err()));
}

#[test]
fn the_replay_catches_programs_whose_waits_are_left_out() {
    assert!((0..1000).any(|seed| Program::run(seed, Mistake::ManualPolicy).is_err()));
}
