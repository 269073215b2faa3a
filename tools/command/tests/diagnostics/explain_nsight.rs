//! `curail explain` on SQLite exports of Nsight Systems. The tables have the columns that version 2025.3 gives them.

use rusqlite::{Connection, MAIN_DB};

use crate::command::{codes, text};
use crate::explain_files::{assert_refused, report, run};

const TABLES: &str = "
    CREATE TABLE StringIds (id INTEGER PRIMARY KEY, value TEXT);
    INSERT INTO StringIds VALUES (1, 'gemm'), (2, 'cudaLaunchKernel_v7000'), (3, 'cudaStreamSynchronize_v3020'),
        (4, 'cudaMemcpyAsync_v3020');
    CREATE TABLE TARGET_INFO_GPU (id, name, smCount, asyncEngines, maxWarpsPerSm, maxRegistersPerSm, maxShmemPerSm);
    INSERT INTO TARGET_INFO_GPU VALUES (0, 'unused', 1, 1, 64, 65536, 1), (5, 'H100', 132, 3, 64, 65536, 233472);
    CREATE TABLE TARGET_INFO_CUDA_DEVICE (gpuId, cudaId, pid);
    INSERT INTO TARGET_INFO_CUDA_DEVICE VALUES (5, 0, 77);
    CREATE TABLE CUPTI_ACTIVITY_KIND_RUNTIME (start, end, globalTid, correlationId, nameId);
    CREATE TABLE CUPTI_ACTIVITY_KIND_KERNEL (start, end, streamId, correlationId, globalPid DEFAULT 1291845632,
        deviceId DEFAULT 0, contextId DEFAULT 1, shortName DEFAULT 1, gridX DEFAULT 4, gridY DEFAULT 1, gridZ DEFAULT 1,
        blockX DEFAULT 256, blockY DEFAULT 1, blockZ DEFAULT 1);
    CREATE TEMP TABLE round AS WITH RECURSIVE up(n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM up WHERE n < 9) SELECT n FROM up;";
/// Thread 78 of process 77.
const THREAD: u64 = 77 << 24 | 78;

/// `rows` may select from `round`, which counts `n` from 0 to 9. Times are nanoseconds.
fn export(rows: &str) -> Vec<u8> {
    let database = Connection::open_in_memory().unwrap();
    database.execute_batch(&format!("{TABLES}{rows}")).unwrap();
    database.serialize(MAIN_DB).unwrap().to_vec()
}

/// Kernels of 1 ms that take turns on two streams, each `period` after the one before.
fn kernels(period: u64) -> String {
    format!(
        "INSERT INTO CUPTI_ACTIVITY_KIND_KERNEL (start, end, streamId, correlationId)
         SELECT n * {period} + 500000, n * {period} + 1500000, 13 + n % 2, 10 * n + 5 FROM round;"
    )
}

fn calls(name: u64, start: &str, length: u64, correlation: u64) -> String {
    format!(
        "INSERT INTO CUPTI_ACTIVITY_KIND_RUNTIME
         SELECT {start}, {start} + {length}, {THREAD}, 10 * n + {correlation}, {name} FROM round;"
    )
}

