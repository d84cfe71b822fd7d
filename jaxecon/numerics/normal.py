"""The standard normal distribution, with first and second derivatives that stay accurate far into the tails."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxecon.numerics.logarithm import log1p
from jaxecon.runtime.compiling import compiled
from jaxecon.runtime.derivatives import Along, ruled, with_slope

LOG_ROOT_2PI = 0.5 * math.log(2 * math.pi)

# The Chebyshev interpolant of 1 / ((x + 4) mean_excess(x)) in u = (x - 4) / (x + 4), highest power first.
_EXCESS_POLYNOMIAL = (
    1.4164998281263892e-08, -3.152461522847188e-09, -1.4330893998893552e-07, 2.953738194433819e-08,
    7.314894098139756e-07, -1.3224376644914219e-07, -2.6059937144444305e-06, 3.772417073664388e-07,
    7.588523125025721e-06, -7.617501503128491e-07, -1.987463815120319e-05, 1.1285183948814791e-06,
    4.940900168971873e-05, -1.3938679905620468e-06, -0.00011967495212601855, 3.5804502707799133e-06,
    0.0002860837907551958, -2.195828431103643e-05, -0.0006810770115197478, 0.00012644050982223355,
    0.0016288698895815814, -0.0006233568203596369, -0.003953027838443059, 0.0028716398227733517,
    0.009892332862215181, -0.01407298251447605, -0.026669579886225238, 0.11432119198346276,
    0.3629166867429074, 0.5540604677341397,
)  # fmt: skip


@compiled()
def mean_excess(x: Array) -> Array:
    """Return `E[Z - x | Z > x]` for `x >= 0`. That plus `x` is the hazard, and the density over the hazard is the tail.

    One polynomial serves the whole range, where XLA's `erfc` evaluates three rational functions.
    """
    reciprocal = 1 / (x + 4)
    u = 1 - 8 * reciprocal
    odd: Any
    even: Any
    odd, even = _EXCESS_POLYNOMIAL[:2]  # two chains, which a core works on at once
    for first, second in zip(_EXCESS_POLYNOMIAL[2::2], _EXCESS_POLYNOMIAL[3::2], strict=True):
        odd, even = odd * (u * u) + first, even * (u * u) + second
    return reciprocal / (odd * u + even)


def normal_pdf(x: Array) -> Array:
    """Return the density."""
    return jnp.exp(-0.5 * x * x - LOG_ROOT_2PI)


def outer_hazard(x: Array) -> Array:
    """Return the density over the smaller of the two tails at `x`."""
    return jnp.abs(x) + mean_excess(jnp.abs(x))


def normal_tail(x: Array) -> Array:
    """Return the smaller of the two tails at `x`."""
    return normal_pdf(x) / outer_hazard(x)


@with_slope(normal_pdf)
def normal_cdf(x: Array) -> Array:
    """Return the distribution function."""
    tail = normal_tail(x)
    return jnp.where(x < 0, tail, 1 - tail)


def _mills_rule(value: tuple[Array, Array], along: Along, _: Array) -> tuple[Array, Array]:
    (hazard, excess), change = value, along(lambda x: x)
    return -hazard * excess * change, (1 - hazard * excess) * change


@ruled(_mills_rule)
@compiled()
def mills(x: Array) -> tuple[Array, Array]:
    """Return the inverse Mills ratio `pdf(x) / cdf(x)`, and that plus `x` without cancellation."""
    excess, direct = mean_excess(jnp.abs(x)), normal_pdf(x) / (1 - normal_tail(x))
    return jnp.where(x < 0, excess - x, direct), jnp.where(x < 0, excess, direct + x)


@with_slope(lambda x: mills(x)[0])
@compiled()
def log_normal_cdf(x: Array) -> Array:
    """Return the log of the distribution function."""
    logged = log1p(jnp.where(x < 0, outer_hazard(x) - 1, -normal_tail(x)))
    return jnp.where(x < 0, -0.5 * x * x - LOG_ROOT_2PI - logged, logged)
