//! A module's variables as buffers.

use curail::ErrorKind::{InvalidArgument, NotFound};
use curail::{Arg, Buffer, Kernel, LaunchConfig, Module, Stream, Use};
use curail_testing::order::assert_held_up;
use curail_testing::sim::on_simulator;
use curail_testing::*;

fn load() -> Module {
    // SAFETY: a CUDA compiler made the PTX.
    unsafe { Module::load(&gpu().context, raw::TESTING_PTX.as_bytes()) }.unwrap()
}

fn advance(stream: &Stream, kernel: &Kernel, step: &Buffer<u32>, totals: &Buffer<u32>) {
    let uses = [Use::read(step), Use::write(totals)].map(Arg::indirect);
    // SAFETY: the kernel touches those two variables.
    unsafe { stream.launch(kernel, LaunchConfig::linear(4), &uses) }.unwrap();
}

#[test]
fn variables_start_with_their_values_and_are_ordered_against_kernels() {
    in_own_process(|| {
        let (module, one, other) = (load(), gpu().stream(), gpu().stream());
        let kernel = module.kernel("advance_totals").unwrap();
        let (step, totals) = (module.global("step").unwrap(), module.global("totals").unwrap());
        assert_eq!((step.label(), totals.len()), ("step".into(), 4));
        assert_eq!(download(&one, &step), [7]);

        let gate = gpu().gate(&one);
        advance(&one, &kernel, &step, &totals);
        other.upload(&step, &[100]).unwrap();
        assert_held_up(&other);
        advance(&other, &kernel, &step, &totals);
        drop((module, kernel, step, gate));
        assert_eq!(download(&gpu().stream(), &totals), [107; 4]);
    });
}

#[test]
fn each_buffer_over_a_variable_is_ordered_against_those_that_are_gone() {
    in_own_process(|| {
        let (module, one, other) = (load(), gpu().stream(), gpu().stream());
        let totals = || module.global::<u32>("totals").unwrap();
        let address = totals().as_raw();
        // SAFETY: the module stays loaded.
        let borrowed = || unsafe { Buffer::<u32>::borrow_variable(&gpu().context, address, 4) };
        let gate = gpu().gate(&one);
        one.fill(&totals(), 1).unwrap();
        other.fill(&borrowed().unwrap().slice(2..).unwrap(), 2).unwrap();
        assert_held_up(&other);
        drop(gate);
        assert_eq!(download(&gpu().stream(), &totals()), [1, 1, 2, 2]);
    });
}

#[test]
fn a_variable_keeps_its_module_loaded_and_no_longer() {
    on_simulator("discrete", || {
        let (stream, before) = (gpu().stream(), sim::count("modules", -1));
        let step = load().global::<u32>("step").unwrap();
        gpu().context.trim().unwrap();
        assert_eq!(download(&stream, &step), [7]);
        drop(step);
        eventually("the module is unloaded", || sim::count("modules", -1) == before);
    });
}

#[test]
fn a_variable_that_is_missing_or_of_another_size_is_refused() {
    in_own_process(|| {
        let module = load();
        for name in ["gain", "", "a\0b", "add_scalar"] {
            assert_fails(module.global::<u8>(name), NotFound, &["no variable named"]);
        }
        assert_fails(module.global::<u64>("step"), InvalidArgument, &["4 bytes", "elements of 8"]);
    });
}

#[test]
fn a_variable_outlives_another_devices_work_on_it() {
    on_simulator("two-gpus", || {
        let far = Gpu::new(curail::Context::primary(1).unwrap());
        let (stream, target) = (far.stream(), far.buffer::<u32>(curail::MemoryKind::Device, 1));
        let step = load().global("step").unwrap();
        let (loaded, gate) = (sim::count("modules", 0), far.gate(&stream));
        stream.copy(&target, &step).unwrap();
        drop(step);
        assert_held_up(&stream);
        assert_eq!(sim::count("modules", 0), loaded);
        drop(gate);
        assert_eq!(download(&stream, &target), [7]);
    });
}
