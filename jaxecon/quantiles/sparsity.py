"""The density of the errors at a quantile, on which its standard errors rest. The conventions are quantreg's."""

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import ndtri

from jaxecon.numerics.elementwise import safe_divide
from jaxecon.numerics.normal import normal_pdf
from jaxecon.numerics.selection import sample_quantile
from jaxecon.runtime.precision import tolerance

_Z_975 = 1.959963984540054


def hall_sheather(tau: Array, n: Array) -> Array:
    """Return the bandwidth, in units of probability."""
    z = ndtri(tau)
    return (_Z_975**2 * 1.5 * normal_pdf(z) ** 2 / ((2 * z**2 + 1) * n)) ** (1 / 3)


def bandwidth(tau: Array, n: Array) -> Array:
    """Return Hall and Sheather's bandwidth, halved until `tau` plus or minus it is a probability."""
    width = hall_sheather(tau, n)
    halvings = jnp.maximum(jnp.floor(jnp.log2(width / jnp.minimum(tau, 1 - tau))) + 1, 0)
    return width / 2 ** lax.stop_gradient(halvings)


def kernel_density(resid: Array, counts: Array, tau: Array) -> Array:
    """Return Powell's estimate for each row; NaN if the middle half of the residuals are tied."""
    n = counts.sum()
    deviation = jnp.sqrt(jnp.square(resid - resid @ counts / n) @ counts / (n - 1))
    quartiles = lax.map(lambda share: sample_quantile(resid, counts, share), jnp.array([0.25, 0.75], resid.dtype))
    width = bandwidth(tau, n)
    scale = (ndtri(tau + width) - ndtri(tau - width)) * jnp.minimum(deviation, (quartiles[1] - quartiles[0]) / 1.34)
    return normal_pdf(resid * (1 / scale)) * (1 / scale)


def difference_density(spacing: Array, size: Array, width: Array) -> Array:
    """Return Hendricks and Koenker's estimate from each row's rise in fit, whose terms are of magnitude `size`."""
    return jnp.where(spacing > tolerance(1e-11) * size, safe_divide(2 * width, spacing), 0)


def nearest_residuals(resid: Array, counts: Array, tau: Array, rank: Array, room: int) -> tuple[Array, Array, Array]:
    """Return the ranks, sorted values and mask of the smallest nonzero residuals, whose slope is the sparsity."""
    n = counts.sum()
    wanted = jnp.maximum(rank + 1, jnp.ceil(n * hall_sheather(tau, n))) + 1
    ranks = (resid == 0).astype(counts.dtype) @ counts + 1 + jnp.arange(room)
    order = jnp.argsort(jnp.abs(resid))
    values = resid[order[jnp.minimum(jnp.searchsorted(jnp.cumsum(counts[order]), ranks), len(resid) - 1)]]
    used = (jnp.arange(room) < wanted) & (ranks[0] + wanted - 1 <= n)
    return ranks / (n - rank), jnp.where(used, jnp.sort(jnp.where(used, values, jnp.inf)), 0), used
