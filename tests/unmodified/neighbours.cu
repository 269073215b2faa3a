// Correct programs whose kernels work side by side in one allocation, or order themselves by flags.
// Each checks its own results.
#include <cuda.h>

#include <cuda/atomic>
#include <initializer_list>

#include "common.cuh"

constexpr int SIDE = 256;
constexpr long long A_FEW_SECONDS = 4000000000;
using Flag = cuda::atomic_ref<int, cuda::thread_scope_device>;

static cudaStream_t one, two, three;

struct Fields {
    int *u, *v;
};

__global__ void set_u(Fields fields) { fields.u[position()] = 1; }
__global__ void set_v(Fields fields) { fields.v[position()] = 2; }
__global__ void scatter(int *out, const int *indices, int value) { out[indices[position()]] = value; }
__global__ void paint(int *grid, bool is_edge, int value) {
    int x = threadIdx.x, y = blockIdx.x;
    if ((x == 0 || y == 0 || x == SIDE - 1 || y == SIDE - 1) == is_edge) grid[position()] = value;
}
__global__ void add_by_swapping(int *total) {
    for (int seen = *total, expected = seen + 1; seen != expected;) {
        expected = seen;
        seen = atomicCAS(total, expected, expected + 1);
    }
}
__global__ void keep_most(int *most) {
    if (position() > *most) atomicMax(most, position());
}
__global__ void raise_flag(int *flag, int value) { Flag(*flag).store(value, cuda::memory_order_release); }
__global__ void await(int *flag, int value) {
    long long start = now_ns();
    while (Flag(*flag).load(cuda::memory_order_acquire) < value && now_ns() - start < A_FEW_SECONDS) {
    }
}
__global__ void await_host(const volatile int *flag) {
    for (long long start = now_ns(); !*flag && now_ns() - start < A_FEW_SECONDS;) {
    }
}
__global__ void add_under_lock(int *lock, int *total) {
    long long start = now_ns();
    while (atomicCAS(lock, 0, 1) != 0 && now_ns() - start < A_FEW_SECONDS) {
    }
    __threadfence();
    *total += 1;
    __threadfence();
    atomicExch(lock, 0);
}

__global__ void count_then_raise(int *total, int *flag) {
    atomicAdd(total, 1);
    Flag(*flag).store(1, cuda::memory_order_release);
}
// One thread waits for all. It then lowers the flag with a plain store, and tells the CPU.
__global__ void await_then_read(int *flag, const int *total, int *out, volatile int *status) {
    long long start = now_ns();
    while (threadIdx.x == 0 && !Flag(*flag).load(cuda::memory_order_acquire) && now_ns() - start < A_FEW_SECONDS) {
    }
    __syncthreads();
    out[threadIdx.x] = *total;
    if (threadIdx.x == 0) *flag = 0;
    if (threadIdx.x == 0 && status) *status = 1;
}

static int element(const int *numbers, int index) {
    int value;
    OK(cudaDeviceSynchronize());
    OK(cudaMemcpy(&value, numbers + index, sizeof value, DOWN));
    return value;
}

static void two_fields_of_one_structure() {
    Fields fields = {on_device(), on_device()};
    set_u<<<GRID, BLOCK, 0, one>>>(fields);
    set_v<<<GRID, BLOCK, 0, two>>>(fields);
    EXPECT(element(fields.u, 0) == 1 && element(fields.v, 0) == 2);
}

static void interior_and_edge() {
    int *grid = on_device();
    paint<<<SIDE, SIDE, 0, one>>>(grid, false, 1);
    paint<<<SIDE, SIDE, 0, two>>>(grid, true, 2);
    EXPECT(element(grid, SIDE) == 2 && element(grid, SIDE + 1) == 1);
}

static void scatters_to_interleaved_elements() {
    int *all = on_device(2 * BYTES), *indices = on_device(2 * BYTES), *host = pinned(2 * BYTES);
    for (int i = 0; i < N; i++) {
        int side = __builtin_parity(i);
        host[i] = 2 * i + side;
        host[N + i] = 2 * i + 1 - side;
    }
    OK(cudaMemcpy(indices, host, 2 * BYTES, UP));
    scatter<<<GRID, BLOCK, 0, one>>>(all, indices, 1);
    scatter<<<GRID, BLOCK, 0, two>>>(all, indices + N, 2);
    EXPECT(element(all, 0) == 1 && element(all, 1) == 2);
}

static void atomic_updates_look_first() {
    int *total = on_device(), *most = on_device();
    for (cudaStream_t stream : {one, two}) {
        keep_most<<<GRID, BLOCK, 0, stream>>>(most);
        add_by_swapping<<<1, 32, 0, stream>>>(total);
    }
    EXPECT(element(total, 0) == 64 && element(most, 0) == N - 1);
}

static void kernels_share_a_lock() {
    int *lock = on_device(), *total = on_device();
    for (cudaStream_t stream : {one, two, three, one}) add_under_lock<<<1, 1, 0, stream>>>(lock, total);
    EXPECT(element(total, 0) == 4);
}

static void consumers_are_queued_before_their_producers() {
    int *flag = on_device(), *x[2] = {on_device(), on_device()}, *y[2] = {on_device(), on_device()};
    for (int round : {0, 1}) {
        await<<<1, 1, 0, two>>>(flag, round + 1);
        consume<<<GRID, BLOCK, 0, two>>>(x[round], y[round]);
    }
    for (int round : {0, 1}) {
        produce<<<GRID, BLOCK, 0, one>>>(x[round], 5);
        raise_flag<<<1, 1, 0, one>>>(flag, round + 1);
    }
    EXPECT(element(y[0], N - 1) == 6 && element(y[1], N - 1) == 6);
}

