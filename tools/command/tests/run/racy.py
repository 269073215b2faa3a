"""A race between streams. The test looks for the lines by their comments."""

from ctypes import CDLL, byref, c_size_t, c_void_p

driver = CDLL("libcuda.so.1")
context, one, two, frame = (c_void_p() for _ in range(4))


def clear(stream: c_void_p) -> None:
    assert driver.cuMemsetD8Async(frame, 0, c_size_t(64), stream) == 0  # first


assert driver.cuInit(0) == driver.cuDevicePrimaryCtxRetain(byref(context), 0) == 0
assert driver.cuCtxSetCurrent(context) == driver.cuMemAlloc_v2(byref(frame), c_size_t(64)) == 0
assert driver.cuStreamCreate(byref(one), 1) == driver.cuStreamCreate(byref(two), 1) == 0
clear(one)
assert driver.cuMemsetD8Async(frame, 1, c_size_t(64), two) == 0  # second
assert driver.cuCtxSynchronize() == 0
