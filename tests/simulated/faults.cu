// Launches the faulty kernel that its argument names, and prints the error that the context gets.
#include <mma.h>
#include <sys/mman.h>

#include <cassert>
#include <cstring>
#include <future>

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

__global__ void wait_for(volatile int *flag) {
    for (long long start = clock64(); !*flag && clock64() - start < 4'000'000'000;) {}
}

// Queues `work` behind a kernel that goes on only when `meanwhile` has returned.
template <class Work, class Meanwhile>
static void hold_back(Work work, Meanwhile meanwhile) {
    int *flag;
    OK(cudaMallocHost(&flag, sizeof *flag));
    *flag = 0;
    wait_for<<<1, 1>>>(flag);
    work();
    meanwhile();
    *static_cast<volatile int *>(flag) = 1;
}

// Gives host memory back to the system while queued work still needs it.
static void unmap_early(bool is_registered) {
    const size_t size = 1 << 16;
    int *device = zeros<int>(size), *host = static_cast<int *>(mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    if (is_registered) OK(cudaHostRegister(host, size, cudaHostRegisterMapped));
    overrun<<<1, 1>>>(device, 0);
    hold_back([&] { is_registered ? overrun<<<1, 1>>>(host, 0) : void(cudaMemcpyAsync(device, host, size, cudaMemcpyHostToDevice)); },
              [&] { munmap(host, size); });
}

// A stream's callback is also called after a fault, and is told of it.
static void call_back_after_a_fault() {
    std::promise<cudaError_t> told;
    auto tell = [](cudaStream_t, cudaError_t status, void *to) { static_cast<decltype(&told)>(to)->set_value(status); };
    cudaFuncAttributes loaded;
    OK(cudaFuncGetAttributes(&loaded, wild));
    hold_back([] { wild<<<1, 1>>>(nullptr, 100); }, [&] { OK(cudaStreamAddCallback(nullptr, tell, &told, 0)); });
    EXPECT(cudaDeviceSynchronize() == told.get_future().get());
}

int main(int argc, char **argv) {
    std::pair<const char *, void (*)(int *, int)> kernels[] = {
        {"overrun", overrun}, {"shared_overrun", shared_overrun}, {"wild", wild},         {"misaligned", misaligned},
        {"asserts", asserts}, {"traps", traps},                   {"deadlock", deadlock}, {"tensor_cores", tensor_cores}};
    EXPECT(argc == 2);
    for (auto [name, kernel] : kernels) {
        if (!strcmp(argv[1], name)) kernel<<<2, 64>>>(zeros<int>(100), 100);
    }
    if (!strcmp(argv[1], "freed_source")) unmap_early(false);
    if (!strcmp(argv[1], "freed_registered")) unmap_early(true);
    if (!strcmp(argv[1], "callback")) call_back_after_a_fault();
    cudaMipmappedArray_t mipmap = nullptr;
    cudaError_t error = strcmp(argv[1], "missing") ? cudaGetLastError() : cudaFreeMipmappedArray(mipmap);
    printf("%s\n", cudaGetErrorName(error ? error : cudaDeviceSynchronize()));
}
