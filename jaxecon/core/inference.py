"""Apply a covariance estimator to an optimum."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxecon.core.optimum import Optimum
from jaxecon.covariance.sandwich import Covariance, CovarianceEstimator, Freedom, Sandwich, leverages
from jaxecon.errors import Status
from jaxecon.numerics.elementwise import safe_divide
from jaxecon.numerics.linalg import mahalanobis
from jaxecon.rows.blocks import Rows
from jaxecon.rows.reduction import map_rows, stepwise
from jaxecon.runtime.compiling import compiled
from jaxecon.runtime.precision import real, tolerance

ROUNDING = 1e-14  # of a clustered variance, as a share of what it would be if nothing cancelled


_FEW = 10  # coefficients; with more, a joint test's own degrees of freedom cost more than the fit, so they wait


class Inferred(NamedTuple):
    """The numbers of a `Fit`, and what a warning or a later calculation needs besides."""

    fields: dict[str, Any]
    working_vcov: Array
    whitening: Any
    no_se: Array
    only_rounding: Array  # the standard errors that are NaN because the clusters' scores cancel


@compiled("least_squares")
def _sizes(counts: Array, rank: Array, rss: Array | None, least_squares: bool) -> tuple[Array, Array, Array]:
    nobs = counts.sum()
    dispersion = safe_divide(rss, nobs - rank) if least_squares else jnp.ones_like(nobs)
    # With no residual freedom the covariance is masked later; the stand-in keeps NaN out of derivatives.
    return dispersion, nobs, jnp.maximum(nobs - rank, 1)


def sandwich_of(rows: Rows, optimum: Optimum) -> Sandwich:
    sizes = _sizes(rows.counts, optimum.rank, optimum.stats.get("rss"), optimum.least_squares)
    metric = optimum.bread if optimum.metric is None else optimum.metric
    return Sandwich(
        optimum.scorer, rows, optimum.bread, metric, optimum.keep, optimum.to_coef, *sizes, optimum.least_squares
    )


@stepwise()
def infer(estimator: CovarianceEstimator, rows: Rows, optimum: Optimum, n_dropped: Any) -> Inferred:
    """Estimate the covariance and put NaN wherever a number does not exist."""
    fit = sandwich_of(rows, optimum)
    return _reported(estimator, fit, optimum, estimator.estimate(fit), n_dropped)


@compiled()
def _reported(
    estimator: CovarianceEstimator, fit: Sandwich, optimum: Optimum, found: Covariance, n_dropped: Any
) -> Inferred:
    to_coef, df_resid = optimum.to_coef, fit.nobs - optimum.rank
    vcov = to_coef @ found.matrix @ to_coef.T
    no_se = jnp.isnan(jnp.diagonal(vcov)) | (fit.least_squares or not estimator.trusts_model) & (df_resid <= 0)
    if found.undefined is not None:
        scale = ((to_coef @ fit.metric) * to_coef).sum(1)
        no_se |= ((to_coef @ found.undefined) * to_coef).sum(1) > tolerance(1e-8) * scale
    only_rounding = jnp.zeros_like(no_se)
    if found.score_sizes is not None:
        uncancelled = jnp.square(jnp.abs(to_coef @ fit.bread) @ found.score_sizes)
        perfect = jnp.any(optimum.stats.get("noise", 0) > 0)
        only_rounding = (jnp.diagonal(vcov) < tolerance(ROUNDING) * uncancelled) & ~no_se & ~perfect

    status = jnp.where(found.valid, optimum.status, int(Status.BAD_INPUT)).astype(jnp.int32)
    bad = status == Status.BAD_INPUT
    absent = optimum.collinear | optimum.unbounded | bad
    blank = absent | no_se | only_rounding
    stats = optimum.stats | found.stats
    if optimum.tested is not None:
        incomplete = (no_se | only_rounding | optimum.unbounded).any()
        stats |= _overall(estimator, fit, optimum, found, df_resid, incomplete)

    def unless_bad(value: Array) -> Array:
        return jnp.where(bad, jnp.nan, value) if jnp.issubdtype(jnp.result_type(value), jnp.floating) else value

    fields = {
        "coef": jnp.where(absent, jnp.nan, optimum.coef),
        "vcov": jnp.where(blank | blank[:, None], jnp.nan, (vcov + vcov.T) / 2),
        "df": None if found.df is None else jnp.broadcast_to(found.df, optimum.coef.shape).astype(vcov.dtype),
        "nobs": jnp.round(fit.nobs).astype(int),
        "n_dropped": jnp.asarray(n_dropped, int),
        "df_resid": jnp.round(df_resid).astype(int),
        "objective": unless_bad(optimum.objective),
        "status": status,
        "n_iter": optimum.n_iter,
        "stats": jax.tree.map(unless_bad, stats),
    }
    return Inferred(fields, found.matrix, found.whitening, no_se & ~absent, only_rounding & ~absent)


def _overall(
    estimator: CovarianceEstimator,
    fit: Sandwich,
    optimum: Optimum,
    found: Covariance,
    df_resid: Array,
    incomplete: Array,
) -> dict[str, Array]:
    """Test that all slopes are zero: by comparing fits under the classical covariance, else by Wald's test.

    The statistic is an F wherever the coefficients have a t distribution.
    """
    assert optimum.tested is not None
    stats, count, df = optimum.stats, optimum.tested.sum(), found.df
    if estimator.is_classical and fit.least_squares:
        stat = jnp.maximum(stats["tss"] - stats["rss"], 0) * df_resid / stats["rss"]
    elif estimator.is_classical:
        stat = jnp.maximum(2 * (stats["loglik"] - stats["loglik_null"]), 0)
    else:
        theta, matrix, contrasts = optimum.theta, found.matrix, optimum.to_tested
        if contrasts is not None:
            theta, matrix = contrasts @ theta, contrasts @ matrix @ contrasts.T
        stat = jnp.where(incomplete, jnp.nan, mahalanobis(theta, matrix, optimum.tested))
    stat = jnp.where((count > 0) & (stats.get("tss", 1) > 0), stat, jnp.nan)
    if df is None:
        return {"overall": stat, "n_slopes": count}
    if (freedom := estimator.freedom(fit.scorer, fit.rows, found.whitening)) is not None:
        if len(optimum.theta) > _FEW:
            return {"overall_unscaled": stat / count, "n_slopes": count}
        df, factor = overall_freedom(freedom, optimum)
        stat *= factor
    return {"overall": stat / count, "n_slopes": count, "overall_df": jnp.asarray(df, stat.dtype)}


def overall_freedom(freedom: Freedom, optimum: Optimum) -> tuple[Array, Array]:
    """Return the overall F test's second degrees of freedom, and the factor on its statistic."""
    assert optimum.tested is not None
    contrasts = np.eye(len(optimum.theta), dtype=real()) if optimum.to_tested is None else optimum.to_tested
    return freedom.joint(contrasts, optimum.tested)


@compiled()
def influence(rows: Rows, optimum: Optimum) -> Array:
    """Return each observation's first-order effect on the coefficients, `(blocks, k, rows)`."""
    loading = -optimum.to_coef @ optimum.bread
    absent = optimum.collinear | optimum.unbounded | (optimum.status == Status.BAD_INPUT)
    effects = map_rows(lambda block: safe_divide(loading @ optimum.scorer.scores(block), block.counts), rows)
    return jnp.where(absent[:, None], jnp.nan, effects)


@compiled()
def leverage(rows: Rows, optimum: Optimum) -> Array:
    metric = sandwich_of(rows, optimum).inverse_information()
    found = map_rows(lambda block: leverages(block, optimum.scorer, metric), rows)
    return jnp.where(optimum.status == Status.BAD_INPUT, jnp.nan, found)
