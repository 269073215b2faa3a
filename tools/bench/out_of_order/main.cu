// Prints a line for each job and each way of running it: the job, the way, and the median seconds.
#include <algorithm>
#include <cmath>
#include <cstdio>

#include "job.cuh"

using namespace curail;

std::vector<double> in_turns(const std::vector<Run> &runs, const Run &before, const Run &after) {
    constexpr int WARM_UPS = 2, TIMINGS = 11;
    std::vector<std::vector<double>> times(runs.size());
    for (int turn = 0; turn < WARM_UPS + TIMINGS; turn++) {
        for (size_t way = 0; way < runs.size(); way++) {
            before();
            const auto start = std::chrono::steady_clock::now();
            runs[way]();
            const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
            REQUIRE_OK(cudaGetLastError());
            after();
            if (turn >= WARM_UPS) times[way].push_back(time.count());
        }
    }
    std::vector<double> medians;
    for (auto &way : times) {
        std::sort(way.begin(), way.end());
        medians.push_back(way[TIMINGS / 2]);
    }
    return medians;
}

namespace {

struct Bench {
    const Context context = Context::primary();
    const Stream plain{context}, out_of_order = Stream::out_of_order(context);

    static void print(const char *job, const std::vector<double> &seconds) {
        const char *ways[] = {"plain", "auto", "hand", "cudastf"};
        for (size_t way = 0; way < seconds.size(); way++) std::printf("%s %s %.9f\n", job, ways[way], seconds[way]);
    }

    // Every run must leave what the first one did, which is on the plain stream.
    void measure(const char *name, const Job &job, bool as_graph = false) const {
        std::vector<Run> runs = {on_stream(job, plain, as_graph), on_stream(job, out_of_order, as_graph),
                                 by_hand(job, as_graph)};
        if (!as_graph) runs.push_back(in_cudastf(job));
        std::vector<float> expected;
        const auto verify = [&] {
            std::vector<float> ends(job.buffers.size());
            std::vector<curail_download_item> items;
            for (size_t i = 0; i < ends.size(); i++) {
                items.push_back({&ends[i], sizeof(float), job.buffers[i].slice(job.lengths[i] - 1, 1).get(), 0});
            }
            plain.download_batch(items);
            if (expected.empty()) expected = ends;
            // cuBLAS may add in another order when several streams are busy.
            const auto is_close = [](float a, float b) { return std::abs(a - b) <= 1e-3f * (1e-2f + std::abs(a)); };
            require(std::equal(ends.begin(), ends.end(), expected.begin(), is_close), "two ways give different results");
        };
        print(name, in_turns(runs, [&] { job.restore(plain); }, verify));
    }

    void measure_frames() const {
        const Frames frames(context);
        const auto clear = [&] {
            for (float *output : frames.output_addresses) output[Frames::LENGTH - 1] = -1;
        };
        const auto verify = [&] {
            for (int frame = 0; frame < Frames::COUNT; frame++) {
                require(frames.output_addresses[frame][Frames::LENGTH - 1] == frame + 1, "a frame is wrong");
            }
        };
        const std::vector<Run> runs = {on_stream(frames, plain), on_stream(frames, out_of_order),
                                       by_hand(frames, context), in_cudastf(frames)};
        print("frames", in_turns(runs, clear, verify));
    }
};

}  // namespace

int main() try {
    const Bench bench;
    const Context &context = bench.context;
    bench.measure_frames();
    bench.measure("cameras_30us", cameras(context, 30'000));
    bench.measure("cameras_30us_graph", cameras(context, 30'000), true);
    bench.measure("cameras_5us", cameras(context, 5'000));
    bench.measure("cameras_5us_graph", cameras(context, 5'000), true);
    bench.measure("tiles_30us", tiles(context, 30'000));
    bench.measure("tiles_5us", tiles(context, 5'000));
    bench.measure("chain_5us", chain(context, 5'000));
    bench.measure("network", network(context));
    bench.measure("cholesky", cholesky(context));
    measure_pageable_cameras(context);
} catch (const std::exception &error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
}
