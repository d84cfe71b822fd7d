"""Carry a fit's covariance over to functions of its coefficients."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxecon.errors import InputError, Status, warn
from jaxecon.results.estimates import Estimates
from jaxecon.results.fit import Fit, Solutions
from jaxecon.runtime.control import is_traced, namespace


def require_fit(fit: Any, wanted: str) -> None:
    """Refuse anything but a `Fit`."""
    if not isinstance(fit, Fit):
        raise InputError(f"{wanted} takes a Fit, not {type(fit).__name__}.")


def over_batch(function: Callable[..., Any], kinds: tuple[type, ...] = (Fit,)) -> Callable[..., Any]:
    """Let a function of one result take a batch of them."""

    @functools.wraps(function)
    def mapped(fit: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(fit, kinds):
            allowed = " or ".join(kind.__name__ for kind in kinds)
            raise InputError(f"{function.__name__} takes a {allowed}, not {type(fit).__name__}.")
        if np.ndim(fit.coef) == 1:
            return function(fit, *args, **kwargs)
        if getattr(fit, "_state", None) is None:
            return jax.vmap(lambda one: mapped(one, *args, **kwargs))(fit)
        xp, results = namespace([function(one, *args, **kwargs) for one in fit._state.split(fit)])
        return jax.tree.map(lambda *leaves: xp.stack(leaves), *results)

    return mapped


def usable_coef(fit: Fit) -> Any:
    """Return coefficients that predict as the fit does, with numbers in place of those that have no estimate."""
    xp, coef, status = namespace(fit.coef if fit.solutions is None else fit.solutions.coef, fit.status)
    return xp.where(status == int(Status.BAD_INPUT), xp.nan, coef)


def open_solutions(fit: Fit, in_sample: bool = False) -> Solutions | None:
    """Return the fit's equivalent solutions, or None if it is known that predictions cannot tell them apart."""
    if fit.solutions is None:
        return None
    solutions = fit.solutions
    if in_sample:  # only separation, or a weight of zero, can leave a row of the sample undetermined
        live = fit._state.sample.live()
        xp, null, unbounded, live = namespace(
            solutions.null, fit._state.optimum.unbounded, True if live is None else live
        )
        solutions = solutions._replace(null=xp.where(unbounded.any() | ~live.all(), null, 0))
    return solutions if is_traced(solutions) or np.asarray(solutions.null).any() else None


def warn_if_undetermined(fit: Fit, lost: Any, what: str) -> None:
    """Say why results are NaN, unless separation is the cause, which the fit has said."""
    if not is_traced(lost, fit.status) and np.any(np.asarray(lost)) and int(fit.status) != Status.SEPARATED:
        warn([f"{what} are NaN: the design is collinear, and the data do not identify them."])


def _lacking(result: Any, estimable: bool) -> Any:
    """Mark the coefficients that leave a function of them without a standard error."""
    xp, coef, se = namespace(result.coef, result.se)
    if not estimable:
        return xp.isnan(se)
    # With its state, a fit has the covariance of all that is estimable. Without it, only that of its finite terms.
    known = xp.isnan(coef) if result._state is not None else xp.isnan(coef) & (namespace(usable_coef(result))[1] == 0)
    return xp.isnan(se) & ~known


def propagate(result: Any, jacobian: Any, *, estimable: bool = False) -> tuple[Any, Any, Any]:
    """Return `loading` and `inner`, whose sandwich is the delta-method covariance, and the degrees of freedom.

    A function of a coefficient that has no standard error has none either, unless the caller knows it to be
    `estimable`: the same for all the equivalent solutions. Working coordinates avoid the cancellation in `J V J'`.
    """
    xp, jacobian, coef, lacking, df, (own, inner) = namespace(
        jacobian, result.coef, _lacking(result, estimable), result.df, result.factored_vcov()
    )
    loading = jacobian if own is None else jacobian @ xp.nan_to_num(own)
    if lacking.any() if xp is np else True:
        loading = xp.where(((jacobian != 0) & lacking).any(-1, keepdims=True), xp.nan, loading)
    if df is not None:
        # Satterthwaite's degrees of freedom differ among coefficients; a function takes the least that it touches.
        varies = result.description.vcov_name.startswith("CR2")
        df = (
            xp.where((jacobian != 0) & ~xp.isnan(coef), df, df.max()).min(-1)
            if varies
            else xp.full(len(jacobian), df[0])
        )
    return loading, inner, df


def estimates(
    fit: Fit | Estimates,
    values: Any,
    jacobian: Any,
    names: Sequence[Any],
    title: str,
    *,
    estimable: bool = False,
    **rest: Any,
) -> Estimates:
    """Return functions of a fit's coefficients with their delta-method covariance."""
    loading, inner, df = propagate(fit, jacobian, estimable=estimable)
    about, tau = fit.description, getattr(fit, "tau", None)
    return Estimates(
        values, loading, inner, df, fit.nobs, names, title, about.outcome, about.vcov_name, tau=tau, **rest
    )
