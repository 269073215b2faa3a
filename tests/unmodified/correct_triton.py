"""Runs Triton's kernels on several streams, which share an input and a histogram."""
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import torch
import triton
import triton.language as tl

BLOCK = 1024


@triton.jit
def count(numbers, doubled, bins, SIZE: tl.constexpr):
    indices = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    values = tl.load(numbers + indices, cache_modifier=".cg")
    tl.store(doubled + indices, 2 * values)
    tl.atomic_add(bins + values % 16, 1, sem="relaxed")


numbers = torch.arange(64 * BLOCK, device="cuda", dtype=torch.int32)
doubled, bins = numbers.new_empty(4, len(numbers)), numbers.new_zeros(16)
for row in doubled:
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        count[(64,)](numbers, row, bins, BLOCK)
torch.cuda.synchronize()
print(doubled.sum().item(), bins.tolist())
