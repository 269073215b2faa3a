// A race between streams and one with the CPU. The test looks for the lines by their comments.
#include <cstddef>

extern "C" {
int cuInit(unsigned);
int cuDevicePrimaryCtxRetain(void **, int);
int cuCtxSetCurrent(void *);
int cuCtxSynchronize();
int cuStreamCreate(void **, unsigned);
int cuMemAlloc_v2(void **, size_t);
int cuMemAllocHost_v2(volatile char **, size_t);
int cuMemsetD8Async(void *, unsigned char, size_t, void *);
int cuMemcpyDtoHAsync_v2(volatile char *, void *, size_t, void *);
}

namespace camera {
inline int clear(void *frame, void *stream) {
    return cuMemsetD8Async(frame, 0, 4096, stream);  // filled
}
}  // namespace camera

int main() {
    void *context, *one, *two, *frame;
    volatile char *host;
    int failed = cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context);
    failed |= cuStreamCreate(&one, 1);  // made
    failed |= cuStreamCreate(&two, 1) || cuMemAllocHost_v2(&host, 4096);
    failed |= cuMemAlloc_v2(&frame, 4096);  // allocated
    for (int round = 0; round < 10; round++) {
        failed |= camera::clear(frame, one);
        failed |= cuMemcpyDtoHAsync_v2(host, frame, 4096, two);  // downloaded
        failed |= host[0] == 1;                                  // read
        failed |= cuCtxSynchronize();
    }
    return failed;
}
