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
    auto stream = Stream::out_of_order(context);
    auto luma = Buffer<unsigned char>::pitched(context, W, H);
    auto array = Buffer<float>::array(context, {W, H}), gains = variable(context, gain);
    Texture tex(array); Surface surf(array);
    Buffer<float> block[S][P]; std::vector<PointerTable<float>> table;
    for (int s = 0; s < S; s++) {
        for (auto &b : block[s]) b = Buffer<float>(context, 256);
        table.emplace_back(stream, block[s]);
    }
    std::vector<unsigned char> frame(W * H);
    std::vector<PendingDownload<std::vector<float>>> results;
    for (int f = 0; f < F; f++) {
        frame.assign(W * H, f); float g = f + 1;
        stream.fill(gains, g);
        stream.upload_2d(luma, frame, {W, H});
        stream.launch(to_surface, {dim3(W / 16, H / 8), dim3(16, 8)}, luma, luma.pitch(), surf, reads(gains));
        for (int s = 0; s < S; s++) {
            stream.launch(patches<16>, {P, dim3(16, 16)}, tex, table[s], s * P);
            results.push_back(stream.download_later(std::vector<float>(256), block[s][P - 1]));
        }
    }
    int bad = 0;
    for (int f = 0; f < F; f++)
        for (int s = 0; s < S; s++) bad += results[f * S + s].wait()[255] != f * (f + 1);
    printf("wrong patches: %d of %d\n", bad, F * S);
}
