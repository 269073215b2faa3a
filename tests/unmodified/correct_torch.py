"""Correct uses of PyTorch. The argument names one. What they print is the same in every run."""

import sys
import tempfile
from collections.abc import Callable

import torch
import torchvision
from torch.nn import Module
from torch.nn.functional import scaled_dot_product_attention

Batch = Callable[[], torch.Tensor]


def resnet() -> tuple[Module, Batch]:
    return torchvision.models.resnet18().cuda(), lambda: torch.randn(8, 3, 96, 96, device="cuda")


def transformer() -> tuple[Module, Batch]:
    layer = torch.nn.TransformerEncoderLayer(256, 4, 512, batch_first=True)
    model = torch.nn.Sequential(torch.nn.Embedding(999, 256), torch.nn.TransformerEncoder(layer, 2))
    return model.cuda(), lambda: torch.randint(0, 999, (8, 64), device="cuda")


def train(model: Module, batch: Batch, optimizer: torch.optim.Optimizer, halved: bool) -> None:
    optimizer.zero_grad()
    with torch.autocast("cuda", torch.bfloat16, enabled=halved):
        loss = model(batch()).float().square().mean()
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()


def checksum(model: Module) -> float:
    return sum(weights.double().sum().item() for weights in model.parameters())


def on_streams(make: Callable[[], tuple[Module, Batch]]) -> None:
    """Trains on one stream and then on several, and infers on several with the same weights."""
    streams = [torch.cuda.Stream() for _ in range(3)]
    models = [make() for _ in streams]
    optimizers = [torch.optim.AdamW(model.parameters()) for model, _ in models]
    for step in range(4):
        train(*models[0], optimizers[0], step % 2 == 0)
    torch.cuda.synchronize()
    for step in range(6):
        for stream, (model, batch), optimizer in zip(streams, models, optimizers):
            with torch.cuda.stream(stream):
                train(model, batch, optimizer, step % 2 == 0)
    torch.cuda.synchronize()
    model, batch = models[0]
    model.eval()
    for step in range(6):
        results = []
        for stream in streams:
            precision = torch.autocast("cuda", torch.float16, enabled=step % 2 == 0)
            with torch.cuda.stream(stream), torch.no_grad(), precision:
                results.append(model(batch()).float().softmax(-1).topk(3).values.sum())
            results[-1].record_stream(torch.cuda.current_stream())
        for stream in streams:
            torch.cuda.current_stream().wait_stream(stream)
        assert torch.stack(results).isfinite().all().item()


def compiled() -> None:
    model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.GELU(), torch.nn.LayerNorm(256))
    optimizer = torch.optim.SGD(model.cuda().parameters(), lr=0.1)
    fast = torch.compile(model, mode="reduce-overhead")
    for _ in range(5):
        train(fast, lambda: torch.randn(64, 256, device="cuda"), optimizer, False)
    print(checksum(model))


def generation() -> None:
    """Decodes one token at a time, with attention over a cache that grows."""
    layers = [torch.nn.Linear(256, 3 * 256, device="cuda", dtype=torch.bfloat16) for _ in range(2)]
    words = torch.randn(999, 256, device="cuda", dtype=torch.bfloat16)
    cache = words.new_zeros(len(layers), 2, 8, 4, 32, 64)
    tokens, side = torch.arange(8, device="cuda"), torch.cuda.Stream()
    text = torch.empty(32, 8, dtype=torch.long).pin_memory()
    for step in range(len(text)):
        state = words[tokens]
        for layer, past in zip(layers, cache):
            query, *new = layer(state).detach().view(8, 3, 4, 64).unbind(1)
            past[:, :, :, step] = torch.stack(new)
            seen = past[:, :, :, : step + 1]
            state = scaled_dot_product_attention(query.unsqueeze(2), *seen).reshape(8, 256)
        tokens = torch.multinomial((state @ words.T).float().softmax(-1), 1).flatten()
        side.wait_stream(torch.cuda.current_stream())
        tokens.record_stream(side)
        with torch.cuda.stream(side):
            text[step].copy_(tokens, non_blocking=True)
    side.synchronize()
    print(text.tolist())


def distributed() -> None:
    with tempfile.TemporaryDirectory() as folder:
        store = torch.distributed.FileStore(f"{folder}/store", 1)
        torch.distributed.init_process_group("nccl", store=store, rank=0, world_size=1)
        model, batch = resnet()
        wrapped = torch.nn.parallel.DistributedDataParallel(model)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(4):
            train(wrapped, batch, optimizer, False)
        print(checksum(model))
        torch.distributed.destroy_process_group()


def graphs() -> None:
    (model, batch), side, graph = resnet(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    images, optimizer = batch(), torch.optim.SGD(model.parameters(), lr=0.01)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            train(model, lambda: images, optimizer, False)
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        train(model, lambda: images, optimizer, False)
    for _ in range(5):
        images.copy_(batch())
        graph.replay()
    print(checksum(model))


def loader() -> None:
    (model, _), side = resnet(), torch.cuda.Stream()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    data = torch.utils.data.TensorDataset(torch.randn(160, 3, 96, 96))
    for _ in range(2):
        for (host,) in torch.utils.data.DataLoader(data, 8, num_workers=2, pin_memory=True):
            with torch.cuda.stream(side):
                images = host.cuda(non_blocking=True)
            torch.cuda.current_stream().wait_stream(side)
            images.record_stream(torch.cuda.current_stream())
            train(model, images.contiguous, optimizer, False)


PROGRAMS: dict[str, Callable[[], None]] = {
    "resnet": lambda: on_streams(resnet),
    "transformer": lambda: on_streams(transformer),
    "compiled": compiled,
    "generation": generation,
    "distributed": distributed,
    "graphs": graphs,
    "loader": loader,
}
torch.manual_seed(0)
torch.backends.cudnn.deterministic = True
PROGRAMS[sys.argv[1]]()
torch.cuda.synchronize()
