// The table in which running kernels mark the bytes that they touch.
//
// It is a hash table of bitmaps, called pages, that all launches in a context share. A page belongs to
// one launch and one kind of access. Once a launch has ended, `collect.cu` sends its pages to the host
// and frees their slots. A free slot can cut short the search for another launch's page, which is then
// made a second time. This does no harm, as the host merges all that it gets.
#pragma once

using u32 = unsigned;
using u64 = unsigned long long;

// A kind of access is a combination of these. The kind without any marks the address of a tensor.
constexpr u32 READS = 1, WRITES = 2, ATOMIC = 4, TENSOR_LOADED = 0;

// What one bit of a page stands for. Most warps touch whole sectors, so most pages are coarse.
enum Grain : u32 {
    BYTE = 1,
    SECTOR = 2,
    // Some bytes of a sector. This is used only when pages of bytes have filled their share of the table.
    PART_OF_SECTOR = 3,
};

constexpr u32 SECTOR_SIZE = 32, PAGE_WORDS = 256, PAGE_BITS = 32 * PAGE_WORDS;
constexpr u32 KERNEL_NUMBERS = 1 << 20, RECENT_TILES = 1 << 16, MOST_PROBES = 256;
constexpr u64 ADDRESS_MASK = (1ull << 49) - 1;

// Names a page. Zero is the key of a free one.
struct Key {
    u64 bits;

    // `index` counts the pages of this grain from address zero.
    __device__ static Key of(u32 kernel, u32 kind, Grain grain, u64 index) {
        return {index << 25 | grain << 23 | kind << 20 | kernel};
    }
    __device__ u32 kernel() const { return bits % KERNEL_NUMBERS; }
    __device__ u32 kind() const { return bits >> 20 & 7; }
    __device__ Grain grain() const { return Grain(bits >> 23 & 3); }
    __device__ u64 index() const { return bits >> 25; }
};

// What is kept for each kernel's number.
struct Tally {
    // The progress of the kernel that collects a range of numbers. Only the tally of the first number has it.
    u32 begun_shares, finished_shares, collected_blocks;
    unsigned short has_lost_accesses;
    // How many launches have had the number, which tells one's tiles from another's.
    unsigned short uses;
};

// The keys of the pages follow it, and the pages follow those. `src/recorder/table.rs` allocates it.
struct Table {
    u32 page_count;
    u32 pages_of_bytes;
    // How many runs have been sent to the host, and how many it was last seen to have taken.
    u64 sent, taken;
    u64 is_host_gone;
    // The tiles that were last loaded through tensor maps, by their hashes.
    u64 recent_tiles[RECENT_TILES];
    Tally tallies[KERNEL_NUMBERS];

    __device__ u64 *keys() { return reinterpret_cast<u64 *>(this + 1); }
    __device__ u32 first_slot(Key key) const {
        return __umulhi(key.bits * 0x9e3779b97f4a7c15ull >> 32, page_count);
    }
    __device__ u32 *page(u32 slot) {
        return reinterpret_cast<u32 *>(keys() + page_count) + u64(slot) * PAGE_WORDS;
    }
};

// Finds or makes a page. Returns null if there is no room.
__device__ __forceinline__ u32 *page_of(Table *table, Key key) {
    u32 count = table->page_count, slot = table->first_slot(key);
#pragma unroll 1
    for (u32 probe = 0; probe < MOST_PROBES; probe++, slot = slot + 1 == count ? 0 : slot + 1) {
        // A stale key from the cache is harmless: the exchange corrects a zero, and another is passed over.
        u64 found = table->keys()[slot];
        if (found == 0) {
            bool is_fine = key.grain() == BYTE;
            if (is_fine && __ldcg(&table->pages_of_bytes) >= count / 4) {
                return __ldcg(table->keys() + slot) == key.bits ? table->page(slot) : nullptr;
            }
            found = atomicCAS(table->keys() + slot, 0, key.bits);
            if (found == 0 && is_fine) atomicAdd(&table->pages_of_bytes, 1);
        }
        if (found == 0 || found == key.bits) return table->page(slot);
    }
    return nullptr;
}
