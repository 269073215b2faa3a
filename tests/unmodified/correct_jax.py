"""Trains a small network with JAX, which copies and computes on streams of its own."""

import jax
import numpy


def loss(weights: list[jax.Array], batch: jax.Array) -> jax.Array:
    return (jax.nn.relu(batch @ weights[0]) @ weights[1]).var()


random = numpy.random.default_rng(0)
gradient = jax.jit(jax.value_and_grad(loss))
weights = [jax.random.normal(jax.random.key(seed), (256, 256)) for seed in range(2)]
for _ in range(20):
    value, slopes = gradient(weights, jax.device_put(random.random((512, 256), "f")))
    weights = [weight - 1e-6 * slope for weight, slope in zip(weights, slopes)]
    assert numpy.isfinite(value) and numpy.asarray(weights[0]).shape == (256, 256)
assert value.device.platform == "gpu"
print(f"{value:.2g}")
