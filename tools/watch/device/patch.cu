// The functions that NVIDIA's Sanitizer API makes a kernel call before each access to global memory.
//
// They may use only 24 registers. The first two parameters of each are the launch's data and the
// address of the instruction.
#include "table.cuh"

#define PATCH extern "C" __device__ __noinline__ int
#define INLINE static __device__ __forceinline__

// These flags are the Sanitizer API's.
constexpr u32 FLAG_READ = 1, FLAG_WRITE = 2, FLAG_PREFETCH = 8;
constexpr u32 FLAG_GPU_SCOPE = 64, FLAG_SYSTEM_SCOPE = 128;

// What the host gives all kernels of a launch, or zero if that is not recorded. It is the table's address,
// with the launch's first number in the low bits. The top byte has the logarithm of how many numbers it has.
struct Launch {
    u64 bits;

    __device__ Table *table() const { return reinterpret_cast<Table *>(bits & ADDRESS_MASK & -u64(KERNEL_NUMBERS)); }

    // The kernels of a graph cannot be given data of their own, but their grids have consecutive ids.
    __device__ u32 kernel() const {
        u32 grid;
        asm("mov.u32 %0, %%gridid;" : "=r"(grid));
        return bits % KERNEL_NUMBERS | (grid & ~(~0u << (bits >> 56)));
    }
};

// Sets `count` bits of a page from `first`.
INLINE void set_bits(u32 *page, u32 first, u32 count) {
    u32 *word = page + first / 32, mask = ~0u << first % 32;
#pragma unroll 1
    for (int left = first % 32 + count; left > 0; left -= 32, word++, mask = ~0u) {
        if (left < 32) mask &= ~(~0u << left);
        // Unlike a test of the bits or `atomicOr`, this does not wait for an answer.
        asm volatile("red.global.or.b32 [%0], %1;" ::"l"(word), "r"(mask));
    }
}

// Marks the bytes or the sectors from `first` to `end`. Returns whether there was room for all of them.
static __device__ __noinline__ bool mark_grains(Launch launch, u32 kind, Grain grain, u64 first, u64 end) {
    for (u32 count; first < end; first += count) {
        u32 *page = page_of(launch.table(), Key::of(launch.kernel(), kind, grain, first / PAGE_BITS));
        if (!page) return false;
        count = min(end - first, PAGE_BITS - first % PAGE_BITS);
        set_bits(page, first % PAGE_BITS, count);
    }
    return true;
}

// Leaves the kernel to the fast check.
INLINE int give_up(Launch launch) {
    launch.table()->tallies[launch.kernel()].has_lost_accesses = 1;
    return 0;
}

static __device__ __noinline__ int mark(Launch launch, u32 kind, u64 start, u32 size) {
    start &= ADDRESS_MASK;
    u64 end = start + size, slack = SECTOR_SIZE - 1;
    bool is_aligned = (start | size) % SECTOR_SIZE == 0;
    if (!is_aligned && mark_grains(launch, kind, BYTE, start, end)) return 0;
    if (!mark_grains(launch, kind, SECTOR, (start + slack) / SECTOR_SIZE, end / SECTOR_SIZE) ||
        (!is_aligned &&
         !mark_grains(launch, kind, PART_OF_SECTOR, start / SECTOR_SIZE, (end + slack) / SECTOR_SIZE))) {
        return give_up(launch);
    }
    return 0;
}

// The same for all active threads of a warp. Where they touch consecutive bytes, the first marks them all.
INLINE int mark_together(Launch launch, u32 kind, u64 start, u32 size) {
    u32 active = __activemask(), lane;
    asm("mov.u32 %0, %%laneid;" : "=r"(lane));
    // Threads that come from different instructions may have been joined here.
    u64 own = (start & ADDRESS_MASK) | u64(size << 3 | kind) << 52;
    u64 step = own - __shfl_up_sync(active, own, 1);
    bool has_neighbour = active << 1 >> lane & 1;
    u32 followers = __ballot_sync(active, has_neighbour && step == size) >> lane;
    if (followers & 1 || (has_neighbour && step == 0 && !(followers & 2))) return 0;
    size *= __ffs(~(followers >> 1));

    // Nearly always, the bytes are in one page that is at its first place. That needs no stack.
    bool is_aligned = (start | size) % SECTOR_SIZE == 0;
    u64 first = (start & ADDRESS_MASK) >> (is_aligned ? 5 : 0);
    u32 count = size >> (is_aligned ? 5 : 0);
    Key key = Key::of(launch.kernel(), kind, is_aligned ? SECTOR : BYTE, first / PAGE_BITS);
    Table *table = launch.table();
    u32 slot = table->first_slot(key);
    if (table->keys()[slot] != key.bits || first % PAGE_BITS + count > PAGE_BITS) {
        return mark(launch, kind, start, size);
    }
    set_bits(table->page(slot), first % PAGE_BITS, count);
    return 0;
}

