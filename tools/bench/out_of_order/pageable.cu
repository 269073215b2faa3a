// Eight cameras, whose frames go up from pageable memory, through a kernel, and down to pageable memory.
#include <algorithm>
#include <cstdio>
#include <future>

#include "job.cuh"

using namespace curail;

// A frame has as many bytes as one of 1080p in NV12. The cameras take turns.
constexpr int LENGTH = 1920 * 1080 * 3 / 2 / sizeof(float), FRAMES = 8 * 32, BLOCKS = 264, NS = 50'000;

void measure_pageable_cameras(const Context &context) {
    std::vector<std::vector<float>> frames, results(FRAMES, std::vector<float>(LENGTH));
    for (int frame = 0; frame < FRAMES; frame++) frames.emplace_back(LENGTH, float(frame));
    const auto process = [](const StreamRef &stream, const Range<float> &x, const Range<float> &y) {
        stream.launch(step, {BLOCKS, 256}, x, y, LENGTH, NS);
    };

    const Stream plain(context), out_of_order = Stream::out_of_order(context);
    const auto blocking_loop = [&] {
        for (int frame = 0; frame < FRAMES; frame++) {
            const Floats x(context, LENGTH), y(context, LENGTH);
            plain.upload(x, frames[frame]);
            process(plain, x, y);
            plain.download(results[frame], y);
        }
    };
    const auto overlapping_loop = [&] {
        std::vector<PendingDownload<std::vector<float> &>> pending;
        for (int frame = 0; frame < FRAMES; frame++) {
            const Floats x(context, LENGTH), y(context, LENGTH);
            out_of_order.upload(x, frames[frame]);
            process(out_of_order, x, y);
            pending.push_back(out_of_order.download_later(results[frame], y));
        }
        for (auto &result : pending) result.wait();
    };

    const Pipeline<float> pipeline(context, LENGTH, LENGTH);
    const auto send = [&](int frame) {
        auto slot = *pipeline.acquire();
        slot.upload(frames[frame].data(), LENGTH);
        process(slot.stream(), slot.input(), slot.output());
        slot.submit(LENGTH);
    };
    const auto receive = [&](int frame) { require(bool(pipeline.receive(results[frame].data(), LENGTH)), "no result"); };
    const auto on_one_thread = [&] {
        for (int frame = 0; frame < FRAMES + 2; frame++) {
            if (frame < FRAMES) send(frame);
            if (frame >= 2) receive(frame - 2);
        }
    };
    const auto on_two_threads = [&] {
        auto sending = std::async(std::launch::async, [&] {
            for (int frame = 0; frame < FRAMES; frame++) send(frame);
        });
        for (int frame = 0; frame < FRAMES; frame++) receive(frame);
        sending.get();
    };

    const auto clear = [&] {
        for (auto &result : results) result.front() = result.back() = -1;
    };
    const auto verify = [&] {
        for (int frame = 0; frame < FRAMES; frame++) {
            require(results[frame].front() == frame + 1 && results[frame].back() == frame + 1, "a frame is wrong");
        }
    };
    const auto seconds = in_turns({blocking_loop, overlapping_loop, on_one_thread, on_two_threads}, clear, verify);
    std::printf("pageable_cameras plain %.9f\n", seconds[0] / FRAMES);
    std::printf("pageable_cameras auto %.9f\n", seconds[1] / FRAMES);
    std::printf("pageable_cameras pipeline %.9f\n", std::min(seconds[2], seconds[3]) / FRAMES);
}
