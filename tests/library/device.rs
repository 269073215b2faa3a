//! Devices and what they can do.

use curail::{Buffer, Context, Device, ErrorKind, MemoryKind, Purpose, sys};
use curail_testing::*;

#[test]
fn every_device_describes_itself_without_starting_a_context() {
    in_own_process(|| {
        let count = Device::count().unwrap();
        assert!(count > 0);
        for ordinal in 0..count {
            let device = Device::get(ordinal).unwrap();
            let info = device.info().unwrap();
            assert_eq!(device.ordinal(), ordinal);
            assert!(!info.name.is_empty() && info.capability >= (5, 0), "{info:?}");
            assert!(info.total_memory >= 1 << 30 && info.copy_engines > 0, "{info:?}");
            let multiprocessors = device.attribute(sys::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
            assert_eq!(multiprocessors.unwrap() as u32, info.multiprocessors);
            assert!(!device.primary_state().unwrap().active);
        }
        let context = Context::primary(0).unwrap();
        assert_eq!(context.device(), Device::get(0).unwrap());
        assert!(context.device().primary_state().unwrap().active);
    });
}

#[test]
fn no_such_device_or_attribute_is_named_and_the_library_stays_usable() {
    let count = Device::count().unwrap();
    for ordinal in [count, 1 << 32, usize::MAX] {
        let words = [&format!("no device {ordinal}"), &format!("sees {count}")].map(String::clone);
        assert_fails(Device::get(ordinal), ErrorKind::NoDevice, &[&words[0], &words[1]]);
        assert_fails(Context::primary(ordinal), ErrorKind::NoDevice, &[&words[0]]);
    }
    let device = Device::get(0).unwrap();
    assert_fails(device.attribute(99_999), ErrorKind::InvalidArgument, &["attribute"]);
    assert!(device.attribute(sys::CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK).unwrap() >= 1024);
}

#[test]
fn capabilities_and_the_memory_for_each_purpose_follow_the_attributes() {
    use MemoryKind::{Managed, Pinned};
    // Integrated, concurrent managed access, registration, pools, cached pinned memory.
    for (profile, devices, engines, abilities, staging) in [
        ("discrete", 1, 3, [false, true, true, true, true], Pinned),
        ("two-gpus", 2, 3, [false, true, true, true, true], Pinned),
        ("jetson-nano", 1, 1, [true, false, false, false, false], Managed),
        ("jetson-orin", 1, 2, [true, false, true, true, true], Pinned),
    ] {
        sim::on_simulator(profile, || {
            let context = Context::primary(devices - 1).unwrap();
            let info = context.device().info().unwrap();
            assert_eq!((Device::count().unwrap(), info.copy_engines), (devices, engines));
            let found = [
                info.integrated,
                info.concurrent_managed_access,
                info.host_registration,
                info.memory_pools,
                info.pinned_memory_cached,
            ];
            assert_eq!(found, abilities);
            let kinds = [Purpose::Upload, Purpose::Readback, Purpose::Shared]
                .map(|purpose| Buffer::<u8>::new(&context, purpose, 1).unwrap().kind());
            assert_eq!(kinds, [staging, staging, Managed]);
        });
    }
}
