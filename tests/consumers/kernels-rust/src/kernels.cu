#include <cub/util_device.cuh>

#include "window.cuh"

extern "C" __global__ void brighten(const float *in, float *out, float gain, unsigned count) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count) out[i] = fminf(in[i] * gain, 1.0f);
}

__constant__ int offset;

template <class T>
__global__ void add_up(const T *values, Window window, T *sum) {
    if (threadIdx.x < window.count) atomicAdd(sum, values[window.first + threadIdx.x] + offset);
}
template __global__ void add_up(const int *, Window, int *);

__global__ void fetch(cudaTextureObject_t texture, float2 *out) {
    out[threadIdx.x] = tex1Dfetch<float2>(texture, threadIdx.x);
}
