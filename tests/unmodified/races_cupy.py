"""Racy uses of CuPy. With the argument `fixed`, each is its corrected twin."""

import sys

import cupy
import cupyx

FIXED = sys.argv[1:] == ["fixed"]
N = 1 << 20
one, two = cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream(non_blocking=True)
DOUBLE = 'extern "C" __global__ void twice(float *x) { x[threadIdx.x] *= 2; }'


def numbers() -> cupy.ndarray:
    result = cupy.arange(1, N + 1, dtype=cupy.float32)
    cupy.cuda.Device().synchronize()
    return result


def stream_does_not_wait_for_its_input() -> None:
    x = numbers()
    with one:
        y = cupy.sqrt(x)  # <- stream-race
    if FIXED:
        two.wait_event(one.record())
    with two:
        cupy.negative(y)  # <- stream-race
    cupy.cuda.Device().synchronize()


def raw_kernel_races_with_a_download() -> None:
    x, host = numbers(), cupyx.empty_pinned(N, cupy.float32)
    cupy.RawKernel(DOUBLE, "twice")((1,), (256,), (x,), stream=one)  # <- stream-race
    x.get(stream=one if FIXED else two, out=host)  # <- stream-race
    cupy.cuda.Device().synchronize()


def download_is_read_too_early() -> None:
    x, host = numbers(), cupyx.empty_pinned(N, cupy.float32)
    x.get(stream=one, out=host, blocking=FIXED)  # <- cpu-race
    float(host[0])  # <- cpu-race
    cupy.cuda.Device().synchronize()


def source_is_overwritten_too_early() -> None:
    x, host = numbers(), cupyx.zeros_pinned(N, cupy.float32)
    x.set(host, stream=one)  # <- cpu-race
    if FIXED:
        one.synchronize()
    host[:] = 1  # <- cpu-race
    cupy.cuda.Device().synchronize()


stream_does_not_wait_for_its_input()
raw_kernel_races_with_a_download()
download_is_read_too_early()
source_is_overwritten_too_early()
