// The kernel that runs when recorded launches have ended. It sends their pages to the host, and frees them.
#include "table.cuh"

constexpr u32 WARP = 32, ALL_LANES = ~0u, LANE_WORDS = PAGE_WORDS / WARP;
constexpr u64 LONGEST_WAIT_NS = 10'000'000'000;

// A message is a key with one of these in its top bits. Only `PAGE` is followed by the page's words. The key
// of `END` has the first number of a range, and in the place of an index how many numbers the range has.
enum Message : u64 { PAGE = 1, FULL_PAGE = 2, LOST = 3, END = 4 };

// The queue of messages, in the host's memory. The host zeroes what it has taken, so it can tell when the
// next message has come. `src/recorder/ring.rs` is the other side.
struct Ring {
    static constexpr u32 SIZE = 1 << 21;
    volatile u64 taken;
    u64 padding[15];
    volatile u64 words[SIZE];

    __device__ void post(u64 place, Message message, Key key) { words[place % SIZE] = message << 61 | key.bits; }
};

// The numbers of the kernels of one launch, or of several consecutive launches.
struct Numbers {
    u32 first, count;
};

// Each row of the grid collects one of these ranges. The size is `MOST_RANGES` of `src/recorder/table.rs`.
struct Batch {
    Numbers ranges[32];
};

static __device__ u64 now() {
    u64 nanoseconds;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
    return nanoseconds;
}

// Reserves `count` places in the ring, and waits until the host has emptied them. If that takes too long,
// nothing is ever sent again, and this returns false.
static __device__ bool reserve(volatile Table *table, Ring *ring, u32 count, u64 &first) {
    first = atomicAdd(const_cast<u64 *>(&table->sent), count);
    for (u64 start = now(); first + count > table->taken + Ring::SIZE && !table->is_host_gone;) {
        atomicMax(const_cast<u64 *>(&table->taken), ring->taken);
        if (now() - start > LONGEST_WAIT_NS) table->is_host_gone = true;
        __nanosleep(1000);
    }
    return !table->is_host_gone;
}

// Moves the whole sectors of a page of bytes to the page of sectors. Otherwise a range whose sectors are
// of both grains would reach the host as very many runs.
static __device__ void promote(Table *table, Key key, u32 (&words)[LANE_WORDS], u32 lane) {
    u32 whole = 0;
    for (u32 i = 0; i < LANE_WORDS; i++) whole |= (words[i] == ~0u) << i;
    u64 sector = key.index() * PAGE_WORDS + lane * LANE_WORDS;
    u32 *page = lane ? nullptr : page_of(table, Key::of(key.kernel(), key.kind(), SECTOR, sector / PAGE_BITS));
    page = reinterpret_cast<u32 *>(__shfl_sync(ALL_LANES, reinterpret_cast<u64>(page), 0));
    if (!page) return;
    whole |= atomicOr(page + sector % PAGE_BITS / 32, whole << sector % 32) >> sector % 32;
    for (u32 i = 0; i < LANE_WORDS; i++) words[i] = whole >> i & 1 ? 0 : words[i];
}

// A warp sends a page, of which each lane has some consecutive words.
static __device__ void send(Table *table, Ring *ring, Key key, const u32 (&words)[LANE_WORDS], u32 lane) {
    u32 any = 0, all = ~0u;
    for (u32 word : words) any |= word, all &= word;
    if (!__any_sync(ALL_LANES, any)) return;
    bool is_full = __all_sync(ALL_LANES, all == ~0u);
    u64 place = 0;
    if (!__any_sync(ALL_LANES, lane == 0 && reserve(table, ring, is_full ? 1 : 1 + PAGE_WORDS / 2, place))) return;
    if (!is_full) {
        // Neighbouring lanes write neighbouring words, which the bus carries together. The host undoes this order.
        u64 first = __shfl_sync(ALL_LANES, place, 0) + 1;
        for (u32 i = 0; i < LANE_WORDS / 2; i++) {
            ring->words[(first + i * WARP + lane) % Ring::SIZE] = u64(words[2 * i + 1]) << 32 | words[2 * i];
        }
        __threadfence_system();
        __syncwarp();
    }
    if (lane == 0) ring->post(place, is_full ? FULL_PAGE : PAGE, key);
}

