"""Ordinary, weighted and constrained least squares, and the linear probability model."""

import dataclasses
from typing import Any, Unpack

import jax.numpy as jnp
from jax import Array

from jaxecon.core.optimum import Optimum
from jaxecon.covariance.requests import LEAST_SQUARES, Request
from jaxecon.data import outcomes
from jaxecon.data.restrictions import read_restrictions
from jaxecon.data.sample import PerRow, Sample
from jaxecon.errors import Status
from jaxecon.linear.constraints import constrained_least_squares
from jaxecon.linear.least_squares import least_squares
from jaxecon.linear.state import REGRESSION, WEIGHTED, LinearState
from jaxecon.models.common import LinearOptions, check_options, read
from jaxecon.results.fit import Fit
from jaxecon.results.info import Capability
from jaxecon.rows.blocks import Rows
from jaxecon.rows.reduction import sum_rows
from jaxecon.runtime.compiling import compiled
from jaxecon.runtime.precision import tolerance

ORDINARY = WEIGHTED | Capability.NEW_OUTCOMES


def read_linear(
    X: Any,
    y: Any,
    options: Any,
    default: str = "classical",
    per_row: dict[str, PerRow] | None = None,
    **reading: Any,
) -> tuple[Sample, Request]:
    """Read a least-squares estimator's arguments."""
    check_options(options, LinearOptions)
    request = Request(default if options.get("vcov") is None else options["vcov"], LEAST_SQUARES)
    return read(X, y, options, request.per_row() | (per_row or {}), **reading), request


def solved_state(sample: Sample, rows: Rows, request: Request) -> LinearState:
    """Solve the rows, which hold the sample's own outcome."""
    optimum = least_squares(rows, sample.codings[0].intercept)
    return LinearState(sample=sample, rows=rows, optimum=optimum, request=request, outcome=rows.y)


def ols(X: Any, y: Any = None, *, constraints: Any = None, **options: Unpack[LinearOptions]) -> Fit:
    """Minimize `sum w (y - x'b)²`, from `(formula, data)` or from `X` of shape `(n, k)` and `y`.

    The options are `weights` (precision weights), `freq_weights`, `offset`, `intercept` and `vcov`.
    `constraints` holds linear equalities, as text such as `"a + b = 1, c = 0"` or as `(R, r)`.

    >>> fit = je.ols("foodexp ~ income", je.datasets.engel(), vcov="HC3")
    >>> round(float(fit.coef[1]), 4)
    0.4852
    """
    sample, request = read_linear(X, y, options, settings=constraints)
    rows, coding = sample.rows(outcomes.continuous(sample)), sample.codings[0]
    if constraints is None:
        return solved_state(sample, rows, request).finished("Least squares", ORDINARY)
    reduced, optimum = constrained_least_squares(rows, coding.intercept, *read_restrictions(constraints, coding.names))
    state = LinearState(sample=sample, rows=reduced, optimum=optimum, request=request, outcome=rows.y)
    return state.finished("Constrained least squares", REGRESSION | Capability.NEW_OUTCOMES)


def lpm(X: Any, y: Any = None, **options: Unpack[LinearOptions]) -> Fit:
    """Fit the linear probability model `P(y = 1) = x'b` by least squares, with HC1 standard errors by default.

    The summary, and `fit.n_outside`, give the number of fitted values outside [0, 1].

    >>> int(je.lpm("lfp ~ k5 + age + wc + inc", je.datasets.mroz()).n_outside)
    5
    """
    sample, request = read_linear(X, y, options, default="HC1")
    coded, name = outcomes.binary(sample)
    state = solved_state(dataclasses.replace(sample, outcome=name), sample.rows(coded), request)
    state = dataclasses.replace(state, optimum=_as_probabilities(state.rows, state.optimum))
    return state.finished("Linear probability model", WEIGHTED | Capability.BINARY)


@compiled()
def _as_probabilities(rows: Rows, optimum: Optimum) -> Optimum:
    def outside(block: Rows) -> Array:
        fitted = optimum.coef @ block.X[0] + (0 if block.offset is None else block.offset)
        return (abs(fitted - 0.5) > 0.5 + tolerance(1e-12)).astype(fitted.dtype) @ block.counts

    present = rows.weights > 0
    zeros, ones = present & (rows.y == 0), present & (rows.y == 1)
    binary = (zeros | ones | ~present).all() & zeros.any() & ones.any()
    stats = optimum.stats | {"n_outside": sum_rows(outside, rows).astype(int)}
    return dataclasses.replace(optimum, stats=stats, status=jnp.where(binary, optimum.status, int(Status.BAD_INPUT)))
