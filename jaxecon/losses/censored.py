"""Losses for a normal outcome that is seen only in part. `z` is `(y - index) / sigma`."""

import jax.numpy as jnp
from jax import Array

from jaxecon.numerics.logarithm import log
from jaxecon.numerics.normal import LOG_ROOT_2PI, log_normal_cdf


def normal(z: Array, sigma: Array) -> Array:
    """Return the negative log density."""
    return z * z / 2 + log(1.0 * sigma) + LOG_ROOT_2PI


def tobit(z: Array, sigma: Array, side: Array) -> Array:
    """Return the loss of a row that is exact (`side` 0), at most `y` (-1) or at least `y` (+1)."""
    return jnp.where(side == 0, normal(z, sigma), -log_normal_cdf(-side * z))
