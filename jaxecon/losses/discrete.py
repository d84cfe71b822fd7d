"""Losses for ordered and nominal outcomes."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxecon.numerics.logarithm import log, log1p
from jaxecon.numerics.special import LOG_ROOT_2PI, log1mexp, normal_tail, softplus

_FAR = 800.0  # exp(-800) is zero


def _finite(lower: Array, upper: Array) -> tuple[Array, Array]:
    """Replace an open end by one that is as good as open, which keeps the derivatives finite."""
    low, high = (jnp.where(jnp.isinf(end), 0, end) for end in (lower, upper))
    far_low, far_high = lax.stop_gradient((jnp.minimum(high, 0) - _FAR, jnp.maximum(low, 0) + _FAR))
    return jnp.where(jnp.isinf(lower), far_low, low), jnp.where(jnp.isinf(upper), far_high, high)


def logistic_interval(lower: Array, upper: Array) -> Array:
    """Return `-log P(lower < e <= upper)` for a logistic `e`: the ordered logit's loss at cut points less the index."""
    lower, upper = _finite(lower, upper)
    return softplus(lower) + softplus(-upper) - log1mexp(upper - lower)


def normal_interval(lower: Array, upper: Array) -> Array:
    """Return `-log P(lower < e <= upper)` for a standard normal `e`, as in ordered probit and interval regression."""
    return _normal_interval(*_finite(lower, upper))


@jax.custom_jvp
def _normal_interval(lower: Array, upper: Array) -> Array:
    mirrored = lower + upper > 0  # the lower tail is the one with small numbers
    low, high = jnp.where(mirrored, -upper, lower), jnp.where(mirrored, -lower, upper)
    tails = normal_tail(low), normal_tail(high)

    # Where the tails would underflow, the density at the nearer end is factored out.
    edge = 30 if jnp.finfo(low.dtype).bits == 64 else 9
    far, deep, near = high < -edge, jnp.maximum(-low, edge), jnp.maximum(-high, edge)
    scaled = _far_tail_over_density(near) - _far_tail_over_density(deep) * jnp.exp((near - deep) * (near + deep) / 2)
    logged = log(jnp.where(far, scaled, jnp.where(high < 0, tails[1] - tails[0], 1)))
    straddling = log1p(jnp.where(high < 0, 0, -tails[0] - tails[1]))
    return jnp.where(far, high * high / 2 + LOG_ROOT_2PI, 0) - logged - straddling


def _far_tail_over_density(x: Array) -> Array:
    """Return the asymptotic series of Mills' ratio."""
    shrink, series = 1 / (x * x), jnp.ones_like(x)
    for odd in range(13, 0, -2):
        series = 1 - odd * shrink * series
    return series / x


@_normal_interval.defjvp
def _normal_interval_jvp(ends: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    loss = _normal_interval(*ends)
    low, high = (jnp.exp(loss - end * end / 2 - LOG_ROOT_2PI) for end in ends)
    return loss, low * tangents[0] - high * tangents[1]


def choice(advantages: Array, rival: Array) -> Array:
    """Return `log(1 + sum exp(advantages))` over the first axis, where `rival` marks the alternatives not chosen."""
    advantages = jnp.where(rival, advantages, -_FAR)
    top = lax.stop_gradient(jnp.maximum(advantages.max(0), 0))
    return top + log(jnp.exp(-top) + jnp.exp(advantages - top).sum(0))
