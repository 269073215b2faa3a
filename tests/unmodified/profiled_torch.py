"""Saves a profile of two streams that pageable downloads keep apart, and prints its operations."""

import sys

import torch
from torch.profiler import ProfilerActivity, profile

streams, x = [torch.cuda.Stream(), torch.cuda.Stream()], torch.rand(2048, 2048, device="cuda")
(x @ x).cpu()
# A graph that is older than the profile must still work after it.
graph, total = torch.cuda.CUDAGraph(), x.new_zeros(1)
total += 1
with torch.cuda.graph(graph):
    total += 1
graph.replay()
torch.cuda.synchronize()
with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
    for step in range(20):
        with torch.cuda.stream(streams[step % 2]):
            (x @ x).cpu()
graph.replay()
assert total.item() == 3
profiler.export_chrome_trace(sys.argv[1])
print(sum(event.device_type == torch.autograd.DeviceType.CUDA for event in profiler.events()))
