"""Wald tests and the delta method."""

import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxecon.core.delta import degrees_of_freedom, estimates, needs_clusters, over_batch, propagate
from jaxecon.data.restrictions import read_restrictions, whole_terms
from jaxecon.errors import InputError, Status, listing
from jaxecon.numerics.factorizations import qr_factor, solve_upper
from jaxecon.numerics.linalg import mahalanobis
from jaxecon.results.estimates import Estimates
from jaxecon.results.fit import Fit
from jaxecon.results.test import Test
from jaxecon.runtime.compiling import compiled
from jaxecon.runtime.control import is_traced, namespace
from jaxecon.runtime.precision import real, tolerance


def _on_coefficients(result: Fit | Estimates, function: Callable[..., Any], coef: Array) -> Any:
    """Call a user's function with the coefficients: as a vector, or by name if it asks for them so."""
    structure = getattr(result.description, "structure", None)

    def by_name() -> Any:
        return dict(zip(map(str, result.names), coef, strict=True)) if structure is None else structure.unflatten(coef)

    with contextlib.suppress(ValueError):  # some built-in functions have no signature
        parameters = inspect.signature(function).parameters.values()
        wanted = [own.name for own in parameters if own.default is own.empty and own.kind is not own.VAR_KEYWORD]
        if len(wanted) > 1 and isinstance(named := by_name(), dict) and set(wanted) <= set(named):
            return function(**{name: named[name] for name in wanted})
    try:
        return function(coef)
    except (TypeError, IndexError, ValueError, AttributeError) as error:
        try:
            return function(by_name())
        except KeyError as missing:
            if not isinstance(missing.args[0], str):
                raise error from None
            raise InputError(f"There is no coefficient {missing}. They are {listing(result.names, 30)}.") from None


def _linearized(fit: Fit | Estimates, function: Callable[..., Any]) -> tuple[Any, Any, tuple[str, ...]]:
    """Return a function's values at the estimate, its Jacobian, and names for the values."""
    names: list[str] = []

    def flat(coef: Array) -> tuple[Array, Array]:
        value = _on_coefficients(fit, function, coef)
        parts = value if isinstance(value, Mapping) else {"": value}
        arrays = {str(key): jnp.asarray(part, real()) for key, part in parts.items()}
        names[:] = [f"{key}[{i}]" if a.ndim else key for key, a in arrays.items() for i in range(a.size)]
        vector = jnp.concatenate([array.ravel() for array in arrays.values()])
        return vector, vector

    # A missing coefficient spoils only the values that depend on it.
    coef = jnp.asarray(fit.coef)
    jacobian, values = jax.jacfwd(flat, has_aux=True)(jnp.where(jnp.isnan(coef), 1, coef))
    values = jnp.where(((jacobian != 0) & jnp.isnan(coef)).any(1), jnp.nan, values)
    return values, jacobian, tuple(f"f{name}" if name[:1] in ("", "[") else name for name in names)


_over_results = functools.partial(over_batch, kinds=(Fit, Estimates))


@_over_results
def delta(fit: Fit | Estimates, function: Callable[..., Any]) -> Estimates:
    """Estimate `function(fit.coef)` with delta-method standard errors. A dict of values names them.

    The function may instead take the coefficients by name: `lambda b: b["age"]`, or `lambda a, b: a / b`.

    >>> fit = je.ols("lwg ~ age + I(age**2)", je.datasets.mroz())
    >>> je.delta(fit, lambda b: {"peak age": -b[1] / (2 * b[2])}).names
    ('peak age',)
    """
    return estimates(fit, *_linearized(fit, function), "Delta method")


