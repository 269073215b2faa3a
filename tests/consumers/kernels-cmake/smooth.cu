// An ordinary CUDA program, which knows nothing of curail. It smooths a line of numbers on one stream,
// and downloads the result on another.
#include <cstdio>

constexpr int COUNT = 1000;

__global__ void smooth(const int *in, int *out) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < COUNT) out[i] = (in[max(i - 1, 0)] + in[i] + in[min(i + 1, COUNT - 1)]) / 3;
}

int main() {
    int *numbers, *in, *out;
    cudaStream_t work, copies;
    cudaEvent_t smoothed;
    cudaMallocHost(&numbers, COUNT * sizeof(int));
    cudaMalloc(&in, COUNT * sizeof(int));
    cudaMalloc(&out, COUNT * sizeof(int));
    cudaStreamCreate(&work);
    cudaStreamCreate(&copies);
    cudaEventCreate(&smoothed);
    for (int i = 0; i < COUNT; i++) numbers[i] = 3 * i;

    cudaMemcpyAsync(in, numbers, COUNT * sizeof(int), cudaMemcpyHostToDevice, work);
    smooth<<<4, 256, 0, work>>>(in, out);
    cudaEventRecord(smoothed, work);
    cudaStreamWaitEvent(copies, smoothed);
    cudaMemcpyAsync(numbers, out, COUNT * sizeof(int), cudaMemcpyDeviceToHost, copies);
    if (cudaDeviceSynchronize() != cudaSuccess) return 1;

    bool is_right = numbers[0] == 1 && numbers[500] == 1500 && numbers[999] == 2996;
    puts(is_right ? "right" : "wrong numbers");
    return !is_right;
}
