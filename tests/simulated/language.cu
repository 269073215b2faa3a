// The features of CUDA C++, each checked against the CPU.
#include <cooperative_groups.h>
#include <cooperative_groups/memcpy_async.h>
#include <cooperative_groups/reduce.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_pipeline.h>

#include <algorithm>
#include <cmath>
#include <cuda/atomic>
#include <cuda/barrier>
#include <numeric>

#include "expect.cuh"

namespace cg = cooperative_groups;
using std::vector;

__host__ __device__ __noinline__ int fibonacci(int n) { return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2); }

struct Shape {
    __device__ virtual int area() const = 0;
    __device__ virtual ~Shape() {}
};
struct Square : Shape {
    int side;
    __device__ Square(int side) : side(side) {}
    __device__ int area() const override { return side * side; }
};
struct Line : Shape {
    __device__ int area() const override { return -1; }
};

struct Triple {
    char tag;
    double weight;
    short parts[3];
};
__device__ __noinline__ Triple turned(Triple t) { return {char(t.tag + 1), -t.weight, {t.parts[2], t.parts[0], t.parts[1]}}; }
__device__ int twice(int n) { return 2 * n; }
__device__ int negated(int n) { return -n; }
__device__ int (*operations[])(int) = {twice, negated, fibonacci};

__global__ void make_shapes(Shape **shapes) {
    int i = threadIdx.x;
    shapes[i] = i % 3 ? static_cast<Shape *>(new Square(i)) : new Line;
}

__global__ void call_functions(Shape **shapes, Triple triple, int *out) {
    int i = threadIdx.x;
    Triple other = turned(triple);
    out[i] = operations[i % 3](i % 11) + shapes[i]->area() + other.tag + int(other.weight) + other.parts[i % 3];
    delete shapes[i];
}

static void calls() {
    Shape **shapes = zeros<Shape *>(70);
    int *out = zeros<int>(70);
    make_shapes<<<1, 70>>>(shapes);
    call_functions<<<1, 70>>>(shapes, {4, 100.0, {10, 20, 30}}, out);
    vector<int> found = to_host(out, 70);
    for (int i = 0; i < 70; i++) {
        int results[] = {2 * (i % 11) - 1 + 30, -(i % 11) + i * i + 10, fibonacci(i % 11) + i * i + 20};
        EXPECT(found[i] == results[i % 3] + 5 - 100);
    }
}

__constant__ float weights[3] = {0.25f, 0.5f, -2.0f};
__device__ int table[4] = {1, -2, 3};
__device__ int *into_table = &table[2];
__device__ const char *greeting = "hello";
__managed__ int total = 40;

__global__ void use_variables() {
    if (threadIdx.x == 0) table[3] = *into_table + greeting[1] + int(weights[2]);
    atomicAdd(&total, 1);
}

static void variables() {
    total += 2;
    use_variables<<<2, 3>>>();
    OK(cudaDeviceSynchronize());
    int last = 0;
    OK(cudaMemcpyFromSymbol(&last, table, sizeof last, 3 * sizeof last));
    EXPECT(last == 3 + 'e' - 2 && total == 48);
}

constexpr int FUNCTIONS = 14;

template <class T>
__host__ __device__ T evaluate(int which, T x) {
    switch (which) {
    case 0: return sin(x * 1000);
    case 1: return cos(x);
    case 2: return tan(x);
    case 3: return exp(x);
    case 4: return log(fabs(x));
    case 5: return pow(fabs(x), T(2.5));
    case 6: return atan2(x, T(0.3));
    case 7: return erf(x);
    case 8: return tanh(x);
    case 9: return cbrt(x);
    case 10: return fmod(x, T(0.7));
    case 11: return sin(x * T(1e20));
    case 12: return tgamma(fabs(x));
    default: return round(fabs(x)) + hypot(x, T(2));
    }
}

template <class T>
__global__ void evaluate_all(const T *in, T *out) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    out[i] = evaluate(i % FUNCTIONS, in[i]);
}

template <class T>
static void mathematics(T error) {
    vector<T> values;
    for (int value : random_numbers(512, 20000)) values.push_back(T(value - 10000 + 0.5) / 1024);
    T *out = zeros<T>(512);
    evaluate_all<<<4, 128>>>(to_device(values), out);
    vector<T> found = to_host(out, 512);
    for (int i = 0; i < 512; i++) {
        T expected = evaluate(i % FUNCTIONS, values[i]);
        EXPECT(std::fabs(found[i] - expected) <= error * std::fabs(expected));
    }
}

__global__ void use_narrow_types(float *out, unsigned long long *wide) {
    int i = threadIdx.x;
    __half2 pair = __hfma2(__floats2half2_rn(i, -i), __float2half2_rn(0.5f), __float2half2_rn(3));
    __nv_bfloat16 brain = __hmul(__float2bfloat16(i), __float2bfloat16(4));
    out[i] = __low2float(pair) * __high2float(pair) + __bfloat162float(brain) + __half2float(hsqrt(__int2half_rn(i * i))) +
             __vsadu4(0x01020304 * (i % 8), 0x10101010);
    wide[i] = (unsigned __int128)(~0ull - i) * (0x123456789abcdefull + i) / (1000 + i) >> 40;
}