// `used` is a mask of the bytes from `address`.
static __device__ __noinline__ int mark_used(Launch launch, u32 kind, u64 address, u32 used) {
    for (u32 rest; used; used = rest) {
        u32 first = __ffs(used) - 1;
        rest = (used + (1u << first)) & used;
        mark(launch, kind, address + first, __popc(used ^ rest));
    }
    return 0;
}

// `used` is null, or for a load points to a mask of the bytes that the kernel goes on to use. The
// compiler may load a whole structure for the sake of some of its fields.
PATCH curail_on_access(u64 data, u64, u64 address, u32 size, u32 flags, const u32 *used) {
    if (!data || flags & FLAG_PREFETCH || !(flags & (FLAG_READ | FLAG_WRITE))) return 0;
    u32 kind = flags & (READS | WRITES);
    if (kind == (READS | WRITES) || flags & (FLAG_GPU_SCOPE | FLAG_SYSTEM_SCOPE)) kind |= ATOMIC;
    // Some versions of the library leave the mask empty.
    u32 mask = used && !(flags & FLAG_WRITE) ? *used & ~0u >> (32 - size) : 0;
    if (mask) return mark_used({data}, kind, address, mask);
    return mark_together({data}, kind, address, size);
}

// `cp.async`. A library that does not say how many bytes it fills with zeros gets the second form.
PATCH curail_on_async_copy_with_zeros(u64 data, u64, u64 source, u32, u32 size, u32 zeros) {
    if (data && source && size > zeros) mark_together({data}, READS, source, size - zeros);
    return 0;
}

PATCH curail_on_async_copy(u64 data, u64, u64 source, u32, u32 size) {
    if (data && source && size) mark_together({data}, READS, source, size);
    return 0;
}

// The low half of `blocks` counts a bulk copy's blocks of 16 bytes.
PATCH curail_on_bulk_load(u64 data, u64, u64 source, u32, u32, u32 blocks) {
    if (data) mark({data}, READS, source, 16 * (blocks & 0xffff));
    return 0;
}

PATCH curail_on_bulk_store(u64 data, u64, u64 target, u32, u32 blocks) {
    if (data) mark({data}, WRITES, target, 16 * (blocks & 0xffff));
    return 0;
}

PATCH curail_on_bulk_reduction(u64 data, u64, u64 target, u32, u32 blocks) {
    if (data) mark({data}, WRITES | ATOMIC, target, 16 * (blocks & 0xffff));
    return 0;
}

// `src/model/tensor_map.rs` describes the fields.
struct alignas(16) TensorMap {
    u64 address;
    u32 format, strides[4], strides_high, last_indices[5], steps;
    unsigned char last_in_box[4];

    __device__ u64 stride(u32 dimension) const {
        return 16 * (u64(strides_high >> 4 * (dimension - 1) & 15) << 32 | strides[dimension - 1]);
    }
    __device__ u32 step(u32 dimension) const { return (steps >> 3 * dimension & 7) + 1; }
};

