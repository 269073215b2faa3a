"""Exchanges tensors with PyTorch, CuPy and JAX, through DLPack and with no copy.

Usage: python3 exchange_tensors.py "$(curail prefix)/lib/libcurail.so.1"
"""

from __future__ import annotations

import ctypes
import sys
from ctypes import byref, c_char_p, c_int64, c_size_t, c_uint32, c_uint64, c_void_p, py_object
from typing import Any

# The names of DLPack's capsules, keyed by curail_dlpack_form. A consumer renames a capsule to its
# "used" name when it takes ownership of the tensor.
NAMES = {1: b"dltensor_versioned", 2: b"dltensor"}
USED_NAMES = {1: b"used_dltensor_versioned", 2: b"used_dltensor"}

library, python = ctypes.CDLL(sys.argv[1]), ctypes.pythonapi
library.curail_error_message.restype = c_char_p
python.PyCapsule_GetPointer.restype, python.PyCapsule_New.restype = c_void_p, py_object


class Range(ctypes.Structure):
    _fields_ = (("buffer", c_void_p), ("offset", c_size_t), ("size", c_size_t), ("whole", c_uint64))


class Layout(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("dtype", c_uint32),
        ("dimensions", c_uint32),
        ("shape", c_int64 * 64),
        ("strides", c_int64 * 64),
        ("offset", c_size_t),
        ("has_strides", c_uint32),
        ("read_only", c_uint32),
        ("as_device_memory", c_uint32),
        ("single_stream", c_uint32),
    )


def call(name: str, *arguments: object) -> None:
    if library["curail_" + name](*arguments) != 0:
        raise RuntimeError(library.curail_error_message().decode())


def make(name: str, *arguments: object) -> c_void_p:
    call(name, *arguments, byref(result := c_void_p()))
    return result


context = make("context_primary", 0, None)
importing, working = (make("stream_create", context, None) for _ in range(2))


class Tensor:
    """A curail buffer over another library's tensor. Any library's from_dlpack accepts a Tensor."""

    def __init__(self, theirs: Any) -> None:
        raw = make("stream_get_raw", importing).value
        capsule = py_object(theirs.__dlpack__(stream=raw, max_version=(1, 0)))
        form = 1 if python.PyCapsule_IsValid(capsule, NAMES[1]) else 2
        tensor = c_void_p(python.PyCapsule_GetPointer(capsule, NAMES[form]))
        self.layout = Layout(ctypes.sizeof(Layout))
        self.buffer = make("tensor_import", importing, tensor, form, byref(self.layout))
        self.range = Range(self.buffer, whole=1)
        python.PyCapsule_SetName(capsule, USED_NAMES[form])  # curail owns the tensor now.

    def __dlpack_device__(self) -> tuple[int, int]:
        return 2, 0  # kDLCUDA, and the device's ordinal.

    def __dlpack__(self, stream: int | None = None, max_version: Any = None, **_: Any) -> Any:
        # For None or -1, use CUDA's legacy default stream, whose handle is 1.
        raw = c_void_p(1 if stream is None or stream == -1 else stream)
        consumer, form = make("stream_borrow", context, raw), 1 if max_version else 2
        tensor = make("tensor_export", consumer, self.range, byref(self.layout), form)
        call("stream_destroy", consumer)
        # The capsule has no destructor, so the tensor leaks unless a consumer takes it.
        return python.PyCapsule_New(tensor, NAMES[form], None)

    def close(self) -> None:
        call("buffer_destroy", self.buffer)


def main() -> None:
    import cupy
    import jax
    import torch

    for consume in (torch.from_dlpack, cupy.from_dlpack, jax.dlpack.from_dlpack):
        for arange in (torch.arange(4096, device="cuda").int, lambda: cupy.arange(4096, dtype="i")):
            target, source = Tensor(arange()), Tensor(jax.numpy.arange(4096, dtype="int32") * 2)
            call("copy", working, target.range, source.range)
            # PyTorch and CuPy work on the stream that they pass to __dlpack__, but JAX does not.
            target.layout.single_stream = consume is not jax.dlpack.from_dlpack
            total = consume(target).sum()
            target.close()
            source.close()
            print(consume.__module__, int(total))
            assert int(total) == 4095 * 4096


if __name__ == "__main__":
    main()
