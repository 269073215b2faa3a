use std::fs;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use crate::*;

/// A number from a `status` file of `/proc`.
fn field(status: &str, name: &str) -> u64 {
    let line = status.lines().find(|line| line.starts_with(name)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse().unwrap()
}

fn resident_mebibytes() -> u64 {
    field(&fs::read_to_string("/proc/self/status").unwrap(), "VmRSS") / 1024
}

#[test]
fn memory_stays_flat_without_synchronisation() {
    simulate(&[], || {
        let gpu = Gpu::take();
        let (streams, counter) = ([stream(), stream()], upload(&[0; 4], stream()));
        let (event, before) = (event_on(streams[0]), resident_mebibytes());
        for &stream in streams.iter().cycle().take(300_000) {
            ok!(cuStreamWaitEvent(stream, event, 0));
            gpu.add(stream, counter, counter, 1);
            ok!(cuEventRecord(event, stream));
        }
        assert!(resident_mebibytes() < before + 16);
        assert_eq!(download_word(counter, streams[1]), 300_000);
    });
}

#[test]
fn a_full_stream_blocks_its_submitter_and_nobody_else() {
    simulate(&[], || {
        let gpu = Gpu::take();
        let (held, other, memory) = (stream(), stream(), device_memory(4));
        let (gate, submitted) = (gpu.gate(held), AtomicUsize::new(0));
        let (behind_gate, context, held) = (event_on(held), gpu.context as usize, held as usize);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                ok!(cuCtxSetCurrent(context as CUcontext));
                for _ in 0..2000 {
                    ok!(cuMemsetD8Async(memory, 0, 4, held as CUstream));
                    submitted.fetch_add(1, Ordering::SeqCst);
                }
            });
            while submitted.load(Ordering::SeqCst) < 1023 {
                std::thread::sleep(Duration::from_millis(1));
            }
            assert_eq!(download_word(upload(&[0; 4], other), other), 0);
            assert_eq!(cu!(cuEventQuery(behind_gate)), CUDA_ERROR_NOT_READY);
            assert_eq!(submitted.load(Ordering::SeqCst), 1023);
            gate.open();
        });
    });
}

#[test]
fn many_threads_share_the_driver() {
    simulate(NANO, || {
        let gpu = Gpu::take();
        let (context, mix) = (gpu.context as usize, function(gpu.testing, c"mix") as usize);
        let work = move || {
            ok!(cuCtxSetCurrent(context as CUcontext));
            for round in 0..50 {
                let (stream, managed) = (stream(), get!(cuMemAllocManaged(4, CU_MEM_ATTACH_HOST)));
                word(managed).store(1, Ordering::SeqCst);
                ok!(cuStreamAttachMemAsync(stream, managed, 0, CU_MEM_ATTACH_SINGLE));
                launch(
                    mix as CUfunction,
                    stream,
                    &[managed, 1, managed, 1, round, round % 3 * 1000],
                );
                ok!(cuStreamSynchronize(stream));
                assert_eq!(word(managed).load(Ordering::SeqCst), 32 + round as u32);
                ok!(cuStreamDestroy_v2(stream));
                ok!(cuMemFree_v2(managed));
            }
        };
        std::thread::scope(|scope| (0..32).for_each(|_| drop(scope.spawn(work))));
        assert_eq!((count(c"streams", 0), count(c"device_bytes", 0)), (0, 0));
    });
}

#[test]
fn allocations_can_be_many_or_huge() {
    simulate(&[], || {
        let _gpu = Gpu::take();
        let (stream, huge) = (stream(), device_memory(5 << 30));
        ok!(cuMemsetD32Async(huge + (9 << 29), 7, 1, stream));
        assert_eq!(download_word(huge + (9 << 29), stream), 7);
        for _ in 0..100_000 {
            device_memory(64);
        }
        assert_eq!(count(c"allocations", 0), 100_002);
        assert!(resident_mebibytes() < 512);
    });
}

#[test]
fn an_idle_simulator_never_wakes() {
    let wake_ups = || -> Vec<u64> {
        let tasks = fs::read_dir("/proc/self/task").unwrap();
        let statuses =
            tasks.map(|task| fs::read_to_string(task.unwrap().path().join("status")).unwrap());
        statuses
            .filter(|status| status.contains("sim-"))
            .map(|status| field(&status, "voluntary"))
            .collect()
    };
    simulate(&[], || {
        let gpu = Gpu::take();
        launch(gpu.spin, stream(), &[1000]);
        let start = Instant::now();
        loop {
            let before = wake_ups();
            std::thread::sleep(Duration::from_millis(300));
            if before.len() == 2 && wake_ups() == before {
                break;
            }
            assert!(start.elapsed() < Duration::from_secs(20), "{before:?}");
        }
    });
}
