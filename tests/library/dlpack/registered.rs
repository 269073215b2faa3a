//! Registering memory again while a deleted tensor still keeps it pinned.

use std::sync::mpsc;

use curail::Buffer;
use curail::sys::*;
use curail_testing::order::*;
use curail_testing::sim::on_simulator;
use curail_testing::*;

use super::{delete, export_whole};

/// Words that are never freed, and that share no page with other such.
fn own_pages() -> &'static mut [u32] {
    &mut vec![0; 3 << 15].leak()[1 << 15..][..4096]
}

fn register(words: &mut [u32]) -> curail::Result<Buffer<u32>> {
    // SAFETY: the memory is never freed, and nothing else uses it.
    unsafe { Buffer::register(&gpu().context, words.as_mut_ptr(), words.len(), || ()) }
}

fn if_memory_can_be_registered(test: impl FnOnce()) {
    in_own_process(|| match gpu().context.device().info().unwrap().host_registration {
        true => test(),
        false => skip("the device cannot pin existing memory"),
    });
}

#[test]
fn memory_can_be_registered_again_as_soon_as_its_tensor_and_its_buffer_are_gone() {
    let again_and_again = || {
        let (theirs, words) = (gpu().stream(), own_pages());
        for round in 0..100 {
            let tensor = export_whole(&theirs, &register(words).unwrap());
            if round % 25 == 0 {
                gpu().spin(&theirs, A_WHILE);
            }
            delete(tensor);
        }
    };
    if_memory_can_be_registered(|| {
        std::thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(again_and_again)));
    });
}

#[test]
fn a_callback_can_register_memory_that_a_deleted_tensor_keeps_pinned() {
    if_memory_can_be_registered(|| {
        let (theirs, words, (done, outcome)) = (gpu().stream(), own_pages(), mpsc::channel());
        let ready = theirs.record().unwrap();
        let callback = move |_| {
            let tensor = export_whole(&theirs, &register(words).unwrap());
            gpu().spin(&theirs, A_WHILE);
            delete(tensor);
            done.send(register(words).map(drop)).unwrap();
        };
        ready.on_complete(callback).unwrap();
        outcome.recv_timeout(PATIENCE).unwrap().unwrap();
    });
}

#[test]
fn registering_memory_twice_fails_without_waiting_for_other_tensors() {
    on_simulator("discrete", || {
        let (theirs, words) = (gpu().stream(), own_pages());
        let _registered = register(words).unwrap();
        let tensor = export_whole(&theirs, &register(own_pages()).unwrap());
        let _gate = gpu().gate(&theirs);
        delete(tensor);
        let refusal = register(words).unwrap_err();
        assert_eq!(refusal.driver_code(), Some(CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED));
        assert_held_up(&theirs);
    });
}

#[test]
fn memory_that_only_a_deleted_tensor_keeps_pinned_cannot_be_borrowed() {
    if_memory_can_be_registered(|| {
        let (theirs, registered) = (gpu().stream(), register(own_pages()).unwrap());
        let (address, context) = (registered.as_raw(), &gpu().context);
        // SAFETY: the memory is never freed.
        let borrow = || unsafe { Buffer::<u32>::borrow(context, address, 4096, || ()) };
        let tensors = [&borrow().unwrap(), &registered].map(|it| export_whole(&theirs, it));
        gpu().spin(&theirs, A_WHILE);
        delete(tensors[0]);
        drop(borrow().unwrap());
        gpu().context.trim().unwrap();

        gpu().spin(&theirs, A_WHILE);
        delete(tensors[1]);
        drop(registered);
        let refusal = borrow().unwrap_err().to_string();
        assert!(refusal.contains("is not device, pinned or managed memory"), "{refusal}");
    });
}
