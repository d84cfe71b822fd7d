"""Carry a fit's covariance over to functions of its coefficients."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxecon.errors import InputError, Status
from jaxecon.numerics.control import namespace
from jaxecon.results.estimates import Estimates
from jaxecon.results.fit import Fit


def require_fit(fit: Any, wanted: str) -> None:
    """Refuse anything but a `Fit`."""
    if not isinstance(fit, Fit):
        raise InputError(f"{wanted} takes a Fit, not {type(fit).__name__}.")


def over_batch(function: Callable[..., Any]) -> Callable[..., Any]:
    """Let a function of one fit take a batch of them."""

    @functools.wraps(function)
    def mapped(fit: Fit, *args: Any, **kwargs: Any) -> Any:
        require_fit(fit, function.__name__)
        if np.ndim(fit.coef) == 1:
            return function(fit, *args, **kwargs)
        if fit._source is None:
            return jax.vmap(lambda one: mapped(one, *args, **kwargs))(fit)
        results = [function(one, *args, **kwargs) for one in fit._source.split(fit)]
        xp, results = namespace(results)
        return jax.tree.map(lambda *leaves: xp.stack(leaves), *results)

    return mapped


def usable_coef(fit: Fit) -> Any:
    """Return coefficients that predict as the fit does, with zero for a dropped column."""
    if fit._source is not None:
        xp, coef, status = namespace(fit._source.optimum.coef, fit.status)
        return xp.where(status == int(Status.BAD_INPUT), xp.nan, coef)
    xp, coef, status = namespace(fit.coef, fit.status)
    failed = (status == int(Status.SEPARATED)) | (status == int(Status.BAD_INPUT))
    return xp.where(xp.isnan(coef) & ~failed, 0, coef)


def propagate(fit: Fit, jacobian: Any, *, estimable: bool = False) -> tuple[Any, Any, Any]:
    """Return `loading` and `inner`, whose sandwich is the delta-method covariance, and the degrees of freedom.

    A function of a coefficient that has no standard error has none either, unless the caller knows it to be
    `estimable`: the same for all the equivalent solutions. Working coordinates avoid the cancellation in `J V J'`.
    """
    source = fit._source
    working = None if source is None else (source.optimum.to_coef, source.covariance)
    xp, jacobian, coef, vcov, df, working = namespace(jacobian, fit.coef, fit.vcov, fit.df, working)
    lacking = xp.isnan(xp.diagonal(vcov))
    if estimable:
        lacking = lacking & ~xp.isnan(coef)
    loading, inner = (jacobian, xp.nan_to_num(vcov)) if working is None else (jacobian @ working[0], working[1])
    if lacking.any() if xp is np else True:
        loading = xp.where(((jacobian != 0) & lacking).any(-1, keepdims=True), xp.nan, loading)
    if df is not None:
        # Satterthwaite's degrees of freedom differ among coefficients; a function takes the least that it touches.
        varies = fit.info.vcov_name.startswith("CR2")
        df = (
            xp.where((jacobian != 0) & ~xp.isnan(coef), df, df.max()).min(-1)
            if varies
            else xp.full(len(jacobian), df[0])
        )
    return loading, inner, df


def estimates(
    fit: Fit,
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
    return Estimates(values, loading, inner, df, fit.nobs, names, title, fit.info.outcome, fit.info.vcov_name, **rest)
