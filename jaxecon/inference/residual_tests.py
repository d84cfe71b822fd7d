"""Specification tests for linear least squares. With precision weights they apply to the weighted residuals."""

import dataclasses
import math
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxecon.core.delta import require_fit
from jaxecon.core.inference import infer
from jaxecon.core.optimum import Optimum
from jaxecon.core.state import FitState
from jaxecon.covariance.requests import time_order
from jaxecon.data.matrix import read_matrix
from jaxecon.data.sample import PerRow
from jaxecon.errors import InputError, Status, choose, whole_number
from jaxecon.index.objective import IndexScorer
from jaxecon.linear.least_squares import least_squares
from jaxecon.linear.state import LinearState
from jaxecon.numerics.distributions import beta_tail
from jaxecon.numerics.elementwise import safe_divide
from jaxecon.numerics.linalg import inverse
from jaxecon.results.display import derived
from jaxecon.results.fit import Fit
from jaxecon.results.info import Capability
from jaxecon.results.test import Test
from jaxecon.rows.blocks import Rows, mean, take
from jaxecon.rows.reduction import sum_rows
from jaxecon.runtime.compiling import compiled
from jaxecon.runtime.control import is_traced, namespace, rarely
from jaxecon.runtime.precision import real

MAX_AUXILIARY_COLUMNS = 2000


def _residual_inputs(fit: Fit, test: str) -> tuple[IndexScorer, Rows, Array, Array]:
    require_fit(fit, test, Capability.LINEAR_RESIDUALS)
    state = cast(LinearState, fit.state(test))
    if not is_traced(fit) and np.asarray(fit.stats["noise"]).any():
        raise InputError(f"{test} is undefined for a perfect fit, whose residuals are only rounding.")
    return state.scorer, state.rows, fit.status, fit.stats["noise"]


def _regression(fit: Fit, test: str) -> tuple[FitState, Rows]:
    """Return the state, and rows holding the centered regressors and the residuals."""
    rows = _residual_rows(*_residual_inputs(fit, test))
    return fit.state(test), rows


def _has_intercept(fit: Fit) -> bool:
    """Say whether the first column of the regression that was solved is constant."""
    return fit.can(Capability.OWN_ROWS) and fit.state("A test").sample.codings[0].intercept


@compiled()
def _residual_rows(scorer: IndexScorer, rows: Rows, status: Array, noise: Array) -> Rows:
    rows = scorer.residual_rows(rows)
    return rows._replace(y=jnp.where((status == Status.BAD_INPUT) | noise.any(), jnp.nan, rows.y))


def _standardized(rows: Rows) -> Rows:
    """Fold the precision weights into the regressors and residuals."""
    root = jnp.sqrt(jnp.where(rows.counts > 0, safe_divide(rows.weights, rows.counts), 1)) * (rows.counts > 0)
    return Rows((rows.X[0] * root[:, None],), rows.y * root, rows.counts, rows.counts)


@compiled("intercept", "products")
def _variance_regression(rows: Rows, regressors: Array, intercept: bool, products: bool) -> Rows:
    regressors = jnp.concatenate([jnp.ones_like(regressors[:, :1]), regressors[:, int(intercept) :]], 1)
    if products:
        regressors = jnp.concatenate(
            [regressors[:, j:] * regressors[:, j, None] for j in range(regressors.shape[1])], 1
        )
    return Rows((regressors,), _standardized(rows).y ** 2, rows.counts, rows.counts)


def _variance_test(auxiliary: Rows, name: str, studentize: bool = True) -> Test:
    found = least_squares(auxiliary, True)
    xp, stats, rank, status, counts, y = namespace(found.stats, found.rank, found.status, auxiliary.counts, auxiliary.y)
    if not is_traced(rank) and rank == 1:
        raise InputError(f"The {name} needs a regressor besides the intercept.")
    n, explained = counts.sum(), stats["tss"] - stats["rss"]
    stat = n * explained / stats["tss"] if studentize else explained / (2 * ((counts * y).sum() / n) ** 2)
    return Test(xp.where(status == int(Status.OK), stat, xp.nan), rank - 1, name)


