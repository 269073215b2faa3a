"""Prints the median seconds of each of PyTorch's ways to upload 1 GiB of pageable memory."""

import statistics
import time
from collections.abc import Callable

import torch  # type: ignore[import-not-found, unused-ignore]

SIZE = 1 << 30
RUNS = 7

source = torch.randint(0, 256, (SIZE,), dtype=torch.uint8)
device = torch.empty(SIZE, dtype=torch.uint8, device="cuda")
pinned = torch.empty(SIZE, dtype=torch.uint8, pin_memory=True)

paths: dict[str, Callable[[], object]] = {
    "copy": lambda: device.copy_(source, non_blocking=True),
    "pin_memory": lambda: device.copy_(source.pin_memory(), non_blocking=True),
    "reused_pinned": lambda: device.copy_(pinned.copy_(source), non_blocking=True),
}

for name, upload in paths.items():
    seconds = []
    for _ in range(1 + RUNS):
        device.zero_()
        torch.cuda.synchronize()
        start = time.perf_counter()
        upload()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    if not torch.equal(device.cpu(), source):
        raise SystemExit(f"{name} went wrong")
    print(name, statistics.median(seconds[1:]))
