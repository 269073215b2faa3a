"""Runs Numba's kernels on several streams, each on its own rows, with one shared total."""
# mypy: allow-untyped-defs, allow-untyped-decorators

import numpy

# Numba's CUDA target may be older than NumPy, and still import these.
for old, new in {"row_stack": "vstack", "trapz": "trapezoid", "in1d": "isin"}.items():
    vars(numpy).setdefault(old, lambda *values, name=new: getattr(numpy, name)(*values))

from numba import cuda  # noqa: E402

STREAMS, SIDE = 4, 256


@cuda.jit
def number_rows(image, first, total):
    row = first + STREAMS * cuda.blockIdx.x
    image[row, cuda.threadIdx.x] = row
    cuda.atomic.add(total, 0, row)


image, total = cuda.device_array((SIDE, SIDE), "i"), cuda.to_device(numpy.zeros(1, "i"))
for first in range(STREAMS):
    number_rows[SIDE // STREAMS, SIDE, cuda.stream()](image, first, total)
cuda.synchronize()
print(image.copy_to_host().sum(), total.copy_to_host())
