// What the programs of this folder share. None of them uses curail.
#pragma once

#include <cuda_runtime.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

#define EXPECT(condition)                                                     \
    do {                                                                      \
        if (!(condition)) {                                                   \
            fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition);   \
            exit(1);                                                          \
        }                                                                     \
    } while (0)
#define OK(call) EXPECT((call) == 0)

#ifndef IS_SIMULATED
#define IS_SIMULATED 0
#endif

constexpr int N = 1 << 16, BLOCK = 256, GRID = N / BLOCK;
constexpr size_t BYTES = N * sizeof(int);
constexpr auto UP = cudaMemcpyHostToDevice, DOWN = cudaMemcpyDeviceToHost;

// Whether the program is its corrected twin.
inline bool is_fixed(int argc, char **argv) { return argc > 1 && !strcmp(argv[1], "fixed"); }

inline cudaStream_t new_stream(unsigned flags = cudaStreamNonBlocking) {
    cudaStream_t stream;
    OK(cudaStreamCreateWithFlags(&stream, flags));
    return stream;
}

inline cudaEvent_t new_event() {
    cudaEvent_t event;
    OK(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    return event;
}

inline void order(cudaStream_t first, cudaStream_t second) {
    cudaEvent_t event = new_event();
    OK(cudaEventRecord(event, first));
    OK(cudaStreamWaitEvent(second, event));
    OK(cudaEventDestroy(event));
}

inline int *on_device(size_t bytes = BYTES) {
    int *numbers;
    OK(cudaMalloc(&numbers, bytes));
    OK(cudaMemset(numbers, 0, bytes));
    OK(cudaDeviceSynchronize());
    return numbers;
}

inline int *pinned(size_t bytes = BYTES) {
    int *numbers;
    OK(cudaMallocHost(&numbers, bytes));
    return static_cast<int *>(memset(numbers, 0, bytes));
}

inline int *managed(size_t bytes = BYTES, unsigned flags = cudaMemAttachGlobal) {
    int *numbers;
    OK(cudaMallocManaged(&numbers, bytes, flags));
    return numbers;
}

__device__ inline int position() { return blockIdx.x * blockDim.x + threadIdx.x; }

// Unlike clock64(), this clock is the same on every multiprocessor that a preempted block may move to.
__device__ inline long long now_ns() {
    long long time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
}

__device__ inline void pause_for(long long ns) {
    for (long long start = now_ns(); now_ns() - start < ns;) {
    }
}

__global__ void produce(int *out, int value) { out[position()] = value; }
__global__ void consume(const int *in, int *out) { out[position()] = in[position()] + 1; }
