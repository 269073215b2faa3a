#include <curail.cuh>
#include <cstdio>
#include <cstdlib>
#include <vector>
#define CK(x) do { cudaError_t e_ = (x); if (e_) { printf("line %d: %s\n", __LINE__, cudaGetErrorName(e_)); exit(1); } } while (0)
using namespace curail;
constexpr int W = 1920, H = 1080, P = 4, S = 4, F = 24;
__constant__ float gain;
__global__ void to_surface(const unsigned char *y, size_t pitch, cudaSurfaceObject_t s) {
    int x = blockIdx.x * 16 + threadIdx.x, r = blockIdx.y * 8 + threadIdx.y;
    surf2Dwrite(y[r * pitch + x] * gain, s, x * 4, r);
}
template <int N> __global__ void patches(cudaTextureObject_t t, float **out, int first) {
    out[blockIdx.x][threadIdx.y * N + threadIdx.x] = tex2D<float>(t, (first + blockIdx.x) * N + threadIdx.x, threadIdx.y);
}
int main() {
    auto context = Context::primary();
    Stream decode(context), st[S];
    for (auto &s : st) s = Stream(context);
    cudaEvent_t ready, done[S];
    CK(cudaEventCreate(&ready));
    for (auto &e : done) CK(cudaEventCreate(&e));
    auto luma = Buffer<unsigned char>::pitched(context, W, H);
    cudaArray_t array; auto format = cudaCreateChannelDesc<float>();
    CK(cudaMallocArray(&array, &format, W, H, cudaArraySurfaceLoadStore));
    cudaResourceDesc res{}; res.resType = cudaResourceTypeArray; res.res.array.array = array;
    cudaTextureDesc td{}; cudaTextureObject_t tex; cudaSurfaceObject_t surf;
    CK(cudaCreateTextureObject(&tex, &res, &td, nullptr));
    CK(cudaCreateSurfaceObject(&surf, &res));
    Buffer<float> block[S][P]; Buffer<float *> table[S];
    for (int s = 0; s < S; s++) {
        std::vector<float *> addresses;
        for (auto &b : block[s]) addresses.push_back((b = Buffer<float>(context, 256)).raw());
        table[s] = Buffer<float *>(context, P);
        st[s].upload(table[s], addresses);
    }
    std::vector<unsigned char> frame(W * H); int bad = 0;
    for (int f = 0; f < F; f++) {
        frame.assign(W * H, f); float g = f + 1;
        for (auto &e : done) CK(cudaStreamWaitEvent(decode.raw(), e));
        CK(cudaMemcpyToSymbolAsync(gain, &g, 4, 0, cudaMemcpyHostToDevice, decode.raw()));
        CK(cudaMemcpy2DAsync(luma.raw(), luma.pitch(), frame.data(), W, W, H, cudaMemcpyHostToDevice, decode.raw()));
        to_surface<<<dim3(W / 16, H / 8), dim3(16, 8), 0, decode.raw()>>>(luma.raw(), luma.pitch(), surf);
        CK(cudaEventRecord(ready, decode.raw()));
        for (int s = 0; s < S; s++) {
            CK(cudaStreamWaitEvent(st[s].raw(), ready));
            patches<16><<<P, dim3(16, 16), 0, st[s].raw()>>>(tex, table[s].raw(), s * P);
            CK(cudaEventRecord(done[s], st[s].raw()));
        }
        for (int s = 0; s < S; s++) {
            float got[256];
            CK(cudaMemcpyAsync(got, block[s][P - 1].raw(), sizeof got, cudaMemcpyDeviceToHost, st[s].raw()));
            CK(cudaStreamSynchronize(st[s].raw()));
            bad += got[255] != f * g;
        }
    }
    printf("wrong patches: %d of %d\n", bad, F * S);
}
