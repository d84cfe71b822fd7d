"""Generalized least squares, with a known or an estimated error covariance."""

import dataclasses
from typing import Any, Unpack

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxecon.core.optimum import Optimum
from jaxecon.core.state import FitState
from jaxecon.covariance.requests import Request, time_order
from jaxecon.data import columns, outcomes
from jaxecon.data.sample import PerRow, Sample
from jaxecon.errors import InputError, choose
from jaxecon.linear.autoregression import prais_winsten
from jaxecon.linear.least_squares import least_squares
from jaxecon.models.common import LinearOptions
from jaxecon.models.linear import linear_fit, read_linear
from jaxecon.numerics.elementwise import safe_divide
from jaxecon.numerics.factorizations import cholesky, solve_upper
from jaxecon.results.fit import Fit
from jaxecon.rows.blocks import Rows
from jaxecon.rows.layout import Layout, bucket
from jaxecon.runtime.compiling import compiled
from jaxecon.runtime.control import is_traced, namespace
from jaxecon.runtime.precision import real, tolerance


def gls(X: Any, y: Any = None, *, omega: Any, **options: Unpack[LinearOptions]) -> Fit:
    """Minimize `r' inv(omega) r`, where the errors' covariance is `omega` up to a scale that is estimated.

    `omega` is n by n, or a vector for its diagonal. Rows dropped for missing values are dropped from it too.

    >>> engel = je.datasets.engel()
    >>> fit = je.gls("foodexp ~ income", engel, omega=engel.income**2)
    """
    if isinstance(omega, str) or np.ndim(omega) == 1:
        sample, request = read_linear(X, y, options, per_row={"omega": PerRow(omega)})
        variance = sample.vectors["omega"]
        if not is_traced(variance) and (variance <= 0).any():
            raise InputError(f"omega is not positive definite: its diagonal holds {variance.min():g}.")
        rows = sample.rows(outcomes.continuous(sample))
        rows = _reweighted(rows, sample.layout.pack(1 / variance))
        optimum = least_squares(rows, sample.codings[0].intercept)
        return linear_fit("Generalized least squares", FitState(sample, rows, optimum, request))

    sample, request = read_linear(X, y, options, settings=omega)
    _refuse_weights(sample, "gls with a full omega")
    rows = sample.rows(outcomes.continuous(sample))
    whitened, log_determinant = _whiten(rows, _read_omega(omega, sample), sample.layout)
    if not is_traced(log_determinant) and not np.isfinite(log_determinant):
        raise InputError("omega is not positive definite.")
    optimum = _with_jacobian(least_squares(whitened, sample.codings[0].intercept), -log_determinant / 2)
    return linear_fit("Generalized least squares", _whitened_source(sample, rows, whitened, optimum, request))


def fgls(
    X: Any,
    y: Any = None,
    *,
    errors: str = "heteroskedastic",
    time: Any = None,
    **options: Unpack[LinearOptions],
) -> Fit:
    """Fit by least squares with an error covariance estimated from the residuals.

    `"heteroskedastic"` weights by the inverse of `exp(x'g)`, from regressing log squared residuals on the
    regressors. `"ar1"` is iterated Prais-Winsten, with the autocorrelation in `fit.rho`; its `time` gives each
    row's period, and without that rows are consecutive.

    >>> fit = je.fgls("foodexp ~ income", je.datasets.engel())
    """
    if choose("errors", errors, ("heteroskedastic", "ar1")) != "ar1" and time is not None:
        raise InputError("time= applies only to errors='ar1'.")
    sample, request = read_linear(X, y, options, per_row={"time": PerRow(time, "period")})
    rows, intercept = sample.rows(outcomes.continuous(sample)), sample.codings[0].intercept
    first = least_squares(rows, intercept)
    if not is_traced(first) and np.any(first.stats["noise"]):
        raise InputError("The regressors fit the outcome exactly, so there are no errors whose covariance to estimate.")
    if errors == "heteroskedastic":
        variance = least_squares(auxiliary := _log_squared_residuals(rows, first, intercept), True)
        rows = _reweighted(rows, _precision(auxiliary, variance))
        return linear_fit(
            "Feasible GLS, heteroskedastic", FitState(sample, rows, least_squares(rows, intercept), request)
        )

    _refuse_weights(sample, "fgls with errors='ar1'")
    order, periods, valid = time_order(sample.vectors.get("time"), sample)
    breaks = sample.n if is_traced(periods) else bucket(1 + int((np.diff(periods[: sample.n]) != 1).sum()))
    found = prais_winsten(rows, first, order, periods, valid, sample.layout, breaks)
    whitened, rho, log_jacobian, status, n_iter = found
    if not is_traced(rho) and not abs(float(rho)) < 1:
        raise InputError(
            "The residuals' autocorrelation is not between -1 and 1. Difference the series, or use je.HAC."
        )
    optimum = _with_jacobian(least_squares(whitened, intercept), log_jacobian)
    xp, solved, iterated = namespace(optimum.status, status)
    stats = optimum.stats | {"rho": rho, "n_params": optimum.stats["n_params"] + 1}
    optimum = dataclasses.replace(optimum, stats=stats, status=xp.maximum(solved, iterated), n_iter=n_iter)
    return linear_fit("Feasible GLS, AR(1)", _whitened_source(sample, rows, whitened, optimum, request))


