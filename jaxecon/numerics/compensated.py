"""Sums and dot products with about 24 correct digits, returned as a high and a low part."""

import jax.numpy as jnp
from jax import Array, lax


def _keep_bits(x: Array, mantissa_bits: int) -> Array:
    # A mask, because the compiler's fused multiply-add defeats Dekker's arithmetic split.
    info = jnp.finfo(x.dtype)
    integer = jnp.dtype(f"int{info.bits}")
    masked = lax.bitcast_convert_type(x, integer) & jnp.asarray(-1 << (info.nmant - mantissa_bits), integer)
    return lax.bitcast_convert_type(masked, x.dtype)


def _split(x: Array) -> tuple[Array, Array]:
    high = _keep_bits(x, (jnp.finfo(x.dtype).nmant - 1) // 2)
    return high, x - high


def exact_sum(high: Array, low: Array, axis: int) -> tuple[Array, Array]:
    """Sum `high + low` along an axis."""
    # Rounded to the grid of a power of two above their total, the terms add without error.
    grid = 4 * _keep_bits(jnp.abs(high).sum(axis, keepdims=True), 0)
    coarse = lax.optimization_barrier(high + grid) - grid
    total, rest = coarse.sum(axis), (high - coarse + low).sum(axis)
    rounded = total + rest
    return rounded, rest - (rounded - total)


def exact_dot(a: Array, b: Array, axis: int) -> tuple[Array, Array]:
    """Sum `a * b` along an axis."""
    (a_high, a_low), (b_high, b_low) = _split(a), _split(b)
    return exact_sum(a_high * b_high, a_high * b_low + a_low * b, axis)
