// Races that only a real GPU can show, in kernels that have no PTX. With the argument `fixed`, each is its
// corrected twin. It needs compute capability 9.0.
#include <cuda.h>
#include <cufft.h>

#include <initializer_list>

#include "common.cuh"

constexpr int SIDE = 256, TILE = 32;

static bool fixed;
static cudaStream_t one, two;

__device__ int gains[BLOCK];
__constant__ int bias, scale, weights[BLOCK];

__global__ void set_gains(int gain) { gains[threadIdx.x] = gain; }
__global__ void add_bias(int *out) { out[position()] = bias; }
__global__ void apply_weights(int *out) { out[position()] = weights[threadIdx.x]; }
__global__ void count_and_produce(int *total, int *out) {
    atomicAdd(total, 1);
    out[position()] = 1;
}
__global__ void consume_uncached(const int *in, int *out) { out[position()] = __ldcg(in + position()); }
// The compiler loads all four fields at once.
__global__ void add_three_fields(const int4 *in, int *out) {
    int4 fields = in[position()];
    out[position()] = fields.x + fields.y + fields.w;
}
__global__ void set_field(int *all, int field) { all[4 * position() + field] = 1; }

// One thread copies a tile to or from shared memory, with `copy`. That gets the addresses of the tile and of a
// barrier, which expects `awaited` bytes.
template <class Copy>
__device__ void with_tile(unsigned awaited, Copy copy) {
    __shared__ alignas(128) int tile[TILE * TILE];
    __shared__ long long barrier;
    unsigned data = __cvta_generic_to_shared(tile), done = __cvta_generic_to_shared(&barrier), is_done = 0;
    asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.proxy.async;" ::"r"(done));
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(done), "r"(awaited));
    copy(data, done);
    asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;");
    for (long long start = now_ns(); !is_done && now_ns() - start < 1000000000;) {
        asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], 0; selp.u32 %0, 1, 0, p; }"
                     : "=r"(is_done) : "r"(done));
    }
}

__global__ void load_in_bulk(const int *in) {
    with_tile(256, [&](unsigned data, unsigned done) {
        asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], 256, [%2];"
                     ::"r"(data), "l"(in), "r"(done));
    });
}
__global__ void store_in_bulk(int *out) {
    with_tile(0, [&](unsigned data, unsigned) {
        asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 256;" ::"l"(out), "r"(data));
    });
}
__global__ void add_in_bulk(int *out) {
    with_tile(0, [&](unsigned data, unsigned) {
        asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.s32 [%0], [%1], 256;"
                     ::"l"(out), "r"(data));
    });
}
__global__ void load_tile(const __grid_constant__ CUtensorMap map, int x, int y) {
    with_tile(TILE * TILE * sizeof(int), [&](unsigned data, unsigned done) {
        asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                     " [%0], [%1, {%2, %3}], [%4];" ::"r"(data), "l"(&map), "r"(x), "r"(y), "r"(done));
    });
}
__global__ void store_tile(const __grid_constant__ CUtensorMap map) {
    with_tile(0, [&](unsigned data, unsigned) {
        asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {0, 0}], [%1];"
                     ::"l"(&map), "r"(data));
    });
}

// A map of the left half of a square matrix.
static CUtensorMap left_half_of(int *matrix) {
    CUtensorMap map;
    cuuint64_t sizes[] = {SIDE / 2, SIDE}, pitch = SIDE * sizeof(int);
    cuuint32_t box[] = {TILE, TILE}, steps[] = {1, 1};
    OK(cuTensorMapEncodeTiled(&map, CU_TENSOR_MAP_DATA_TYPE_INT32, 2, matrix, sizes, &pitch, box, steps, {}, {}, {}, {}));
    return map;
}

static void kernels_share_a_variable() {
    set_gains<<<1, BLOCK, 0, one>>>(1);                // <- stream-race
    set_gains<<<1, BLOCK, 0, fixed ? one : two>>>(2);  // <- stream-race
}

static void one_of_two_constants_is_changed() {
    int *host = pinned(), *y = on_device();
    add_bias<<<GRID, BLOCK, 0, one>>>(y);  // <- stream-race
    OK(cudaMemcpyToSymbolAsync(fixed ? scale : bias, host, sizeof(int), 0, UP, two));  // <- stream-race
}

static void array_of_constants_is_changed() {
    int *host = pinned(), *y = on_device();
    apply_weights<<<GRID, BLOCK, 0, one>>>(y);                                             // <- stream-race
    OK(cudaMemcpyToSymbolAsync(weights, host, sizeof weights, 0, UP, fixed ? one : two));  // <- stream-race
}

static void shared_counter_orders_nothing() {
    int *total = on_device(), *x = on_device(), *y = on_device();
    count_and_produce<<<GRID, BLOCK, 0, one>>>(total, x);              // <- stream-race
    count_and_produce<<<GRID, BLOCK, 0, two>>>(total, fixed ? y : x);  // <- stream-race
}

