//! The parts from which the traced programs are made.

use std::time::Duration;

use curail::{Access, Arg, Buffer, Context, LaunchConfig, MemoryKind, Stream, Use, Wait};

use crate::command::Traced;
use curail_testing::{Gpu, sim};

pub const MIB: usize = 1 << 20;

pub struct Lab {
    pub context: Context,
    pub gpu: Gpu,
}

impl Lab {
    pub fn in_context(context: Context) -> Self {
        Self { gpu: Gpu::new(context.clone()), context }
    }

    pub fn streams<const N: usize>(&self) -> [Stream; N] {
        std::array::from_fn(|_| Stream::new(&self.context).unwrap())
    }

    pub fn pinned(&self, size: usize) -> Buffer {
        // SAFETY: the host never reads these bytes.
        unsafe { Buffer::uninit(&self.context, MemoryKind::Pinned, size) }.unwrap()
    }

    pub fn device(&self, label: &str, size: usize) -> Buffer {
        let buffer = Buffer::new(&self.context, MemoryKind::Device, size).unwrap();
        buffer.set_label(label);
        buffer.synchronize(Access::Write, Wait::FOREVER).unwrap();
        buffer
    }

    /// A kernel of `blocks` large blocks, each of which takes `time`.
    pub fn spin(&self, stream: &Stream, blocks: u32, time: Duration) {
        let (config, ns) =
            (LaunchConfig::new([blocks, 1, 1], [1024, 1, 1]), time.as_nanos() as u64);
        // SAFETY: `spin` takes one integer, and touches no memory.
        unsafe { stream.launch(self.gpu.kernel("spin"), config, &[Arg::value(&ns)]) }.unwrap();
    }

    /// A small kernel that declares its buffers, and takes `time`.
    pub fn process(&self, stream: &Stream, input: &Buffer, output: &Buffer, time: Duration) {
        let (none, ns) = (Arg::value(&0u64), time.as_nanos() as u64);
        let args = [
            Arg::input(input),
            none,
            Arg::output(output),
            none,
            Arg::value(&0u32),
            Arg::value(&ns),
        ];
        // SAFETY: these are the parameters of `mix`, which touches nothing of empty buffers.
        unsafe { stream.launch(self.gpu.kernel("mix"), LaunchConfig::linear(1), &args) }.unwrap();
    }

    /// The same, with any declarations.
    pub fn work(&self, stream: &Stream, uses: &[Use], time: Duration) {
        let ns = time.as_nanos() as u64;
        let args = Vec::from_iter(
            [Arg::value(&ns)].into_iter().chain(uses.iter().copied().map(Arg::indirect)),
        );
        // SAFETY: `spin` takes one integer, and touches no memory.
        unsafe { stream.launch(self.gpu.kernel("spin"), LaunchConfig::linear(1), &args) }.unwrap();
    }

    /// Stands for the program's own work. On the simulator, only virtual time passes.
    pub fn keep_host_busy(&self, time: Duration) {
        if !sim::is_simulator() {
            return std::thread::sleep(time);
        }
        // SAFETY: curail_sim.h declares the function so.
        let advance: extern "C" fn(u64) -> u64 =
            unsafe { sim::control("curail_sim_advance_clock") };
        advance(time.as_nanos() as u64);
    }

    /// Traces `work`, from idle `streams` until they are idle again.
    pub fn trace(&self, streams: &[&Stream], work: impl FnOnce()) {
        let settle =
            || streams.iter().for_each(|stream| stream.synchronize(Wait::FOREVER).unwrap());
        settle();
        curail::trace::start(Traced::expected_path()).unwrap();
        work();
        settle();
        curail::trace::stop().unwrap();
    }
}
