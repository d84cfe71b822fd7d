"""Losses for counts, whose mean is `exp(index)`. `alpha` makes the variance `mean + alpha mean²`, and may be zero.

With `normalized=False` a loss leaves out `log(y!)`, which no parameter affects.
"""

import jax.numpy as jnp
from jax import Array
from jax.scipy.special import gammaln

from jaxecon.losses.binary import logit
from jaxecon.numerics.logarithm import log1p
from jaxecon.numerics.special import log1p_shortfall, log_gumbel_cdf, log_rising, softplus


def poisson(index: Array, y: Array, normalized: bool = True) -> Array:
    """Return `exp(index) - y index + log(y!)`."""
    return jnp.exp(index) - y * index + (gammaln(y + 1.0) if normalized else 0)


def negbin(index: Array, y: Array, alpha: Array | None, normalized: bool = True) -> Array:
    """Return the negative binomial loss, which passes smoothly into the Poisson's at `alpha = 0` or None."""
    if alpha is None:
        return poisson(index, y, normalized)
    mean = jnp.exp(index)
    excess = y * log1p(alpha * mean) - mean * log1p_shortfall(alpha * mean) - log_rising(y, alpha)
    return poisson(index, y, normalized) + excess


def zero_inflated(
    index: Array, zero_index: Array, y: Array, alpha: Array | None = None, normalized: bool = True
) -> Array:
    """Return the loss when a logit in `zero_index` makes the outcome zero regardless of the count."""
    counted = negbin(index, y, alpha, normalized)
    # Two equal forms of a zero's loss; each is used on the side where it does not cancel.
    side = jnp.where((y == 0) & (zero_index + counted / 2 > 0), -1, 1)
    return softplus(side * zero_index) - (y == 0) * softplus(side * (zero_index + counted)) + (side > 0) * counted


def hurdle(index: Array, zero_index: Array, y: Array, alpha: Array | None = None, normalized: bool = True) -> Array:
    """Return the loss of a logit for `y > 0` and, beyond it, a count truncated at zero."""
    index = jnp.where(y > 0, index, 0)
    log_rate = index if alpha is None else index + log1p(-log1p_shortfall(alpha * jnp.exp(index)))
    return logit(zero_index, y > 0) + (y > 0) * (negbin(index, y, alpha, normalized) + log_gumbel_cdf(log_rate))
