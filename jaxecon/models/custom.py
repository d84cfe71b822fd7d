"""Estimators defined by the user's own function."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypedDict, Unpack

import numpy as np

from jaxecon.core.finish import finish
from jaxecon.covariance.independent import ROBUST
from jaxecon.covariance.requests import LEAST_SQUARES, LIKELIHOOD, Request
from jaxecon.custom.functions import Recipe, Stage, stage_curve, stage_log_likelihood, stage_row_loss
from jaxecon.custom.nonlinear import curve, fit_curve
from jaxecon.custom.prediction import CurvePredictor
from jaxecon.custom.rowwise import RowwiseScorer, minimize_rowwise
from jaxecon.custom.state import CurveState, RowwiseState
from jaxecon.data.parameters import flatten
from jaxecon.data.records import pack_records, read_records
from jaxecon.data.sample import PerRow, Sample
from jaxecon.data.table import Table, is_table
from jaxecon.errors import InputError, Status
from jaxecon.models.common import check_options
from jaxecon.results.fit import Fit
from jaxecon.results.info import Capability, Info
from jaxecon.rows.layout import Layout
from jaxecon.rows.reduction import map_rows
from jaxecon.runtime.control import is_traced
from jaxecon.solvers.smooth.minimize import Options


class CustomOptions(TypedDict, total=False):
    weights: Any
    freq_weights: Any
    vcov: Any
    method: str
    tol: float | None
    max_iter: int | None


def mestimate(loss: Callable[..., Any], start: Any, *data: Any, **options: Unpack[CustomOptions]) -> Fit:
    """Minimize the sum of `loss(params, *row)`, a smooth JAX function of one row of each array in `data`.

    `start` is an array or a dict of arrays, whose keys name the coefficients. The covariance is the sandwich,
    `"HC0"` by default: the inverse Hessian alone is right only for a likelihood.

    >>> y = je.datasets.engel().foodexp
    >>> je.mestimate(lambda p, y: (y - p["mean"]) ** 2, {"mean": 0.0}, y).names
    ('mean',)
    """
    return _fit_rowwise(loss, start, data, options, likelihood=False)


def mle(loglik: Callable[..., Any], start: Any, *data: Any, **options: Unpack[CustomOptions]) -> Fit:
    """Maximize the sum of `loglik(params, *row)`, a smooth JAX function of one row of each array in `data`.

    `start` is an array or a dict of arrays, whose keys name the coefficients.

    >>> y = je.datasets.engel().foodexp
    >>> fit = je.mle(lambda p, y: jnp.log(p["rate"]) - p["rate"] * y, {"rate": 1.0}, y)
    >>> round(1 / float(fit.params["rate"]), 2)
    624.15
    """
    return _fit_rowwise(loglik, start, data, options, likelihood=True)


def nls(f: Callable[..., Any], start: Any, X: Any, y: Any, **options: Unpack[CustomOptions]) -> Fit:
    """Minimize `sum w (y - f(params, X))²`. The function gets all of `X`: an array, or a dict of arrays.

    `start` is an array or a dict of arrays. The default method is `"lm"`, Levenberg-Marquardt, and the classical
    covariance is `s² inv(J'J)`.

    >>> engel = je.datasets.engel()
    >>> fit = je.nls(lambda p, x: p["a"] * x ** p["b"], {"a": 1, "b": 1}, engel.income, engel.foodexp)
    """
    request, solver = _settings(options, LEAST_SQUARES, "classical", ("lm", "newton", "bhhh", "bfgs"))
    theta, structure = flatten(start)
    sample, (regressors, outcome) = _read((X, y), ("X", "y"), options, request, theta)
    if np.shape(outcome) not in ((sample.n,), (sample.n, 1)):
        raise InputError(f"y must be a vector, but has shape {np.shape(outcome)}.")
    layout, name = Layout(sample.n, 1, sample.n), getattr(y, "name", None)
    function, integers = stage_curve(f, structure, regressors, (theta, outcome, sample.vectors))
    packed = (pack_records(layout, regressors, integers),)
    sample = dataclasses.replace(sample, layout=layout, designs=packed, outcome=name if isinstance(name, str) else "y")
    rows = sample.rows(outcome.reshape(-1))
    linear, optimum = fit_curve(function, rows, theta, solver)
    _refuse_bad_start(optimum, "f", lambda: curve(function, theta, packed))
    recipe = Recipe.of(f, stage_curve, structure, regressors, function)
    state = CurveState(
        sample=sample, rows=linear, optimum=optimum, request=request, outcome=rows.y, function=function, recipe=recipe
    )
    predictor = CurvePredictor(recipe, tuple(Table(X).names) if is_table(X) and not isinstance(X, Mapping) else None)
    capabilities = Capability.LEAST_SQUARES | Capability.NEW_OUTCOMES
    return finish(state, Info("Nonlinear least squares", structure.names(), capabilities, predictor, structure))


def _settings(options: Any, words: tuple[str, ...], default: str, methods: tuple[str, ...]) -> tuple[Request, Options]:
    check_options(options, CustomOptions)
    request = Request(default if options.get("vcov") is None else options["vcov"], words)
    return request, Options.checked(
        options.get("method", methods[0]), options.get("tol"), options.get("max_iter"), methods
    )


def _read(data: Any, names: Any, options: Any, request: Request, theta: Any) -> tuple[Sample, tuple[Any, ...]]:
    weights = {name: PerRow(options.get(name)) for name in ("weights", "freq_weights")}
    sample, arrays = read_records(data, names, weights | request.per_row(), theta)
    if len(theta) > sample.n and "freq_weights" not in sample.vectors:
        raise InputError(f"There are {len(theta)} parameters and only {sample.n} rows.")
    return sample, arrays


def _fit_rowwise(
    function: Callable[..., Any], start: Any, data: tuple[Any, ...], options: Any, likelihood: bool
) -> Fit:
    default = "HC0" if not likelihood else "classical" if options.get("weights") is None else "HC1"
    request, solver = _settings(options, LIKELIHOOD if likelihood else ROBUST, default, ("newton", "bhhh", "bfgs"))
    theta, structure = flatten(start)
    sample, arrays = _read(data, [f"data[{i}]" for i in range(len(data))], options, request, theta)
    stage: Stage = stage_log_likelihood if likelihood else stage_row_loss
    staged, integers = stage(function, structure, arrays, (theta, sample.vectors))
    sample = dataclasses.replace(sample, designs=pack_records(sample.layout, arrays, integers, sample.live()))
    rows = sample.rows(())
    optimum = minimize_rowwise(staged, rows, theta, solver, likelihood)
    what = "The log-likelihood" if likelihood else "The loss"
    _refuse_bad_start(optimum, what, lambda: sample.layout.unpack(map_rows(RowwiseScorer(staged, theta).values, rows)))
    own: dict[str, Any] = {
        "function": staged,
        "recipe": Recipe.of(function, stage, structure, arrays, staged),
        "likelihood": likelihood,
    }
    state = RowwiseState(sample=sample, rows=rows, optimum=optimum, request=request, outcome=None, **own)
    title, capabilities = (
        ("Maximum likelihood", Capability.LIKELIHOOD) if likelihood else ("M-estimate", Capability.NONE)
    )
    return finish(state, Info(title, structure.names(), capabilities, None, structure))


def _refuse_bad_start(optimum: Any, what: str, values: Callable[[], Any]) -> None:
    if not is_traced(optimum) and int(optimum.status) == Status.BAD_INPUT:
        bad = ~np.isfinite(values())
        if bad.any():
            raise InputError(
                f"{what} is not finite at start, in {bad.sum()} rows, the first at position {bad.argmax()}."
            )
        raise InputError(f"{what} has derivatives that are not finite at start.")
