// With linked_library.cu and -rdc=true: a kernel that uses a function and a variable of another file.
#include "expect.cuh"

extern __device__ int factor;
__device__ int scaled(int n);
static __device__ __noinline__ int own(int n) { return n + 1; }

__global__ void use_library(int *out) { out[threadIdx.x] = scaled(own(threadIdx.x)) + factor; }

int main() {
    int three = 3, *out = zeros<int>(2);
    OK(cudaMemcpyToSymbol(factor, &three, sizeof three));
    use_library<<<1, 2>>>(out);
    EXPECT(to_host(out, 2) == (std::vector<int>{3 * 101 + 3, 3 * 102 + 3}));
}
