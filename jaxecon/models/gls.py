"""Generalized least squares, with a known or an estimated error covariance."""

import dataclasses
from typing import Any, Unpack

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxecon.covariance.requests import time_order
from jaxecon.data import columns, outcomes
from jaxecon.data.sample import PerRow, Sample
from jaxecon.errors import InputError, choose
from jaxecon.linear.autoregression import Autoregression
from jaxecon.linear.feasible import Errors, FeasibleState, Heteroskedasticity, Whitened, for_the_data
from jaxecon.linear.least_squares import least_squares
from jaxecon.linear.state import WEIGHTED, WHITENED
from jaxecon.models.common import LinearOptions
from jaxecon.models.linear import read_linear, solved_state
from jaxecon.numerics.factorizations import cholesky, solve_upper
from jaxecon.results.fit import Fit
from jaxecon.rows.blocks import Rows
from jaxecon.rows.layout import Layout, bucket
from jaxecon.runtime.compiling import compiled
from jaxecon.runtime.control import is_traced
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
        return solved_state(sample, rows, request).finished("Generalized least squares", WEIGHTED)

    sample, request = read_linear(X, y, options, settings=omega)
    _refuse_weights(sample, "gls with a full omega")
    rows = sample.rows(outcomes.continuous(sample))
    whitened, log_determinant = _whiten(rows, _read_omega(omega, sample), sample.layout)
    if not is_traced(log_determinant) and not np.isfinite(log_determinant):
        raise InputError("omega is not positive definite.")
    state = solved_state(sample, whitened, request)
    optimum = for_the_data(state.optimum, Whitened(None, {}, -log_determinant / 2))
    return dataclasses.replace(state, optimum=optimum, outcome=rows.y).finished("Generalized least squares", WHITENED)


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
    model: Errors = _autoregression(sample) if errors == "ar1" else Heteroskedasticity(intercept)
    whitened = model.whitened(rows, rows, first)
    if not is_traced(rho := whitened.parameters.get("rho", 0.0)) and not abs(float(rho)) < 1:
        raise InputError(
            "The residuals' autocorrelation is not between -1 and 1. Difference the series, or use je.HAC."
        )
    optimum = for_the_data(least_squares(whitened.rows, intercept), whitened._replace(rows=None))
    own: dict[str, Any] = {"data": rows, "errors": model, "parameters": whitened.parameters}
    state = FeasibleState(sample=sample, rows=whitened.rows, optimum=optimum, request=request, outcome=rows.y, **own)
    if errors == "ar1":
        return state.finished("Feasible GLS, AR(1)", WHITENED)
    return state.finished("Feasible GLS, heteroskedastic", WEIGHTED)


def _autoregression(sample: Sample) -> Autoregression:
    _refuse_weights(sample, "fgls with errors='ar1'")
    order, periods, valid = time_order(sample.vectors.get("time"), sample)
    breaks = sample.n if is_traced(periods) else bucket(1 + int((np.diff(periods[: sample.n]) != 1).sum()))
    return Autoregression(order, periods, valid, sample.layout, breaks)


def _refuse_weights(sample: Sample, model: str) -> None:
    if given := sample.weight_options():
        raise InputError(f"{model} cannot also use {' and '.join(given)}: the error covariance sets the weights.")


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
