// Racy uses of the runtime API. With the argument `fixed`, each is its corrected twin.
#include <cuda.h>
#include <unistd.h>

#include <thread>
#include <vector>

#include "common.cuh"

static bool fixed;
static cudaStream_t one, two;
static volatile int sink;

struct Job {
    int count;
    const int *in;
    int *out;
};

__device__ int table[N];

__global__ void run_job(Job job) { job.out[position()] = job.in[position()] + job.count; }
__global__ void produce_at(int *out, int first) { out[first + position()] = first + 1; }
__global__ void produce_slowly(int *out) {
    pause_for(1000000);
    out[position()] = 7;
}

static void kernel_reads_a_kernels_result() {
    int *x = on_device(), *y = on_device();
    produce<<<GRID, BLOCK, 0, one>>>(x, 1);  // <- stream-race
    if (fixed) order(one, two);
    consume<<<GRID, BLOCK, 0, two>>>(x, y);  // <- stream-race
}

static void kernel_overwrites_an_input() {
    int *x = on_device(), *y = on_device();
    consume<<<GRID, BLOCK, 0, one>>>(x, y);  // <- stream-race
    if (fixed) order(one, two);
    produce<<<GRID, BLOCK, 0, two>>>(x, 2);  // <- stream-race
}

static void two_kernels_write() {
    int *x = on_device();
    produce_slowly<<<GRID, BLOCK, 0, one>>>(x);  // <- stream-race
    if (fixed) order(one, two);
    produce<<<GRID, BLOCK, 0, two>>>(x, 3);  // <- stream-race
}

static void kernel_does_not_wait_for_its_upload() {
    int *host = pinned(), *x = on_device(), *y = on_device();
    OK(cudaMemcpyAsync(x, host, BYTES, UP, one));  // <- stream-race
    if (fixed) order(one, two);
    consume<<<GRID, BLOCK, 0, two>>>(x, y);  // <- stream-race
}

static void timing_hides_an_early_download() {
    int *host = pinned(), *x = on_device();
    produce<<<GRID, BLOCK, 0, one>>>(x, 4);  // <- stream-race
    usleep(20000);
    if (fixed) order(one, two);
    OK(cudaMemcpyAsync(host, x, BYTES, DOWN, two));  // <- stream-race
}

static void default_stream_does_not_order_a_non_blocking_one() {
    int *x = on_device(), *y = on_device();
    cudaStream_t stream = new_stream(fixed ? cudaStreamDefault : cudaStreamNonBlocking);
    OK(cudaMemsetAsync(x, 1, BYTES, cudaStreamLegacy));  // <- stream-race
    consume<<<GRID, BLOCK, 0, stream>>>(x, y);           // <- stream-race
}

static void blocking_upload_returns_before_it_arrives() {
    std::vector<int> host(4 * N, 1);
    int *x = on_device(4 * BYTES), *y = on_device();
    OK(cudaMemcpy(x, host.data(), 4 * BYTES, UP));  // <- stream-race
    if (fixed) OK(cudaStreamSynchronize(0));
    consume<<<GRID, BLOCK, 0, one>>>(x, y);  // <- stream-race
}

static void small_blocking_upload_is_late_too() {  // It needs PTX.
    int host[16] = {}, *x = on_device(), *y = on_device();
    OK(cudaMemcpy(x, host, sizeof host, UP));  // <- stream-race
    if (fixed) OK(cudaStreamSynchronize(0));
    consume<<<GRID, BLOCK, 0, one>>>(x, y);  // <- stream-race
}

static void event_is_recorded_too_early() {
    int *x = on_device(), *y = on_device();
    cudaEvent_t event = new_event();
    if (!fixed) OK(cudaEventRecord(event, one));
    produce<<<GRID, BLOCK, 0, one>>>(x, 5);  // <- stream-race
    if (fixed) OK(cudaEventRecord(event, one));
    OK(cudaStreamWaitEvent(two, event));
    consume<<<GRID, BLOCK, 0, two>>>(x, y);  // <- stream-race
}

static void copies_share_one_byte() {
    char *x = reinterpret_cast<char *>(on_device());
    OK(cudaMemsetAsync(x, 1, fixed ? 1000 : 1001, one));  // <- stream-race
    OK(cudaMemsetAsync(x + 1000, 2, 1000, two));          // <- stream-race
}

static void tiles_overlap() {
    char *x = reinterpret_cast<char *>(on_device());
    OK(cudaMemset2DAsync(x, 1024, 1, fixed ? 512 : 520, 64, one));  // <- stream-race
    OK(cudaMemset2DAsync(x + 512, 1024, 2, 512, 64, two));          // <- stream-race
}

