// Thrust's and CUB's sorts, scans and reductions, each checked against the standard library's.
#include <thrust/copy.h>
#include <thrust/device_vector.h>
#include <thrust/reduce.h>
#include <thrust/scan.h>
#include <thrust/sort.h>
#include <thrust/transform.h>

#include <algorithm>
#include <cub/cub.cuh>
#include <numeric>

#include "expect.cuh"

using std::vector;

struct IsOdd {
    __host__ __device__ bool operator()(int n) const { return n % 2; }
};
struct ByLastDigit {
    __host__ __device__ bool operator()(int a, int b) const { return a % 10 < b % 10; }
};

template <class T>
static vector<T> contents(const thrust::device_vector<T> &values) {
    return to_host(thrust::raw_pointer_cast(values.data()), values.size());
}

static void with_thrust(const vector<int> &values) {
    vector<int> expected = values;
    thrust::device_vector<int> x(values), y(values.size());
    EXPECT(thrust::reduce(x.begin(), x.end()) == std::accumulate(values.begin(), values.end(), 0));

    thrust::inclusive_scan(x.begin(), x.end(), y.begin());
    std::partial_sum(values.begin(), values.end(), expected.begin());
    EXPECT(contents(y) == expected);

    thrust::transform(x.begin(), x.end(), y.begin(), y.begin(), cuda::std::minus<int>());
    std::transform(values.begin(), values.end(), expected.begin(), expected.begin(), std::minus<int>());
    EXPECT(contents(y) == expected);

    y.erase(thrust::copy_if(x.begin(), x.end(), y.begin(), IsOdd()), y.end());
    expected.erase(std::copy_if(values.begin(), values.end(), expected.begin(), IsOdd()), expected.end());
    EXPECT(contents(y) == expected);

    expected = values;
    thrust::stable_sort(x.begin(), x.end(), ByLastDigit());
    std::stable_sort(expected.begin(), expected.end(), ByLastDigit());
    EXPECT(contents(x) == expected);

    thrust::sort(x.begin(), x.end());
    std::sort(expected.begin(), expected.end());
    EXPECT(contents(x) == expected);
}

// Calls one of CUB's algorithms twice: to learn the size of its scratch memory, and to run it.
template <class Algorithm>
static void with_scratch(Algorithm algorithm) {
    size_t size = 0;
    OK(algorithm(nullptr, size));
    OK(algorithm(zeros<char>(size + 1), size));
}

static void with_cub(const vector<int> &values) {
    int n = values.size();
    vector<double> keys(n), sums(n);
    vector<int> order(n);
    for (int i = 0; i < n; i++) keys[i] = values[i] - 500.5, order[i] = i;
    double *in = to_device(keys), *out = zeros<double>(n);
    int *indices = to_device(order), *sorted = zeros<int>(n);

    with_scratch([&](void *scratch, size_t &size) { return cub::DeviceReduce::Max(scratch, size, in, out, n); });
    EXPECT(to_host(out, 1)[0] == *std::max_element(keys.begin(), keys.end()));

    with_scratch([&](void *scratch, size_t &size) { return cub::DeviceScan::ExclusiveSum(scratch, size, in, out, n); });
    std::exclusive_scan(keys.begin(), keys.end(), sums.begin(), 0.0);
    EXPECT(to_host(out, n) == sums);

    with_scratch([&](void *scratch, size_t &size) {
        return cub::DeviceRadixSort::SortPairs(scratch, size, in, out, indices, sorted, n);
    });
    std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return keys[a] < keys[b]; });
    EXPECT(to_host(sorted, n) == order);
}

int main() {
    for (size_t count : {1, 1000, 70001}) {
        vector<int> values = random_numbers(count, 1000);
        with_thrust(values);
        with_cub(values);
    }
}
