"""Random draws that cost less than the fit they feed."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaxecon.numerics.control import kernel
from jaxecon.numerics.precision import real

_RADIUS_BITS = 36
_ANGLE_BITS = 25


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


@kernel("shape")
def _box_muller(key: Array, shape: tuple[int, ...]) -> Array:
    size = math.prod(shape)
    words = jax.random.bits(key, (-(-size // 2),), jnp.uint64)
    radius = jnp.sqrt(-2 * jnp.log(_uniform(words >> (64 - _RADIUS_BITS), _RADIUS_BITS)))
    # The angle is drawn within one octant, where short series are exact. Three bits reflect it to the others.
    angle = math.pi / 4 * _uniform(words >> 3, _ANGLE_BITS)
    sine, cosine = angle * _series(angle * angle, 1), _series(angle * angle, 0)
    swap = words & 1 == 0
    first = jnp.where(swap, sine, cosine) * jnp.where(words & 2 == 0, radius, -radius)
    second = jnp.where(swap, cosine, sine) * jnp.where(words & 4 == 0, radius, -radius)
    return jnp.concatenate([first, second])[:size].reshape(shape)


def _uniform(words: Array, bits: int) -> Array:
    """Map the low bits to the midpoints of equal cells of (0, 1), with no slow integer conversion."""
    mantissa = (words & (2**bits - 1)) << (52 - bits) | 1 << (51 - bits)
    return jax.lax.bitcast_convert_type(mantissa | 0x3FF << 52, jnp.float64) - 1


def _series(square: Array, parity: int) -> Array:
    """Return the Taylor series of `cos(x)` for parity 0, or of `sin(x) / x` for parity 1."""
    total = jnp.zeros_like(square)
    for term in range(7, -1, -1):
        total = total * square + (-1) ** term / math.factorial(2 * term + parity)
    return total