def _refuse_weights(sample: Sample, model: str) -> None:
    if sample.weighting():
        raise InputError(f"{model} cannot also use {sample.weighting()}: the error covariance sets the weights.")


def _whitened_source(sample: Sample, rows: Rows, whitened: Rows, optimum: Optimum, request: Request) -> FitState:
    return FitState(sample, whitened, optimum, request, response=rows.y, transformed="whitened")


def _read_omega(omega: Any, sample: Sample) -> Any:
    if columns.library_of(omega) == "pandas" and np.ndim(omega) == 2:
        omega = sample.table.reindexed(sample.table.reindexed(omega, "omega").T, "omega")
    matrix = columns.numeric(columns.normalize(columns.raw_array(omega, "omega"), "omega"), "omega")
    given = len(sample.used())
    if matrix.shape != (given, given):
        raise InputError(f"omega has shape {matrix.shape}, but the data has {given} rows.")
    matrix = matrix if sample.kept is None else matrix[np.ix_(sample.kept, sample.kept)]
    if not is_traced(matrix):
        columns.require_finite(matrix.ravel(), "omega")
        scale = np.sqrt(np.abs(np.diagonal(matrix)))
        if (np.abs(matrix - matrix.T) > 1e-7 * np.outer(scale, scale)).any():
            raise InputError("omega is not symmetric, so it is not positive definite.")
    return matrix.astype(real())


@compiled()
def _reweighted(rows: Rows, precision: Array) -> Rows:
    return rows._replace(weights=rows.weights * precision)


@compiled()
def _with_jacobian(optimum: Optimum, log_jacobian: Array) -> Optimum:
    """State the likelihoods for the data and not for their whitened form."""
    shifted = {name: optimum.stats[name] + log_jacobian for name in ("loglik", "loglik_null")}
    return dataclasses.replace(optimum, stats=optimum.stats | shifted)


@compiled("layout")
def _whiten(rows: Rows, omega: Array, layout: Layout) -> tuple[Rows, Array]:
    rows, root = rows.less_offset(), cholesky(omega)
    # Reversing the rows and columns of a lower triangle makes it an upper one.
    X, y = (layout.pack(solve_upper(root.T[::-1, ::-1], layout.unpack(v).T[::-1])[::-1].T) for v in (rows.X[0], rows.y))
    pivots = jnp.diagonal(root) ** 2
    log_determinant = jnp.where(
        jnp.all(pivots > tolerance(1e-13) * jnp.diagonal(omega)), jnp.log(pivots).sum(), jnp.nan
    )
    return rows._replace(X=(X,), y=y + 0 * log_determinant), log_determinant


@compiled("intercept")
def _log_squared_residuals(rows: Rows, first: Optimum, intercept: bool) -> Rows:
    """Return the variance regression. A residual that is zero to rounding says nothing of the variance."""
    X, y = rows.X[0], rows.less_offset().y
    residual = y - first.coef @ X
    informative = jnp.abs(residual) > tolerance(1e-12) * (jnp.abs(y) + jnp.abs(first.coef) @ jnp.abs(X))
    counts = rows.counts * informative
    squares = jnp.where(counts > 0, residual**2 * safe_divide(rows.weights, rows.counts), 1)
    design = X if intercept else jnp.concatenate([jnp.ones_like(X[:, :1]), X], 1)
    return Rows((design,), jnp.log(squares), counts, counts)


@compiled()
def _precision(auxiliary: Rows, variance: Optimum) -> Array:
    return jnp.exp(-jnp.clip(variance.coef @ auxiliary.X[0], -700, 700))
