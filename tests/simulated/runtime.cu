// The runtime API's calls, and the errors that they give.
#include <algorithm>
#include <cstring>
#include <string>
#include <thread>

#include "expect.cuh"

using std::vector;

constexpr auto UP = cudaMemcpyHostToDevice, DOWN = cudaMemcpyDeviceToHost;

__constant__ int offsets[2];
__device__ int counter = 5;
__managed__ int shared_total;

__global__ void double_total() { shared_total *= 2; }
__global__ void add(int *values, int amount) { values[blockIdx.x * blockDim.x + threadIdx.x] += amount + offsets[1]; }
__global__ __launch_bounds__(64) void count() { atomicAdd(&counter, 1); }

__global__ void sample(cudaTextureObject_t texture, cudaSurfaceObject_t surface) {
    surf2Dwrite(tex2D<float>(texture, threadIdx.x + 1.0f, threadIdx.y + 0.5f), surface, 4 * threadIdx.x, threadIdx.y);
}

static int read_counter() {
    int value = 0;
    OK(cudaDeviceSynchronize());
    OK(cudaMemcpyFromSymbol(&value, counter, sizeof value));
    return value;
}

static void errors() {
    int *memory, word = 0, devices = 0;
    OK(cudaGetDeviceCount(&devices));
    EXPECT(cudaSetDevice(devices) == cudaErrorInvalidDevice && cudaPeekAtLastError() == cudaErrorInvalidDevice);
    std::thread([] { OK(cudaGetLastError()); }).join();
    EXPECT(cudaGetLastError() == cudaErrorInvalidDevice && cudaGetLastError() == cudaSuccess);
    EXPECT(cudaGetErrorName(cudaErrorMemoryAllocation) == std::string("cudaErrorMemoryAllocation"));
    EXPECT(cudaGetErrorName(cudaErrorIllegalAddress) == std::string("cudaErrorIllegalAddress"));

    OK(cudaMalloc(&memory, 0));
    EXPECT(memory == nullptr);
    OK(cudaFree(nullptr));
    GIVES(cudaFree(&word), cudaErrorInvalidValue);
    memory = zeros<int>(4);
    GIVES(cudaMemcpy(memory, &word, 4, cudaMemcpyKind(9)), cudaErrorInvalidMemcpyDirection);
    GIVES(cudaMemcpy2D(memory, 2, &word, 4, 4, 1, UP), CUDART_VERSION < 13000 ? cudaErrorInvalidPitchValue : cudaErrorInvalidValue);
    GIVES(cudaMemcpyToSymbol(counter, &word, 4, 4), cudaErrorInvalidValue);
    GIVES(cudaMemcpyToSymbol(word, &word, 4), cudaErrorInvalidSymbol);
    add<<<1, 2000>>>(memory, 1);
    GIVES(cudaGetLastError(), CUDART_VERSION < 13000 ? cudaErrorInvalidConfiguration : cudaErrorInvalidValue);
    count<<<1, 128>>>();
    GIVES(cudaGetLastError(), cudaErrorInvalidValue);
    OK(cudaDeviceSynchronize());
}

static void memory_of_every_kind() {
    int *device = zeros<int>(64), *pinned, *managed, *ordered, *mapped, pools = 0, word = 0;
    OK(cudaHostAlloc(&pinned, 256, cudaHostAllocMapped));
    OK(cudaHostGetDevicePointer(&mapped, pinned, 0));
    OK(cudaMallocManaged(&managed, 256));
    std::pair<void *, cudaMemoryType> kinds[] = {
        {device + 1, cudaMemoryTypeDevice}, {pinned, cudaMemoryTypeHost}, {managed, cudaMemoryTypeManaged}, {&word, cudaMemoryTypeUnregistered}};
    for (auto [pointer, kind] : kinds) {
        cudaPointerAttributes attributes;
        OK(cudaPointerGetAttributes(&attributes, pointer));
        EXPECT(attributes.type == kind);
    }
    pinned[63] = 1;
    add<<<2, 32>>>(mapped, 2);
    OK(cudaMemcpy(managed, pinned, 256, cudaMemcpyDefault));
    add<<<2, 32>>>(managed, 4);
    OK(cudaDeviceSynchronize());
    EXPECT(pinned[63] == 3 && managed[63] == 7);

    cudaDeviceProp properties;
    OK(cudaGetDeviceProperties(&properties, 0));
    if ((pools = properties.memoryPoolsSupported)) {
        OK(cudaMallocAsync(&ordered, 256, cudaStreamPerThread));
        OK(cudaMemsetAsync(ordered, 1, 256, cudaStreamPerThread));
        OK(cudaMemcpyAsync(device, ordered, 256, cudaMemcpyDeviceToDevice, cudaStreamPerThread));
        OK(cudaFreeAsync(ordered, cudaStreamPerThread));
    }
    EXPECT(to_host(device, 64)[63] == pools * 0x01010101);
    OK(cudaFree(managed));
    OK(cudaFreeHost(pinned));
}

