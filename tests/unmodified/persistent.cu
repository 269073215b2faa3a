// Correct programs with a persistent kernel, which a kernel or an event of curail's could keep waiting.
#include <unistd.h>

#include <map>
#include <string>
#include <thread>
#include <vector>

#include "common.cuh"

constexpr long long A_FEW_SECONDS = 8000000000;
constexpr int WIDEST = 1024;

// Says that it has started, and ends when the last block of `fill_and_wait` is all that cannot start.
__global__ void give_way(volatile int *has_started, const volatile int *resident, int blocks) {
    *has_started = 1;
    for (long long start = now_ns(); *resident < blocks - 1 && now_ns() - start < A_FEW_SECONDS;) {
    }
}

// Its parameters do not show that it talks to the host.
__device__ volatile int *started_flag;
__global__ void take_a_while(int *out, long long nanoseconds) {
    *started_flag = 1;
    pause_for(nanoseconds);
    *out = 1;
}

// Without a flag of its own, it waits for this one.
__device__ const volatile int *hidden_flag;
__global__ void fill_and_wait(int *resident, const volatile int *flag, int *seen) {
    if (threadIdx.x == 0) {
        flag = flag ? flag : hidden_flag;
        atomicAdd(resident, 1);
        for (long long start = now_ns(); !*flag && now_ns() - start < A_FEW_SECONDS;) pause_for(1000);
        atomicAdd(seen, *flag);
    }
    __syncthreads();
}

// What the earlier kernel does, and whether a second one follows it before or after the persistent one is launched.
enum class Earlier { WAITS, WORKS, IS_FOLLOWED_AT_ONCE, IS_FOLLOWED_LATER };

// What keeps `curail run` from seeing in time that the persistent kernel will fill the GPU.
enum class Disguise { NONE, HIDDEN_FLAG, GRAPH, SLOW_EARLIER_KERNEL };

// The persistent kernel takes the last free room as the earlier kernel ends. It waits for a copy on that one's
// stream, unless a second kernel follows there, which finds no room. It also waits for copies on other streams.
// Those are queued all at once, because the driver shares a hardware queue only when none is idle.
static void persistent_kernel_fills_the_gpu(Earlier kind, int copying_streams, Disguise disguise) {
    int on_each, multiprocessors;
    OK(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&on_each, fill_and_wait, WIDEST, 0));
    OK(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, 0));
    int blocks = on_each * multiprocessors, *resident = on_device(), *seen = on_device(), *out = on_device();
    volatile int *has_started = pinned(), *flag = pinned();
    int *source = pinned(), *target = on_device();
    OK(cudaMemcpyToSymbol(started_flag, &has_started, sizeof has_started));
    OK(cudaMemcpyToSymbol(hidden_flag, &flag, sizeof flag));
    OK(cudaDeviceSynchronize());

    cudaStream_t earlier = new_stream(), persistent = new_stream();
    std::vector<cudaStream_t> copying(copying_streams);
    for (cudaStream_t &stream : copying) stream = new_stream();
    auto fill = [&] {
        const volatile int *shown = disguise == Disguise::HIDDEN_FLAG ? nullptr : flag;
        fill_and_wait<<<blocks, WIDEST, 0, persistent>>>(resident, shown, seen);
    };
    // The kernel runs for over a second, so no short delay of the persistent one keeps room for a kernel of curail's.
    auto work = [&] {
        long long nanoseconds = A_FEW_SECONDS / (disguise == Disguise::SLOW_EARLIER_KERNEL ? 3 : 7);
        take_a_while<<<1, 1, 0, earlier>>>(out, nanoseconds);
    };
    cudaGraphExec_t executable = nullptr;
    if (disguise == Disguise::GRAPH) {
        cudaGraph_t graph;
        OK(cudaStreamBeginCapture(persistent, cudaStreamCaptureModeGlobal));
        fill();
        OK(cudaStreamEndCapture(persistent, &graph));
        OK(cudaGraphInstantiate(&executable, graph));
    }

    if (kind == Earlier::WAITS) {
        give_way<<<1, 1, 0, earlier>>>(has_started, resident, blocks);
    } else {
        work();
    }
    while (!*has_started) std::this_thread::yield();
    if (kind == Earlier::IS_FOLLOWED_AT_ONCE) work();
    if (executable) {
        OK(cudaGraphLaunch(executable, persistent));
    } else {
        fill();
    }
    if (kind == Earlier::IS_FOLLOWED_LATER) work();
    if (kind == Earlier::WAITS || kind == Earlier::WORKS) {
        OK(cudaMemcpyAsync(target, source, sizeof(int), UP, earlier));
        OK(cudaStreamSynchronize(earlier));
    }
    for (cudaStream_t stream : copying) OK(cudaMemcpyAsync(++target, source, sizeof(int), UP, stream));
    for (cudaStream_t stream : copying) OK(cudaStreamSynchronize(stream));
    *flag = 1;
    OK(cudaMemcpyAsync(source, seen, sizeof(int), DOWN, persistent));
    OK(cudaDeviceSynchronize());
    EXPECT(*source == blocks);
}

// Nothing sets the flag, so the kernel is still running when the driver shuts down. This prints when it exits.
static void kernel_outlives_the_program(bool runs_exit_handlers) {
    int *resident = on_device(), *seen = on_device();
    fill_and_wait<<<1, WIDEST, 0, new_stream()>>>(resident, pinned(), seen);
    OK(cudaGetLastError());
    timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    dprintf(STDOUT_FILENO, "%ld.%09ld", now.tv_sec, now.tv_nsec);
    (runs_exit_handlers ? exit : _exit)(0);
}

int main(int argc, char **argv) {
    if (argc == 2) kernel_outlives_the_program(!strcmp(argv[1], "exit"));
    EXPECT(argc == 4);
    const std::map<std::string, Earlier> kinds = {{"waiting", Earlier::WAITS},
                                                  {"working", Earlier::WORKS},
                                                  {"followed at once", Earlier::IS_FOLLOWED_AT_ONCE},
                                                  {"followed later", Earlier::IS_FOLLOWED_LATER}};
    const std::map<std::string, Disguise> disguises = {{"plain", Disguise::NONE},
                                                       {"hidden flag", Disguise::HIDDEN_FLAG},
                                                       {"graph", Disguise::GRAPH},
                                                       {"slow earlier kernel", Disguise::SLOW_EARLIER_KERNEL}};
    persistent_kernel_fills_the_gpu(kinds.at(argv[1]), atoi(argv[2]), disguises.at(argv[3]));
}
