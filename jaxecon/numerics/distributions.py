"""Tail probabilities and critical values: SciPy's for concrete numbers, JAX's under a transformation."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy import special as jsp

from jaxecon.numerics.logarithm import log1p
from jaxecon.numerics.normal import LOG_ROOT_2PI
from jaxecon.numerics.special import stirling_remainder
from jaxecon.runtime.compiling import compiled
from jaxecon.runtime.control import is_traced, on_device, pvary, when
from jaxecon.runtime.derivatives import frozen, ruled
from jaxecon.runtime.precision import real


def _scipy() -> Any:
    from scipy import special

    return special


def chi2_tail(stat: Any, df: Any) -> Any:
    """Return `P(chi-square(df) > stat)`."""
    if is_traced(stat, df):
        return jsp.gammaincc(df / 2, jnp.maximum(stat, 0) / 2)
    return _scipy().chdtrc(np.asarray(df), np.maximum(np.asarray(stat), 0))


def f_tail(stat: Any, df_top: Any, df_bottom: Any) -> Any:
    """Return `P(F(df_top, df_bottom) > stat)`."""
    if is_traced(stat, df_top, df_bottom):
        return _f_tail(stat, df_top, df_bottom)
    return _scipy().fdtrc(np.asarray(df_top), np.asarray(df_bottom), np.maximum(np.asarray(stat), 0))


def two_sided(stat: Any, df: Any) -> Any:
    """Return `P(|T| > |stat|)` for Student's t, or for the normal if `df` is None."""
    if df is not None:
        return f_tail(stat * stat, 1.0, df)
    erfc = jsp.erfc if is_traced(stat) else _scipy().erfc
    return erfc(abs(stat) * 0.5**0.5)


def critical_value(level: Any, df: Any) -> Any:
    """Return `c` with `P(|T| <= c) = level` for Student's t, or for the normal if `df` is None."""
    tail = (1 - level) / 2
    if is_traced(level, df):
        return -jsp.ndtri(tail) if df is None else _t_critical_value(tail, jnp.asarray(df, real()))
    if df is None:
        return -_scipy().ndtri(tail)
    if on_device(df) and df.min() == df.max():
        return jnp.full(df.shape, critical_value(level, np.asarray(df.min())))
    # A study has millions of entries but few distinct ones, and the inverse is slow.
    distinct, where = np.unique(np.asarray(df), return_inverse=True)
    return -_scipy().stdtrit(distinct, tail)[where]


def _exp_sinh_rule(step: float, reach: tuple[float, float]) -> tuple[np.ndarray, np.ndarray]:
    """Return nodes and weights that integrate over the positive half line what decays on a scale of one."""
    places = np.arange(*reach, step)
    nodes = np.exp(places - np.exp(-places))
    return nodes, step * nodes * (1 + np.exp(-places))


_NODES, _WEIGHTS = _exp_sinh_rule(0.1, (-3.5, 4.3))


def _log_gamma_excess(x: Array) -> Array:
    """Return `log gamma(x)` less Stirling's formula."""
    small = jnp.minimum(x, 10)
    direct = jsp.gammaln(small) - (small - 0.5) * jnp.log(small) + small - LOG_ROOT_2PI
    return jnp.where(x < 10, direct, stirling_remainder(1 / x))


def _log_odds_density(a: Array, b: Array, distance: Array) -> Array:
    """Return the density of a beta variable's log odds, at a distance from their mode `log(a / b)`."""
    # By symmetry the smaller parameter can come first, and then nothing large cancels.
    less, total, distance = jnp.where(a < b, a, b), a + b, jnp.where(a < b, distance, -distance)
    near = jnp.minimum(distance, 700)
    fall = total * (log1p(less / total * jnp.expm1(near)) + (distance - near)) - less * distance
    peak = _log_gamma_excess(total) - _log_gamma_excess(a) - _log_gamma_excess(b) - LOG_ROOT_2PI
    return jnp.sqrt(a * b / total) * jnp.exp(peak - fall)


@compiled()
def beta_tail(a: Array, b: Array, odds: Array) -> Array:
    """Return `P(B / (1 - B) > odds)` for `B ~ Beta(a, b)`.

    It integrates the smaller tail. Unlike `betainc`, that is differentiable in `a` and `b`, and holds at any size.
    """
    a, b, odds = jnp.broadcast_arrays(*(jnp.asarray(part, real()) for part in (a, b, odds)))
    at_an_end = (odds == 0) | (odds == jnp.inf)
    inner = jnp.where(at_an_end, 1, odds)
    distance, share = jnp.log(inner * b / a), inner / (1 + inner)
    slope, curvature = (b * inner - a) / (1 + inner), (a + b) * share / (1 + inner)
    stride = frozen(jnp.where(distance > 0, 1, -1) / (jnp.abs(slope) + jnp.sqrt(curvature)))
    places = distance[..., None] + stride[..., None] * _NODES.astype(real())
    tail = jnp.abs(stride) * (_log_odds_density(a[..., None], b[..., None], places) * _WEIGHTS.astype(real())).sum(-1)
    return jnp.where(at_an_end, odds == 0, jnp.where(distance > 0, tail, 1 - tail))


@compiled()
def _f_tail(stat: Array, df_top: Array, df_bottom: Array) -> Array:
    return beta_tail(df_top / 2, df_bottom / 2, jnp.maximum(stat, 0) * df_top / df_bottom)


def _t_excess(t: Array, tail: Array, df: Array) -> Array:
    """Return the log of the probability beyond `t` over `tail`."""
    return jnp.log(_f_tail(t * t, 1.0, df) / (2 * tail))


def _t_slope(t: Array, df: Array) -> Array:
    """Return the derivative of `_t_excess` in `log t`."""
    return -2 * _log_odds_density(0.5 + 0 * df, df / 2, 2 * jnp.log(t)) / _f_tail(t * t, 1.0, df)


@compiled()
@ruled(lambda t, along, tail, df: -t * along(functools.partial(_t_excess, t)) / _t_slope(t, df))
def _t_critical_value(tail: Array, df: Array) -> Array:
    def solve(df: Array) -> Array:
        # On log scales the tail is concave and nearly straight, however heavy it is.
        start = pvary(-jsp.ndtri(tail) * jnp.ones(df.shape, real()), df)
        return lax.fori_loop(0, 7, lambda _, t: t * jnp.exp(-_t_excess(t, tail, df) / _t_slope(t, df)), start)

    # Many estimates usually share their degrees of freedom.
    first = df.ravel()[0]
    return when((df != first).any(), lambda _: solve(df), jnp.broadcast_to(solve(first), df.shape))
