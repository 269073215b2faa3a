// The jobs as sequential code on one of curail's streams, which may be a plain one or out of order.
#include "job.cuh"

using namespace curail;

Run on_stream(const Job &job, const Stream &stream, bool as_graph) {
    // A scope declares all of its buffers, and a launch those that are not among its arguments.
    std::vector<std::vector<curail_use>> declared;
    for (const Task &task : job.tasks) {
        auto &uses = declared.emplace_back();
        for (size_t i = task.call ? 0 : 1; i < task.reads.size(); i++) uses.push_back(reads(job.buffers[task.reads[i]]));
        if (task.call) uses.push_back(writes(job.buffers[task.writes]));
    }
    const auto enqueue = [&job, &stream, declared] {
        for (size_t i = 0; i < job.tasks.size(); i++) {
            const Task &task = job.tasks[i];
            const auto launch = [&](const auto &...more) {
                stream.launch(step, {task.blocks, 256}, job.buffers[task.reads[0]], job.buffers[task.writes],
                              job.lengths[task.writes], task.ns, more...);
            };
            if (task.call) stream.scope(declared[i], task.call);
            else if (declared[i].empty()) launch();
            else launch(declared[i]);
        }
    };
    const auto graph = as_graph ? std::make_shared<Graph>(Graph::capture({stream}, enqueue)) : nullptr;
    return [&job, &stream, enqueue, graph] {
        for (int round = 0; round < job.rounds; round++) graph ? stream.replay(*graph) : enqueue();
        stream.synchronize(forever, CURAIL_WAIT_SPIN);
    };
}

Run on_stream(const Frames &frames, const Stream &stream) {
    return [&] {
        const Context context = stream.context();
        for (int frame = 0; frame < Frames::COUNT; frame++) {
            const Floats x(context, Frames::LENGTH), y(context, Frames::LENGTH);
            stream.copy(x, frames.inputs[frame]);
            stream.launch(step, {frames.blocks, 256}, x, y, Frames::LENGTH, Frames::NS);
            stream.copy(frames.outputs[frame], y);
        }
        stream.synchronize(forever, CURAIL_WAIT_SPIN);
    };
}
