// Inference on two streams, as it was written for a Jetson Nano. Run it with `--as jetson`.
#include "common.cuh"

static void two_stream_inference(bool fixed) {
    cudaStream_t streams[2] = {new_stream(), new_stream()};
    for (int image = 0; image < 4; image++) {
        cudaStream_t stream = streams[image % 2];
        int *in = managed(BYTES, cudaMemAttachHost), *out = managed(BYTES, cudaMemAttachHost);
        int *pixels = static_cast<int *>(calloc(N, sizeof(int)));
        OK(cudaStreamAttachMemAsync(stream, out, 0, cudaMemAttachSingle));
        if (fixed) OK(cudaStreamAttachMemAsync(stream, in, 0, cudaMemAttachSingle));
        OK(cudaMemcpyAsync(in, pixels, BYTES, UP, stream));  // <- jetson
        if (!fixed) free(pixels);
        if (!fixed) cudaStreamAttachMemAsync(stream, in, 4 * BYTES, cudaMemAttachSingle);  // <- failed-call
        consume<<<GRID, BLOCK, 0, stream>>>(in, out);  // <- jetson
        OK(cudaStreamAttachMemAsync(stream, out, 0, cudaMemAttachHost));
        OK(cudaStreamSynchronize(stream));
        EXPECT(out[0] == 1);
        if (fixed) free(pixels);
    }
}

int main(int argc, char **argv) { two_stream_inference(is_fixed(argc, argv)); }