// Sends and frees a range's pages that are, or are not, pages of bytes. It searches one share of the table,
// which has as many shares as a row of the grid has blocks.
static __device__ void collect(Table *table, Ring *ring, Numbers numbers, u32 share, bool of_bytes) {
    u32 lane = threadIdx.x;
    for (u32 slot = share * WARP + lane; slot < table->page_count; slot += gridDim.x * WARP) {
        Key own{__ldcg(table->keys() + slot)};
        bool is_ours = own.bits && own.kernel() - numbers.first < numbers.count;
        u32 found = __ballot_sync(ALL_LANES, is_ours && (own.grain() == BYTE) == of_bytes);
        for (u32 rest = found; rest; rest &= rest - 1) {
            Key key{__shfl_sync(ALL_LANES, own.bits, __ffs(rest) - 1)};
            u32 *page = table->page(slot - lane + __ffs(rest) - 1) + lane * LANE_WORDS, words[LANE_WORDS];
            for (u32 i = 0; i < LANE_WORDS; i++) words[i] = __ldcg(page + i);
            for (u32 i = 0; i < LANE_WORDS; i++) page[i] = 0;
            if (of_bytes) promote(table, key, words, lane);
            send(table, ring, key, words, lane);
        }
        if (!found) continue;
        // Another kernel may take a page as soon as its key is gone, and must find it empty.
        __threadfence();
        __syncwarp();
        if (found >> lane & 1) table->keys()[slot] = 0;
        if (of_bytes && lane == 0) atomicSub(&table->pages_of_bytes, __popc(found));
    }
}

// Returns when all of a range's pages of bytes have been collected. The blocks need not all fit on the GPU
// at once, so each takes whichever share is next, and waits only for shares that a running block has begun.
static __device__ void collect_bytes(Table *table, Ring *ring, Numbers numbers) {
    Tally &tally = table->tallies[numbers.first];
    auto read = [](const volatile u32 &counter) { return __shfl_sync(ALL_LANES, threadIdx.x ? 0 : counter, 0); };
    auto increment = [](u32 &counter) { return __shfl_sync(ALL_LANES, threadIdx.x ? 0 : atomicAdd(&counter, 1), 0); };
    for (bool has_shares = true; read(table->pages_of_bytes) && read(tally.finished_shares) < gridDim.x;) {
        u32 share = has_shares ? increment(tally.begun_shares) : gridDim.x;
        has_shares = share < gridDim.x;
        if (!has_shares) {
            __nanosleep(1000);
            continue;
        }
        collect(table, ring, numbers, share, true);
        __threadfence();
        __syncwarp();
        increment(tally.finished_shares);
    }
    __threadfence();
}

// A block must be one warp.
extern "C" __global__ void curail_collect(Table *table, Ring *ring, const __grid_constant__ Batch batch) {
    const auto [first, count] = batch.ranges[blockIdx.y];
    // This adds to the pages of sectors, so it comes first.
    collect_bytes(table, ring, {first, count});
    collect(table, ring, {first, count}, blockIdx.x, false);
    __threadfence();
    __syncthreads();
    u32 *blocks = &table->tallies[first].collected_blocks;
    if (!__syncthreads_or(threadIdx.x == 0 && atomicAdd(blocks, 1) == gridDim.x - 1)) return;

    // This block is the last, so what it sends comes after all of the range's pages.
    auto tell = [&](Key key, Message message) {
        if (u64 place; reserve(table, ring, 1, place)) ring->post(place, message, key);
    };
    for (u32 i = threadIdx.x; i < count; i += blockDim.x) {
        Tally &tally = table->tallies[first + i];
        if (tally.has_lost_accesses) tell({first + i}, LOST);
        tally = {0, 0, 0, 0, static_cast<unsigned short>(tally.uses + 1)};
    }
    __syncthreads();
    if (threadIdx.x == 0) tell(Key::of(first, 0, Grain{}, count), END);
}
