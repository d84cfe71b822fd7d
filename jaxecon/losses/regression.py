"""Losses for a continuous outcome."""

import jax.numpy as jnp
from jax import Array


def squared(index: Array, y: Array) -> Array:
    """Return `(y - index)²`."""
    return jnp.square(y - index)


def check(index: Array, y: Array, tau: Array | float = 0.5) -> Array:
    """Return `r (tau - 1[r < 0])` with `r = y - index`."""
    residual = y - index
    return jnp.maximum(tau * residual, (tau - 1) * residual)
