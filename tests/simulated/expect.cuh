// What the programs of this folder share. None uses curail, and each also runs on a GPU.
#pragma once

#include <cuda_runtime.h>

#include <cstdio>
#include <cstdlib>
#include <vector>

// A program goes on after a failure, so that one run shows them all, and then ends with status 1.
inline struct Failures {
    int count = 0;
    ~Failures() {
        if (count > 0) _Exit(1);
    }
    void add(const char *file, int line, const char *code, const char *answer) {
        fprintf(stderr, "%s:%d: %s: %s\n", file, line, code, answer);
        if (++count == 20) _Exit(1);
    }
} failures;

#define EXPECT(condition) ((condition) ? void() : failures.add(__FILE__, __LINE__, #condition, "false"))

// Expects a result of the runtime, and clears the thread's last error.
#define GIVES(call, wanted)                                                                        \
    do {                                                                                           \
        cudaError_t answer = (call);                                                               \
        if (answer != (wanted)) failures.add(__FILE__, __LINE__, #call, cudaGetErrorName(answer)); \
        if (answer != cudaSuccess) cudaGetLastError();                                             \
    } while (0)
#define OK(call) GIVES(call, cudaSuccess)

template <class T>
T *to_device(const std::vector<T> &values) {
    T *memory;
    OK(cudaMalloc(&memory, values.size() * sizeof(T)));
    OK(cudaMemcpy(memory, values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice));
    OK(cudaDeviceSynchronize());
    return memory;
}

template <class T>
T *zeros(size_t count) {
    return to_device(std::vector<T>(count));
}

template <class T>
std::vector<T> to_host(const T *memory, size_t count) {
    std::vector<T> values(count);
    OK(cudaGetLastError());
    OK(cudaDeviceSynchronize());
    OK(cudaMemcpy(values.data(), memory, count * sizeof(T), cudaMemcpyDeviceToHost));
    return values;
}

inline std::vector<int> random_numbers(size_t count, int limit) {
    std::vector<int> values(count);
    for (int &value : values) value = rand() % limit;
    return values;
}
