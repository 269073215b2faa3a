"""The README's race: a layer reads a batch that a side stream is still uploading."""

import torch

layer = torch.nn.Linear(1024, 1024, device="cuda", dtype=torch.bfloat16)
batch = torch.ones(1024, 1024, dtype=torch.bfloat16).pin_memory()
with torch.cuda.stream(torch.cuda.Stream()):
    x = batch.cuda(non_blocking=True)  # <- stream-race
print(layer(x).sum().item())  # <- stream-race
