// The recipes of docs/interop.md for Thrust and CUB.
#include <thrust/execution_policy.h>
#include <thrust/sort.h>

#include <cub/device/device_reduce.cuh>
#include <cuda/std/chrono>
#include <curail.cuh>
#include <numeric>

#include "../cpp/expect.hpp"

using namespace curail;

// Hands out the parts of a buffer, so that Thrust calls neither cudaMalloc nor cudaFree, which waits
// for the whole device.
struct Scratch {
    using value_type = char;
    Range<char> left;

    char *allocate(size_t size) {
        Range<char> part = left.slice(0, (size + 255) / 256 * 256);
        left = left.slice(part.size());
        return part.raw();
    }
    void deallocate(char *, size_t) {}
};

void sort(const Stream &stream, const Range<int> &keys, const Range<char> &room) {
    stream.scope({writes(keys), writes(room)}, [&](cudaStream_t raw) {
        Scratch scratch{room};
        thrust::sort(thrust::cuda::par_nosync(scratch).on(raw), keys.raw(), keys.raw() + keys.size());
    });
}

void sum(const Stream &stream, const Range<int> &terms, const Range<int> &total) {
    size_t size = 0;
    const auto reduce = [&](void *room, cudaStream_t raw) {
        return cub::DeviceReduce::Sum(room, size, terms.raw(), total.raw(), terms.size(), raw);
    };
    EXPECT(stream.scope({}, [&](cudaStream_t raw) { return reduce(nullptr, raw); }) == cudaSuccess);
    Buffer<char> room(stream.context(), size);  // It may be destroyed in flight.
    const auto queue = [&](cudaStream_t raw) { return reduce(room.raw(), raw); };
    EXPECT(stream.scope({reads(terms), writes(total), writes(room)}, queue) == cudaSuccess);
}

// Takes its time, and then writes the numbers from `count` down to 1.
__global__ void count_down(int *numbers, int count) {
    // Unlike clock64(), this clock is the same on every multiprocessor that a preempted block may move to.
    using Clock = cuda::std::chrono::system_clock;
    for (auto start = Clock::now(); Clock::now() - start < cuda::std::chrono::milliseconds(200);) {}
    for (int i = threadIdx.x; i < count; i += blockDim.x) numbers[i] = count - i;
}

int main() {
    constexpr int COUNT = 1 << 20;
    const Context context = Context::primary();
    const Stream one(context), two(context), three(context);
    Buffer<int> numbers(context, COUNT), total(context, 1);
    Buffer<char> room(context, 16 << 20);
    // The first round loads the libraries' kernels, which waits for those that are running.
    for (int round = 0; round < 2; round++) {
        one.launch(count_down, {1, 1024}, numbers, COUNT);
        sort(two, numbers, room);
        sum(three, numbers.slice(0, 100), total);
        EXPECT(round == 0 || !one.query());
        EXPECT(read(one, total)[0] == 5050 && read(one, numbers).back() == COUNT);
    }
}
