"""Prints the median seconds in which each of three loaders puts a safetensors file on the GPU.

Usage: file_loaders.py FILE. Every loader ends with tensors of its own, which are checked.
"""

import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch  # type: ignore[import-not-found, unused-ignore]
from fastsafetensors import fastsafe_open  # type: ignore[import-not-found, unused-ignore]
from instanttensor import safe_open  # type: ignore[import-not-found, unused-ignore]
from runai_model_streamer import (  # type: ignore[import-not-found, unused-ignore]
    SafetensorsStreamer,
)
from safetensors.torch import load_file  # type: ignore[import-not-found, unused-ignore]

RUNS = 5
Tensors = dict[str, Any]


def by_instanttensor(path: str) -> Tensors:
    with safe_open(path, framework="pt", device=0) as file:
        return dict(file.tensors())


def by_fastsafetensors(path: str) -> Tensors:
    with fastsafe_open(path, device="cuda:0", nogds=True) as file:
        return {name: file.get_tensor(name) for name in list(file.keys())}


def by_runai(path: str) -> Tensors:
    with SafetensorsStreamer() as streamer:
        streamer.stream_file(path, device="cuda:0")
        return {name: tensor.to("cuda:0") for name, tensor in streamer.get_tensors()}


def measure(load: Callable[[str], Tensors], path: str, expected: Tensors) -> float:
    seconds = []
    for _ in range(1 + RUNS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        tensors = load(path)
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
        if not all(torch.equal(tensors[name], tensor) for name, tensor in expected.items()):
            raise SystemExit(f"{load.__name__} went wrong")
        del tensors
    return statistics.median(seconds[1:])


reference = load_file(sys.argv[1], device="cuda:0")
for loader in (by_instanttensor, by_fastsafetensors, by_runai):
    print(loader.__name__.removeprefix("by_"), measure(loader, sys.argv[1], reference), flush=True)