@_over_results
def wald(fit: Fit | Estimates, restrictions: Any) -> Test:
    """Test restrictions on a fit, or on any estimates, with their covariance: F where the table has t, else chi-square.

    They are text such as `"a + b = 1, c = 0"`, whole terms such as `"C(year)"`, a pair `(R, r)`, or a function of
    `coef` that is zero under the null.

    >>> fit = je.logit("lfp ~ k5 + k618 + age", je.datasets.mroz())
    >>> je.wald(fit, "k5 = k618").df.item()
    1
    """
    names, tested = tuple(map(str, fit.names)), None
    if callable(restrictions):
        excess, jacobian, _ = _linearized(fit, restrictions)
    else:
        if (members := whole_terms(restrictions, names, _terms_of(fit, names))) is not None:
            restrictions, tested = np.eye(len(names))[members], _not_dropped(fit)[members]
        xp, (jacobian, target), coef = namespace(read_restrictions(restrictions, names), fit.coef)
        jacobian = jacobian if tested is None else jacobian * tested[:, None]
        excess = xp.where(jacobian == 0, 0, jacobian * coef).sum(1) - target
    tested = np.ones(len(jacobian), bool) if tested is None else tested
    loading, inner, _ = propagate(fit, jacobian)
    stat = _wald_statistic(excess, jacobian, loading, inner, tested, getattr(fit, "stats", {}).get("noise"))
    if not is_traced(stat) and np.isnan(stat):
        _explain_undefined(fit, np.asarray(jacobian), np.asarray(tested))
    if fit.df is None:
        _, stat, count = namespace(stat, tested.sum())
        return Test(stat, count, "Wald test")
    factor: Any = 1.0
    if len(jacobian) == 1 or not fit.vcov_info.own_df:
        df = degrees_of_freedom(fit, jacobian[:1], loading[:1])[0]
    elif (freedom := fit.freedom()) is None:
        raise needs_clusters()
    else:
        df, factor = freedom().joint(loading, tested)
    _, stat, df, factor, count = namespace(stat, df, factor, tested.sum())
    if not is_traced(stat, factor) and np.isnan(factor):
        raise InputError(f"The clusters carry too little information to test {count} restrictions jointly under CR2.")
    return Test(stat * factor / count, (count, df), "Wald test")


def _terms_of(result: Fit | Estimates, names: tuple[str, ...]) -> tuple[str, ...]:
    predictor = getattr(result.description, "predictor", None)
    return (
        tuple(re.sub(r"\[[^\]]*\]", "", name) for name in names) if predictor is None else predictor.coefficient_terms()
    )


def _not_dropped(result: Fit | Estimates) -> Any:
    """Mark the coefficients that a test of their term counts: all but those dropped as collinear."""
    xp, coef, status = namespace(result.coef, result.status if isinstance(result, Fit) else Status.SEPARATED)
    return ~xp.isnan(coef) | (status != int(Status.OK))


@compiled()
def _wald_statistic(
    excess: Array, jacobian: Array, loading: Array, inner: Array, tested: Array, noise: Array | None
) -> Array:
    # Orthonormal restrictions test the same thing, without the squared condition number of R V R'.
    # The statistic is the same after any fixed recombination, so the one that is chosen needs no derivative.
    scale = jnp.sqrt(jnp.maximum(jnp.diagonal(inner), jnp.finfo(inner.dtype).tiny))
    r = qr_factor(jnp.concatenate([(loading * scale).T, jnp.diag(1.0 * ~tested)]))
    independent = jnp.all(jnp.abs(jnp.diagonal(r)) > tolerance(1e-11) * jnp.linalg.norm(r, axis=0))
    mix = solve_upper(r, jnp.eye(len(r), dtype=r.dtype)).T
    rotated = mix @ loading
    stat = mahalanobis(mix @ excess, rotated @ inner @ rotated.T, tested)
    if noise is not None:  # a perfect fit rejects for certain, unless the restrictions hold to rounding
        rounding = jnp.all(jnp.abs(excess) <= jnp.abs(jacobian) @ noise)
        stat = jnp.where(noise.any(), jnp.where(rounding, jnp.nan, jnp.inf), stat)
    return jnp.where(independent & tested.any(), stat, jnp.nan)


def _explain_undefined(fit: Fit | Estimates, jacobian: np.ndarray, tested: np.ndarray) -> None:
    lacking = (jacobian != 0).any(0) & np.isnan(np.asarray(fit.se))
    if lacking.any():
        terms = listing(name for name, flag in zip(fit.names, lacking, strict=True) if flag)
        raise InputError(f"The restrictions involve {terms}, for which the fit has no estimate or no standard error.")
    if not tested.any():
        raise InputError("Every coefficient of the term was dropped as collinear, so there is nothing to test.")
    if not np.any(getattr(fit, "stats", {}).get("noise", 0)):
        raise InputError(
            "The restrictions are rank-deficient under this covariance: some are redundant or fixed by constraints, "
            "they are not finite at the estimate, or there are more of them than clusters."
        )
