//! How kernels that run from their PTX take their turns, and how they fail.

use std::sync::atomic::Ordering::SeqCst;

use crate::*;

const WORDS: u64 = 1 << 20;

#[test]
fn a_kernel_that_never_sleeps_is_seen_half_done_with_some_seeds() {
    let results = outcomes(&[], || {
        let gpu = Gpu::take();
        let (work, watch) = (stream(), stream());
        let numbers = upload(&vec![0; 4 * WORDS as usize], work);
        let add = function(gpu.testing, c"add_scalar");
        assert_eq!(
            launch_as(add, (WORDS as u32 / 256, 256), work, &[numbers, numbers, 1, WORDS]),
            CUDA_SUCCESS
        );
        let seen = download(numbers, 4 * WORDS as usize, watch);
        eprint!("{} {}", seen[0], seen[seen.len() - 4]);
    });
    assert!(results.contains(&"1 0".into()), "{results:?}");
}

#[test]
fn a_kernel_that_never_ends_holds_up_no_other_stream_and_no_query() {
    simulate(&[], || {
        let gpu = Gpu::take();
        let endless = ".version 6.0 .target sm_50 .visible .entry endless() { AGAIN: bra AGAIN; }";
        let (busy, other, memory) = (stream(), stream(), upload(&[0; 4], std::ptr::null_mut()));
        launch(function(load(endless).unwrap(), c"endless"), busy, &[]);
        assert!(is_held(busy));
        (0..100).for_each(|_| gpu.add(other, memory, memory, 1));
        assert_eq!(download_word(memory, other), 100);
    });
}

#[test]
fn an_overrun_faults_and_spares_the_neighbour() {
    let message = simulate(&[], || {
        let gpu = Gpu::take();
        let (stream, [first, second]) = (stream(), [pinned_memory(512), pinned_memory(512)]);
        word(second).store(7, SeqCst);
        launch(function(gpu.testing, c"add_scalar"), stream, &[first, first, 1, 1000]);
        assert_eq!(
            (cu!(cuStreamSynchronize(stream)), word(second).load(SeqCst)),
            (CUDA_ERROR_ILLEGAL_ADDRESS, 7)
        );
    });
    let words = [
        "add_scalar",
        "thread (0, 0, 0)",
        "offset 512 of its allocation, whose size is 512",
        "-lineinfo",
    ];
    assert!(words.iter().all(|part| message.contains(part)), "{message}");
}

#[test]
fn memory_that_a_gpu_could_not_use_faults() {
    let fault_of = |profile, address_of: fn() -> u64| {
        simulate(&[("CURAIL_SIM_PROFILE", profile)], || {
            let (gpu, stream) = (Gpu::take(), stream());
            gpu.add(stream, device_memory(4), address_of(), 1);
            assert_eq!(cu!(cuStreamSynchronize(stream)), CUDA_ERROR_ILLEGAL_ADDRESS);
        })
    };
    let address = || match std::env::var("CURAIL_SIM_PROFILE").unwrap().as_str() {
        "jetson-nano" => get!(cuMemAllocManaged(4, CU_MEM_ATTACH_HOST)),
        profile => {
            let pageable = vec![0_u32; 1024].leak().as_mut_ptr();
            let flags = if profile == "wsl" { 0 } else { CU_MEMHOSTREGISTER_READ_ONLY };
            (profile != "kepler").then(|| ok!(cuMemHostRegister_v2(pageable.cast(), 4096, flags)));
            pageable as u64
        }
    };
    for (profile, words) in [
        ("kepler", "is not memory that the GPU can reach"),
        ("discrete", "is read-only"),
        ("wsl", "is the host's address for registered memory"),
        ("jetson-nano", "is managed, and not attached for its stream"),
    ] {
        let message = fault_of(profile, address);
        assert!(message.contains(words), "{message}");
    }
}
