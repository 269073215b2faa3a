"""PyTorch and curail in one process. Usage: pytorch.py libcurail.so testing.ptx"""

from __future__ import annotations

import os
import sys
import unittest
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_bool, c_size_t, c_uint32, c_uint64, c_void_p
from types import SimpleNamespace

import torch
from binding import DEVICE, FOREVER, MANAGED, PINNED, WRITE, Curail, whole, writes

COUNT = 1 << 16
SIZE = 4 * COUNT
# The first round loads PyTorch's kernels, which waits for the device and so hides a missing wait.
ROUNDS = 3

curail = Curail(sys.argv[1])
context = curail.get("context_primary", 0, None)
module = curail.get("module_load_file", context, os.fsencode(sys.argv[2]))
spin, add_scalar = (curail.get("kernel_load", module, name) for name in (b"spin", b"add_scalar"))


def delay(stream: c_void_p) -> None:
    curail.launch(stream, spin, c_uint64(20_000_000))


def add(stream: c_void_p, buffer: c_void_p, value: int) -> None:
    both = writes(buffer)
    curail.launch(stream, add_scalar, both, both, c_uint32(value), c_uint64(COUNT))


def allocate_work_and_poll() -> None:
    """In sizes that no pool has yet, so that the driver is asked."""
    stream = curail.get("stream_create", context, None)
    for kind in (DEVICE, PINNED, MANAGED):
        curail.call("buffer_destroy", curail.allocate(context, 24 << 20, kind))
        buffer = curail.allocate(context, SIZE, kind)
        curail.upload(stream, buffer, list(range(COUNT)))
        delay(stream)
        add(stream, buffer, 5)
        event, done = curail.get("event_record", stream), c_bool()
        while not done:
            curail.call("event_query", event, byref(done))
        if curail.download(stream, buffer, COUNT) != list(range(5, COUNT + 5)):
            raise AssertionError(f"wrong numbers in memory of kind {kind}")
        curail.call("event_destroy", event)
        curail.call("buffer_destroy", buffer)
    curail.call("stream_synchronize", stream, FOREVER, 0)
    curail.call("stream_destroy", stream)


class Sharing(unittest.TestCase):
    def setUp(self) -> None:
        self.other = curail.get("stream_create", context, None)
        self.addCleanup(curail.call, "stream_destroy", self.other)

    def expect(self, actual: list[int], expected: list[int]) -> None:
        self.assertTrue(actual == expected, f"{actual[:4]}... is not {expected[:4]}...")

    def test_curail_borrows_a_tensor_and_a_stream(self) -> None:
        side = torch.cuda.Stream()
        tensor = torch.arange(COUNT, dtype=torch.int32, device="cuda")
        side.wait_stream(torch.cuda.current_stream())

        stream = curail.get("stream_borrow", context, c_void_p(side.cuda_stream))
        address, size = c_void_p(tensor.data_ptr()), c_size_t(tensor.nbytes)
        buffer = curail.get("buffer_borrow", context, address, size, None, None)

        expected = list(range(COUNT))
        for _ in range(ROUNDS):
            delay(stream)
            with curail.scope(stream, writes(buffer)), torch.cuda.stream(side):
                tensor.mul_(3)
            add(self.other, buffer, 7)
            expected = [3 * number + 7 for number in expected]
        self.expect(curail.download(stream, buffer, COUNT), expected)

        curail.call("range_synchronize", whole(buffer), WRITE, FOREVER, 0)
        curail.call("buffer_destroy", buffer)
        curail.call("stream_destroy", stream)
        self.expect(tensor.tolist(), expected)

    def test_pytorch_wraps_a_buffer_and_a_stream(self) -> None:
        stream, buffer = curail.get("stream_create", context, None), curail.allocate(context, SIZE)

        side = torch.cuda.ExternalStream(curail.get("stream_get_raw", stream).value)
        data = (curail.address(buffer), False)
        layout = {"version": 2, "typestr": "<i4", "shape": (COUNT,), "data": data}
        tensor = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=layout), device="cuda")

        self.assertEqual(tensor.data_ptr(), curail.address(buffer))
        expected = list(range(COUNT))
        curail.upload(self.other, buffer, expected)
        for _ in range(ROUNDS):
            delay(self.other)
            add(self.other, buffer, 7)
            with curail.scope(stream, writes(buffer)), torch.cuda.stream(side):
                tensor.mul_(3)
            expected = [3 * (number + 7) for number in expected]
        self.expect(curail.download(self.other, buffer, COUNT), expected)

        del tensor
        curail.call("buffer_destroy", buffer)
        curail.call("stream_destroy", stream)

    def capture_around(self, work: Callable[[], None]) -> None:
        tensor = torch.zeros(4, dtype=torch.int32, device="cuda").add_(1).mul_(2)
        graph = torch.cuda.CUDAGraph()
        with ThreadPoolExecutor(1) as thread, torch.cuda.graph(graph, capture_error_mode="global"):
            tensor.add_(1)
            thread.submit(work).result()
            tensor.mul_(2)
        self.expect(tensor.tolist(), [2] * 4)
        graph.replay()
        graph.replay()
        self.expect(tensor.tolist(), [14] * 4)

    def test_the_capture_survives_allocation_and_polling(self) -> None:
        self.capture_around(allocate_work_and_poll)

    def test_the_capture_survives_frees(self) -> None:
        allocate_work_and_poll()
        self.capture_around(lambda: curail.call("context_trim", context))


if __name__ == "__main__":
    print("PyTorch", torch.__version__, flush=True)
    unittest.main(argv=sys.argv[:1], verbosity=2)
