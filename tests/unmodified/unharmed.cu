// Correct programs that patches or probes could break. Each checks its own results.
#include <cooperative_groups.h>

#include <initializer_list>
#include <thread>
#include <vector>

#include "common.cuh"

constexpr long long A_FEW_SECONDS = 8000000000;
constexpr int ROUNDS = 50, LIVE_VALUES = 56, WIDEST = 1024;

// Two of these pass the turn back and forth, so neither ends unless both run at once.
__global__ void take_turns(volatile int *turn, int own) {
    for (long long start = now_ns(); own < 2 * ROUNDS && now_ns() - start < A_FEW_SECONDS;) {
        if (*turn == own) *turn = own + 1, own += 2;
    }
}

__global__ void reverse(int *all) {
    int last = gridDim.x * blockDim.x - 1;
    all[position()] = position();
    cooperative_groups::this_grid().sync();
    int other = all[last - position()];
    cooperative_groups::this_grid().sync();
    all[position()] = other;
}

__host__ __device__ void stir(unsigned *all, int rounds) {
    unsigned values[LIVE_VALUES];
    for (int i = 0; i < LIVE_VALUES; i++) values[i] = all[i * WIDEST] + i;
    for (int round = 0; round < rounds; round++) {
        for (int i = 0; i < LIVE_VALUES; i++) values[i] = 3 * values[i] + values[(i + 1) % LIVE_VALUES];
    }
    for (int i = 0; i < LIVE_VALUES; i++) all[i * WIDEST] = values[i];
}
// Its block takes all the registers of a multiprocessor.
__global__ __launch_bounds__(WIDEST) void stir_all(unsigned *all, int rounds) { stir(all + threadIdx.x, rounds); }

static std::vector<int> download(const void *from, int count, cudaStream_t stream = nullptr) {
    std::vector<int> numbers(count);
    OK(cudaMemcpyAsync(numbers.data(), from, count * sizeof(int), DOWN, stream));
    OK(cudaStreamSynchronize(stream));
    return numbers;
}

static void kernels_wait_for_each_other() {
    int *turn = on_device();
    cudaStream_t streams[] = {new_stream(), new_stream()};
    for (int own : {1, 0}) take_turns<<<1, 1, 0, streams[own]>>>(turn, own);
    OK(cudaDeviceSynchronize());
    EXPECT(download(turn, 1)[0] == 2 * ROUNDS);
}

static void cooperative_launch_fills_the_gpu() {
    int on_each, multiprocessors;
    OK(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&on_each, reverse, BLOCK, 0));
    OK(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, 0));
    int blocks = on_each * multiprocessors, *all = on_device(blocks * BLOCK * sizeof(int));
    void *parameters[] = {&all};
    OK(cudaLaunchCooperativeKernel(reinterpret_cast<void *>(reverse), blocks, BLOCK, parameters));
    printf("%d blocks\n", blocks);
    int expected = blocks * BLOCK;
    for (int number : download(all, blocks * BLOCK)) EXPECT(number == --expected);
}

static void kernel_is_at_the_limit_of_registers() {
    cudaFuncAttributes about;
    OK(cudaFuncGetAttributes(&about, stir_all));
    printf("%d registers\n", about.numRegs);
    EXPECT(about.numRegs > LIVE_VALUES);
    int *all = on_device();
    stir_all<<<1, WIDEST>>>(reinterpret_cast<unsigned *>(all), 9);
    OK(cudaGetLastError());
    std::vector<int> expected(LIVE_VALUES * WIDEST);
    for (int i = 0; i < WIDEST; i++) stir(reinterpret_cast<unsigned *>(&expected[i]), 9);
    EXPECT(download(all, expected.size()) == expected);
}

// All threads use the same two kernels, in graphs with branches and by themselves. If one launch's accesses
// were taken for another's, they would seem to race.
static void threads_capture_and_launch_at_once() {
    auto work = [](int *x, int *y, int *z) {
        cudaStream_t main = new_stream(), side = new_stream();
        cudaGraph_t graph;
        cudaGraphExec_t executable;
        OK(cudaStreamBeginCapture(main, cudaStreamCaptureModeThreadLocal));
        order(main, side);
        consume<<<GRID, BLOCK, 0, main>>>(x, y);
        consume<<<GRID, BLOCK, 0, side>>>(x, z);
        order(side, main);
        consume<<<GRID, BLOCK, 0, main>>>(z, x);
        OK(cudaStreamEndCapture(main, &graph));
        OK(cudaGraphInstantiate(&executable, graph));
        OK(cudaGraphDestroy(graph));
        for (int round = 0; round < ROUNDS; round++) {
            OK(cudaGraphLaunch(executable, main));
            consume<<<GRID, BLOCK, 0, main>>>(x, x);
        }
        EXPECT(download(x, N, main) == std::vector<int>(N, 3 * ROUNDS));
    };
    std::vector<int *> arrays(3 * 8);
    for (int *&array : arrays) array = on_device();
    std::vector<std::thread> threads;
    for (size_t i = 0; i < arrays.size(); i += 3) threads.emplace_back(work, arrays[i], arrays[i + 1], arrays[i + 2]);
    for (auto &thread : threads) thread.join();
}

int main() {
    kernels_wait_for_each_other();
    cooperative_launch_fills_the_gpu();
    kernel_is_at_the_limit_of_registers();
    threads_capture_and_launch_at_once();
}
