"""Profiles JAX, which finds CUPTI at run time, and prints whether the profile has a kernel."""

import tempfile
from pathlib import Path

import jax

numbers = jax.numpy.arange(1000.0)
jax.numpy.sin(numbers).block_until_ready()
with tempfile.TemporaryDirectory() as folder:
    with jax.profiler.trace(folder):
        jax.numpy.sin(numbers).block_until_ready()
    (profile,) = Path(folder).rglob("*.xplane.pb")
    print(b"kernel_details" in profile.read_bytes())
