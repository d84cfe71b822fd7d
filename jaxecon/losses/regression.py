"""Losses for a continuous outcome."""

import jax.numpy as jnp
from jax import Array


def squared(index: Array | float, y: Array | float) -> Array:
    """Return `(y - index)²`."""
    return jnp.square(y - index)


def check(index: Array | float, y: Array | float, tau: Array | float = 0.5) -> Array:
    """Return `r (tau - 1[r < 0])` with `r = y - index`."""
    residual = jnp.subtract(y, index)
    return jnp.maximum(tau * residual, (tau - 1) * residual)
