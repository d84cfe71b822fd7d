"""Arithmetic that keeps NaN out of values and derivatives."""

from typing import Any

import jax.numpy as jnp
from jax import Array


def safe_divide(top: Any, bottom: Any) -> Array:
    """Divide, giving zero and a finite derivative where the denominator is zero."""
    return jnp.where(bottom == 0, 0, top / jnp.where(bottom == 0, 1, bottom))


def weigh(weights: Array, values: Array) -> Array:
    """Multiply by weights so that a row of zero weight gives zero even where its value overflows."""
    return weights * jnp.where((weights == 0) & ~jnp.isfinite(values), 0, values)
