"""As much of curail.h as the tests beside it need, through ctypes."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint32, c_uint64, c_void_p

FOREVER = c_uint64(2**64 - 1)
READ, WRITE = 1, 2
DEVICE, PINNED, MANAGED = 0, 1, 3
ARG_POINTER, ARG_VALUE = 1, 2
RANGE_WHOLE = 1


class Range(ctypes.Structure):
    _fields_ = (("buffer", c_void_p), ("offset", c_size_t), ("size", c_size_t), ("flags", c_uint64))


class Use(ctypes.Structure):
    _fields_ = (("range", Range), ("access", c_uint32), ("reserved", c_uint32))


class Arg(ctypes.Structure):
    _fields_ = (
        ("kind", c_uint32),
        ("reserved", c_uint32),
        ("memory", Use),
        ("value", c_void_p),
        ("size", c_size_t),
    )


class LaunchConfig(ctypes.Structure):
    _fields_ = (("struct_size", c_size_t), ("grid", c_uint32 * 3), ("block", c_uint32 * 3))


class BufferOptions(ctypes.Structure):
    _fields_ = (("struct_size", c_size_t), ("kind", c_uint32), ("purpose", c_uint32))


class BufferInfo(ctypes.Structure):
    _fields_ = (("struct_size", c_size_t), ("size", c_size_t), ("device_pointer", c_void_p))


class IpcHandle(ctypes.Structure):
    _fields_ = (
        ("bytes", ctypes.c_uint8 * 64),
        ("offset", c_size_t),
        ("size", c_size_t),
        ("reserved", c_uint64),
    )


class Frame(ctypes.Structure):
    _fields_ = (("struct_size", c_size_t), ("buffer", c_void_p), ("size", c_size_t))


def whole(buffer: c_void_p) -> Range:
    return Range(buffer, 0, 0, RANGE_WHOLE)


def writes(buffer: c_void_p) -> Use:
    return Use(whole(buffer), WRITE)


class Curail:
    """Pass sizes as c_size_t and addresses as c_void_p: a bare int is a C int."""

    def __init__(self, path: str) -> None:
        self.library = ctypes.CDLL(path)
        self.library.curail_error_message.restype = c_char_p

    def call(self, name: str, *arguments: object) -> None:
        if self.library["curail_" + name](*arguments) != 0:
            raise RuntimeError(self.library.curail_error_message().decode())

    def get(self, name: str, *arguments: object) -> c_void_p:
        """Calls a function whose output is a handle or an address."""
        result = c_void_p()
        self.call(name, *arguments, byref(result))
        return result

    @contextmanager
    def scope(self, stream: c_void_p, *uses: Use) -> Iterator[None]:
        scope = self.get("scope_begin", stream, (Use * len(uses))(*uses), c_size_t(len(uses)))
        try:
            yield
        finally:
            self.call("scope_end", scope)

    def allocate(self, context: c_void_p, size: int, kind: int = DEVICE) -> c_void_p:
        options = BufferOptions(ctypes.sizeof(BufferOptions), kind)
        return self.get("buffer_create", context, c_size_t(size), byref(options))

    def address(self, buffer: c_void_p) -> int:
        info = BufferInfo(ctypes.sizeof(BufferInfo))
        self.call("buffer_get_info", buffer, byref(info))
        return int(info.device_pointer)

    def launch(
        self, stream: c_void_p, kernel: c_void_p, *values: Use | c_uint32 | c_uint64
    ) -> None:
        """Launches one block of 256 threads."""
        config = LaunchConfig(ctypes.sizeof(LaunchConfig), (1, 1, 1), (256, 1, 1))
        args = [
            Arg(ARG_POINTER, memory=value)
            if isinstance(value, Use)
            else Arg(ARG_VALUE, value=ctypes.addressof(value), size=ctypes.sizeof(value))
            for value in values
        ]
        array = (Arg * len(args))(*args)
        self.call("launch", stream, kernel, byref(config), array, c_size_t(len(args)))

    def upload(self, stream: c_void_p, buffer: c_void_p, numbers: list[int]) -> None:
        source = (c_int * len(numbers))(*numbers)
        self.call("upload", stream, whole(buffer), source, c_size_t(ctypes.sizeof(source)))

    def download(self, stream: c_void_p, buffer: c_void_p, count: int) -> list[int]:
        target = (c_int * count)()
        self.call("download", stream, target, c_size_t(ctypes.sizeof(target)), whole(buffer))
        return list(target)
