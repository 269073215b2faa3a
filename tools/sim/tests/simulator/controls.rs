use std::ptr::{null, null_mut};

use crate::*;

fn fail(function: *const c_char, nth: u64) -> i32 {
    control!(fail(function => *const c_char, nth => u64, 4242 => u32) -> i32)
}

fn calls(function: &CStr) -> i64 {
    control!(calls(function.as_ptr() => *const c_char) -> i64)
}

fn limit(what: &CStr, bytes: u64) -> i32 {
    control!(limit(what.as_ptr() => *const c_char, bytes => u64) -> i32)
}

#[test]
fn every_entry_point_and_control_is_exported() {
    simulate(&[], || {
        let header = include_str!("../../../../include/curail_sim.h");
        let declarations = header.lines().filter(|line| line.starts_with(['i', 's', 'u']));
        let controls = declarations.filter_map(|line| line.split([' ', '(']).nth(1));
        for name in ENTRY_POINTS.iter().map(|entry| entry.name).chain(controls) {
            assert!(driver().unwrap().symbol(name).is_some(), "{name}");
        }
    });
}

#[test]
fn the_nth_call_fails_once_and_has_no_effect() {
    simulate(&[], || {
        let _gpu = Gpu::take();
        fail(null(), 2);
        stream();
        assert_eq!(control!(failed() -> i32), 0);
        assert_eq!(cu!(cuStreamCreateWithPriority(&mut null_mut(), 0, 0)), 4242);
        assert_eq!((control!(failed() -> i32), count(c"streams", 0)), (1, 1));
        stream();
        assert_eq!(calls(c"cuStreamCreateWithPriority"), 3);
    });
}

#[test]
fn a_named_call_fails_and_a_failed_free_still_frees() {
    simulate(&[], || {
        let _gpu = Gpu::take();
        fail(c"cuMemFree_v2".as_ptr(), 1);
        assert_eq!(cu!(cuMemFree_v2(device_memory(100))), 4242);
        assert_eq!(count(c"device_bytes", -1), 0);
    });
}

#[test]
fn a_misspelt_name_is_refused() {
    simulate(&[], || {
        assert_eq!((fail(c"cuMemFree".as_ptr(), 1), limit(c"bytes", 0)), (-1, -1));
        assert_eq!((calls(c"cuMemFree"), count(c"stream", 0)), (-1, -1));
    });
}

#[test]
fn limits_bound_what_is_live() {
    simulate(&[], || {
        let _gpu = Gpu::take();
        limit(c"device_bytes", 1000);
        limit(c"pinned_bytes", 1000);
        let first = device_memory(600);
        assert_eq!(cu!(cuMemAlloc_v2(&mut 0, 600)), CUDA_ERROR_OUT_OF_MEMORY);
        assert_eq!(cu!(cuMemHostAlloc(&mut null_mut(), 1001, 0)), CUDA_ERROR_OUT_OF_MEMORY);
        ok!(cuMemFree_v2(first));
        device_memory(1000);
        limit(c"device_bytes", u64::MAX);
        assert_eq!(cu!(cuMemAlloc_v2(&mut 0, usize::MAX)), CUDA_ERROR_OUT_OF_MEMORY);
    });
}

#[test]
fn counts_are_per_device_and_fall_with_a_reset() {
    simulate(&[("CURAIL_SIM_PROFILE", "two-gpus")], || {
        let context = get!(cuDevicePrimaryCtxRetain(1));
        ok!(cuCtxSetCurrent(context));
        event_on(stream());
        pinned_memory(1);
        load(TESTING_PTX).unwrap();
        let kinds =
            [c"contexts", c"streams", c"events", c"allocations", c"pinned_bytes", c"modules"];
        assert_eq!(kinds.map(|what| (count(what, 0), count(what, 1))), [(0, 1); 6]);
        ok!(cuDevicePrimaryCtxReset(1));
        assert_eq!(kinds.map(|what| count(what, -1)), [0; 6]);
        assert_eq!((count(c"contexts_made", 0), count(c"contexts_made", 1)), (0, 1));
    });
}

#[test]
fn the_log_is_in_the_order_of_issue() {
    simulate(&[], || {
        let gpu = Gpu::take();
        let (first, second) = (stream(), stream());
        let memory = upload(&[0; 8], first);
        gpu.add(second, memory, memory, 1);
        download(memory, 4, second);
        let read =
            |record: &Record| (unsafe { CStr::from_ptr(record.name) }, record.stream, record.bytes);
        let expected =
            [(c"upload", first, 8), (c"add_scalar", second, 0), (c"download", second, 4)];
        assert_eq!(take_log().iter().map(read).collect::<Vec<_>>(), expected);
        assert!(take_log().is_empty());
    });
}

#[test]
fn a_bad_setting_is_named() {
    for name in
        ["PROFILE", "SEED", "POOLS", "INIT", "KERNELS"].map(|name| format!("CURAIL_SIM_{name}"))
    {
        let message = simulate(&[(&name, "nonsense")], || assert!(driver().is_err()));
        assert!(message.contains(&name) && message.contains("nonsense"), "{message}");
    }
}

#[test]
fn initialisation_can_fail_like_a_stub() {
    simulate(&[("CURAIL_SIM_INIT", "34")], || {
        assert!(driver().unwrap_err().to_string().contains("stub"))
    });
}

#[test]
fn a_new_driver_can_lack_pools() {
    simulate(&[("CURAIL_SIM_POOLS", "0")], || {
        assert!(has("cuMemPoolCreate"));
        assert_eq!(attribute(CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED), 0);
        assert_eq!(cu!(cuMemPoolCreate(&mut null_mut(), null())), CUDA_ERROR_NOT_SUPPORTED);
    });
}
