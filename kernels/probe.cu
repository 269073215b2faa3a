/* The kernel by which `curail run` sees whether another kernel has written through its pointers. */
#include "portable.h"

typedef struct {
    u64 address, words;
    volatile u64 hashes[2];
} Window;

/* Stores a hash of each window's words. A hash is never zero, so the host can tell when it has come. */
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
