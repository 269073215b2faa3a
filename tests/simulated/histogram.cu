// Counts the last digits of some numbers, and sums their square roots. It includes no header, so that
// clang and every NVRTC can compile it. histogram.rs is the same kernel in Rust.
#ifdef __clang__
#include <__clang_cuda_builtin_vars.h>
#define __global__ __attribute__((global))
#define __device__ __attribute__((device))
#define __shared__ __attribute__((shared))
#define __shfl_down_sync(mask, value, delta) __nvvm_shfl_sync_down_f32(mask, value, delta, 31)
#define sqrtf __builtin_sqrtf
__device__ int atomicAdd(int *word, int value) { return __nvvm_atom_add_gen_i(word, value); }
#endif

__device__ __attribute__((noinline)) int last_digit(unsigned n) { return n < 10 ? n : last_digit(n % 100 % (n > 99 ? 100 : 10)); }

extern "C" __global__ void histogram(const unsigned *numbers, unsigned count, int *digits, float *sums) {
    __shared__ int counts[10];
    if (threadIdx.x < 10) counts[threadIdx.x] = 0;
    __syncthreads();
    unsigned index = blockIdx.x * blockDim.x + threadIdx.x;
    float sum = 0;
    for (unsigned i = index; i < count; i += gridDim.x * blockDim.x) {
        atomicAdd(&counts[last_digit(numbers[i])], 1);
        sum += sqrtf(numbers[i]);
    }
    for (int delta = 16; delta > 0; delta /= 2) sum += __shfl_down_sync(~0u, sum, delta);
    if (index % 32 == 0) sums[index / 32] = sum;
    __syncthreads();
    if (threadIdx.x < 10) atomicAdd(&digits[threadIdx.x], counts[threadIdx.x]);
}