static void flags_are_passed_along_three_streams() {
    int *flags = on_device(), *x = on_device(), *y = on_device();
    await<<<1, 1, 0, three>>>(flags + 1, 1);
    consume<<<GRID, BLOCK, 0, three>>>(x, y);
    produce<<<GRID, BLOCK, 0, one>>>(x, 6);
    raise_flag<<<1, 1, 0, one>>>(flags, 1);
    await<<<1, 1, 0, two>>>(flags, 1);
    raise_flag<<<1, 1, 0, two>>>(flags + 1, 1);
    EXPECT(element(y, N - 1) == 7);
}

static void host_waits_only_for_the_kernel_that_polls() {
    int *flag = on_device(), *x = on_device(), *y = on_device(), *host = pinned();
    await<<<1, 1, 0, two>>>(flag, 1);
    produce<<<GRID, BLOCK, 0, one>>>(x, 7);
    OK(cudaMemcpyAsync(host, x, BYTES, DOWN, one));
    raise_flag<<<1, 1, 0, one>>>(flag, 1);
    OK(cudaStreamSynchronize(two));
    consume<<<GRID, BLOCK, 0, three>>>(x, y);
    EXPECT(host[N - 1] == 7 && element(y, N - 1) == 8);
}

static void flag_guards_a_count() {
    for (int *status : {static_cast<int *>(nullptr), pinned()}) {
        int *flag = on_device(), *total = on_device(), *y = on_device();
        await_then_read<<<1, BLOCK, 0, two>>>(flag, total, y, status);
        count_then_raise<<<1, 1, 0, one>>>(total, flag);
        EXPECT(element(y, BLOCK - 1) == 1);
    }
}

static void flag_is_set_behind_a_wait_for_a_value() {
    int *flag = on_device(), *x = on_device(), *y = on_device();
    CUdeviceptr value = reinterpret_cast<CUdeviceptr>(on_device());
    produce<<<GRID, BLOCK, 0, one>>>(x, 11);
    OK(cuStreamWaitValue32(one, value, 0, CU_STREAM_WAIT_VALUE_GEQ));
    raise_flag<<<1, 1, 0, one>>>(flag, 1);
    await<<<1, 1, 0, two>>>(flag, 1);
    consume<<<GRID, BLOCK, 0, two>>>(x, y);
    EXPECT(element(y, N - 1) == 12);
}

static void value_orders_streams_after_a_wait_for_a_lock() {
    int *lock = on_device(), *total = on_device(), *x = on_device(), *y = on_device();
    CUdeviceptr value = reinterpret_cast<CUdeviceptr>(on_device());
    produce<<<GRID, BLOCK, 0, one>>>(x, 12);
    OK(cuStreamWriteValue32(one, value, 1, 0));
    add_under_lock<<<1, 1, 0, three>>>(lock, total);
    OK(cudaStreamSynchronize(three));
    OK(cuStreamWaitValue32(two, value, 1, CU_STREAM_WAIT_VALUE_GEQ));
    OK(cudaStreamSynchronize(two));
    consume<<<GRID, BLOCK, 0, two>>>(x, y);
    EXPECT(element(y, N - 1) == 13);
}

static void stream_writes_the_flag() {
    int *flag = on_device(), *x = on_device(), *y = on_device();
    await<<<1, 1, 0, two>>>(flag, 1);
    consume<<<GRID, BLOCK, 0, two>>>(x, y);
    produce<<<GRID, BLOCK, 0, one>>>(x, 8);
    OK(cuStreamWriteValue32(one, reinterpret_cast<CUdeviceptr>(flag), 1, 0));
    EXPECT(element(y, N - 1) == 9);
}

static void fill_writes_the_flag() {
    int *flag = on_device(), *x = on_device(), *y = on_device();
    await<<<1, 1, 0, two>>>(flag, 1);
    consume<<<GRID, BLOCK, 0, two>>>(x, y);
    produce<<<GRID, BLOCK, 0, one>>>(x, 9);
    OK(cudaMemsetAsync(flag, 1, sizeof(int), one));
    EXPECT(element(y, N - 1) == 10);
}

static void cpu_sets_the_flag_after_a_wait() {
    int *x = on_device(), *y = on_device();
    volatile int *go = pinned();
    await_host<<<1, 1, 0, two>>>(go);
    consume<<<GRID, BLOCK, 0, two>>>(x, y);
    produce<<<GRID, BLOCK, 0, one>>>(x, 10);
    OK(cudaStreamSynchronize(one));
    *go = 1;
    EXPECT(element(y, N - 1) == 11);
}

// To load a kernel at its first launch may wait for one that is spinning on a flag.
static void load_kernels() {
    int *x = on_device();
    produce<<<GRID, BLOCK>>>(x, 0);
    consume<<<GRID, BLOCK>>>(x, x);
    raise_flag<<<1, 1>>>(x, 1);
    count_then_raise<<<1, 1>>>(x, x + 1);
}

int main() {
    one = new_stream();
    two = new_stream();
    three = new_stream();
    for (auto scenario : {load_kernels, two_fields_of_one_structure, interior_and_edge,
                          scatters_to_interleaved_elements, atomic_updates_look_first, kernels_share_a_lock,
                          consumers_are_queued_before_their_producers, flags_are_passed_along_three_streams,
                          host_waits_only_for_the_kernel_that_polls, stream_writes_the_flag, fill_writes_the_flag,
                          cpu_sets_the_flag_after_a_wait, flag_guards_a_count, flag_is_set_behind_a_wait_for_a_value,
                          value_orders_streams_after_a_wait_for_a_lock}) {
        scenario();
        OK(cudaDeviceSynchronize());
    }
}
