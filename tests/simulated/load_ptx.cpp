// Loads the kernel `histogram` from the file that its argument names, and checks its results.
#include <cuda.h>

#include <cmath>
#include <numeric>

#include "expect.cuh"

int main(int argc, char **argv) {
    std::vector<int> values = random_numbers(5000, 100000), expected(10);
    double roots = 0;
    for (int value : values) expected[value % 10] += 1, roots += std::sqrt(value);
    int *numbers = to_device(values), count = values.size(), *digits = zeros<int>(10);
    float *sums = zeros<float>(12);
    void *arguments[] = {&numbers, &count, &digits, &sums};
    CUmodule module;
    CUfunction kernel;
    EXPECT(argc == 2 && !cuModuleLoad(&module, argv[1]) && !cuModuleGetFunction(&kernel, module, "histogram"));
    EXPECT(!cuLaunchKernel(kernel, 3, 1, 1, 128, 1, 1, 0, nullptr, arguments, nullptr));
    std::vector<float> found = to_host(sums, 12);
    EXPECT(to_host(digits, 10) == expected && std::fabs(std::accumulate(found.begin(), found.end(), 0.0) - roots) < roots * 1e-6);
}