#[test]
fn an_export_gives_the_device_the_times_and_a_wait_of_the_host() {
    let host =
        calls(2, "n * 1010000 + 495000", 4000, 5) + &calls(3, "n * 1010000 + 500000", 1_003_000, 6);
    let explained = report(export(&(kernels(1_010_000) + &host)), &[]);
    let device = &explained["devices"][0];
    let figures = ["operations", "streams", "kernel_us"].map(|key| device[key].as_f64());
    assert_eq!((figures, device["name"].as_str()), ([10.0, 2.0, 1e4].map(Some), Some("H100")));
    assert_eq!(codes(&explained), ["host-wait"]);
    assert!(explained.to_string().contains(r#"\"cudaStreamSynchronize\""#), "{explained}");
}

#[test]
fn waits_between_streams_come_from_the_records_of_events() {
    let waits = "
        CREATE TABLE CUPTI_ACTIVITY_KIND_CUDA_EVENT AS
        SELECT 13 + n % 2 AS streamId, 10 * n + 6 AS correlationId, 77 << 24 AS globalPid, 1 AS eventId FROM round;
        CREATE TABLE CUPTI_ACTIVITY_KIND_SYNCHRONIZATION AS
        SELECT n AS start, n AS end, 0 AS deviceId, 13 + n % 2 AS streamId, 10 * n + 4 AS correlationId,
            77 << 24 AS globalPid, 2 AS syncType, 1 AS eventId FROM round;";
    let explained =
        report(export(&(kernels(1_002_000) + &calls(2, "n * 9000", 4000, 5) + waits)), &[]);
    assert_eq!(codes(&explained), ["event-wait"]);
}

#[test]
fn pageable_copies_and_ranges_of_nvtx_are_named() {
    let copies = "
        CREATE TABLE CUPTI_ACTIVITY_KIND_MEMCPY AS
        SELECT n * 2000000 + 1501000 AS start, n * 2000000 + 2490000 AS end, 0 AS deviceId, 1 AS contextId,
            13 + n % 2 AS streamId, 10 * n + 6 AS correlationId, 77 << 24 AS globalPid, 8 << 20 AS bytes,
            2 AS copyKind, 2 AS srcKind, 0 AS dstKind FROM round;";
    let host =
        calls(2, "n * 2000000 + 495000", 4000, 5) + &calls(4, "n * 2000000 + 500000", 1_992_000, 6);
    assert_eq!(
        codes(&report(export(&(kernels(2_000_000) + &host + copies)), &[])),
        ["pageable-memory"]
    );

    let ranges = format!(
        "CREATE TABLE NVTX_EVENTS AS SELECT n * 9000000 + 1600000 AS start, n * 9000000 + 9400000 AS end,
            {THREAD} AS globalTid, 'decode <1>' AS text FROM round;"
    );
    let explained = report(
        export(&(kernels(9_000_000) + &calls(2, "n * 9000000 + 495000", 4000, 5) + &ranges)),
        &[],
    );
    assert!(
        codes(&explained) == ["slow-host"] && explained.to_string().contains("decode <1>"),
        "{explained}"
    );
}

#[test]
fn two_processes_keep_their_own_streams_and_calls() {
    let other = "
        INSERT INTO TARGET_INFO_CUDA_DEVICE VALUES (5, 0, 99);
        INSERT INTO CUPTI_ACTIVITY_KIND_KERNEL (start, end, streamId, correlationId, globalPid)
        SELECT start, end, streamId, correlationId, 99 << 24 FROM CUPTI_ACTIVITY_KIND_KERNEL;";
    let explained = report(export(&(kernels(1_002_000) + other)), &[]);
    assert_eq!(
        (&explained["devices"][0]["streams"], codes(&explained)[0]),
        (&4.into(), "second-context")
    );
}

#[test]
fn processes_that_each_see_their_own_gpu_as_the_first_are_on_different_devices() {
    let other = "
        INSERT INTO TARGET_INFO_CUDA_DEVICE VALUES (0, 0, 99);
        INSERT INTO CUPTI_ACTIVITY_KIND_KERNEL (start, end, streamId, correlationId, globalPid)
        SELECT start, end, streamId, correlationId, 99 << 24 FROM CUPTI_ACTIVITY_KIND_KERNEL;
        CREATE TABLE NVTX_EVENTS AS SELECT 9 AS start, 1 AS end, 'ends before it starts' AS text;";
    let explained = report(export(&(kernels(1_002_000) + other)), &[]);
    assert_eq!(explained["devices"].as_array().unwrap().len(), 2, "{explained:#}");
    assert!(!explained.to_string().contains("second-context"), "{explained:#}");
}

#[test]
fn other_files_get_a_reason() {
    assert!(text(&run(export(""), &[]).stdout).contains("--trace=cuda"));
    assert_refused(run(export("DROP TABLE StringIds;"), &[]), "not a curail trace");
    assert_refused(run(&export(&kernels(1))[..5000], &[]), "damaged");
    assert_refused(run("NVIDIA Tegra Profiler Report 1.", &[]), "nsys export --type sqlite");
    let endless = "CREATE VIEW NVTX_EVENTS AS WITH RECURSIVE up(n) AS (SELECT 0 UNION ALL SELECT n FROM up) SELECT n FROM up;";
    assert!(run(export(endless), &[]).status.success());
}
