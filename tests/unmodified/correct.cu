// Correct programs that look racy to a tool that knows too little. Each checks its own results.
#if !IS_SIMULATED
#include <cublas_v2.h>
#endif
#include <cuda.h>
#include <thrust/device_vector.h>
#include <thrust/sort.h>
#include <unistd.h>

#include <atomic>
#include <thread>
#include <vector>

#include "common.cuh"

constexpr int STREAMS = 4;
constexpr long long A_FEW_SECONDS = 4000000000;
static cudaStream_t streams[STREAMS];

__global__ void add_at(int *all, int first) { all[first + position()] += 1; }
struct Padded {
    int first;
    int *out;
};

__global__ void produce_padded(Padded job) { job.out[job.first + position()] = 1; }
__global__ void every_other(int *all, int parity) { all[2 * position() + parity] = parity + 1; }
__global__ void count(const int *in, int *bins) { atomicAdd(&bins[in[position()] % 16], 1); }
__global__ void validate(const int *in, int *error) {
    if (in[position()] < 0) *error = 1;
}
__global__ void mark_at(const int *in, int *all, int first) {
    if (in[position()] >= 0) all[first + position()] = 1;
}
__global__ void scatter_to_either(int *even, int *odd, bool is_odd, const int *indices) {
    (is_odd ? odd : even)[indices[position()] + position()] = 1;
}
__global__ void keep_most(const int *in, int *most) {
    if (in[position()] > *most) atomicMax(most, in[position()]);
}
__managed__ int lock;
__global__ void add_under_lock(int *total) {
    for (long long start = now_ns(); atomicCAS(&lock, 0, 1) != 0 && now_ns() - start < A_FEW_SECONDS;) {
    }
    __threadfence();
    *total += 1;
    __threadfence();
    atomicExch(&lock, 0);
}
__global__ void answer(int *result, volatile int *flag) {
    *result = 42;
    __threadfence_system();
    *flag = 1;
}
__global__ void await(const volatile int *flag) {
    for (long long start = now_ns(); !*flag && now_ns() - start < A_FEW_SECONDS;) {
    }
}

static void chunks_by_offset() {
    int *host = pinned(STREAMS * BYTES), *all = on_device(STREAMS * BYTES);
    for (int i = 0; i < STREAMS; i++) OK(cudaMemcpyAsync(all + i * N, host + i * N, BYTES, UP, streams[i]));
    for (int i = 0; i < STREAMS; i++) add_at<<<GRID, BLOCK, 0, streams[i]>>>(all, i * N);
    for (int i = 0; i < STREAMS; i++) OK(cudaMemcpyAsync(host + i * N, all + i * N, BYTES, DOWN, streams[i]));
    for (int i = 0; i < STREAMS; i++) {
        OK(cudaStreamSynchronize(streams[i]));
        EXPECT(host[i * N] == 1 && host[i * N + N - 1] == 1);
    }
}

static void interleaved_elements() {
    int *all = on_device(2 * BYTES);
    for (int parity : {0, 1}) every_other<<<GRID, BLOCK, 0, streams[parity]>>>(all, parity);
}