def breusch_pagan(fit: Fit, regressors: Any = None, *, studentize: bool = True) -> Test:
    """Test for a variance that depends on the fit's regressors, or on `regressors`, an array for the rows used.

    The default is Koenker's `n R²`, as in R; `studentize=False` is the original form, which assumes normal errors.

    >>> float(je.breusch_pagan(je.ols("foodexp ~ income", je.datasets.engel())).pvalue) < 1e-20
    True
    """
    state, rows = _regression(fit, "breusch_pagan")
    sample, design = state.sample, rows.X[0]
    if regressors is not None:
        design = read_matrix(regressors, False, sample.table.subset(sample.used())).regressors.pack(sample.layout)
    intercept = regressors is None and _has_intercept(fit)
    return _variance_test(_variance_regression(rows, design, intercept, False), "Breusch-Pagan test", studentize)


def white(fit: Fit) -> Test:
    """Test for heteroskedasticity in the regressors, their squares and their products, leaving out redundant ones.

    >>> je.white(je.ols("foodexp ~ income", je.datasets.engel())).df.item()
    2
    """
    state, rows = _regression(fit, "white")
    intercept = _has_intercept(fit)
    size = math.comb(rows.X[0].shape[1] - intercept + 2, 2)
    if size > MAX_AUXILIARY_COLUMNS or (size >= state.sample.n and "freq_weights" not in state.sample.vectors):
        raise InputError(f"White's test needs {size:,} columns here, which is too many. Use je.breusch_pagan.")
    return _variance_test(_variance_regression(rows, rows.X[0], intercept, True), "White test")


def _in_time_order(fit: Fit, time: Any, test: str) -> tuple[Rows, Array, Any]:
    """Return one block of rows in time order, their periods, and whether those are valid."""
    state, rows = _regression(fit, test)
    sample = state.sample
    if "freq_weights" in sample.vectors:
        raise InputError(f"{test} cannot use freq_weights: repeated rows would share one period.")
    known = state.request.vectors(sample).get("time", sample.vectors.get("time"))
    order, periods, valid = time_order(known if time is None else sample.vector(PerRow(time, "period"), "time"), sample)
    return _ordered(rows, order), periods, valid


@compiled()
def _ordered(rows: Rows, order: Array) -> Rows:
    return jax.tree.map(lambda leaf: leaf[None], take(_standardized(rows), order))


@compiled("lags")
def _with_lagged_residuals(rows: Rows, periods: Array, lags: int) -> Rows:
    residual, periods = rows.y[0], jnp.where(rows.counts[0] > 0, periods, jnp.inf)
    wanted = periods - jnp.arange(1, lags + 1)[:, None]
    # Without gaps, a lag is so many rows back, and only otherwise is it searched for.
    back = jnp.maximum(jnp.arange(len(periods), dtype=jnp.int32) - jnp.arange(1, lags + 1, dtype=jnp.int32)[:, None], 0)
    gaps = ((jnp.diff(periods) != 1) & (rows.counts[0, 1:] > 0)).any()
    place = rarely(gaps, lambda held: jnp.searchsorted(*held), lax.stop_gradient((periods, wanted)), back)
    lagged = jnp.where((periods[place] == wanted) & (rows.counts[0] > 0), residual[place], 0)
    return rows._replace(X=(jnp.concatenate([rows.X[0], lagged[None]], 1),))


