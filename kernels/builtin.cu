/* The kernels that the library embeds. One end of a copy is often host memory, where each access
 * crosses the link: so accesses are wide and coalesced, with several loads in flight. */
#include "common.h"

typedef u32 u32x4 __attribute__((vector_size(16)));
typedef u64 u64x2 __attribute__((vector_size(16)));

typedef struct {
    u64 target, source, size;
} Item;

enum { WARP = 32, IN_FLIGHT = 4 };

HELPER u64 smaller(u64 a, u64 b) { return a < b ? a : b; }

/* The widest access that suits addresses whose differing bits are `skew`. */
HELPER u32 access_size(u64 skew) { return skew % 16 == 0 ? 16 : skew % 4 == 0 ? 4 : 1; }

/* Defines a copy of `count` elements, shared among `lanes` threads. All loads of a round come
 * before its first store, so that their latencies overlap. */
#define DEFINE_COPY(name, T)                                                       \
    HELPER void name(u8 *target, const u8 *source, u64 count, u64 lane, u64 lanes) { \
        T *to = (T *)target;                                                       \
        const T *from = (const T *)source;                                         \
        for (u64 a = lane; a < count; a += IN_FLIGHT * lanes) {                    \
            u64 b = a + lanes, c = b + lanes, d = c + lanes;                       \
            T first = from[a], second = {0}, third = {0}, fourth = {0};            \
            if (b < count) second = from[b];                                       \
            if (c < count) third = from[c];                                        \
            if (d < count) fourth = from[d];                                       \
            to[a] = first;                                                         \
            if (b < count) to[b] = second;                                         \
            if (c < count) to[c] = third;                                          \
            if (d < count) to[d] = fourth;                                         \
        }                                                                          \
    }

DEFINE_COPY(copy_bytes, u8)
DEFINE_COPY(copy_words, u32)
DEFINE_COPY(copy_vectors, u32x4)

HELPER void copy_span(u8 *target, const u8 *source, u64 size, u64 lane, u64 lanes) {
    u32 access = access_size((u64)target ^ (u64)source);
    if (access == 1) {
        copy_bytes(target, source, size, lane, lanes);
        return;
    }
    u64 head = smaller(-(u64)target & (access - 1), size);
    u64 body = (size - head) & ~(u64)(access - 1);
    if (access == 16) {
        copy_vectors(target + head, source + head, body / 16, lane, lanes);
    } else {
        copy_words(target + head, source + head, body / 4, lane, lanes);
    }
    /* Head and tail in one loop: one more trip over the link, not two. */
    for (u64 i = lane; i < size - body; i += lanes) {
        u64 at = i < head ? i : i + body;
        target[at] = source[at];
    }
}

/* Copies `slices` slices of `rows` rows of `width` bytes. Each row goes to a team of threads that is
 * sized to the width. */
KERNEL curail_copy_rows(u8 *target, u64 target_pitch, const u8 *source, u64 source_pitch,
                        u64 width, u64 rows, u64 slices, u64 target_slice_pitch,
                        u64 source_slice_pitch) {
    u64 skew = ((u64)target ^ (u64)source) | (rows > 1 ? target_pitch ^ source_pitch : 0);
    u64 accesses = width >> __builtin_ctz(access_size(skew));
    u64 lanes = 1;
    while (lanes < smaller(accesses, WARP) || lanes * IN_FLIGHT < accesses) lanes *= 2;
    lanes = smaller(lanes, thread_count());

    u64 team = thread_index() / lanes, teams = thread_count() / lanes;
    if (team >= teams) return;
    for (u64 index = team; index < rows * slices; index += teams) {
        u64 slice = index < rows ? 0 : index / rows;
        u64 row = index - slice * rows;
        copy_span(target + slice * target_slice_pitch + row * target_pitch,
                  source + slice * source_slice_pitch + row * source_pitch, width,
                  thread_index() - team * lanes, lanes);
    }
}

/* Fills `size` bytes with a pattern of 16, which starts at every address that is a multiple of 16. */
KERNEL curail_fill(u8 *target, u64 size, u64 low, u64 high) {
    u64 head = smaller(-(u64)target & 15, size);
    u64 body = (size - head) & ~(u64)15;
    u64x2 pattern = {low, high};
    FOR_EACH(i, body / 16) ((u64x2 *)(target + head))[i] = pattern;
    FOR_EACH(i, size - body) {
        u8 *byte = target + (i < head ? i : i + body);
        *byte = (u8)(((u64)byte & 8 ? high : low) >> 8 * ((u64)byte & 7));
    }
}

/* Copies `count` small items, each by one warp. */
KERNEL curail_copy_items(const Item *items, u32 count) {
    u64 lanes = smaller(WARP, thread_count());
    u64 warp = thread_index() / WARP, warps = lanes < WARP ? 1 : thread_count() / WARP;
    if (warp >= warps) return;
    for (u64 i = warp; i < count; i += warps) {
        Item item = items[i];
        copy_span((u8 *)item.target, (const u8 *)item.source, item.size,
                  thread_index() % WARP, lanes);
    }
}
