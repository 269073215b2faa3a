// A decoder makes a context of its own, beside kernels that use the runtime API.
#include <cuda.h>

#include "common.cuh"

__global__ void convert(int *const *planes) { planes[blockIdx.x][threadIdx.x] = 1; }

static void decoder_beside_kernels(bool fixed) {
    CUcontext primary, decoders;
    OK(cuInit(0));
    OK(cuDevicePrimaryCtxRetain(&primary, 0));  // <- second-context wrong-context
    if (fixed) decoders = primary;
    if (!fixed) OK(cuCtxCreate(&decoders, nullptr, 0, 0));  // <- second-context wrong-context
    OK(cuCtxSetCurrent(decoders));
    cudaEvent_t decoded = new_event();
    OK(cuCtxSetCurrent(primary));

    int **planes = reinterpret_cast<int **>(pinned(sizeof(int *)));
    int **table = reinterpret_cast<int **>(on_device()), *surfaces[2] = {on_device(), on_device()};
    for (int frame = 0; frame < 4; frame++) {
        cudaStream_t stream = new_stream();
        *static_cast<int *volatile *>(planes) = surfaces[frame % 2];              // <- cpu-race
        OK(cudaMemcpyAsync(table + frame, planes, sizeof *planes, UP, stream));  // <- cpu-race
        convert<<<1, BLOCK, 0, stream>>>(table + frame);  // Only the exact check sees this. <- stream-race
        cudaEventRecord(decoded, stream);  // <- wrong-context
        if (fixed) OK(cudaEventSynchronize(decoded));
        OK(cudaStreamDestroy(stream));
    }
    OK(cudaDeviceSynchronize());
}

int main(int argc, char **argv) { decoder_beside_kernels(is_fixed(argc, argv)); }
