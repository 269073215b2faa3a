"""DLPack against JAX, which captures streams of its own. Usage: tensors_jax.py libcurail.so"""

from __future__ import annotations

import sys
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_float, c_size_t
from pathlib import Path

import jax
import jax.numpy as jnp

sys.path.append(str(Path(__file__).parents[2] / "c-examples"))
from exchange_tensors import Tensor, call, working

SIDE, THREADS, RING, ROUNDS = 1024, 3, 16, 150


def last_element(frame: jax.Array, identity: jax.Array) -> jax.Array:
    """JAX captures these products again whenever the frame is at a new address."""
    for _ in range(8):
        frame = jnp.abs(jnp.dot(frame, identity, precision="highest"))
    return frame[-1, -1]


def pass_frames(first: int) -> None:
    compiled, identity = jax.jit(last_element), jnp.eye(SIDE)
    ring = [Tensor(jnp.zeros((SIDE, SIDE)) + slot) for slot in range(RING)]
    values, results = range(first, first + ROUNDS), []
    for value in values:
        frame = ring[value % RING]
        call("fill", working, frame.range, byref(c_float(value)), c_size_t(4))
        results.append(compiled(jax.dlpack.from_dlpack(frame), identity))
    assert list(map(int, results)) == list(values), results
    for frame in ring:
        frame.close()


with ThreadPoolExecutor(THREADS) as pool:
    list(pool.map(pass_frames, range(0, THREADS * ROUNDS, ROUNDS)))
