// The jobs: synthetic ones whose kernels take a set time, and two that call cuBLAS and cuSOLVER.
#include <cublas_v2.h>
#include <cusolverDn.h>

#include <map>
#include <random>

#include "job.cuh"

using curail::Context;

__global__ void step(const float *x, float *y, int n, int ns) {
    for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x) y[i] = x[i] + 1;
    const auto now = [] {
        long long time;
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
        return time;
    };
    for (const long long start = now(); now() - start < ns;) {
    }
}

int Job::add_buffer(const Context &context, const std::vector<float> &values) {
    curail::Stream(context).upload(initial_.emplace_back(context, values.size()), values);
    addresses.push_back(buffers.emplace_back(context, values.size()).raw());
    lengths.push_back(int(values.size()));
    return int(buffers.size()) - 1;
}

void Job::restore(const curail::Stream &stream) const {
    for (size_t i = 0; i < buffers.size(); i++) stream.copy(buffers[i], initial_[i]);
    stream.synchronize();
}

void Job::enqueue(const Task &task, cudaStream_t stream) const {
    if (task.call) return task.call(stream);
    step<<<task.blocks, 256, 0, stream>>>(addresses[task.reads[0]], addresses[task.writes], lengths[task.writes],
                                          task.ns);
}

Frames::Frames(const Context &context) : blocks(8 * int(curail::device_info().multiprocessors)) {
    for (int frame = 0; frame < COUNT; frame++) {
        input_addresses.push_back(inputs.emplace_back(context, LENGTH, CURAIL_MEMORY_PINNED).raw());
        output_addresses.push_back(outputs.emplace_back(context, LENGTH, CURAIL_MEMORY_PINNED).raw());
        for (float &value : inputs.back().map_mut()) value = float(frame);
    }
}

// Eight cameras with four small kernels each, and then one kernel that reads all of their results.
Job cameras(const Context &context, int ns) {
    Job job;
    std::vector<int> results;
    const auto image = [&](float value) { return job.add_buffer(context, std::vector<float>(4096, value)); };
    for (int camera = 0; camera < 8; camera++) {
        int input = image(float(camera));
        for (int stage = 0; stage < 4; stage++) {
            job.tasks.push_back({{input}, image(0), camera, 16, ns, {}});
            input = job.tasks.back().writes;
        }
        results.push_back(input);
    }
    job.tasks.push_back({results, image(0), 7, 16, ns, {}});
    job.rounds = 10;
    return job;
}

Job tiles(const Context &context, int ns) {
    Job job;
    const auto tile = [&](float value) { return job.add_buffer(context, std::vector<float>(1024, value)); };
    const int input = tile(1);
    for (int i = 0; i < 256; i++) job.tasks.push_back({{input}, tile(0), i % 8, 4, ns, {}});
    return job;
}

Job chain(const Context &context, int ns) {
    Job job = tiles(context, ns);
    for (Task &task : job.tasks) task.reads = {task.writes - 1}, task.stream = 0;
    return job;
}

namespace {

constexpr int TILE = 1024;
constexpr float ONE = 1, MINUS_ONE = -1, ZERO = 0;

// Each CUDA stream has handles and a workspace of its own, in every way of running a job.
struct Libraries {
    cublasHandle_t blas;
    cusolverDnHandle_t solver;
    float *workspace;
    int workspace_length, *info;

    explicit Libraries(cudaStream_t stream) {
        REQUIRE_OK(cublasCreate(&blas));
        REQUIRE_OK(cublasSetStream(blas, stream));
        REQUIRE_OK(cusolverDnCreate(&solver));
        REQUIRE_OK(cusolverDnSetStream(solver, stream));
        REQUIRE_OK(cusolverDnSpotrf_bufferSize(solver, CUBLAS_FILL_MODE_LOWER, TILE, nullptr, TILE, &workspace_length));
        REQUIRE_OK(cudaMalloc(&workspace, workspace_length * sizeof(float)));
        REQUIRE_OK(cudaMalloc(&info, sizeof(int)));
    }
};

const Libraries &on(cudaStream_t stream) {
    static std::map<cudaStream_t, Libraries> all;
    return all.try_emplace(stream, stream).first->second;
}

std::vector<float> random_values(size_t count, float largest) {
    static std::minstd_rand random;
    std::uniform_real_distribution<float> spread(-largest, largest);
    std::vector<float> values(count);
    for (float &value : values) value = spread(random);
    return values;
}

constexpr int BRANCHES = 6;

struct Branches {
    const float *results[BRANCHES];
};

__global__ void add_branches(Branches branches, float *sum) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    float total = 0;
    for (const float *result : branches.results) total += result[i];
    sum[i] = fmaxf(total, 0);
}

}  // namespace

