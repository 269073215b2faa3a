// Up, kernel and down on several streams, with managed memory for staging, as it was written for a
// Jetson TX1. Run it with `--as jetson`. Its wait in the loop keeps the streams from overlapping.
#include "common.cuh"

__global__ void work(int *numbers) {
    pause_for(3000000);
    numbers[threadIdx.x] += 1;
}

int main(int argc, char **argv) {
    bool fixed = is_fixed(argc, argv);
    cudaStream_t streams[4];
    int *staging[4], *x[4];
    for (int i = 0; i < 4; i++) {
        streams[i] = new_stream();
        staging[i] = managed(BYTES, cudaMemAttachHost);
        memset(staging[i], 0, BYTES);
        OK(cudaMalloc(&x[i], BYTES));
        OK(cudaStreamAttachMemAsync(streams[i], staging[i], 0, cudaMemAttachSingle));
    }
    for (int round = 0; round < 80; round++) {
        int i = round % 4;
        OK(cudaMemcpyAsync(x[i], staging[i], BYTES, UP, streams[i]));
        work<<<1, BLOCK, 0, streams[i]>>>(x[i]);
        OK(cudaMemcpyAsync(staging[i], x[i], BYTES, DOWN, streams[i]));
        if (!fixed) OK(cudaStreamSynchronize(streams[i]));  // The report names this line.
    }
    OK(cudaDeviceSynchronize());
    EXPECT(staging[0][0] == 20);
}
