"""A logarithm that vectorizes. In float64 on a CPU, XLA calls the C library once for each element."""

import math

import jax.numpy as jnp
from jax import Array, lax

from jaxecon.runtime import platform
from jaxecon.runtime.compiling import compiled
from jaxecon.runtime.derivatives import ruled

_ONE, _ROOT_HALF, _TWO_TO_52 = 0x3FF0000000000000, 0x3FE6A09E667F3BCD, 0x4330000000000000


@compiled()
def _log(x: Array, less_one: Array | None = None) -> Array:
    """Split `x` into `2^e m` with `m` near one, and sum the series of `2 atanh((m - 1) / (m + 1))`."""
    bits = lax.bitcast_convert_type(x, jnp.uint64) + (_ONE - _ROOT_HALF)
    exponent = lax.bitcast_convert_type(bits >> 52 | _TWO_TO_52, jnp.float64) - (2.0**52 + 1023)
    excess = lax.bitcast_convert_type((bits & (2**52 - 1)) + _ROOT_HALF, jnp.float64) - 1
    if less_one is not None:
        excess = jnp.where(exponent == 0, less_one, excess)
    s = excess / (2 + excess)
    square = s * s
    series = square * (2 / 21)
    for odd in range(19, 1, -2):
        series = square * (series + 2 / odd)
    value = exponent * math.log(2) + (2 * s + s * series)
    return jnp.where((x > 0) & (x < jnp.inf), value, jnp.where(x == 0, -jnp.inf, jnp.where(x > 0, x, jnp.nan)))


def _is_slow(x: Array) -> bool:
    return jnp.result_type(x) == jnp.float64 and not platform.current(x).vector_logarithm


@ruled(lambda _, along, x: along(lambda x: x) / x)
def log(x: Array) -> Array:
    """Return `log(x)` to within three units in the last place."""
    return _log(x) if _is_slow(x) else jnp.log(x)


@ruled(lambda _, along, x: along(lambda x: x) / (1 + x))
def log1p(x: Array) -> Array:
    """Return `log(1 + x)`, also where `x` is tiny."""
    return _log(1 + x, x) if _is_slow(x) else jnp.log1p(x)
