// Launches the faulty kernel that its argument names, and prints the error that the context gets.
#include <mma.h>

#include <cassert>
#include <cstring>

#include "expect.cuh"

using namespace nvcuda;

__global__ void overrun(int *values, int count) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i <= count) values[i] = i;  // <- overrun
}

__global__ void shared_overrun(int *values, int count) {
    __shared__ int first[100], second[100];
    first[threadIdx.x % 100] = second[threadIdx.x % 100] = count;
    __syncthreads();
    values[0] = second[threadIdx.x % 100] + first[threadIdx.x == 3 ? count : 0];  // <- shared_overrun
}

__global__ void wild(int *, int count) {
    *reinterpret_cast<volatile int *>(size_t(count) * 8) = 1;  // <- wild
}

__global__ void misaligned(int *values, int count) {
    *reinterpret_cast<int *>(reinterpret_cast<char *>(values) + count / 50) = 1;  // <- misaligned
}

__global__ void asserts(int *, int count) {
    assert(int(threadIdx.x) < count - 40);  // <- asserts
}

__global__ void traps(int *, int) {
    asm("trap;");  // <- traps
}

// On a GPU this would never end.
__global__ void deadlock(int *, int) {
    if (threadIdx.x < 32) asm volatile("barrier.sync 1, 96;");  // <- deadlock
}

__global__ void tensor_cores(int *values, int) {
    wmma::fragment<wmma::accumulator, 16, 16, 16, int> sums;
    wmma::fill_fragment(sums, 1);
    wmma::store_matrix_sync(values, sums, 0, wmma::mem_row_major);
}

int main(int argc, char **argv) {
    std::pair<const char *, void (*)(int *, int)> kernels[] = {
        {"overrun", overrun}, {"shared_overrun", shared_overrun}, {"wild", wild},         {"misaligned", misaligned},
        {"asserts", asserts}, {"traps", traps},                   {"deadlock", deadlock}, {"tensor_cores", tensor_cores}};
    EXPECT(argc == 2);
    for (auto [name, kernel] : kernels) {
        if (!strcmp(argv[1], name)) kernel<<<2, 64>>>(zeros<int>(100), 100);
    }
    cudaMipmappedArray_t mipmap = nullptr;
    cudaError_t error = strcmp(argv[1], "missing") ? cudaGetLastError() : cudaFreeMipmappedArray(mipmap);
    printf("%s\n", cudaGetErrorName(error ? error : cudaDeviceSynchronize()));
}