static void rows_and_boxes() {
    char text[2][3][4] = {{"abc", "def", "ghi"}, {"jkl", "mno", "pqr"}}, back[2][3][4];
    cudaPitchedPtr box;
    cudaMemcpy3DParms copy = {};
    copy.extent = make_cudaExtent(4, 3, 2);
    OK(cudaMalloc3D(&box, copy.extent));
    copy.srcPtr = make_cudaPitchedPtr(text, 4, 4, 3), copy.dstPtr = box, copy.kind = UP;
    OK(cudaMemcpy3D(&copy));
    OK(cudaMemset2D(static_cast<char *>(box.ptr) + 2 * box.pitch + 1, box.pitch, '-', 2, 2));
    OK(cudaMemcpy2D(back, 4, box.ptr, box.pitch, 4, 6, DOWN));
    EXPECT(memcmp(back, "abc\0def\0g--\0j--\0mno\0pqr", sizeof back) == 0);
}

static void textures() {
    float texels[2][4] = {{0, 2, 4, 8}, {1, 1, 3, 5}}, back[2][4], expected[2][4] = {{1, 3, 6, 8}, {1, 2, 4, 5}};
    cudaChannelFormatDesc channels = cudaCreateChannelDesc<float>();
    cudaResourceDesc source = {}, target = {};
    OK(cudaMallocArray(&source.res.array.array, &channels, 4, 2));
    OK(cudaMallocArray(&target.res.array.array, &channels, 4, 2, cudaArraySurfaceLoadStore));
    OK(cudaMemcpy2DToArray(source.res.array.array, 0, 0, texels, 16, 16, 2, UP));
    cudaTextureDesc sampling = {};
    sampling.filterMode = cudaFilterModeLinear, sampling.addressMode[0] = cudaAddressModeClamp;
    cudaTextureObject_t texture;
    cudaSurfaceObject_t surface;
    OK(cudaCreateTextureObject(&texture, &source, &sampling, nullptr));
    OK(cudaCreateSurfaceObject(&surface, &target));
    sample<<<1, dim3(4, 2)>>>(texture, surface);
    OK(cudaMemcpy2DFromArray(back, 16, target.res.array.array, 0, 0, 16, 2, DOWN));
    EXPECT(memcmp(back, expected, sizeof back) == 0);
    OK(cudaDestroyTextureObject(texture));
    OK(cudaFreeArray(source.res.array.array));
}

static void streams_and_host_functions() {
    cudaStream_t first, second;
    cudaEvent_t start, end;
    OK(cudaStreamCreateWithFlags(&first, cudaStreamNonBlocking));
    OK(cudaStreamCreateWithPriority(&second, cudaStreamNonBlocking, -1));
    OK(cudaEventCreate(&start));
    OK(cudaEventCreate(&end));
    int *values = zeros<int>(32), calls = 0;
    OK(cudaDeviceSynchronize());
    OK(cudaEventRecord(start, first));
    add<<<1, 32, 0, first>>>(values, 1);
    OK(cudaLaunchHostFunc(first, [](void *calls) { *static_cast<int *>(calls) += 1; }, &calls));
    OK(cudaEventRecord(end, first));
    OK(cudaStreamWaitEvent(second, end));
    add<<<1, 32, 0, second>>>(values, 2);
    OK(cudaStreamAddCallback(second, [](cudaStream_t, cudaError_t, void *calls) { *static_cast<int *>(calls) *= 10; }, &calls, 0));
    while (cudaStreamQuery(second) == cudaErrorNotReady) OK(cudaGetLastError());
    float milliseconds = 0;
    OK(cudaEventElapsedTime(&milliseconds, start, end));
    EXPECT(calls == 10 && milliseconds > 0 && to_host(values, 32)[31] == 3);
    OK(cudaStreamDestroy(first));
}

