/* The kernels that `curail run` puts beside a program's own. */
#include "common.h"

typedef struct {
    u64 start, end;
    volatile u64 hashes[2];
} Window;

/* This is `PLACES` of `tools/watch/src/model/probe.rs`. */
enum { PLACES = 2048 };

/* When the probe in each place took its first hashes. It is zero unless the probed kernel is running. */
DEVICE_VARIABLE volatile u64 curail_probe_starts[PLACES];

/* Stores a hash of each window's bytes, which shows whether a kernel writes there. A hash is never
 * zero, so the host can tell when it has come. */
KERNEL curail_hash_windows(Window *windows, u32 count, u32 is_after, u32 place) {
    if (thread_index() == 0) curail_probe_starts[place] = is_after ? 0 : now_ns() | 1;
    FOR_EACH(i, count) {
        u64 hash = 0;
        for (u64 at = windows[i].start, end = windows[i].end, size; at < end; at += size) {
            size = at % 4 == 0 && end - at >= 4 ? 4 : 1;
            u32 value = size == 4 ? *(const u32 *)at : *(const u8 *)at;
            hash = (hash ^ hash >> 32 ^ value) * 0x9e3779b97f4a7c15ull;
        }
        windows[i].hashes[is_after] = hash >> 1 | 1ull << 63;
    }
}

/* Waits until each probe that has begun has either ended, or is `longest_ns` old. */
KERNEL curail_await_probes(u64 longest_ns) {
    u64 arrival = now_ns() | 1;
    FOR_EACH(place, PLACES) {
        u64 start = curail_probe_starts[place];
        while (start != 0 && start <= arrival && now_ns() < start + longest_ns) start = curail_probe_starts[place];
    }
}

/* Copies within the host's memory, where the driver would make the caller wait. */
KERNEL curail_copy_on_host(u8 *target, const u8 *source, u64 size) {
    u64 words = ((u64)target | (u64)source) % 8 == 0 ? size / 8 : 0;
    FOR_EACH(i, words) ((u64 *)target)[i] = ((const u64 *)source)[i];
    FOR_EACH(i, size - 8 * words) target[8 * words + i] = source[8 * words + i];
}
