"""DLPack against PyTorch and CuPy. Usage: tensors.py libcurail.so"""

from __future__ import annotations

import sys
import time
import unittest
from collections.abc import Callable
from ctypes import byref, c_size_t, c_uint32
from functools import partial
from pathlib import Path

import cupy
import torch

sys.path.append(str(Path(__file__).parents[2] / "c-examples"))
from exchange_tensors import Layout, Range, Tensor, call, context, make, working

COUNT = 1 << 16
CYCLES = 100_000_000
# The first round loads PyTorch's kernels, which waits for the device and so hides a missing wait.
ROUNDS = 3


def fill(tensor: Tensor, value: int) -> None:
    call("fill", working, tensor.range, byref(c_uint32(value)), c_size_t(4))


def new(value: int) -> Tensor:
    """A tensor over memory from curail's pool."""
    tensor = object.__new__(Tensor)
    tensor.buffer = make("buffer_create", context, c_size_t(4 * COUNT), None)
    tensor.range = Range(tensor.buffer, whole=1)
    tensor.layout = Layout(c_size_t(len(bytes(Layout()))), 32 << 8, 1, (COUNT,))
    fill(tensor, value)
    return tensor


def eventually(holds: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + 10
    while not holds() and time.monotonic() < deadline:
        time.sleep(0.01)
    return holds()


def holds_at_most(size: int) -> bool:
    return bool(torch.cuda.memory_allocated() <= size)


class Tensors(unittest.TestCase):
    def test_work_that_outlives_its_tensor_keeps_its_data(self) -> None:
        side = torch.cuda.Stream()
        for value in range(ROUNDS):
            ours = new(value)
            theirs = torch.from_dlpack(ours)
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                torch.cuda._sleep(CYCLES)
                total = theirs.sum()
            del theirs
            ours.close()
            others = [new(-1) for _ in range(4)]
            side.synchronize()
            self.assertEqual(total.item(), value * COUNT)
            for other in others:
                other.close()

    def test_with_a_single_stream_an_overwrite_waits_on_the_gpu(self) -> None:
        ours = new(0)
        ours.layout.single_stream = 1
        for value in range(ROUNDS):
            theirs = torch.from_dlpack(ours)
            torch.cuda._sleep(CYCLES)
            total = theirs.sum()
            del theirs
            fill(ours, value + 1)
            self.assertTrue(value == 0 or not torch.cuda.current_stream().query())
            self.assertEqual(total.item(), value * COUNT)
        ours.close()

    def test_a_tensor_can_be_deleted_and_overwritten_during_a_capture(self) -> None:
        for single_stream in (0, 1):
            ours, graph = new(3), torch.cuda.CUDAGraph()
            ours.layout.single_stream = single_stream
            exported = torch.from_dlpack(ours)
            total = exported.sum()
            with torch.cuda.graph(graph):
                total += 1
                del exported
                fill(ours, 4)
                ours.close()
            graph.replay()
            self.assertEqual(total.item(), 3 * COUNT + 1)

    def test_curail_waits_for_the_producer_and_then_gives_its_memory_back(self) -> None:
        for value in range(ROUNDS):
            target, before = new(-1), torch.cuda.memory_allocated()
            torch.cuda._sleep(CYCLES)
            source = Tensor(torch.full((COUNT,), value, dtype=torch.int32, device="cuda"))
            call("copy", working, target.range, source.range)
            source.close()
            with cupy.cuda.Stream(non_blocking=True):
                self.assertEqual(int(cupy.from_dlpack(target).sum()), value * COUNT)
            self.assertTrue(eventually(partial(holds_at_most, before)))
            target.close()

    def test_views_keep_their_offsets_and_strides(self) -> None:
        whole = cupy.arange(600, dtype="f").reshape(20, 30)
        for view in (whole.T, whole[3:9, 5::4], whole[::-1, ::-2], whole[4, 7], whole[:0]):
            ours = Tensor(view)
            self.assertEqual(cupy.from_dlpack(ours).tolist(), view.tolist())
            ours.close()

    def test_pinned_and_managed_tensors_are_written_in_place(self) -> None:
        with cupy.cuda.using_allocator(cupy.cuda.malloc_managed):
            managed = cupy.zeros(16, dtype="i")
        ours = Tensor(managed)
        fill(ours, 7)
        ours.layout.as_device_memory = 1
        self.assertEqual(torch.from_dlpack(ours).tolist(), [7] * 16)
        self.assertEqual(managed.tolist(), [7] * 16)

        class OnHost:
            """PyTorch takes no stream for a tensor on the host."""

            def __dlpack__(self, **_: object) -> object:
                return pinned.__dlpack__()

        pinned = torch.zeros(16, dtype=torch.int32).pin_memory()
        ours = Tensor(OnHost())
        fill(ours, 8)
        ours.layout.as_device_memory = 1
        self.assertEqual(cupy.from_dlpack(ours).tolist(), [8] * 16)
        self.assertEqual(pinned.tolist(), [8] * 16)


if __name__ == "__main__":
    unittest.main(argv=sys.argv[:1])
