// Races on bytes that a kernel's parameters do not show. With the argument `fixed`, each is its corrected twin.
#include <cuda_pipeline.h>

#include <initializer_list>

#include "common.cuh"

constexpr int SIDE = 256;
constexpr long long A_FEW_SECONDS = 4000000000;

static bool fixed;
static cudaStream_t one, two;

__device__ int gains[BLOCK];
__device__ int cell, *cell_address = &cell;
__constant__ int weights[BLOCK];

__global__ void fill_planes(int **planes) { planes[blockIdx.y][position()] = 1; }
__global__ void gather(const int *in, const int *indices, int *out) { out[position()] = in[indices[position()]]; }
__global__ void scatter(int *out, const int *indices) { out[indices[position()]] = 1; }
__global__ void every_other(int *all, int parity) { all[2 * position() + parity] = 1; }
__global__ void count(int *total) { atomicAdd(total, 1); }
__global__ void take_tickets(int *next, int *out) { out[position()] = atomicAdd(next, 1); }
__global__ void count_and_produce(int *total, int *out) {
    atomicAdd(total, 1);
    out[position()] = 1;
}
__global__ void apply_gains(int *out) { out[position()] = gains[threadIdx.x]; }
__global__ void set_gains(int gain) { gains[threadIdx.x] = gain; }
__global__ void apply_weights(int *out) { out[position()] = weights[threadIdx.x]; }
__global__ void set_cell(int value) { *cell_address = value; }
__global__ void save_each_fourth_round(int *out, int rounds) {
#pragma unroll 1
    for (int round = 0; round < rounds; round++) {
        if (round % 4 == 3) out[position()] = round;
    }
}
__global__ void stage(const int *in, int *out) {
    __shared__ int tile[BLOCK];
    __pipeline_memcpy_async(&tile[threadIdx.x], in + position(), sizeof(int));
    __pipeline_commit();
    __pipeline_wait_prior(0);
    out[position()] = tile[threadIdx.x];
}
__device__ __noinline__ void store(int *out, int index) { out[index] = 1; }
__global__ void produce_by_call(int *out, int first) { store(out, first + position()); }
__global__ void fetch(cudaTextureObject_t texture, int *out) { out[position()] = tex1Dfetch<int>(texture, position()); }
__global__ void sample(cudaTextureObject_t texture, int *out) {
    out[position()] = tex2D<int>(texture, threadIdx.x, blockIdx.x);
}
__global__ void draw(cudaSurfaceObject_t surface) { surf2Dwrite(1, surface, threadIdx.x * sizeof(int), blockIdx.x); }
__global__ void raise_flag(volatile int *flag) { *flag = 1; }
__global__ void await(const volatile int *flag) {
    for (long long start = now_ns(); !*flag && now_ns() - start < A_FEW_SECONDS;) {
    }
}

static int *indices_from(int first, int step) {
    int *host = pinned(), *indices = on_device();
    for (int i = 0; i < N; i++) host[i] = first + i * step;
    OK(cudaMemcpy(indices, host, BYTES, UP));
    return indices;
}

static cudaResourceDesc new_array() {
    cudaResourceDesc resource = {cudaResourceTypeArray};
    cudaChannelFormatDesc format = cudaCreateChannelDesc<int>();
    OK(cudaMallocArray(&resource.res.array.array, &format, SIDE, SIDE, cudaArraySurfaceLoadStore));
    return resource;
}

static cudaTextureObject_t texture_over(const cudaResourceDesc &resource) {
    cudaTextureObject_t texture;
    cudaTextureDesc sampling = {};
    OK(cudaCreateTextureObject(&texture, &resource, &sampling, nullptr));
    return texture;
}

static void kernel_writes_through_a_table() {  // It needs the exact check.
    int *planes[2] = {on_device(), on_device()}, *y = on_device(), **table = reinterpret_cast<int **>(on_device());
    OK(cudaMemcpy(table, planes, sizeof planes, UP));
    OK(cudaDeviceSynchronize());
    fill_planes<<<dim3(GRID, 2), BLOCK, 0, one>>>(table);  // <- stream-race
    if (fixed) order(one, two);
    consume<<<GRID, BLOCK, 0, two>>>(planes[1], y);  // <- stream-race
}

static void kernel_gathers_from_an_upload() {
    int *host = pinned(), *x = on_device(), *y = on_device(), *indices = indices_from(N - 1, -1);
    OK(cudaMemcpyAsync(x, host, BYTES, UP, one));  // <- stream-race
    if (fixed) order(one, two);
    gather<<<GRID, BLOCK, 0, two>>>(x, indices, y);  // <- stream-race
}

