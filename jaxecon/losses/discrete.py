"""Losses for ordered and nominal outcomes."""

import jax.numpy as jnp
from jax import Array, lax

from jaxecon.numerics.logarithm import log, log1p
from jaxecon.numerics.normal import LOG_ROOT_2PI, outer_hazard
from jaxecon.numerics.special import log1mexp, softplus
from jaxecon.runtime.compiling import compiled
from jaxecon.runtime.derivatives import Along, ruled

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


@compiled()
def _between(lower: Array, upper: Array) -> tuple[Array, Array, Array]:
    """Return the loss, and the density at each end over the probability."""
    # In one tail, the density at the nearer end is factored out, so that nothing underflows.
    one_tail, nearer = (lower > 0) | (upper < 0), jnp.where(lower > 0, lower, upper)
    log_scale = jnp.where(one_tail, 0, LOG_ROOT_2PI)
    nearer = jnp.where(one_tail, nearer, 0)
    densities = [jnp.exp((nearer - end) * (nearer + end) / 2 - log_scale) for end in (lower, upper)]
    low, high = (density / outer_hazard(end) for density, end in zip(densities, (lower, upper), strict=True))
    mass = jnp.where(one_tail, jnp.abs(high - low), 1 - low - high)
    loss = jnp.where(
        one_tail, nearer * nearer / 2 + LOG_ROOT_2PI - log(mass), -log1p(-jnp.where(one_tail, 0, low + high))
    )
    return jnp.where(lower <= upper, loss, jnp.nan), densities[0] / mass, densities[1] / mass


def _hazards_rule(value: tuple[Array, Array], along: Along, lower: Array, upper: Array) -> tuple[Array, Array]:
    (low, high), (fall, rise) = value, along(lambda *ends: ends)
    change = low * fall - high * rise
    return low * (change - lower * fall), high * (change - upper * rise)


@ruled(_hazards_rule)
def _hazards(lower: Array, upper: Array) -> tuple[Array, Array]:
    return _between(lower, upper)[1:]


def _normal_interval_rule(_: Array, along: Along, *ends: Array) -> Array:
    low, high = _hazards(*ends)
    return along(lambda lower, upper: low * lower - high * upper)


@ruled(_normal_interval_rule)
def _normal_interval(lower: Array, upper: Array) -> Array:
    return _between(lower, upper)[0]


def choice(advantages: Array, rival: Array) -> Array:
    """Return `log(1 + sum exp(advantages))` over the first axis, where `rival` marks the alternatives not chosen."""
    advantages = jnp.where(rival, advantages, -_FAR)
    top = lax.stop_gradient(jnp.maximum(advantages.max(0), 0))
    return top + log(jnp.exp(-top) + jnp.exp(advantages - top).sum(0))
