"""Special functions whose first and second derivatives stay accurate far into the tails."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxecon.numerics.logarithm import log, log1p
from jaxecon.numerics.normal import normal_cdf
from jaxecon.runtime.compiling import compiled
from jaxecon.runtime.derivatives import Along, ruled, with_slope

_STIRLING_SHIFT = 8


def _sigmoids_rule(value: tuple[Array, Array], along: Along, _: Array) -> tuple[Array, Array]:
    change = value[0] * value[1] * along(lambda x: x)
    return change, -change


@ruled(_sigmoids_rule)
def _sigmoids(x: Array) -> tuple[Array, Array]:
    small = jnp.exp(-jnp.abs(x))
    large = 1 / (1 + small)
    return jnp.where(x >= 0, large, small * large), jnp.where(x >= 0, small * large, large)


def sigmoid(x: Array) -> Array:
    """Return `1 / (1 + exp(-x))`."""
    return _sigmoids(x)[0]


@with_slope(sigmoid)
def softplus(x: Array) -> Array:
    """Return `log(1 + exp(x))`."""
    return jnp.maximum(x, 0) + log1p(jnp.exp(-jnp.abs(x)))


def _stored(value: Array) -> Array:
    """Divide by a one that XLA cannot foresee. It stores a quotient, but repeats a long formula in each use."""
    return value / jnp.where(jnp.isnan(value), value, 1)


def _by_slope(function: Callable[..., Array], depth: int = 2) -> Callable[..., Array]:
    """Differentiate an elementwise function by multiplying with its slope in the last argument.

    A long formula is then differentiated once in forward mode, however many indices it depends on.
    """
    if depth == 0:
        return function

    def slope(*args: Array) -> Array:
        return jax.jvp(functools.partial(function, *args[:-1]), args[-1:], (jnp.ones_like(args[-1]),))[1]

    stored_slope = _by_slope(slope, depth - 1)

    def rule(_: Array, along: Along, *args: Array) -> Array:
        change = _stored(stored_slope(*args)) * along(lambda *moved: moved[-1])
        return change + along(lambda *moved: function(*moved[:-1], args[-1])) if len(args) > 1 else change

    return compiled()(ruled(rule)(function))


@_by_slope
def log1mexp(x: Array) -> Array:
    """Return `log(1 - exp(-x))` for positive `x`."""
    near = x < math.log(2)
    close, far = jnp.where(near, x, 0.5), jnp.where(near, 1, x)
    return jnp.where(near, log(-jnp.expm1(-close)), log1p(-jnp.exp(-far)))


@_by_slope
def log_gumbel_cdf(x: Array) -> Array:
    """Return `log(1 - exp(-exp(x)))`."""
    low = x < -3
    rate = jnp.exp(jnp.minimum(x, 7))  # beyond which the result has underflowed
    # The series of log((1 - exp(-r)) / r) keeps the curvature that the direct form cancels away.
    series = rate * (-1 / 2 + rate * (1 / 24 + rate**2 * (-1 / 2880 + rate**2 * (1 / 181440 - rate**2 / 9676800))))
    return jnp.where(low, x + series, log1mexp(jnp.where(low, 1, rate)))


@_by_slope
def log1p_shortfall(x: Array) -> Array:
    """Return `1 - log(1 + x) / x` for `x >= 0`, which is about `x / 2` near zero."""
    near = x < 0.01
    small, large = jnp.where(near, x, 0), jnp.where(near, 1, x)
    series = jnp.zeros_like(small)
    for term in range(9, 1, -1):
        series = small * (1 / term - series)
    return jnp.where(near, series, 1 - log1p(large) / large)


def stirling_remainder(reciprocal: Array) -> Array:
    """Return `log gamma(x)` less Stirling's formula, given `1 / x` for an `x` of at least eight."""
    series = jnp.zeros_like(reciprocal)
    for coefficient in (-691 / 360360, 1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12):
        series = coefficient + series * reciprocal**2
    return series * reciprocal


@_by_slope
def log_rising(y: Array, alpha: Array) -> Array:
    """Return the sum of `log(1 + j alpha)` over `j < y`: a difference of log gammas that vanishes with `alpha`.

    It is Stirling's series at `1 / alpha + 8`, stepped back down.
    """
    shifted = alpha / (1 + _STIRLING_SHIFT * alpha)
    growth = y * shifted
    value = (y - 0.5) * log1p(growth) - y * log1p_shortfall(growth) + y * log1p(_STIRLING_SHIFT * alpha)
    value += stirling_remainder(shifted / (1 + growth)) - stirling_remainder(shifted)
    product_less_one, scale = jnp.zeros_like(growth), jnp.ones_like(shifted)
    for j in range(_STIRLING_SHIFT):
        product_less_one = product_less_one * (1 + (y + j) * alpha) + scale * y * alpha
        scale = scale * (1 + j * alpha)
    return value - log1p(product_less_one / scale)


# Increasing maps from an unbounded scale. Results hold them by name, so that they can be stored.
INVERSE_LINKS: dict[str, Callable[[Array], Array]] = {
    "log": jnp.exp,
    "logit": sigmoid,
    "probit": normal_cdf,
    "cloglog": lambda x: -jnp.expm1(-jnp.exp(jnp.minimum(x, 7))),
    "loglog": lambda x: jnp.exp(-jnp.exp(jnp.minimum(-x, 7))),
}
