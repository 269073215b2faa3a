"""curail's buffers in another process's CuPy and PyTorch. Usage: sharing.py libcurail.so"""

from __future__ import annotations

import ctypes
import multiprocessing
import os
import sys
import tempfile
from ctypes import byref, c_size_t, c_uint64, c_void_p
from multiprocessing.connection import Connection
from types import SimpleNamespace

from binding import FOREVER, READ, Curail, Frame, IpcHandle, Use, whole

COUNT = 1000
SIZE = 4 * COUNT
NUMBERS = list(range(COUNT))
PATIENCE_S = 60

curail = Curail(sys.argv[1])


def read_and_lend_with_cupy(pipe: Connection) -> None:
    import cupy

    handle, offset, size = pipe.recv()
    start = cupy.cuda.runtime.ipcOpenMemHandle(handle)
    memory = cupy.cuda.UnownedMemory(start + offset, size, owner=None)
    theirs = cupy.ndarray(COUNT, "int32", cupy.cuda.MemoryPointer(memory, 0))

    cupy.cuda.set_allocator(None)  # So that the array starts its allocation.
    doubled = 2 * theirs
    cupy.cuda.runtime.deviceSynchronize()
    cupy.cuda.runtime.ipcCloseMemHandle(start)
    pipe.send(cupy.cuda.runtime.ipcGetMemHandle(doubled.data.ptr))
    pipe.recv()


def read_frames_with_pytorch(pipe: Connection) -> None:
    import torch

    context = curail.get("context_primary", 0, None)
    side = torch.cuda.Stream()
    stream = curail.get("stream_borrow", context, c_void_p(side.cuda_stream))
    subscriber = curail.get("subscriber_connect", context, pipe.recv(), 0, FOREVER)
    frame, sums = Frame(ctypes.sizeof(Frame)), []
    while curail.library.curail_subscriber_receive(subscriber, FOREVER, byref(frame)) == 0:
        buffer = c_void_p(frame.buffer)
        data = (curail.address(buffer), False)
        layout = {"version": 2, "typestr": "<i4", "shape": (frame.size // 4,), "data": data}
        with curail.scope(stream, Use(whole(buffer), READ)), torch.cuda.stream(side):
            tensor = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=layout))
            sums.append(tensor.sum())
        curail.call("buffer_destroy", buffer)
    side.synchronize()
    pipe.send([int(each) for each in sums])


def answer(pipe: Connection) -> bytes | list[int]:
    if not pipe.poll(PATIENCE_S):
        raise SystemExit("the other process has not answered")
    answered: bytes | list[int] = pipe.recv()
    return answered


def main() -> None:
    processes, pipes = multiprocessing.get_context("spawn"), []
    for reader in (read_and_lend_with_cupy, read_frames_with_pytorch):
        near, far = processes.Pipe()
        processes.Process(target=reader, args=(far,), daemon=True).start()
        far.close()
        pipes.append(near)
    to_cupy, to_pytorch = pipes
    context = curail.get("context_primary", 0, None)
    stream = curail.get("stream_create", context, None)

    _neighbour, buffer = (curail.allocate(context, SIZE) for _ in range(2))
    curail.upload(stream, buffer, NUMBERS)
    curail.call("stream_synchronize", stream, FOREVER, 0)
    handle = IpcHandle()
    curail.call("buffer_export_ipc", whole(buffer), byref(handle))
    to_cupy.send((bytes(handle.bytes), handle.offset, handle.size))
    handle = IpcHandle(tuple(answer(to_cupy)), 0, SIZE)
    doubled = curail.get("buffer_import_ipc", context, byref(handle))
    if curail.download(stream, doubled, COUNT) != [2 * number for number in NUMBERS]:
        raise SystemExit("CuPy's result is wrong")
    curail.call("buffer_destroy", doubled)
    curail.call("context_trim", context)
    to_cupy.send(None)

    with tempfile.TemporaryDirectory() as folder:
        path, patience = os.fsencode(f"{folder}/channel"), c_uint64(PATIENCE_S * 10**9)
        publisher = curail.get("publisher_create", context, path, c_size_t(SIZE), None)
        to_pytorch.send(path)
        curail.call("publisher_wait_for_subscribers", publisher, c_size_t(1), patience)
        for value in range(20):
            slot = curail.get("publisher_acquire", publisher, patience)
            curail.upload(stream, slot, [value] * COUNT)
            nothing = (c_uint64(0), None, c_size_t(0))
            curail.call("publisher_publish", publisher, slot, c_size_t(SIZE), *nothing)
        curail.call("publisher_close", publisher, patience)
    if answer(to_pytorch) != [value * COUNT for value in range(20)]:
        raise SystemExit("PyTorch's sums are wrong")


if __name__ == "__main__":
    main()
