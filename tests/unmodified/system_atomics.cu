// The CPU and the GPU count together in managed memory. In pinned memory, additions would be lost.
#include "common.cuh"

constexpr int ROUNDS = 20;

__global__ void count(int *total) {
    for (int round = 0; round < ROUNDS; round++) atomicAdd_system(total, 1);
}

int main() {
    int *total = managed(sizeof(int)), own = 0;
    *total = 0;
    count<<<GRID, BLOCK>>>(total);
    for (; own < 2000000; own++) __sync_fetch_and_add(total, 1);
    OK(cudaDeviceSynchronize());
    EXPECT(*total == own + ROUNDS * N);
}
