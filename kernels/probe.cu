/* The kernels that `curail run` puts beside a program's own. */
#include "common.h"

/* `tools/watch/src/model/probe.rs` is the other side of these. The host closes a window by zeroing `end`. */
typedef volatile struct {
    u64 start, end;
    u64 hashes[2];
} Window;

enum { PLACES = 2048 };
enum { READING = 1, NO_HASH = 2 };

/* For each place, twice the number of the last probe there whose second half has begun, plus one once it has ended. */
DEVICE_VARIABLE volatile u32 curail_probe_progress[PLACES];

/* Stores a hash of each open window's bytes. A second hash is worthless if the first is still to be taken. */
HELPER void hash_windows(Window *windows, u32 count, u32 half) {
    FOR_EACH(i, count) {
        windows[i].hashes[half] = READING;
        publish_writes();
        u64 hash = 0, end = half == 0 || windows[i].hashes[0] > NO_HASH ? windows[i].end : 0;
        for (u64 at = windows[i].start, size; at < end; at += size) {
            size = at % 4 == 0 && end - at >= 4 ? 4 : 1;
            u32 value = size == 4 ? *(const u32 *)at : *(const u8 *)at;
            hash = (hash ^ hash >> 32 ^ value) * 0x9e3779b97f4a7c15ull;
        }
        windows[i].hashes[half] = end ? hash | 1ull << 63 : NO_HASH;
    }
}

HELPER u32 raise_progress(u32 place, u32 value) {
    return __nvvm_atom_max_gen_ui((u32 *)&curail_probe_progress[place], value);
}

KERNEL curail_begin_probe(Window *windows, u32 count) { hash_windows(windows, count, 0); }

/* Several streams may run this for one probe. The first takes the hashes, and the others wait for it. Those
 * others do not touch the windows, which may belong to the place's next probe by then. */
KERNEL curail_end_probe(Window *windows, u32 count, u32 place, u32 number) {
    if (__nvvm_bar0_or(threadIdx.x == 0 && raise_progress(place, 2 * number) < 2 * number)) {
        hash_windows(windows, count, 1);
        __syncthreads();
        if (threadIdx.x == 0) raise_progress(place, 2 * number + 1);
    } else {
        while (curail_probe_progress[place] == 2 * number) {
        }
    }
}

/* Copies within the host's memory, where the driver would make the caller wait. */
KERNEL curail_copy_on_host(u8 *target, const u8 *source, u64 size) {
    u64 words = ((u64)target | (u64)source) % 8 == 0 ? size / 8 : 0;
    FOR_EACH(i, words) ((u64 *)target)[i] = ((const u64 *)source)[i];
    FOR_EACH(i, size - 8 * words) target[8 * words + i] = source[8 * words + i];
}