// With a stale upper half in its padding, the number 0 looks like the address of the mapping.
static void padding_looks_like_a_pointer() {
    const size_t size = 2 << 20;
    CUmemAllocationProp kind = {};
    kind.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    kind.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    CUmemAccessDesc rights = {kind.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CUmemGenericAllocationHandle memory;
    CUdeviceptr start;
    OK(cuMemCreate(&memory, size, &kind, 0));
    OK(cuMemAddressReserve(&start, size, size_t(1) << 32, 0, 0));
    OK(cuMemMap(start, size, 0, memory, 0));
    OK(cuMemSetAccess(start, size, &rights, 1));
    CUdeviceptr words[2] = {start, reinterpret_cast<CUdeviceptr>(on_device())};
    void *parameters[] = {words};
    OK(cuMemsetD8Async(start, 1, size, streams[0]));
    OK(cudaLaunchKernel(produce_padded, GRID, BLOCK, parameters, 0, streams[1]));
}

static void shared_input_and_in_place_use() {
    int *shared = on_device();
    consume<<<GRID, BLOCK, 0, streams[0]>>>(shared, shared);
    std::vector<int *> outputs = {on_device(), on_device(), on_device(), on_device()};
    for (int i = 0; i < 3 * STREAMS; i++) consume<<<GRID, BLOCK, 0, streams[i % STREAMS]>>>(shared, outputs[i % STREAMS]);
}

static void atomics_from_several_streams() {
    int *in = on_device(), *bins = on_device(), total;
    for (cudaStream_t stream : streams) count<<<GRID, BLOCK, 0, stream>>>(in, bins);
    OK(cudaDeviceSynchronize());
    OK(cudaMemcpy(&total, bins, sizeof total, DOWN));
    EXPECT(total == STREAMS * N);
}

static void writes_that_depend_on_the_data() {
    int *zeros = on_device(), *error = on_device(), *all = on_device(2 * BYTES), *host = pinned();
    int *even = on_device(), *odd = on_device();
    for (int i : {0, 1}) validate<<<GRID, BLOCK, 0, streams[i]>>>(zeros, error);
    for (int i : {0, 1}) scatter_to_either<<<GRID, BLOCK, 0, streams[i]>>>(even, odd, i, zeros);
    mark_at<<<GRID, BLOCK, 0, streams[0]>>>(zeros, all, N);
    OK(cudaMemcpyAsync(host, all, BYTES, DOWN, streams[1]));
    OK(cudaDeviceSynchronize());
    EXPECT(host[0] == 0);
}

static void one_maximum_is_never_raised() {
    int *zeros = on_device(), *ones = on_device(), *most = on_device(), found;
    keep_most<<<GRID, BLOCK, 0, streams[0]>>>(zeros, most);
    produce<<<GRID, BLOCK, 0, streams[1]>>>(ones, 1);
    keep_most<<<GRID, BLOCK, 0, streams[1]>>>(ones, most);
    OK(cudaDeviceSynchronize());
    OK(cudaMemcpy(&found, most, sizeof found, DOWN));
    EXPECT(found == 1);
}

static void lock_is_a_managed_variable() {
    int *total = on_device(), found;
    for (cudaStream_t stream : streams) add_under_lock<<<1, 1, 0, stream>>>(total);
    OK(cudaDeviceSynchronize());
    OK(cudaMemcpy(&found, total, sizeof found, DOWN));
    EXPECT(found == STREAMS);
}

static void flags_between_cpu_and_gpu() {
    int *result = pinned(), *x = on_device(), *host = pinned();
    volatile int *done = pinned(), *go = pinned();
    answer<<<1, 1, 0, streams[0]>>>(result, done);
    while (!*done) {
    }
    EXPECT(*result == 42);
    await<<<1, 1, 0, streams[1]>>>(go);
    OK(cudaMemcpyAsync(x, host, BYTES, UP, streams[1]));
    host[0] = 5;
    *go = 1;
}

static void callback_tells_the_host() {
    static std::atomic<int> seen;
    int *host = pinned(), *x = on_device();
    produce<<<GRID, BLOCK, 0, streams[0]>>>(x, 3);
    OK(cudaMemcpyAsync(host, x, BYTES, DOWN, streams[0]));
    OK(cudaLaunchHostFunc(streams[0], [](void *data) { seen = *static_cast<int *>(data); }, host));
    while (!seen) usleep(100);
    EXPECT(seen == 3 && host[N - 1] == 3);
}

static void ring_waits_for_its_last_round() {
    int *host[2] = {pinned(), pinned()}, *x[2] = {on_device(), on_device()}, *y = on_device();
    cudaEvent_t used[2] = {new_event(), new_event()};
    for (int round = 0; round < 8; round++) {
        int at = round % 2;
        OK(cudaEventSynchronize(used[at]));
        host[at][0] = round;
        OK(cudaMemcpyAsync(x[at], host[at], BYTES, UP, streams[0]));
        order(streams[0], streams[1]);
        consume<<<GRID, BLOCK, 0, streams[1]>>>(x[at], y);
        OK(cudaEventRecord(used[at], streams[1]));
    }
}

static void copy_to_an_array_beside_a_reader() {
    cudaArray_t array;
    cudaChannelFormatDesc format = cudaCreateChannelDesc<int>();
    OK(cudaMallocArray(&array, &format, 256, 256));
    int *x = on_device(), *y = on_device(), small[4] = {};
    OK(cudaMemcpy(x, small, sizeof small, UP));
    OK(cudaStreamSynchronize(cudaStreamLegacy));
    OK(cudaMemcpy2DToArrayAsync(array, 0, 0, x, 1024, 1024, 256, cudaMemcpyDeviceToDevice, streams[0]));
    consume<<<GRID, BLOCK, 0, streams[1]>>>(x, y);
}

static void managed_memory_with_advice() {
    int *x = managed(), preferred = 0;
    cudaPointerAttributes attributes;
    OK(cudaPointerGetAttributes(&attributes, x));
    EXPECT(attributes.type == cudaMemoryTypeManaged);
    cudaMemLocation gpu = {cudaMemLocationTypeDevice, 0}, cpu = {cudaMemLocationTypeHost, 0};
    OK(cudaMemAdvise(x, BYTES, cudaMemAdviseSetPreferredLocation, cpu));
    OK(cudaMemRangeGetAttribute(&preferred, 4, cudaMemRangeAttributePreferredLocation, x, BYTES));
    OK(cudaMemPrefetchAsync(x, BYTES, gpu, 0, streams[0]));
    produce<<<GRID, BLOCK, 0, streams[0]>>>(x, 4);
    OK(cudaStreamSynchronize(streams[0]));
    EXPECT(preferred == cudaCpuDeviceId && x[N - 1] == 4);
    OK(cudaFree(x));
}

#if !IS_SIMULATED
static void cublas_on_several_streams() {
    const int side = 256;
    const float alpha = 1, beta = 0;
    float *a = reinterpret_cast<float *>(on_device()), *c[STREAMS];
    for (float *&one : c) one = reinterpret_cast<float *>(on_device());
    cublasHandle_t handle;
    OK(cublasCreate(&handle));
    for (int i = 0; i < 3 * STREAMS; i++) {
        OK(cublasSetStream(handle, streams[i % STREAMS]));
        OK(cublasSgemm(handle, CUBLAS_OP_N, CUBLAS_OP_N, side, side, side, &alpha, a, side, a, side, &beta, c[i % STREAMS], side));
    }
    OK(cudaDeviceSynchronize());
    OK(cublasDestroy(handle));
}
#endif

static void thrust_on_several_threads() {
    std::vector<std::thread> threads;
    for (cudaStream_t stream : streams) {
        threads.emplace_back([stream] {
            int *numbers;
            OK(cudaMallocAsync(&numbers, BYTES, stream));
            auto policy = thrust::cuda::par.on(stream);
            thrust::sequence(policy, numbers, numbers + N, N, -1);
            thrust::sort(policy, numbers, numbers + N);
            EXPECT(thrust::reduce(policy, numbers, numbers + 3) == 6);
            OK(cudaFreeAsync(numbers, stream));
        });
    }
    for (std::thread &thread : threads) thread.join();
}

static void device_is_reset() {
    OK(cudaDeviceReset());
    int *x = on_device(), *host = pinned();
    produce<<<GRID, BLOCK>>>(x, 6);
    OK(cudaMemcpy(host, x, BYTES, DOWN));
    EXPECT(host[0] == 6);
}

int main(int argc, char **argv) {
    // Without PTX, an atomic operation looks like any other write, and each pointer counts as used.
    bool has_ptx = argc == 1 || strcmp(argv[1], "without-ptx");
    for (cudaStream_t &stream : streams) stream = new_stream();
    for (auto scenario : {atomics_from_several_streams, writes_that_depend_on_the_data,
                          one_maximum_is_never_raised, lock_is_a_managed_variable}) {
        if (has_ptx) scenario();
    }
    for (auto scenario : {chunks_by_offset, interleaved_elements, padding_looks_like_a_pointer,
                          shared_input_and_in_place_use,
                          flags_between_cpu_and_gpu, callback_tells_the_host, ring_waits_for_its_last_round,
                          copy_to_an_array_beside_a_reader, managed_memory_with_advice,
#if !IS_SIMULATED
                          cublas_on_several_streams,
#endif
                          thrust_on_several_threads, device_is_reset}) {
        OK(cudaDeviceSynchronize());
        scenario();
    }
}
