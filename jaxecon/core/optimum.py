"""What every solver route hands to inference, and the inference itself."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxecon.covariance.independent import Independent
from jaxecon.covariance.sandwich import Covariance, Sandwich
from jaxecon.errors import Status
from jaxecon.numerics.elementwise import safe_divide
from jaxecon.numerics.linalg import mahalanobis
from jaxecon.rows.blocks import Rows
from jaxecon.rows.passes import row_compiled
from jaxecon.runtime.precision import tolerance


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Optimum:
    """An estimate in working coordinates, and its map to the reported coefficients."""

    scorer: Any
    theta: Array
    bread: Array  # the inverse Hessian
    keep: Array  # the working coordinates in use
    coef: Array  # finite even where no estimate exists: one of the equivalent solutions
    to_coef: Array  # the Jacobian of `coef` in `theta`
    collinear: Array
    unbounded: Array
    rank: Array
    objective: Array
    status: Array
    n_iter: Array
    stats: dict[str, Array]
    independent: Any = None  # marks the raw coefficients that are not collinear
    null: Any = None  # the raw directions in which the loss is flat, as columns
    slopes: Array | None = None  # marks what the overall test is about, in `to_slopes @ theta`
    to_slopes: Array | None = None

    @staticmethod
    def mapped(
        constrain: Callable[[Array], Array],
        raw: Array,
        to_raw: Array,
        collinear: Array,
        unbounded: Array,
        **rest: Any,
    ) -> "Optimum":
        """Report `constrain(raw)`. A coefficient has no estimate if it depends on a raw one that has none."""
        jacobian = jax.jacfwd(constrain)(raw)
        depends = jax.lax.stop_gradient(jacobian) != 0
        lost = {"collinear": (depends & collinear).any(1), "unbounded": (depends & unbounded).any(1)}
        return Optimum(coef=constrain(raw), to_coef=jacobian @ to_raw, **lost, **rest)


class Inferred(NamedTuple):
    """The numbers of a `Fit`, and what a warning or a later calculation needs besides."""

    fields: dict[str, Any]
    working_covariance: Array
    no_se: Array


@row_compiled("least_squares")
def infer(estimator: Any, rows: Rows, optimum: Optimum, n_dropped: Any, least_squares: bool) -> Inferred:
    """Estimate the covariance and put NaN wherever a number does not exist."""
    nobs = rows.counts.sum()
    df_resid = nobs - optimum.rank
    dispersion = safe_divide(optimum.stats["rss"], df_resid) if least_squares else 1.0
    to_coef, bread = optimum.to_coef, optimum.bread
    # With no residual freedom the covariance is masked below; the stand-in keeps NaN out of derivatives.
    freedom = jnp.maximum(df_resid, 1)
    found = estimator.estimate(
        Sandwich(optimum.scorer, rows, bread, optimum.keep, to_coef, dispersion, nobs, freedom, least_squares)
    )

    vcov = to_coef @ found.matrix @ to_coef.T
    from_residuals = least_squares or estimator not in (Independent("classical"), Independent("expected"))
    no_se = jnp.broadcast_to(from_residuals & (df_resid <= 0), optimum.coef.shape)
    no_se |= jnp.isnan(jnp.diagonal(vcov))
    if found.undefined is not None:
        no_se |= ((to_coef @ found.undefined) * to_coef).sum(1) > tolerance(1e-8) * ((to_coef @ bread) * to_coef).sum(1)

    status = jnp.where(found.valid, optimum.status, int(Status.BAD_INPUT)).astype(jnp.int32)
    bad = status == Status.BAD_INPUT
    absent = optimum.collinear | optimum.unbounded | bad
    blank = absent | no_se
    stats = optimum.stats | found.stats
    if optimum.slopes is not None:
        stats |= _overall(estimator, optimum, found, least_squares, df_resid, no_se.any() | optimum.unbounded.any())

    def unless_bad(value: Array) -> Array:
        return jnp.where(bad, jnp.nan, value) if jnp.issubdtype(jnp.result_type(value), jnp.floating) else value

    fields = {
        "coef": jnp.where(absent, jnp.nan, optimum.coef),
        "vcov": jnp.where(blank | blank[:, None], jnp.nan, (vcov + vcov.T) / 2),
        "df": None if found.df is None else jnp.broadcast_to(found.df, optimum.coef.shape).astype(vcov.dtype),
        "nobs": jnp.round(nobs).astype(int),
        "n_dropped": jnp.asarray(n_dropped, int),
        "df_resid": jnp.round(df_resid).astype(int),
        "objective": unless_bad(optimum.objective),
        "status": status,
        "n_iter": optimum.n_iter,
        "stats": jax.tree.map(unless_bad, stats),
    }
    return Inferred(fields, found.matrix, no_se & ~absent)


def _overall(
    estimator: Any, optimum: Optimum, found: Covariance, least_squares: bool, df_resid: Array, incomplete: Array
) -> dict[str, Array]:
    """Test that all slopes are zero: by comparing fits under the classical covariance, else by Wald's test."""
    assert optimum.slopes is not None
    stats, count = optimum.stats, optimum.slopes.sum()
    if estimator == Independent("classical") and least_squares:
        stat = jnp.maximum(stats["tss"] - stats["rss"], 0) * df_resid / stats["rss"]
    elif estimator == Independent("classical"):
        stat = jnp.maximum(2 * (stats["loglik"] - stats["loglik_null"]), 0)
    else:
        theta, matrix = optimum.theta, found.matrix
        if optimum.to_slopes is not None:
            theta, matrix = optimum.to_slopes @ theta, optimum.to_slopes @ matrix @ optimum.to_slopes.T
        stat = jnp.where(incomplete, jnp.nan, mahalanobis(theta, matrix, optimum.slopes))
    stat = jnp.where(count > 0, stat, jnp.nan)
    if not least_squares:
        return {"overall": stat, "n_slopes": count}
    assert found.df is not None
    df = found.df if found.df.ndim == 0 else jnp.where(optimum.collinear, jnp.inf, found.df).min()
    return {
        "overall": jnp.where(stats["tss"] > 0, stat / count, jnp.nan),
        "n_slopes": count,
        "overall_df": df,
    }
