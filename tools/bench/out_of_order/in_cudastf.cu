// The jobs as tasks of CUDASTF's stream context, with its default settings.
#include <cuda/experimental/stf.cuh>

#include "job.cuh"

namespace stf = cuda::experimental::stf;
using Data = stf::logical_data<stf::slice<float>>;

// The context and its data last until the process ends, as they would in a service.
static stf::stream_ctx &tasks() {
    static auto *context = new stf::stream_ctx;
    return *context;
}

Run in_cudastf(const Job &job) {
    auto &data = *new std::vector<Data>;
    for (size_t i = 0; i < job.addresses.size(); i++) {
        data.push_back(tasks().logical_data(stf::make_slice(job.addresses[i], job.lengths[i]), stf::data_place::device(0)));
    }
    return [&job, &data] {
        for (int round = 0; round < job.rounds; round++) {
            for (const Task &task : job.tasks) {
                auto queued = tasks().task();
                for (int input : task.reads) queued.add_deps(data[input].read());
                queued.add_deps(data[task.writes].rw());
                queued->*[&](cudaStream_t stream) { job.enqueue(task, stream); };
            }
        }
        REQUIRE_OK(cudaStreamSynchronize(tasks().fence()));
    };
}

Run in_cudastf(const Frames &frames) {
    return [&] {
        constexpr size_t SIZE = Frames::LENGTH * sizeof(float);
        const auto fresh = [] { return tasks().logical_data(stf::shape_of<stf::slice<float>>(Frames::LENGTH)); };
        for (int frame = 0; frame < Frames::COUNT; frame++) {
            Data x = fresh(), y = fresh();
            tasks().task(x.write())->*[&](cudaStream_t stream, auto target) {
                cudaMemcpyAsync(target.data_handle(), frames.input_addresses[frame], SIZE, cudaMemcpyHostToDevice, stream);
            };
            tasks().task(x.read(), y.write())->*[&](cudaStream_t stream, auto in, auto out) {
                step<<<frames.blocks, 256, 0, stream>>>(in.data_handle(), out.data_handle(), Frames::LENGTH, Frames::NS);
            };
            tasks().task(y.read())->*[&](cudaStream_t stream, auto source) {
                cudaMemcpyAsync(frames.output_addresses[frame], source.data_handle(), SIZE, cudaMemcpyDeviceToHost, stream);
            };
        }
        REQUIRE_OK(cudaStreamSynchronize(tasks().fence()));
    };
}
