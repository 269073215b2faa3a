// Prints the host's median seconds for a launch by curail.cuh, and for <<<>>> followed by an event.
#include <algorithm>
#include <cstdio>
#include <curail.cuh>

constexpr int BURST = 128, ROUNDS = 301;

__global__ void nothing(const float *, const float *, float *, int) {}

template <class Launch>
double burst(const curail::Stream &stream, Launch launch) {
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < BURST; i++) launch(i);
    const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
    stream.synchronize();
    return time.count() / BURST;
}

int main() {
    const auto context = curail::Context::primary();
    const curail::Stream ours(context), theirs(context);
    const curail::Buffer<float> a(context, 256), b(context, 256), c(context, 256);
    float *const x = a.raw(), *const y = b.raw(), *const z = c.raw();
    const cudaStream_t raw = theirs.raw();
    cudaEvent_t event;
    cudaEventCreateWithFlags(&event, cudaEventDisableTiming);

    std::vector<double> times[2];
    for (int round = 0; round < ROUNDS; round++) {
        times[0].push_back(burst(ours, [&](int i) { ours.launch(nothing, {1, 32}, a, b, c, i); }));
        times[1].push_back(burst(theirs, [&](int i) {
            nothing<<<1, 32, 0, raw>>>(x, y, z, i);
            cudaEventRecord(event, raw);
        }));
    }
    for (auto &side : times) {
        std::sort(side.begin(), side.end());
        std::printf("%.12f\n", side[ROUNDS / 2]);
    }
    return cudaGetLastError() != cudaSuccess;
}
