"""Carry a fit's covariance over to functions of its coefficients."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxecon.core.inference import ROUNDING
from jaxecon.errors import InputError, Status, warn
from jaxecon.results.estimates import Estimates
from jaxecon.results.fit import Fit
from jaxecon.results.info import Capability, Solutions
from jaxecon.runtime.control import is_traced, namespace
from jaxecon.runtime.precision import tolerance


def require_fit(fit: Any, wanted: str, capability: Capability = Capability.NONE) -> None:
    """Refuse anything but a `Fit` of a model with this capability."""
    if not isinstance(fit, Fit):
        raise InputError(f"{wanted} takes a Fit, not {type(fit).__name__}.")
    fit.require(capability, wanted)


def over_batch(function: Callable[..., Any], kinds: tuple[Any, ...] = (Fit,)) -> Callable[..., Any]:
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
        state = fit.state("predict")
        live = state.sample.live()
        xp, null, unbounded, live = namespace(solutions.null, state.optimum.unbounded, True if live is None else live)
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


def propagate(result: Fit | Estimates, jacobian: Any, *, estimable: bool = False) -> tuple[Any, Any, Any]:
    """Return `loading` and `inner`, whose sandwich is the delta-method covariance, and whether any is only rounding.

    A function of a coefficient that has no standard error has none either, unless the caller knows it to be
    `estimable`: the same for all the equivalent solutions. Working coordinates avoid the cancellation in `J V J'`.
    """
    xp, jacobian, lacking, (own, inner) = namespace(jacobian, _lacking(result, estimable), result.factored_vcov())
    loading = jacobian if own is None else jacobian @ xp.nan_to_num(own)
    if lacking.any() if xp is np else True:
        loading = xp.where(((jacobian != 0) & lacking).any(-1, keepdims=True), xp.nan, loading)
    if not result.vcov_info.clustered:
        return loading, inner, False
    # Few clusters leave the covariance singular.
    uncancelled = xp.square(xp.abs(loading) @ xp.sqrt(xp.abs(xp.diagonal(inner))))
    only_rounding = ((loading @ inner) * loading).sum(-1) < tolerance(ROUNDING) * uncancelled
    return xp.where(only_rounding[:, None], xp.nan, loading), inner, only_rounding.any()


def degrees_of_freedom(result: Fit | Estimates, jacobian: Any, loading: Any) -> Any:
    """Return those of each function's t, or None for the normal."""
    xp, df, jacobian = namespace(result.df, jacobian)
    if df is None or not result.vcov_info.own_df:
        return None if df is None else xp.full(len(jacobian), df[0])
    if (freedom := result.freedom()) is not None:
        return freedom().each(loading)
    touched = namespace(jacobian)[1] != 0
    if not is_traced(touched) and (touched.sum(1) > 1).any():
        raise needs_clusters()
    return xp.where(touched.sum(1) > 1, xp.nan, df[touched.argmax(1)])


def needs_clusters() -> InputError:
    return InputError(
        "Under CR2 a function or test of several coefficients needs the data for its degrees of freedom, and a result "
        "carries only its estimates across a JAX transformation. Compute it inside the transformed function."
    )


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
    loading, inner, only_rounding = propagate(fit, jacobian, estimable=estimable)
    if not is_traced(only_rounding) and only_rounding:
        warn(["Some clustered standard errors are zero but for rounding, so they are NaN."])
    df = degrees_of_freedom(fit, jacobian, loading)
    rest |= {"tau": getattr(fit, "tau", None), "status": fit.status, "_freedom": fit.freedom()}
    return Estimates(values, loading, inner, df, fit.nobs, names, title, fit.description.outcome, fit.vcov_info, **rest)