static void scatter_hits_one_element_of_a_stride() {  // It needs the exact check.
    int *all = on_device(4 * BYTES), *indices = indices_from(4 * N - 2, -2), odd = N + 1;
    OK(cudaMemcpy(indices + N / 2, &odd, sizeof odd, UP));
    OK(cudaDeviceSynchronize());
    every_other<<<GRID, BLOCK, 0, one>>>(all, 1);  // <- stream-race
    if (fixed) order(one, two);
    scatter<<<GRID, BLOCK, 0, two>>>(all, indices);  // <- stream-race
}

static void fill_clears_a_counter_in_use() {
    int *total = on_device();
    OK(cudaMemsetAsync(total, 0, sizeof(int), one));  // <- stream-race
    if (fixed) order(one, two);
    count<<<GRID, BLOCK, 0, two>>>(total);  // <- stream-race
}

static void fill_clears_a_counter_whose_value_is_used() {
    int *next = on_device(), *y = on_device();
    OK(cudaMemsetAsync(next, 0, sizeof(int), one));  // <- stream-race
    if (fixed) order(one, two);
    take_tickets<<<GRID, BLOCK, 0, two>>>(next, y);  // <- stream-race
}

static void download_waits_for_only_one_of_two_counts() {
    int *total = on_device(), *host = pinned();
    count<<<GRID, BLOCK, 0, one>>>(total);  // <- stream-race
    count<<<GRID, BLOCK, 0, two>>>(total);
    if (fixed) order(one, two);
    OK(cudaMemcpyAsync(host, total, sizeof(int), DOWN, two));  // <- stream-race
}

static void shared_counter_orders_nothing() {
    int *total = on_device(), *x = on_device(), *y = on_device();
    count_and_produce<<<GRID, BLOCK, 0, one>>>(total, x);              // <- stream-race
    count_and_produce<<<GRID, BLOCK, 0, two>>>(total, fixed ? y : x);  // <- stream-race
}

static void kernels_share_a_variable() {
    int *y = on_device();
    set_gains<<<1, BLOCK, 0, one>>>(2);  // <- stream-race
    if (fixed) order(one, two);
    apply_gains<<<GRID, BLOCK, 0, two>>>(y);  // <- stream-race
}

static void variable_is_reached_by_a_pointer() {  // It needs the exact check.
    set_cell<<<1, 1, 0, one>>>(1);  // <- stream-race
    if (fixed) order(one, two);
    set_cell<<<1, 1, 0, two>>>(2);  // <- stream-race
}

static void loop_writes_only_in_a_later_round() {
    int *x = on_device(), *host = pinned();
    save_each_fourth_round<<<GRID, BLOCK, 0, one>>>(x, 8);  // <- stream-race
    if (fixed) order(one, two);
    OK(cudaMemcpyAsync(host, x, BYTES, DOWN, two));  // <- stream-race
}

static void counter_in_managed_memory_hides_no_later_race() {
    int *next = managed(), *x = on_device(), *y = on_device();
    take_tickets<<<1, BLOCK, 0, one>>>(next, y);
    OK(cudaMemsetAsync(x, 1, BYTES, one));                // <- stream-race
    OK(cudaMemsetAsync(x, 2, BYTES, fixed ? one : two));  // <- stream-race
}

static void constant_is_changed_under_a_kernel() {
    int *host = pinned(), *y = on_device();
    apply_weights<<<GRID, BLOCK, 0, one>>>(y);  // <- stream-race
    if (fixed) order(one, two);
    OK(cudaMemcpyToSymbolAsync(weights, host, sizeof weights, 0, UP, two));  // <- stream-race
}

static void kernel_stages_its_input() {
    int *x = on_device(), *y = on_device();
    OK(cudaMemsetAsync(x + N / 2, 1, sizeof(int), one));  // <- stream-race
    if (fixed) order(one, two);
    stage<<<GRID, BLOCK, 0, two>>>(x, y);  // <- stream-race
}

static void called_function_writes() {
    int *x = on_device(3 * BYTES);
    produce_by_call<<<GRID, BLOCK, 0, one>>>(x, 100);                  // <- stream-race
    produce_by_call<<<GRID, BLOCK, 0, two>>>(x, fixed ? N + 100 : N);  // <- stream-race
}

static void texture_is_over_an_upload() {
    int *host = pinned(), *x = on_device(), *y = on_device();
    cudaResourceDesc resource = {cudaResourceTypeLinear};
    resource.res.linear = {x, cudaCreateChannelDesc<int>(), BYTES};
    cudaTextureObject_t texture = texture_over(resource);
    OK(cudaMemcpyAsync(x, host, BYTES, UP, one));  // <- stream-race
    if (fixed) order(one, two);
    fetch<<<GRID, BLOCK, 0, two>>>(texture, y);  // <- stream-race
}

