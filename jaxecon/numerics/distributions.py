"""Tail probabilities and critical values: SciPy's for concrete numbers, JAX's under a transformation."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy import special as jsp

from jaxecon.numerics.control import is_traced, kernel


def _scipy() -> Any:
    from scipy import special

    return special


def chi2_tail(stat: Any, df: Any) -> Any:
    """Return `P(chi-square(df) > stat)`."""
    if is_traced(stat, df):
        return jsp.gammaincc(lax.stop_gradient(df) / 2, jnp.maximum(stat, 0) / 2)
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
        return -jsp.ndtri(tail) if df is None else _t_critical_value(tail, df)
    if df is None:
        return -_scipy().ndtri(tail)
    # A study has millions of entries but few distinct ones, and the inverse is slow.
    distinct, where = np.unique(np.asarray(df), return_inverse=True)
    return -_scipy().stdtrit(distinct, tail)[where]


@kernel()
def _f_tail(stat: Array, df_top: Array, df_bottom: Array) -> Array:
    a, b = lax.stop_gradient((df_bottom / 2, df_top / 2))
    odds = jnp.maximum(stat, 0) * b / a
    # Each form is used where its argument is far from one, and so keeps its digits.
    central = odds * (a + 1) < b + 1
    x = jnp.where(central, odds, 1) / (1 + odds)
    value = jsp.betainc(jnp.where(central, b, a), jnp.where(central, a, b), x)
    return jnp.where(central, 1 - value, value)


@kernel()
def _t_critical_value(tail: Array, df: Array) -> Array:
    df = lax.stop_gradient(df)
    log_scale = jsp.gammaln((df + 1) / 2) - jsp.gammaln(df / 2) - 0.5 * jnp.log(jnp.pi * df)

    def newton(_: int, t: Array) -> Array:
        # On log scales the tail is concave and nearly straight, however heavy it is.
        beyond = _f_tail(t * t, 1.0, df) / 2
        density = jnp.exp(log_scale - (df + 1) / 2 * jnp.log1p(t * t / df))
        return t * jnp.exp(jnp.log(beyond / tail) * beyond / (t * density))

    return lax.fori_loop(0, 7, newton, -jsp.ndtri(tail) * jnp.ones_like(log_scale))
