// The calls whose structures or parameters differ between CUDA 11, 12 and 13. It needs no nvcc.
#include "expect.cuh"

static int attribute(cudaDeviceAttr which) {
    int value = -1;
    OK(cudaDeviceGetAttribute(&value, which, 0));
    return value;
}

int main() {
    struct {
        cudaDeviceProp it;
        int after = 77;
    } found;
    size_t free = 0, total = 0;
    int version = 0;
    OK(cudaRuntimeGetVersion(&version));
    OK(cudaGetDeviceProperties(&found.it, 0));
    OK(cudaMemGetInfo(&free, &total));
    const cudaDeviceProp &it = found.it;
    EXPECT(version / 1000 == CUDART_VERSION / 1000 && found.after == 77 && it.totalGlobalMem == total);
    EXPECT(it.warpSize == 32 && it.maxGridSize[2] == 65535 && it.major == attribute(cudaDevAttrComputeCapabilityMajor));
    EXPECT(it.multiProcessorCount == attribute(cudaDevAttrMultiProcessorCount) && it.canMapHostMemory == 1);
    EXPECT(it.maxTexture2DLinear[2] == attribute(cudaDevAttrMaxTexture2DLinearPitch));
    EXPECT(it.maxTexture2DLayered[2] == attribute(cudaDevAttrMaxTexture2DLayeredLayers));
    EXPECT(it.asyncEngineCount == attribute(cudaDevAttrAsyncEngineCount) && it.l2CacheSize == attribute(cudaDevAttrL2CacheSize));
    EXPECT(it.concurrentManagedAccess == 1 && it.cooperativeLaunch == 1 && it.maxBlocksPerMultiProcessor == 32);
    EXPECT(int(it.sharedMemPerBlockOptin) == attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin));
#if CUDART_VERSION >= 12000
    EXPECT(it.memoryPoolsSupported == 1 && it.clusterLaunch == 1);
#endif

    cudaStream_t stream;
    cudaGraph_t graphs[2];
    cudaGraphExec_t executable;
    char *managed;
    OK(cudaStreamCreate(&stream));
    OK(cudaMallocManaged(&managed, 64));
    for (int value = 0; value < 2; value++) {
        cudaStreamCaptureStatus status;
        OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
        OK(cudaMemsetAsync(managed, value, 64, stream));
        OK(cudaStreamGetCaptureInfo(stream, &status, nullptr));
        OK(cudaStreamEndCapture(stream, &graphs[value]));
        EXPECT(status == cudaStreamCaptureStatusActive);
    }
#if CUDART_VERSION < 12000
    cudaGraphNode_t failed;
    cudaGraphExecUpdateResult update;
    OK(cudaGraphInstantiate(&executable, graphs[0], nullptr, nullptr, 0));
    OK(cudaGraphExecUpdate(executable, graphs[1], &failed, &update));
#else
    cudaGraphExecUpdateResultInfo update;
    OK(cudaGraphInstantiate(&executable, graphs[0]));
    OK(cudaGraphExecUpdate(executable, graphs[1], &update));
#endif
#if CUDART_VERSION < 13000
    OK(cudaMemPrefetchAsync(managed, 64, 0, stream));
#else
    OK(cudaMemPrefetchAsync(managed, 64, {cudaMemLocationTypeDevice, 0}, 0, stream));
#endif
    OK(cudaGraphLaunch(executable, stream));
    OK(cudaStreamSynchronize(stream));
    EXPECT(managed[63] == 1);
}