static void pointers_are_in_a_structure() {
    int *x = on_device(), *y = on_device();
    OK(cudaMemsetAsync(x, 1, BYTES, one));  // <- stream-race
    if (fixed) order(one, two);
    run_job<<<GRID, BLOCK, 0, two>>>({1, x, y});  // <- stream-race
}

static void chunks_overlap_in_the_middle() {  // It needs PTX.
    int *x = on_device(3 * BYTES);
    produce_at<<<GRID, BLOCK, 0, one>>>(x, 100);                 // <- stream-race
    produce_at<<<GRID, BLOCK, 0, two>>>(x, fixed ? N + 100 : N);  // <- stream-race
}

static void variable_is_copied_both_ways() {
    int *host = pinned(), *back = pinned();
    OK(cudaMemcpyToSymbolAsync(table, host, BYTES, 0, UP, one));  // <- stream-race
    if (fixed) order(one, two);
    OK(cudaMemcpyFromSymbolAsync(back, table, BYTES, 0, DOWN, two));  // <- stream-race
}

static void memory_is_freed_on_another_stream() {  // It would fault the simulator.
    if (IS_SIMULATED && !fixed) return;
    int *x;
    OK(cudaMallocAsync(&x, BYTES, one));
    OK(cudaStreamSynchronize(one));
    produce<<<GRID, BLOCK, 0, one>>>(x, 6);  // <- stream-race
    OK(cudaFreeAsync(x, fixed ? one : two));  // <- stream-race
}

static void memory_is_used_before_its_allocation() {  // It would fault the simulator.
    if (IS_SIMULATED && !fixed) return;
    int *x;
    OK(cudaMallocAsync(&x, BYTES, one));  // <- stream-race
    if (fixed) order(one, two);
    OK(cudaMemsetAsync(x, 0, BYTES, two));  // <- stream-race
}

static void threads_have_default_streams_of_their_own() {
    int *x = on_device(), *y = on_device();
    cudaStream_t stream = fixed ? cudaStreamLegacy : cudaStreamPerThread;
    produce<<<GRID, BLOCK, 0, stream>>>(x, 8);  // <- stream-race
    std::thread([=] {
        consume<<<GRID, BLOCK, 0, stream>>>(x, y);  // <- stream-race
    }).join();
}

static void capture_forks_without_an_edge() {
    int *x = on_device(), *y = on_device();
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    OK(cudaStreamBeginCapture(one, cudaStreamCaptureModeGlobal));
    order(one, two);
    produce<<<GRID, BLOCK, 0, one>>>(x, 9);  // <- stream-race
    if (fixed) order(one, two);
    consume<<<GRID, BLOCK, 0, two>>>(x, y);  // <- stream-race
    order(two, one);
    OK(cudaStreamEndCapture(one, &graph));
    OK(cudaGraphInstantiate(&executable, graph));
    OK(cudaGraphLaunch(executable, one));
}

static void built_graph_races_with_a_stream() {
    int *x = on_device(), *host = pinned();
    cudaGraph_t graph;
    cudaGraphNode_t node;
    cudaGraphExec_t executable;
    cudaMemsetParams fill = {x, 0, 1, 4, N, 1};
    OK(cudaGraphCreate(&graph, 0));
    OK(cudaGraphAddMemsetNode(&node, graph, nullptr, 0, &fill));  // <- stream-race
    OK(cudaGraphInstantiate(&executable, graph));
    OK(cudaGraphLaunch(executable, one));
    OK(cudaMemcpyAsync(host, x, BYTES, DOWN, fixed ? one : two));  // <- stream-race
}