// Four blocks, each with six branches of one to three dense layers whose results are added up.
Job network(const Context &context) {
    constexpr int WIDTH = 2048, BATCH = 64;
    Job job;
    const auto activations = [&] { return job.add_buffer(context, random_values(WIDTH * BATCH, 1)); };
    int input = activations();
    for (int block = 0; block < 4; block++) {
        std::vector<int> results;
        Branches branches;
        for (int branch = 0; branch < BRANCHES; branch++) {
            int x = input;
            for (int layer = 0; layer <= branch % 3; layer++) {
                const int weights = job.add_buffer(context, random_values(WIDTH * WIDTH, 0.03f)), y = activations();
                const auto multiply = [a = job.addresses[weights], b = job.addresses[x], c = job.addresses[y]](cudaStream_t s) {
                    REQUIRE_OK(cublasSgemm(on(s).blas, CUBLAS_OP_N, CUBLAS_OP_N, WIDTH, BATCH, WIDTH, &ONE, a, WIDTH, b,
                                           WIDTH, &ZERO, c, WIDTH));
                };
                job.tasks.push_back({{weights, x}, y, branch, 0, 0, multiply});
                x = y;
            }
            results.push_back(x);
            branches.results[branch] = job.addresses[x];
        }
        input = activations();
        const auto add = [branches, sum = job.addresses[input]](cudaStream_t s) {
            add_branches<<<WIDTH * BATCH / 256, 256, 0, s>>>(branches, sum);
        };
        job.tasks.push_back({results, input, BRANCHES - 1, 0, 0, add});
    }
    job.rounds = 4;
    return job;
}

// The right-looking factorisation of a matrix of 8 by 8 tiles. By hand, each row of tiles has a stream.
Job cholesky(const Context &context) {
    constexpr int SIDE = 8;
    constexpr auto LOWER = CUBLAS_FILL_MODE_LOWER;
    Job job;
    int tile[SIDE][SIDE];
    for (int row = 0; row < SIDE; row++) {
        for (int column = 0; column <= row; column++) {
            auto values = random_values(TILE * TILE, 1);
            // A diagonal this large makes the matrix positive definite.
            for (int i = 0; row == column && i < TILE; i++) values[i * TILE + i] = SIDE * TILE;
            tile[row][column] = job.add_buffer(context, values);
        }
    }
    const auto at = [&](int row, int column) { return job.addresses[tile[row][column]]; };
    const auto add = [&](std::vector<int> reads, int row, int column, std::function<void(cudaStream_t)> call) {
        job.tasks.push_back({reads, tile[row][column], row, 0, 0, call});
    };
    for (int k = 0; k < SIDE; k++) {
        add({}, k, k, [a = at(k, k)](cudaStream_t s) {
            const Libraries &it = on(s);
            REQUIRE_OK(cusolverDnSpotrf(it.solver, LOWER, TILE, a, TILE, it.workspace, it.workspace_length, it.info));
        });
        for (int row = k + 1; row < SIDE; row++) {
            add({tile[k][k]}, row, k, [l = at(k, k), b = at(row, k)](cudaStream_t s) {
                REQUIRE_OK(cublasStrsm(on(s).blas, CUBLAS_SIDE_RIGHT, LOWER, CUBLAS_OP_T, CUBLAS_DIAG_NON_UNIT, TILE,
                                       TILE, &ONE, l, TILE, b, TILE));
            });
            for (int column = k + 1; column < row; column++) {
                add({tile[row][k], tile[column][k]}, row, column,
                    [a = at(row, k), b = at(column, k), c = at(row, column)](cudaStream_t s) {
                        REQUIRE_OK(cublasSgemm(on(s).blas, CUBLAS_OP_N, CUBLAS_OP_T, TILE, TILE, TILE, &MINUS_ONE, a,
                                               TILE, b, TILE, &ONE, c, TILE));
                    });
            }
            add({tile[row][k]}, row, row, [a = at(row, k), c = at(row, row)](cudaStream_t s) {
                REQUIRE_OK(cublasSsyrk(on(s).blas, LOWER, CUBLAS_OP_N, TILE, TILE, &MINUS_ONE, a, TILE, &ONE, c, TILE));
            });
        }
    }
    return job;
}
