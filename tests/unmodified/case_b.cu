// Copies an image back again and again while its kernel runs, to show the progress.
//
// The race between the kernel and the copies is the purpose, so the twin keeps it and suppresses it.
#include "common.cuh"

__global__ void render(volatile int *image, int rows) {
    for (int row = 0; row < rows; row++) {
        pause_for(500000);
        image[row * BLOCK + threadIdx.x] = row + 1;
        __threadfence_system();
    }
}

static void watch_a_long_kernel(bool fixed) {
    cudaStream_t work = new_stream(), copies = new_stream();
    int *image = on_device(), *shown = pinned(), drawn = 0;
    render<<<1, BLOCK, 0, work>>>(image, 20);  // <- stream-race
    for (int frame = 0; frame < 10; frame++) {
        OK(cudaMemcpyAsync(shown, image, BYTES, DOWN, copies));  // <- stream-race cpu-race
        if (fixed) OK(cudaStreamSynchronize(copies));
        drawn += static_cast<volatile int *>(shown)[0];  // <- cpu-race
    }
    OK(cudaDeviceSynchronize());
    printf("%d\n", drawn);
}

int main(int argc, char **argv) { watch_a_long_kernel(is_fixed(argc, argv)); }
