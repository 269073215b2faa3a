// A job is a list of tasks in the order of a sequential program. Each way of running it gets the same list.
#pragma once

#include <curail.cuh>
#include <functional>
#include <memory>
#include <vector>

using Floats = curail::Buffer<float>;

inline void require(bool holds, const char *what) {
    if (!holds) throw std::runtime_error(what);
}
#define REQUIRE_OK(call) require((call) == 0, #call)

// y = x + 1, in at least `ns`.
__global__ void step(const float *x, float *y, int n, int ns);

struct Task {
    // Indices of the job's buffers. A task may also read the buffer that it writes.
    std::vector<int> reads;
    int writes;
    // Which of eight streams it gets when the job is tuned by hand.
    int stream;
    // A task without a call of a library is a launch of `step`, from its first input.
    int blocks, ns;
    std::function<void(cudaStream_t)> call;
};

struct Job {
    std::vector<Floats> buffers;
    std::vector<float *> addresses;
    std::vector<int> lengths;
    std::vector<Task> tasks;
    // How often the tasks run in one timing. A graph holds them once.
    int rounds = 1;

    // The buffer starts with `values`, which are restored before each timing.
    int add_buffer(const curail::Context &context, const std::vector<float> &values);
    void restore(const curail::Stream &stream) const;
    void enqueue(const Task &task, cudaStream_t stream) const;

private:
    std::vector<Floats> initial_;
};

// Frames that go up from pinned memory, through a kernel that fills the GPU, and down.
struct Frames {
    static constexpr int COUNT = 32, LENGTH = 2 << 20, NS = 150'000;
    int blocks;
    std::vector<Floats> inputs, outputs;
    std::vector<float *> input_addresses, output_addresses;

    explicit Frames(const curail::Context &context);
};

Job cameras(const curail::Context &context, int ns);
Job tiles(const curail::Context &context, int ns);
Job chain(const curail::Context &context, int ns);
Job network(const curail::Context &context);
Job cholesky(const curail::Context &context);

// Does all of a job's work, and waits for it.
using Run = std::function<void()>;

Run on_stream(const Job &job, const curail::Stream &stream, bool as_graph);
Run on_stream(const Frames &frames, const curail::Stream &stream);
Run by_hand(const Job &job, bool as_graph);
Run by_hand(const Frames &frames, const curail::Context &context);
Run in_cudastf(const Job &job);
Run in_cudastf(const Frames &frames);

// Prints the rates of eight cameras whose frames are in pageable memory.
void measure_pageable_cameras(const curail::Context &context);
// The median seconds of each of `runs`, which take turns. `before` and `after` are not timed.
std::vector<double> in_turns(const std::vector<Run> &runs, const Run &before, const Run &after);