static void data_that_bypasses_the_cache_is_no_flag() {
    int *x = on_device(), *y = on_device();
    produce<<<GRID, BLOCK, 0, one>>>(x, 1);                         // <- stream-race
    consume_uncached<<<GRID, BLOCK, 0, fixed ? one : two>>>(x, y);  // <- stream-race
}

static void field_that_is_loaded_but_unused_is_left_out() {
    int *all = on_device(4 * BYTES), *y = on_device();
    add_three_fields<<<GRID, BLOCK, 0, one>>>(reinterpret_cast<int4 *>(all), y);  // <- stream-race
    set_field<<<GRID, BLOCK, 0, two>>>(all, fixed ? 2 : 3);                       // <- stream-race
}

static void bulk_copies_end_where_they_say() {
    int *x = on_device(), past = fixed;
    load_in_bulk<<<1, 1, 0, one>>>(x);                       // <- stream-race
    store_in_bulk<<<1, 1, 0, one>>>(x + 128);                // <- stream-race
    add_in_bulk<<<1, 1, 0, one>>>(x + 256);                  // <- stream-race
    OK(cudaMemsetAsync(x + 63 + past, 0, sizeof(int), two));   // <- stream-race
    OK(cudaMemsetAsync(x + 191 + past, 0, sizeof(int), two));  // <- stream-race
    OK(cudaMemsetAsync(x + 319 + past, 0, sizeof(int), two));  // <- stream-race
}

// The tile hangs over the right edge of the map.
static void tile_is_loaded_through_a_map() {
    int *x = on_device(), *last = x + (7 + TILE - 1) * SIDE + SIDE / 2 - 1;
    load_tile<<<1, 1, 0, one>>>(left_half_of(x), SIDE / 2 - 8, 7);  // <- stream-race
    for (int *beside : {last + 1, last + SIDE, last - 8}) OK(cudaMemsetAsync(beside, 0, sizeof(int), two));
    if (!fixed) OK(cudaMemsetAsync(last, 0, sizeof(int), two));  // <- stream-race
}

static void tile_is_stored_through_a_map() {
    int *x = on_device(), *host = pinned();
    store_tile<<<1, 1, 0, one>>>(left_half_of(x));                                   // <- stream-race
    OK(cudaMemcpyAsync(host, fixed ? x + SIDE / 2 : x, sizeof(int), DOWN, two));  // <- stream-race
}

static void updated_child_graph_writes_elsewhere() {
    int *x = on_device(), *y = on_device();
    cudaGraph_t parent, children[2];
    cudaGraphNode_t node;
    cudaGraphExec_t executable;
    for (int i = 0; i < 2; i++) {
        OK(cudaStreamBeginCapture(one, cudaStreamCaptureModeGlobal));
        produce<<<GRID, BLOCK, 0, one>>>(i ? y : x, 1);  // <- stream-race
        OK(cudaStreamEndCapture(one, children + i));
    }
    OK(cudaGraphCreate(&parent, 0));
    OK(cudaGraphAddChildGraphNode(&node, parent, nullptr, 0, children[0]));
    OK(cudaGraphInstantiate(&executable, parent));
    OK(cudaGraphExecChildGraphNodeSetParams(executable, node, children[1]));
    OK(cudaGraphLaunch(executable, one));
    OK(cudaMemsetAsync(fixed ? x : y, 0, BYTES, two));  // <- stream-race
}

// A transform of this length needs a work area, which belongs to the plan.
static void streams_share_a_plan_of_cufft() {
    constexpr int LENGTH = 1 << 22;
    cufftHandle plans[2];
    cufftComplex *signals[2];
    for (int i = 0; i < 2; i++) {
        OK(cufftPlan1d(plans + i, LENGTH, CUFFT_C2C, 1));
        signals[i] = reinterpret_cast<cufftComplex *>(on_device(LENGTH * sizeof(cufftComplex)));
    }
    for (int i = 0; i < 2; i++) {
        OK(cufftSetStream(plans[i * fixed], i ? two : one));
        OK(cufftExecC2C(plans[i * fixed], signals[i], signals[i], CUFFT_FORWARD));  // <- stream-race
    }
}

int main(int argc, char **argv) {
    fixed = is_fixed(argc, argv);
    one = new_stream();
    two = new_stream();
    for (auto scenario : {
             kernels_share_a_variable, one_of_two_constants_is_changed, array_of_constants_is_changed,
             shared_counter_orders_nothing, field_that_is_loaded_but_unused_is_left_out,
             bulk_copies_end_where_they_say, tile_is_stored_through_a_map, streams_share_a_plan_of_cufft,
             data_that_bypasses_the_cache_is_no_flag,
             tile_is_loaded_through_a_map, updated_child_graph_writes_elsewhere,
         }) {
        scenario();
        OK(cudaDeviceSynchronize());
    }
}
