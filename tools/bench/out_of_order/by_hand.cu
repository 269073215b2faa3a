// The jobs in the runtime API, on the streams that each job names and with no event that could be left out.
// The events are worked out beforehand, so the timed code is what a person would have written.
#include <algorithm>
#include <array>

#include "job.cuh"

namespace {

constexpr int STREAMS = 8;

cudaStream_t stream_number(int number) {
    static const auto all = [] {
        std::array<cudaStream_t, STREAMS> streams;
        for (auto &stream : streams) REQUIRE_OK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
        return streams;
    }();
    return all[number];
}

cudaEvent_t new_event() {
    cudaEvent_t event;
    REQUIRE_OK(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    return event;
}

struct Placed {
    const Task *task;
    std::vector<cudaEvent_t> waits;
    // It is null unless another stream waits for the task.
    cudaEvent_t end;
    // For each stream, how many of the first tasks are known to be over when this one is.
    std::array<size_t, STREAMS> clock;
};

bool conflict(const Task &one, const Task &other) {
    const auto touches = [](const Task &task, int buffer) {
        return task.writes == buffer || std::count(task.reads.begin(), task.reads.end(), buffer);
    };
    return touches(one, other.writes) || touches(other, one.writes);
}

std::vector<Placed> place(const Job &job, int rounds) {
    std::vector<Placed> all;
    std::array<std::array<size_t, STREAMS>, STREAMS> clocks{};
    for (size_t index = 0; index < rounds * job.tasks.size(); index++) {
        const Task &task = job.tasks[index % job.tasks.size()];
        auto &clock = clocks[task.stream];
        std::vector<cudaEvent_t> waits;
        clock[task.stream] = index + 1;
        for (size_t earlier = index; earlier-- > 0;) {
            Placed &other = all[earlier];
            if (clock[other.task->stream] > earlier || !conflict(task, *other.task)) continue;
            waits.push_back(other.end ? other.end : other.end = new_event());
            for (int i = 0; i < STREAMS; i++) clock[i] = std::max(clock[i], other.clock[i]);
        }
        all.push_back({&task, waits, nullptr, clock});
    }
    return all;
}

void enqueue(const Job &job, const std::vector<Placed> &all) {
    for (const Placed &placed : all) {
        const cudaStream_t stream = stream_number(placed.task->stream);
        for (cudaEvent_t event : placed.waits) cudaStreamWaitEvent(stream, event);
        job.enqueue(*placed.task, stream);
        if (placed.end) cudaEventRecord(placed.end, stream);
    }
}

cudaGraphExec_t capture(const Job &job) {
    const auto order = [](int first, int second) {
        const cudaEvent_t event = new_event();
        REQUIRE_OK(cudaEventRecord(event, stream_number(first)));
        REQUIRE_OK(cudaStreamWaitEvent(stream_number(second), event));
    };
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    REQUIRE_OK(cudaStreamBeginCapture(stream_number(0), cudaStreamCaptureModeRelaxed));
    for (int i = 1; i < STREAMS; i++) order(0, i);
    enqueue(job, place(job, 1));
    for (int i = 1; i < STREAMS; i++) order(i, 0);
    REQUIRE_OK(cudaStreamEndCapture(stream_number(0), &graph));
    REQUIRE_OK(cudaGraphInstantiate(&executable, graph));
    return executable;
}

void wait_for_all() {
    for (int i = 0; i < STREAMS; i++) REQUIRE_OK(cudaStreamSynchronize(stream_number(i)));
}

}  // namespace

Run by_hand(const Job &job, bool as_graph) {
    if (!as_graph) return [&job, all = place(job, job.rounds)] { enqueue(job, all), wait_for_all(); };
    return [&job, graph = capture(job)] {
        for (int round = 0; round < job.rounds; round++) cudaGraphLaunch(graph, stream_number(0));
        REQUIRE_OK(cudaStreamSynchronize(stream_number(0)));
    };
}

// Three streams take the frames in turn, each with buffers of its own.
Run by_hand(const Frames &frames, const curail::Context &context) {
    const auto slots = std::make_shared<Floats>(context, 6 * Frames::LENGTH);
    return [&frames, slots, first = slots->raw()] {
        constexpr size_t SIZE = Frames::LENGTH * sizeof(float);
        for (int frame = 0; frame < Frames::COUNT; frame++) {
            const cudaStream_t stream = stream_number(frame % 3);
            float *const x = first + frame % 3 * 2 * Frames::LENGTH, *const y = x + Frames::LENGTH;
            cudaMemcpyAsync(x, frames.input_addresses[frame], SIZE, cudaMemcpyHostToDevice, stream);
            step<<<frames.blocks, 256, 0, stream>>>(x, y, Frames::LENGTH, Frames::NS);
            cudaMemcpyAsync(frames.output_addresses[frame], y, SIZE, cudaMemcpyDeviceToHost, stream);
        }
        wait_for_all();
    };
}