static void surface_and_texture_share_an_array() {
    int *y = on_device();
    cudaResourceDesc resource = new_array();
    cudaTextureObject_t texture = texture_over(resource);
    cudaSurfaceObject_t surface;
    OK(cudaCreateSurfaceObject(&surface, &resource));
    draw<<<SIDE, SIDE, 0, one>>>(surface);  // <- stream-race
    if (fixed) order(one, two);
    sample<<<SIDE, SIDE, 0, two>>>(texture, y);  // <- stream-race
}

static void copies_share_a_column_of_an_array() {
    const size_t half = SIDE / 2 * sizeof(int), width = fixed ? half : half + sizeof(int);
    int *x = on_device();
    cudaArray_t array = new_array().res.array.array;
    OK(cudaMemcpy2DToArrayAsync(array, 0, 0, x, 2 * half, width, SIDE, cudaMemcpyDefault, one));    // <- stream-race
    OK(cudaMemcpy2DToArrayAsync(array, half, 0, x, 2 * half, half, SIDE, cudaMemcpyDefault, two));  // <- stream-race
}

static void updated_node_writes_elsewhere() {
    int *x = on_device(), *y = on_device(), *target = x, value = 1;
    void *parameters[] = {&target, &value};
    cudaKernelNodeParams launch = {reinterpret_cast<void *>(produce), GRID, BLOCK, 0, parameters};
    cudaGraph_t graph;
    cudaGraphNode_t node;
    cudaGraphExec_t executable;
    OK(cudaGraphCreate(&graph, 0));
    OK(cudaGraphAddKernelNode(&node, graph, nullptr, 0, &launch));
    OK(cudaGraphInstantiate(&executable, graph));
    target = y;
    OK(cudaGraphExecKernelNodeSetParams(executable, node, &launch));  // <- stream-race
    OK(cudaGraphLaunch(executable, one));
    OK(cudaMemsetAsync(fixed ? x : y, 0, BYTES, two));  // <- stream-race
}

static void branches_of_a_graph_meet_in_a_later_launch() {  // It needs the exact check.
    int *all = on_device(4 * BYTES), *indices = indices_from(4 * N - 1, -1), low = 5;
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    OK(cudaStreamBeginCapture(one, cudaStreamCaptureModeGlobal));
    order(one, two);
    produce<<<GRID, BLOCK, 0, one>>>(all + 1, 1);    // <- stream-race
    scatter<<<GRID, BLOCK, 0, two>>>(all, indices);  // <- stream-race
    order(two, one);
    OK(cudaStreamEndCapture(one, &graph));
    OK(cudaGraphInstantiate(&executable, graph));
    OK(cudaGraphLaunch(executable, one));
    if (!fixed) OK(cudaMemcpyAsync(indices, &low, sizeof low, UP, one));
    OK(cudaGraphLaunch(executable, one));
}

static void flag_is_raised_before_the_work() {  // It needs the exact check.
    int *flag = on_device(), *x = on_device(), *y = on_device();
    if (!fixed) raise_flag<<<1, 1, 0, one>>>(flag);
    produce<<<GRID, BLOCK, 0, one>>>(x, 1);  // <- stream-race
    if (fixed) raise_flag<<<1, 1, 0, one>>>(flag);
    await<<<1, 1, 0, two>>>(flag);
    consume<<<GRID, BLOCK, 0, two>>>(x, y);  // <- stream-race
}

static void wait_for_a_kernel_that_polls_covers_no_other_stream() {  // It needs the exact check.
    int *flag = on_device(), *x = on_device(), *y = on_device();
    raise_flag<<<1, 1, 0, two>>>(flag);
    produce<<<GRID, BLOCK, 0, one>>>(x, 1);  // <- stream-race
    await<<<1, 1, 0, two>>>(flag);
    OK(cudaStreamSynchronize(two));
    if (fixed) OK(cudaDeviceSynchronize());
    consume<<<GRID, BLOCK, 0, two>>>(x, y);  // <- stream-race
}

int main(int argc, char **argv) {
    fixed = is_fixed(argc, argv);
    one = new_stream();
    two = new_stream();
    for (auto scenario : {
             kernel_writes_through_a_table, kernel_gathers_from_an_upload, scatter_hits_one_element_of_a_stride,
             fill_clears_a_counter_in_use, fill_clears_a_counter_whose_value_is_used,
             download_waits_for_only_one_of_two_counts, shared_counter_orders_nothing, kernels_share_a_variable,
             constant_is_changed_under_a_kernel, kernel_stages_its_input, called_function_writes,
             variable_is_reached_by_a_pointer, loop_writes_only_in_a_later_round,
             counter_in_managed_memory_hides_no_later_race,
             texture_is_over_an_upload, surface_and_texture_share_an_array, copies_share_a_column_of_an_array,
             updated_node_writes_elsewhere, branches_of_a_graph_meet_in_a_later_launch,
             flag_is_raised_before_the_work, wait_for_a_kernel_that_polls_covers_no_other_stream,
         }) {
        scenario();
        OK(cudaDeviceSynchronize());
    }
}