// The same as `mark` for each of `rows` rows. One thread does all of a tile, so it keeps the last page at hand.
static __device__ __noinline__ void mark_rows(Launch launch, u64 start, u32 size, u64 pitch, u32 rows) {
    if ((start | size | pitch) % SECTOR_SIZE != 0) {
        for (; rows > 0; rows--, start += pitch) mark(launch, READS, start, size);
        return;
    }
    while (rows > 0) {
        u64 sector = (start & ADDRESS_MASK) / SECTOR_SIZE;
        u32 *page = page_of(launch.table(), Key::of(launch.kernel(), READS, SECTOR, sector / PAGE_BITS));
        u32 first = sector % PAGE_BITS, count = size / SECTOR_SIZE, step = min(pitch / SECTOR_SIZE, u64(PAGE_BITS));
        if (!page || first + count > PAGE_BITS) {
            mark(launch, READS, start, size);
            rows--, start += pitch;
            continue;
        }
        for (; rows > 0 && first + count <= PAGE_BITS; rows--, start += pitch, first += step) {
            set_bits(page, first, count);
        }
    }
}

// The indices of a box in one dimension that are inside the tensor.
struct Indices {
    u32 first, count;

    __device__ Indices(const TensorMap *map, u32 dimension, int corner, u32 last_in_box, u32 step) {
        long long start = corner < 0 ? corner + (step - 1ll - corner) / step * step : corner;
        long long last = min(1ll * corner + last_in_box, 1ll * map->last_indices[dimension]);
        first = start, count = start <= last ? u32(last - start) / step + 1 : 0;
    }
};

static __device__ __noinline__ int mark_tile(Launch launch, const TensorMap *map, const int *corner, u32 rank,
                                             u32 mode) {
    // This tells the host that the tensor is an input.
    u64 tensor = map->address & ADDRESS_MASK;
    if (!mark_grains(launch, TENSOR_LOADED, BYTE, tensor, tensor + 1)) return give_up(launch);
    // The host claims all of a tensor whose map is interleaved or for `im2col`.
    u32 type = map->format >> 7 & 15, is_tiled = !(map->format & (1 | 3 << 11));
    if (type > 10 || (is_tiled && mode != 0)) return give_up(launch);
    if (!is_tiled) return 0;
    u32 element = 1 << (0x13221332210ull >> 4 * type & 15);
    Indices columns(map, 0, corner[0], map->steps >> 24, 1);
    u64 start = map->address + u64(columns.first) * element;
    if (rank == 1) return mark(launch, READS, start, columns.count * element);

    // Rows are marked far faster than planes, so they run along the box's longest remaining side.
    u32 longest = 1;
    for (u32 i = 2; i < rank; i++) longest = map->last_in_box[i - 1] > map->last_in_box[longest - 1] ? i : longest;
    Indices rows(map, longest, corner[longest], map->last_in_box[longest - 1], map->step(longest));
    for (u32 plane = 0, rest = 0;; rest = ++plane) {
        u64 address = start + rows.first * map->stride(longest);
        for (u32 i = 1; i < rank; i++) {
            if (i == longest) continue;
            Indices indices(map, i, corner[i], map->last_in_box[i - 1], map->step(i));
            if (indices.count == 0) return 0;
            address += (indices.first + rest % indices.count * map->step(i)) * map->stride(i);
            rest /= indices.count;
        }
        if (rest > 0 || columns.count == 0) return 0;
        mark_rows(launch, address, columns.count * element, map->stride(longest) * map->step(longest), rows.count);
    }
}

PATCH curail_on_tensor_load(u64 data, u64, const TensorMap *map, u32, u32, int x0, int x1, int x2, int x3,
                            int x4, u32 rank, u32, u32, u32 mode) {
    if (!data) return 0;
    // A matrix product loads each tile many times, and marking its rows takes far longer than this test.
    u64 hash = 0;
    auto add = [&](u64 value) { hash = (hash ^ hash >> 29 ^ value) * 0x9e3779b97f4a7c15ull; };
    add(Launch{data}.kernel()), add(reinterpret_cast<u64>(map)), add(map->address);
    int corner[] = {x0, x1, x2, x3, x4};
    for (u32 i = 0; i < 5; i++) add(mode == 0 && i < rank ? u32(corner[i]) : 0);
    add(Launch{data}.table()->tallies[Launch{data}.kernel()].uses);
    u64 *recent = Launch{data}.table()->recent_tiles + hash / (~0ull / RECENT_TILES + 1);
    if (*recent == hash || atomicExch(recent, hash) == hash) return 0;
    return mark_tile({data}, map, corner, rank, mode);
}