static void virtual_memory_has_two_addresses() {
    const size_t size = 2 << 20;
    CUmemAllocationProp kind = {};
    kind.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    kind.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    CUmemAccessDesc rights = {kind.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CUmemGenericAllocationHandle memory;
    CUdeviceptr start;
    OK(cuMemCreate(&memory, size, &kind, 0));
    OK(cuMemAddressReserve(&start, 2 * size, 0, 0, 0));
    for (size_t at : {size_t(0), size}) OK(cuMemMap(start + at, size, 0, memory, 0));
    OK(cuMemSetAccess(start, 2 * size, &rights, 1));
    OK(cuMemsetD8Async(start, 1, 4096, one));                             // <- stream-race
    OK(cuMemsetD8Async(start + size + (fixed ? 4096 : 0), 2, 4096, two));  // <- stream-race
}

static void value_is_written_too_early() {
    int *x = on_device(), *y = on_device();
    CUdeviceptr flag = reinterpret_cast<CUdeviceptr>(on_device());
    if (!fixed) OK(cuStreamWriteValue32(one, flag, 1, 0));
    produce<<<GRID, BLOCK, 0, one>>>(x, 10);  // <- stream-race
    if (fixed) OK(cuStreamWriteValue32(one, flag, 1, 0));
    OK(cuStreamWaitValue32(two, flag, 1, CU_STREAM_WAIT_VALUE_GEQ));
    consume<<<GRID, BLOCK, 0, two>>>(x, y);  // <- stream-race
}

static void cpu_reads_a_download_too_early() {
    int *host = pinned(), *x = on_device();
    OK(cudaMemcpyAsync(host, x, BYTES, DOWN, one));  // <- cpu-race
    OK(cudaStreamSynchronize(fixed ? one : two));
    sink = host[N / 2];  // <- cpu-race
}

static void cpu_reads_one_number_too_early() {
    int *host = pinned(sizeof(int)), *x = on_device();
    OK(cudaMemcpyAsync(host, x, sizeof(int), DOWN, one));  // <- cpu-race
    if (fixed) OK(cudaStreamSynchronize(one));
    sink = *host;  // <- cpu-race
}

static void cpu_refills_a_source() {
    int *host = pinned(), *x = on_device();
    OK(cudaMemcpyAsync(x, host, BYTES, UP, one));  // <- cpu-race
    sink = host[0];
    if (fixed) OK(cudaStreamSynchronize(one));
    host[0] = 1;  // <- cpu-race
}

static void cpu_refills_the_first_rows_of_a_table() {
    int *host = pinned(), *x = on_device();
    OK(cudaMemcpyAsync(x, host, 2048, UP, one));  // <- cpu-race
    if (fixed) OK(cudaStreamSynchronize(one));
    *static_cast<volatile int *>(host) = 1;  // <- cpu-race
}

static void cpu_reads_registered_memory() {
    int *host = static_cast<int *>(aligned_alloc(1 << 16, BYTES)), *x = on_device();
    OK(cudaHostRegister(host, BYTES, cudaHostRegisterDefault));
    OK(cudaMemcpyAsync(host, x, BYTES, DOWN, one));  // <- cpu-race
    if (fixed) OK(cudaStreamSynchronize(one));
    sink = host[1];  // <- cpu-race
}

static void cpu_reads_managed_memory() {
    int *x = managed();
    produce<<<GRID, BLOCK, 0, one>>>(x, 11);  // <- cpu-race
    if (fixed) OK(cudaDeviceSynchronize());
    sink = x[0];  // <- cpu-race
}

static void cpu_reads_what_a_kernel_writes_in_place() {  // It needs PTX, with either check.
    int *host = pinned();
    produce<<<GRID, BLOCK, 0, one>>>(host, 12);  // <- cpu-race
    if (fixed) OK(cudaStreamSynchronize(one));
    sink = host[N - 1];  // <- cpu-race
}

static void result_is_saved_too_early() {
    int *host = pinned(), *x = on_device();
    FILE *file = tmpfile();
    OK(cudaMemcpyAsync(host, x, BYTES, DOWN, one));  // <- cpu-race
    if (fixed) OK(cudaStreamSynchronize(one));
    EXPECT(fwrite(host, 1, BYTES, file) == BYTES);  // <- cpu-race
}

static void event_is_never_recorded() {
    cudaEvent_t event;
    OK(cudaEventCreate(&event));  // <- unrecorded-event
    if (fixed) OK(cudaEventRecord(event, one));
    OK(cudaStreamWaitEvent(two, event));  // <- unrecorded-event
}

static void failure_is_ignored() {
    int *x = on_device();
    cudaMemsetAsync(x, 0, fixed ? BYTES : size_t(1) << 40, one);  // <- failed-call
    cudaGetLastError();
}

int main(int argc, char **argv) {
    fixed = is_fixed(argc, argv);
    one = new_stream();
    two = new_stream();
    for (auto scenario : {
             kernel_reads_a_kernels_result, kernel_overwrites_an_input, two_kernels_write,
             kernel_does_not_wait_for_its_upload, timing_hides_an_early_download,
             default_stream_does_not_order_a_non_blocking_one,
             blocking_upload_returns_before_it_arrives, small_blocking_upload_is_late_too,
             event_is_recorded_too_early,
             copies_share_one_byte, tiles_overlap, pointers_are_in_a_structure,
             chunks_overlap_in_the_middle, variable_is_copied_both_ways,
             memory_is_freed_on_another_stream, memory_is_used_before_its_allocation,
             threads_have_default_streams_of_their_own, capture_forks_without_an_edge,
             built_graph_races_with_a_stream, virtual_memory_has_two_addresses,
             value_is_written_too_early, cpu_reads_a_download_too_early,
             cpu_reads_one_number_too_early, cpu_refills_a_source,
             cpu_refills_the_first_rows_of_a_table, cpu_reads_registered_memory,
             cpu_reads_managed_memory, cpu_reads_what_a_kernel_writes_in_place,
             result_is_saved_too_early, event_is_never_recorded, failure_is_ignored,
         }) {
        scenario();
        OK(cudaDeviceSynchronize());
    }
}
