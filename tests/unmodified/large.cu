// Launches that together touch more than the exact check's table can hold. With the argument `fixed`, the last of
// them has no race. It needs a GPU with more than 40 GiB.
#include "common.cuh"

constexpr size_t SIZE = size_t{40} << 30;

__global__ void increment(int4 *all, size_t count) {
    for (size_t i = position(); i < count; i += gridDim.x * blockDim.x) {
        int4 old = all[i];
        all[i] = {old.x + 1, old.y + 1, old.z + 1, old.w + 1};
    }
}

// Each launch fills the GPU until it ends, and the driver accepts no launch during the free. So no kernel of
// curail's can run beside them.
static void kernels_of_40_gib_are_checked_to_their_last_byte(bool fixed) {
    int on_each, multiprocessors;
    OK(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&on_each, increment, BLOCK, 0));
    OK(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, 0));
    int blocks = on_each * multiprocessors;
    cudaStream_t one = new_stream(), two = new_stream();
    int4 *all;
    OK(cudaMalloc(&all, SIZE + 1));
    for (int i = 0; i < 5; i++) increment<<<blocks, BLOCK, 0, one>>>(all, SIZE / sizeof(int4));
    order(one, two);
    increment<<<blocks, BLOCK, 0, one>>>(all, SIZE / sizeof(int4));                 // <- stream-race
    OK(cudaMemsetAsync(reinterpret_cast<char *>(all) + SIZE - !fixed, 0, 1, two));  // <- stream-race
    OK(cudaFree(all));
}

int main(int argc, char **argv) { kernels_of_40_gib_are_checked_to_their_last_byte(is_fixed(argc, argv)); }
