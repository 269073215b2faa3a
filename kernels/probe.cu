/* The kernels that `curail run` puts beside a program's own. */
#include "portable.h"

typedef struct {
    u64 address, words;
    volatile u64 hashes[2];
} Window;

/* Stores a hash of each window's words, which shows whether a kernel writes there. A hash is never
 * zero, so the host can tell when it has come. */
KERNEL curail_hash_windows(Window *windows, u32 count, u32 which) {
    FOLLOWS_POINTERS;
    FOR_EACH(i, count) {
        const u32 *words = (const u32 *)follow(windows[i].address);
        u64 hash = 0;
        for (u64 at = 0, end = windows[i].words; at < end; at++) {
            hash = (hash ^ hash >> 32 ^ words[at]) * 0x9e3779b97f4a7c15ull;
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
