/* The kernels that `curail run` puts beside a program's own. */
#include "common.h"

typedef struct {
    u64 start, end;
    volatile u64 hashes[2];
} Window;

/* Stores a hash of each window's bytes, which shows whether a kernel writes there. A hash is never
 * zero, so the host can tell when it has come. */
KERNEL curail_hash_windows(Window *windows, u32 count, u32 which) {
    FOR_EACH(i, count) {
        u64 hash = 0;
        for (u64 at = windows[i].start, end = windows[i].end, size; at < end; at += size) {
            size = at % 4 == 0 && end - at >= 4 ? 4 : 1;
            u32 value = size == 4 ? *(const u32 *)at : *(const u8 *)at;
            hash = (hash ^ hash >> 32 ^ value) * 0x9e3779b97f4a7c15ull;
        }
        windows[i].hashes[which] = hash >> 1 | 1ull << 63;
    }
}

/* Copies within the host's memory, where the driver would make the caller wait. */
KERNEL curail_copy_on_host(u8 *target, const u8 *source, u64 size) {
    u64 words = ((u64)target | (u64)source) % 8 == 0 ? size / 8 : 0;
    FOR_EACH(i, words) ((u64 *)target)[i] = ((const u64 *)source)[i];
    FOR_EACH(i, size - 8 * words) target[8 * words + i] = source[8 * words + i];
}