static void narrow_and_wide_types() {
    float *out = zeros<float>(32);
    auto *wide = zeros<unsigned long long>(32);
    use_narrow_types<<<1, 32>>>(out, wide);
    vector<float> found = to_host(out, 32);
    auto products = to_host(wide, 32);
    for (int i = 0; i < 32; i++) {
        int differences = 0;
        for (int byte = 1; byte <= 4; byte++) differences += abs(byte * (i % 8) - 16);
        EXPECT(found[i] == 9 - i * i / 4.0f + 5 * i + differences);
        EXPECT(products[i] == (unsigned long long)((unsigned __int128)(~0ull - i) * (0x123456789abcdefull + i) / (1000 + i) >> 40));
    }
}

__global__ void multiply(const int *a, const int *b, int *c, int n) {
    __shared__ int left[8][8];
    extern __shared__ int right[];
    int x = threadIdx.x, y = threadIdx.y, row = blockIdx.y * 8 + y, column = blockIdx.x * 8 + x, sum = 0;
    for (int k = 0; k < n; k += 8) {
        left[y][x] = a[row * n + k + x];
        __pipeline_memcpy_async(&right[y * 8 + x], &b[(k + y) * n + column], sizeof(int));
        __pipeline_commit();
        __pipeline_wait_prior(0);
        __syncthreads();
        for (int i = 0; i < 8; i++) sum += left[y][i] * right[i * 8 + x];
        __syncthreads();
    }
    c[row * n + column] = sum;
}

static void tiles_in_shared_memory() {
    const int n = 40;
    vector<int> a = random_numbers(n * n, 100), b = random_numbers(n * n, 100), expected(n * n);
    for (int i = 0; i < n * n * n; i++) expected[i / n] += a[i / n / n * n + i % n] * b[i % n * n + i / n % n];
    int *c = zeros<int>(n * n);
    multiply<<<dim3(n / 8, n / 8), dim3(8, 8), 64 * sizeof(int)>>>(to_device(a), to_device(b), c, n);
    EXPECT(to_host(c, n * n) == expected);
}

// In each round, every block adds up what its neighbour wrote in the last.
__global__ void pass_sums_around(int *values, int rounds) {
    __shared__ alignas(16) int copy[64];
    cg::grid_group grid = cg::this_grid();
    cg::thread_block block = cg::this_thread_block();
    for (int round = 0; round < rounds; round++) {
        cg::memcpy_async(block, copy, values + (blockIdx.x + 1) % gridDim.x * 64, sizeof copy);
        cg::wait(block);
        int sum = cg::reduce(cg::tiled_partition<8>(block), copy[threadIdx.x], cg::plus<int>());
        grid.sync();
        values[grid.thread_rank()] = sum % 1000 + threadIdx.x;
        grid.sync();
    }
}

static void cooperative_launch() {
    int supported = 0, rounds = 3;
    OK(cudaDeviceGetAttribute(&supported, cudaDevAttrCooperativeLaunch, 0));
    vector<int> expected = random_numbers(6 * 64, 1000);
    int *values = to_device(expected);
    void *arguments[] = {&values, &rounds};
    GIVES(cudaLaunchCooperativeKernel((void *)pass_sums_around, 6, 64, arguments), supported ? cudaSuccess : cudaErrorNotSupported);
    for (int round = 0; round < rounds * supported; round++) {
        vector<int> last = expected;
        for (int i = 0; i < 6 * 64; i++) {
            auto tile = last.begin() + (i + 64) % (6 * 64) / 8 * 8;
            expected[i] = std::accumulate(tile, tile + 8, 0) % 1000 + i % 64;
        }
    }
    EXPECT(to_host(values, 6 * 64) == expected);
}

// Threads of one warp, and blocks in the reverse of their order, wait for each other.
__global__ void wait_for_each_other(int *words) {
    using Word = cuda::atomic_ref<int, cuda::thread_scope_device>;
    const long long limit = clock64() + 20'000'000'000;
    while (atomicCAS(&words[0], 0, 1) != 0 && clock64() < limit) __nanosleep(20);
    __threadfence();
    Word(words[1]).store(Word(words[1]).load() + 1);
    __threadfence();
    atomicExch(&words[0], 0);

#pragma nv_diag_suppress static_var_with_dynamic_init
    __shared__ cuda::barrier<cuda::thread_scope_block> barrier;
    if (threadIdx.x == 0) init(&barrier, blockDim.x);
    __syncthreads();
    while (threadIdx.x == 5 && Word(words[2]).load(cuda::memory_order_acquire) != int(gridDim.x - 1 - blockIdx.x) &&
           clock64() < limit) {
    }
    barrier.arrive_and_wait();
    if (threadIdx.x == 0) Word(words[2]).fetch_add(1);
    if (threadIdx.x % 3 == 0) {
        cg::coalesced_group active = cg::coalesced_threads();
        if (active.thread_rank() == 0) atomicAdd(&words[3], active.size());
    }
}

static void locks_and_flags() {
    int *words = zeros<int>(4);
    wait_for_each_other<<<4, 48>>>(words);
    EXPECT(to_host(words, 4) == (vector<int>{0, 4 * 48, 4, 4 * 16}));
}

__global__ void print(long long large) {
    printf("%d %5u|%-4x|%c %s %.2f %e %lld %hd %% %+06.1f\n", -7, 42u, 255, 'z', "text", 1.005f, 1e10, large, short(-3), 2.25);
}

int main() {
    calls();
    variables();
    mathematics(2e-6f);
    mathematics(4e-15);
    narrow_and_wide_types();
    tiles_in_shared_memory();
    cooperative_launch();
    locks_and_flags();
    print<<<1, 1>>>(1ll << 40);
    printf("launched\n");
    OK(cudaDeviceSynchronize());
    printf("finished\n");
}
