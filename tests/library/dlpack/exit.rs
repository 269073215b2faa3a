//! Tensors that are deleted after the process has begun to exit.

use std::sync::Mutex;

use curail::MemoryKind::{Device, Pinned};
use curail::sys::*;
use curail::{Context, Wait};
use curail_testing::order::*;
use curail_testing::*;

use super::{Versioned, delete, export_whole, export_whole_as, frees};

#[test]
fn at_exit_a_call_that_needs_the_bytes_makes_the_wait_itself() {
    extern "C" fn destructor() {
        let (ours, theirs) = (gpu().stream(), gpu().stream());
        let buffer = gpu().buffer::<u32>(Pinned, 4);
        let calls: [&dyn Fn(); 3] =
            [&|| ours.fill(&buffer, 5).unwrap(), &|| drop(buffer.map(PATIENCE).unwrap()), &|| {
                drop(buffer.map(Wait::TRY).unwrap())
            }];
        for (call, single_stream) in calls.iter().flat_map(|call| [(call, false), (call, true)]) {
            let tensor = export_whole_as(single_stream, &theirs, &buffer);
            gpu().spin(&theirs, 2 * A_WHILE);
            let frees_before = frees();
            delete(tensor);
            call();
            assert_eq!(cu!(cuStreamQuery(theirs.as_raw())), CUDA_SUCCESS);
            assert_eq!(frees(), frees_before.map(|before| before + 1));
        }
    }
    in_own_process(|| {
        between_the_exit_handlers(destructor);
        gpu();
    });
}

#[test]
fn a_static_destructor_can_delete_a_tensor_and_close_its_context() {
    struct Leftovers(Context, &'static mut Versioned);
    // SAFETY: a tensor may be deleted on any thread.
    unsafe impl Send for Leftovers {}
    static LEFTOVERS: Mutex<Option<Leftovers>> = Mutex::new(None);
    extern "C" fn destructor() {
        let Leftovers(context, tensor) = LEFTOVERS.lock().unwrap().take().unwrap();
        delete(tensor);
        context.close(PATIENCE).unwrap();
    }
    // The driver is still there for the handler if it is registered late, and has shut down otherwise.
    for order in ["early", "late"] {
        in_own_process_with(&[("HANDLER", order)], || {
            match order {
                // SAFETY: it takes a plain function.
                "early" => assert_eq!(unsafe { libc::atexit(destructor) }, 0),
                _ => between_the_exit_handlers(destructor),
            }
            let own = Gpu::new(Context::primary(0).unwrap());
            let tensor = export_whole(&own.stream(), &own.buffer(Device, 4));
            *LEFTOVERS.lock().unwrap() = Some(Leftovers(own.context.clone(), tensor));
        });
    }
}