def breusch_godfrey(fit: Fit, lags: int = 1, *, time: Any = None) -> Test:
    """Test for autocorrelation up to `lags` by `n R²`. Residuals before the sample or in a gap count as zero.

    >>> test = je.breusch_godfrey(je.ols("foodexp ~ income", je.datasets.engel()), lags=2)
    """
    lags = whole_number("lags", lags, 1)
    rows, periods, valid = _in_time_order(fit, time, "breusch_godfrey")
    state = fit.state("breusch_godfrey")
    if lags > MAX_AUXILIARY_COLUMNS or lags + rows.X[0].shape[1] >= state.sample.n:
        raise InputError(f"lags={lags} is too many for {state.sample.n} rows.")
    found = least_squares(_with_lagged_residuals(rows, periods, lags), False)
    xp, stats, rank, own_rank, n, valid = namespace(found.stats, found.rank, state.optimum.rank, fit.nobs, valid)
    return Test(
        xp.where(valid, n * (1 - stats["rss"] / stats["tss"]), xp.nan),
        rank - own_rank,
        "Breusch-Godfrey test",
    )


def durbin_watson(fit: Fit, *, time: Any = None, alternative: str = "greater") -> Test:
    """Test for first-order autocorrelation: positive by default, or `"less"` or `"two-sided"`.

    The p-value is from the beta distribution with the statistic's exact mean and variance under normal errors.

    >>> round(float(je.durbin_watson(je.ols("foodexp ~ income", je.datasets.engel())).stat), 3)
    1.411
    """
    choose("alternative", alternative, ("greater", "less", "two-sided"))
    rows, periods, valid = _in_time_order(fit, time, "durbin_watson")
    stat, below = _durbin_watson(rows, periods, fit.state("durbin_watson").optimum.keep, valid)
    xp, below = namespace(below)
    pvalue = {"greater": below[0], "less": below[1], "two-sided": 2 * xp.minimum(*below)}[alternative]
    return Test(stat, None, f"Durbin-Watson test, alternative: {alternative}", pvalue, "DW")


@compiled()
def _durbin_watson(rows: Rows, periods: Array, keep: Array, valid: Array) -> tuple[Array, tuple[Array, Array]]:
    """With `D` the differences of adjacent periods and `A = D'D`, the moments need only traces of `MA` and `(MA)²`."""
    design, residual = rows.X[0][0], rows.y[0]
    linked = 1.0 * ((jnp.diff(periods) == 1) & (rows.counts[0, 1:] > 0))
    stat = jnp.where(valid, jnp.square(jnp.diff(residual)) @ linked / (residual @ residual), jnp.nan)
    steps = jnp.diff(design) * linked
    curved = jnp.diff(jnp.pad(steps, ((0, 0), (1, 1))))
    bread = inverse(design @ design.T, keep)
    explained = bread @ (steps @ steps.T)
    first = 2 * linked.sum() - jnp.trace(explained)
    second = 4 * linked.sum() + 2 * linked[1:] @ linked[:-1] - 2 * jnp.vdot(bread, curved @ curved.T)
    second += jnp.vdot(explained, explained.T)
    df = rows.counts.sum() - keep.sum()
    center = first / df
    variance = 2 * (second - first * center) / (df * (df + 2))
    total = center * (4 - center) / variance - 1
    a, b = total * center / 4, total * (1 - center / 4)
    odds = stat / (4 - stat)
    return stat, (beta_tail(b, a, 1 / odds), beta_tail(a, b, odds))


def reset(fit: Fit, power: int = 3) -> Test:
    """Ramsey's test of functional form: add powers 2 to `power` of the fitted values, under the fit's covariance.

    >>> je.reset(je.ols("foodexp ~ income", je.datasets.engel())).df[0].item()
    2
    """
    if whole_number("power", power, 2) > 10:
        raise InputError(f"power must be at most 10, not {power}.")
    state, rows = _regression(fit, "reset")
    fit.require(Capability.OWN_ROWS, "reset")
    auxiliary = _with_powers(rows, state.rows.y, power, _has_intercept(fit))
    found = least_squares(auxiliary, _has_intercept(fit))
    estimator, added = state.applied.estimator, np.eye(len(found.keep), dtype=real())[1 - power :]
    found = _testing_last(found, state.optimum.stats["rss"], power - 1)
    inferred = infer(estimator, auxiliary, found, 0)
    stat, count, df = map(inferred.fields["stats"].get, ("overall", "n_slopes", "overall_df"))
    if df is None and (freedom := estimator.freedom(found.scorer, auxiliary, inferred.whitening)) is not None:
        df, factor = freedom.joint(added, found.keep[1 - power :])
        stat = inferred.fields["stats"]["overall_unscaled"] * factor
    if not is_traced(count) and int(count) == 0:
        raise InputError("reset is undefined here: the regressors already span the powers of the fitted values.")
    return Test(stat, (count, df), "RESET test")


