"""Racy uses of PyTorch. With the argument `fixed`, each is its corrected twin."""

import sys

import torch

FIXED = sys.argv[1:] == ["fixed"]
N = 1 << 20
main, side = torch.cuda.current_stream(), torch.cuda.Stream()


def numbers(*shape: int) -> torch.Tensor:
    result = torch.rand(*shape or (N,), device="cuda")
    torch.cuda.synchronize()
    return result


def side_stream_does_not_wait_for_its_input() -> None:
    x = numbers() * 2  # <- stream-race
    if FIXED:
        side.wait_stream(main)
    with torch.cuda.stream(side):
        x.sin()  # <- stream-race
    torch.cuda.synchronize()


def main_stream_does_not_wait_for_a_result() -> None:
    a, b = numbers(512, 512).half(), numbers(512, 512).half()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        product = a @ b  # <- stream-race
    if FIXED:
        main.wait_stream(side)
    product.relu()  # <- stream-race
    torch.cuda.synchronize()


def two_streams_update_in_place() -> None:
    x = numbers()
    x.add_(1)  # <- stream-race
    with torch.cuda.stream(main if FIXED else side):
        x.mul_(3)  # <- stream-race
    torch.cuda.synchronize()


def allocator_hands_memory_out_too_early() -> None:
    torch.cuda.empty_cache()
    x = numbers(5 * N)
    with torch.cuda.stream(side):
        torch.cuda._sleep(200_000_000)
        x.cos()  # <- stream-race
    if FIXED:
        x.record_stream(side)
    del x
    torch.full((5 * N,), 7.0, device="cuda")  # <- stream-race
    torch.cuda.synchronize()


def prefetched_batch_is_not_waited_for() -> None:
    batch = torch.rand(N).pin_memory()
    with torch.cuda.stream(side):
        x = batch.cuda(non_blocking=True)  # <- stream-race
    if FIXED:
        main.wait_stream(side)
    x.tanh()  # <- stream-race
    torch.cuda.synchronize()


def download_is_read_too_early() -> None:
    result = numbers().to("cpu", non_blocking=True)  # <- cpu-race
    if FIXED:
        main.synchronize()
    result[0].item()  # <- cpu-race
    torch.cuda.synchronize()


def pinned_batch_is_refilled_too_early() -> None:
    batch = torch.zeros(N).pin_memory()
    batch.cuda(non_blocking=True)  # <- cpu-race
    if FIXED:
        main.synchronize()
    batch[0] = 1  # <- cpu-race
    torch.cuda.synchronize()


def graph_input_is_filled_on_another_stream() -> None:
    x, fresh, graph = numbers(), numbers(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x.exp()  # <- stream-race
    with torch.cuda.stream(main if FIXED else side):
        x.copy_(fresh)  # <- stream-race
    graph.replay()
    torch.cuda.synchronize()


def linear_layer_does_not_wait_for_its_batch() -> None:  # It needs the exact check.
    weights, x = numbers(1024, 1024).bfloat16(), numbers(1024, 1024).bfloat16()
    torch.cuda.synchronize()
    with torch.cuda.stream(main if FIXED else side):
        x[-1].fill_(1)  # <- stream-race
    torch.nn.functional.linear(x, weights)  # <- stream-race
    torch.cuda.synchronize()


def product_of_bfloat16_is_not_waited_for() -> None:  # It needs the exact check.
    a, b = numbers(2048, 1024).bfloat16(), numbers(1024, 2048).bfloat16()
    torch.cuda.synchronize()
    with torch.cuda.stream(main if FIXED else side):
        product = a @ b  # <- stream-race
    product[-1].sum()  # <- stream-race
    torch.cuda.synchronize()


def indices_are_freed_under_a_gather() -> None:  # It needs the exact check.
    table = numbers()
    torch.cuda.empty_cache()
    indices = torch.zeros(3 * N, dtype=torch.long, device="cuda")
    side.wait_stream(main)
    with torch.cuda.stream(side):
        torch.cuda._sleep(200_000_000)
        table[indices]  # <- stream-race
    if FIXED:
        indices.record_stream(side)
    del indices
    torch.ones(3 * N, dtype=torch.long, device="cuda")  # <- stream-race
    torch.cuda.synchronize()


side_stream_does_not_wait_for_its_input()
main_stream_does_not_wait_for_a_result()
two_streams_update_in_place()
allocator_hands_memory_out_too_early()
prefetched_batch_is_not_waited_for()
download_is_read_too_early()
pinned_batch_is_refilled_too_early()
graph_input_is_filled_on_another_stream()
linear_layer_does_not_wait_for_its_batch()
product_of_bfloat16_is_not_waited_for()
indices_are_freed_under_a_gather()
