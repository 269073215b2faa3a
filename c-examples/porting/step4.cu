#include <curail.cuh>
#include <cstdio>
#include <vector>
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
    auto luma = Buffer<unsigned char>::pitched(context, W, H);
    auto array = Buffer<float>::array(context, {W, H}), gains = variable(context, gain);
    Texture tex(array); Surface surf(array);
    Buffer<float> block[S][P]; std::vector<PointerTable<float>> table;
    for (int s = 0; s < S; s++) {
        for (auto &b : block[s]) b = Buffer<float>(context, 256);
        table.emplace_back(st[s], block[s]);
    }
    std::vector<unsigned char> frame(W * H); int bad = 0;
    for (int f = 0; f < F; f++) {
        frame.assign(W * H, f); float g = f + 1;
        decode.fill(gains, g);
        decode.upload_2d(luma, frame, {W, H});
        decode.launch(to_surface, {dim3(W / 16, H / 8), dim3(16, 8)}, luma, luma.pitch(), surf, reads(gains));
        for (int s = 0; s < S; s++) st[s].launch(patches<16>, {P, dim3(16, 16)}, tex, table[s], s * P);
        for (int s = 0; s < S; s++) {
            float got[256];
            st[s].download(got, block[s][P - 1]);
            bad += got[255] != f * g;
        }
    }
    printf("wrong patches: %d of %d\n", bad, F * S);
}