@compiled("power", "intercept")
def _with_powers(rows: Rows, y: Array, power: int, intercept: bool) -> Rows:
    fitted = y - rows.y
    # With an intercept, powers about any point span the same space, and those about the mean are far from collinear.
    fitted = fitted - mean(rows, fitted) if intercept else fitted
    fitted = jnp.where(rows.weights > 0, fitted, 0) / jnp.sqrt(mean(rows, fitted**2))
    return rows._replace(X=(jnp.concatenate([rows.X[0], *(fitted[:, None] ** p for p in range(2, power + 1))], 1),))


@compiled("added")
def _testing_last(found: Optimum, restricted_rss: Array, added: int) -> Optimum:
    """Make the overall test that of the last columns."""
    tested = found.keep & (jnp.arange(len(found.keep)) >= len(found.keep) - added)
    return dataclasses.replace(found, tested=tested, stats=found.stats | {"tss": restricted_rss})


def jarque_bera(fit: Fit) -> Test:
    """Test the residuals for normality by their skewness and kurtosis.

    >>> je.jarque_bera(je.ols("foodexp ~ income", je.datasets.engel())).df.item()
    2
    """
    return Test(_jarque_bera(*_residual_inputs(fit, "jarque_bera")), np.int64(2), "Jarque-Bera test")


@compiled()
def _jarque_bera(*inputs: Any) -> Array:
    rows = _standardized(_residual_rows(*inputs))
    deviation = rows.y - mean(rows, rows.y)
    deviation /= jnp.sqrt(mean(rows, deviation**2))
    return rows.counts.sum() * (mean(rows, deviation**3) ** 2 / 6 + (mean(rows, deviation**4) - 3) ** 2 / 24)


@derived
def vif(fit: Fit) -> Any:
    """Return `1 / (1 - R²)` of each regressor on the others, in the order of `fit.names` after the intercept.

    Without an intercept the R² is uncentered. A dropped column gets infinity.

    >>> je.vif(je.ols("lwg ~ age + inc", je.datasets.mroz())).shape
    (2,)
    """
    require_fit(fit, "vif")
    state = fit.state("vif")
    if not state.sample.codings or state.sample.designs[0].ndim != 3:
        raise InputError(f"vif needs a model with regressors, not this one ({fit.info.title}).")
    sample, intercept = state.sample, state.sample.codings[0].intercept
    if fit.can(Capability.OWN_COLUMNS):
        return _inflation_factors(state.rows, state.optimum, intercept)
    # Any outcome will do, and one that is not fitted perfectly keeps to the quick route.
    outcome = sample.layout.pack(np.arange(sample.n) % 3)
    rows = Rows(sample.designs[:1], outcome, state.rows.weights, state.rows.counts)
    return _inflation_factors(rows, least_squares(rows, intercept), intercept)


@compiled("intercept")
def _inflation_factors(rows: Rows, found: Any, intercept: bool) -> Array:
    loss = found.scorer.loss if intercept else found.scorer.loss.uncentered()
    squares = sum_rows(lambda block: jnp.square(loss.margin_design(block)[0]) @ block.weights, rows)
    factors = squares * ((found.to_coef @ found.bread) * found.to_coef).sum(1)
    return jnp.where(found.collinear, jnp.inf, factors)[int(intercept) :]
