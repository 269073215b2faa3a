// Correct programs that are slower than they could be, each with a cured twin. The second argument
// names the cause that the advice must give.
#include <thread>
#include <vector>

#include "common.cuh"

__global__ void layer(int *numbers, long long ns) {
    pause_for(ns);
    numbers[position()] += 1;
}

// Each step's inputs go up from memory that malloc gave. The twin's are pinned.
void pageable_inputs(bool fixed) {
    const size_t size = 32 << 20;
    std::vector<char> pageable(size);
    void *host = fixed ? static_cast<void *>(pinned(size)) : pageable.data();
    int *device = on_device(size);
    cudaStream_t stream = new_stream();
    for (int step = 0; step < 24; step++) {
        OK(cudaMemcpyAsync(device, host, size, UP, stream));
        layer<<<1, 32, 0, stream>>>(device, 500000);
    }
    OK(cudaStreamSynchronize(stream));
}

// Four threads send requests to a session that has one stream, and the kernels are too small to fill
// the GPU. In the twin, each thread has a stream.
void shared_session(bool fixed) {
    constexpr int THREADS = 4;
    cudaStream_t streams[THREADS];
    int *activations[THREADS];
    for (int t = 0; t < THREADS; t++) {
        streams[t] = fixed || t == 0 ? new_stream() : streams[0];
        activations[t] = on_device();
    }
    std::vector<std::thread> threads;
    for (int t = 0; t < THREADS; t++) {
        threads.emplace_back([&, t] {
            for (int i = 0; i < 32; i++) layer<<<1, 32, 0, streams[t]>>>(activations[t], 1000000);
        });
    }
    for (auto &thread : threads) thread.join();
    OK(cudaDeviceSynchronize());
}

int main(int argc, char **argv) {
    EXPECT(argc == 3);
    // A framework makes a pool of streams when it starts, which the advice must not blame.
    for (int i = 0; i < 32; i++) new_stream();
    layer<<<1, 32>>>(on_device(), 0);
    (strcmp(argv[2], "pageable-memory") ? shared_session : pageable_inputs)(is_fixed(argc, argv));
}
