"""Starts PyTorch's profiler while a kernel runs for 12 seconds, or until the program stops it."""

import cupy
import torch
from torch.profiler import ProfilerActivity, profile

SOURCE = r"""
extern "C" __global__ void serve(volatile int *stop, int *rounds) {
    long long start, now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
    do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    while (++*rounds, !*stop && now - start < 12000000000);
    rounds[1] = *stop;
}
"""
serve, stream = cupy.RawKernel(SOURCE, "serve"), cupy.cuda.Stream(non_blocking=True)
stop, rounds = torch.zeros(1, dtype=torch.int32).pin_memory(), cupy.zeros(2, dtype="i")
x = torch.zeros(1 << 20, device="cuda")
x += 1
torch.cuda.synchronize()

serve((1,), (1,), (cupy.uint64(stop.data_ptr()), rounds), stream=stream)
with profile(activities=[ProfilerActivity.CUDA]) as profiler:
    stop[0] = 1
    stream.synchronize()
    was_stopped = int(rounds[1])
    for _ in range(100):
        x += 1
    serve((1,), (1,), (cupy.uint64(stop.data_ptr()), rounds), stream=stream)
kernels = sum(event.device_type == torch.autograd.DeviceType.CUDA for event in profiler.events())
print(kernels, was_stopped, int(rounds[1]), x.min().item(), x.max().item())
