"""Prints the median seconds of a ResNet-18 training step, at batch 8."""

import statistics
import time

import torch
import torchvision

WARM_UP = 30
STEPS = 150

model = torchvision.models.resnet18().cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
images = torch.randn(8, 3, 224, 224, device="cuda")
labels = torch.randint(0, 1000, (8,), device="cuda")


def step() -> float:
    start = time.perf_counter()
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(images), labels).backward()
    optimizer.step()
    torch.cuda.synchronize()
    return time.perf_counter() - start


print(statistics.median([step() for _ in range(WARM_UP + STEPS)][WARM_UP:]))