static void graphs() {
    cudaStream_t stream;
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    int *values = zeros<int>(32), amount = 5, result = 0;
    OK(cudaStreamCreate(&stream));
    OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    add<<<1, 32, 0, stream>>>(values, 1);
    OK(cudaStreamEndCapture(stream, &graph));
    OK(cudaGraphInstantiateWithFlags(&executable, graph, 0));
    for (int launch = 0; launch < 3; launch++) OK(cudaGraphLaunch(executable, stream));
    EXPECT(to_host(values, 32)[7] == 3);

    // The nodes are added in the reverse of their order.
    cudaGraphNode_t fill, kernel, copy;
    void *arguments[] = {&values, &amount};
    cudaKernelNodeParams launch = {(void *)add, 1, 32, 0, arguments, nullptr};
    cudaMemsetParams pattern = {values, 0, 100, 4, 32, 1};
    OK(cudaGraphCreate(&graph, 0));
    OK(cudaGraphAddKernelNode(&kernel, graph, nullptr, 0, &launch));
    OK(cudaGraphAddMemcpyNode1D(&copy, graph, &kernel, 1, &result, values + 31, 4, DOWN));
    OK(cudaGraphAddMemsetNode(&fill, graph, nullptr, 0, &pattern));
#if CUDART_VERSION < 13000
    OK(cudaGraphAddDependencies(graph, &fill, &kernel, 1));
#else
    OK(cudaGraphAddDependencies(graph, &fill, &kernel, nullptr, 1));
#endif
    OK(cudaGraphInstantiateWithFlags(&executable, graph, 0));
    for (; amount < 7; amount++) {
        OK(cudaGraphExecKernelNodeSetParams(executable, kernel, &launch));
        OK(cudaGraphLaunch(executable, stream));
        OK(cudaStreamSynchronize(stream));
        EXPECT(result == 100 + amount);
    }
}

static void settings_that_only_tune() {
    OK(cudaDestroyTextureObject(0));
    OK(cudaDestroySurfaceObject(0));
    OK(cudaDeviceSetLimit(cudaLimitMaxL2FetchGranularity, 32));
    cudaDeviceProp properties;
    OK(cudaGetDeviceProperties(&properties, 0));
    EXPECT(properties.maxSurface2D[1] == 65536 && properties.maxSurface3D[2] == 16384);
    if (!properties.clusterLaunch) return;

    cudaLaunchAttribute attributes[2] = {};
    attributes[0].id = cudaLaunchAttributeClusterDimension, attributes[0].val.clusterDim = {2, 1, 1};
    attributes[1].id = cudaLaunchAttributeClusterSchedulingPolicyPreference;
    cudaLaunchConfig_t config = {2, 16, 0, nullptr, attributes, 2};
    int clusters = 0, *values = zeros<int>(32);
    OK(cudaOccupancyMaxActiveClusters(&clusters, add, &config));
    OK(cudaLaunchKernelEx(&config, add, values, 3));
    EXPECT(clusters > 0 && to_host(values, 32)[31] == 3);
}

// A copy between two GPUs on the default stream is ordered with the work of both.
static void peers() {
    int devices = 0, *first = zeros<int>(32), amount = 0;
    OK(cudaGetDeviceCount(&devices));
#ifdef CUDA_API_PER_THREAD_DEFAULT_STREAM
    devices = 1;
#endif
    for (int current = 0; devices > 1 && current < 2; current++) {
        OK(cudaSetDevice(1));
        int *second = zeros<int>(32);
        OK(cudaSetDevice(0));
        add<<<1, 32>>>(first, 7), amount += 7;
        OK(cudaSetDevice(current));
        OK(cudaMemcpyPeer(second, 1, first, 0, 128));
        OK(cudaSetDevice(1));
        EXPECT(to_host(second, 32)[31] == amount);
        OK(cudaSetDevice(0));
    }
}

static void symbols_and_a_reset() {
    int ten = 10, blocks = 0, *values = zeros<int>(32);
    size_t size = 0;
    OK(cudaGetSymbolSize(&size, offsets));
    OK(cudaMemcpyToSymbol(offsets, &ten, 4, 4));
    add<<<1, 32>>>(values, 1);
    EXPECT(size == 8 && to_host(values, 32)[0] == 11);

    cudaFuncAttributes attributes;
    OK(cudaFuncGetAttributes(&attributes, count));
    OK(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, count, 64, 0));
    EXPECT(attributes.maxThreadsPerBlock == 64 && blocks >= 16);
    vector<std::thread> threads;
    for (int thread = 0; thread < 8; thread++) threads.emplace_back([] { count<<<2, 3>>>(); });
    for (std::thread &thread : threads) thread.join();
    EXPECT(read_counter() == 5 + 48);
    shared_total = 1;
    OK(cudaDeviceReset());
    count<<<1, 1>>>();
    EXPECT(read_counter() == 6);
    shared_total = 2;
    double_total<<<1, 1>>>();
    OK(cudaDeviceSynchronize());
    EXPECT(shared_total == 4);
}

int main() {
    errors();
    memory_of_every_kind();
    rows_and_boxes();
    textures();
    streams_and_host_functions();
    graphs();
    settings_that_only_tune();
    peers();
    symbols_and_a_reset();
}
