// Copies up and down on a stream, and polls an event that was recorded on the default stream.
//
// Its second argument, from 0 to 7, picks one of the eight mixes.
#include "common.cuh"

static void poll_an_event(bool fixed, bool is_managed, bool is_non_blocking, bool polls) {
    const size_t row = 1024, rows = BYTES / row;
    cudaStream_t unused = new_stream();
    cudaStream_t stream = new_stream(is_non_blocking ? cudaStreamNonBlocking : cudaStreamDefault);
    int *in = is_managed ? managed() : pinned(), *out = is_managed ? managed() : pinned(), *x = on_device();
    cudaEvent_t done = new_event();
    memset(in, 1, BYTES);
    OK(cudaMemcpy2DAsync(x, row, in, row, row, rows, UP, stream));
    OK(cudaMemcpy2DAsync(out, row, x, row, row, rows, DOWN, stream));  // <- cpu-race
    OK(cudaEventRecord(done, fixed ? stream : 0));
    if (!polls) OK(cudaStreamSynchronize(stream));
    while (polls && cudaEventQuery(done) == cudaErrorNotReady) {
    }
    printf("%s\n", out[N - 1] == 0x01010101 ? "match" : "mismatch");  // <- cpu-race
    OK(cudaStreamDestroy(unused));
    OK(cudaDeviceSynchronize());
}

int main(int argc, char **argv) {
    EXPECT(argc == 3);
    int mix = atoi(argv[2]);
    poll_an_event(is_fixed(argc, argv), mix & 1, mix & 2, mix & 4);
}
