"""Random draws that cost less than the fit they feed."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxecon.errors import InputError, whole_number
from jaxecon.numerics.logarithm import log
from jaxecon.runtime.compiling import compiled
from jaxecon.runtime.control import is_traced
from jaxecon.runtime.precision import real

_GENERATOR = "threefry2x32"
_RADIUS_BITS = 36
_ANGLE_BITS = 26


def read_key(seed: Any) -> Array:
    """Return the key for a whole number or for a key, whatever JAX's default generator is.

    It is always Threefry's, because under `vmap` the others take every lane's bits from the first key.
    """
    dtype = getattr(seed, "dtype", None)
    if dtype is not None and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        seed = jax.random.key_data(seed)
    elif dtype != jnp.uint32 or np.ndim(seed) == 0:
        return jax.random.key(seed if is_traced(seed) else whole_number("seed", seed, 0), impl=_GENERATOR)
    if seed.shape not in ((2,), (4,)):
        raise InputError(f"seed must be a whole number or one key, but its words have shape {seed.shape}.")
    return functools.reduce(jax.random.fold_in, seed[2:], jax.random.wrap_key_data(seed[:2], impl=_GENERATOR))


def normal(key: Array, shape: int | Sequence[int] = ()) -> Array:
    """Draw standard normals, several times faster on a CPU than `jax.random.normal`.

    Box-Muller turns each 64-bit word into two independent draws, using 36 bits for the radius and
    28 for the angle. So draws lie on a grid finer than 2e-7, and none is beyond 7.16 in size, which a
    true normal is once in 1.2e12 draws. With 64-bit mode off this is `jax.random.normal`.

    >>> je.random.normal(jax.random.key(0), (500, 3)).shape
    (500, 3)
    """
    shape = tuple(shape) if isinstance(shape, Sequence) else (shape,)
    return _box_muller(key, shape) if real() == jnp.float64 else jax.random.normal(key, shape)


@compiled("shape")
def _box_muller(key: Array, shape: tuple[int, ...]) -> Array:
    size = math.prod(shape)
    words = jax.random.bits(key, (-(-size // 2),), jnp.uint64)
    radius = jnp.sqrt(-2 * log(_uniform(words >> (64 - _RADIUS_BITS), _RADIUS_BITS)))
    # The angle is drawn within one quadrant, where a short series serves. Two bits give the signs.
    share = _uniform(words >> 2, _ANGLE_BITS)
    first = _sine(math.pi / 2 * share) * jnp.where(words & 1 == 0, radius, -radius)
    second = _sine(math.pi / 2 * (1 - share)) * jnp.where(words & 2 == 0, radius, -radius)
    return jnp.concatenate([first, second])[:size].reshape(shape)


def _uniform(words: Array, bits: int) -> Array:
    """Map the low bits to the midpoints of equal cells of (0, 1), with no slow integer conversion."""
    mantissa = (words & (2**bits - 1)) << (52 - bits) | 1 << (51 - bits)
    return jax.lax.bitcast_convert_type(mantissa | 0x3FF << 52, jnp.float64) - 1


def _sine(angle: Array) -> Array:
    """Return the sine to 1e-11, for an angle up to a right angle."""
    total = jnp.zeros_like(angle)
    for term in range(7, -1, -1):
        total = total * (angle * angle) + (-1) ** term / math.factorial(2 * term + 1)
    return total * angle
