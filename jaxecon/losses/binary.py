"""Losses for an outcome of 0 or 1. No probability is formed, so none is rounded or clipped."""

import jax.numpy as jnp
from jax import Array

from jaxecon.numerics.normal import log_normal_cdf
from jaxecon.numerics.special import log_gumbel_cdf, softplus


def logit(index: Array, y: Array) -> Array:
    """Return the loss for `P(y = 1) = 1 / (1 + exp(-index))`."""
    return softplus((1.0 - 2.0 * y) * index)


def probit(index: Array, y: Array) -> Array:
    """Return the loss for `P(y = 1) = Φ(index)`."""
    return -log_normal_cdf((2.0 * y - 1.0) * index)


def cloglog(index: Array, y: Array) -> Array:
    """Return the loss for `P(y = 1) = 1 - exp(-exp(index))`."""
    return jnp.where(y == 1, -log_gumbel_cdf(1.0 * index), jnp.exp(jnp.where(y == 1, 0.0, index)))


def loglog(index: Array, y: Array) -> Array:
    """Return the loss for `P(y = 1) = exp(-exp(-index))`."""
    return cloglog(-index, 1 - y)
