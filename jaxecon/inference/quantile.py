"""Inference across the taus of a quantile fit."""

from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxecon.core.delta import require_fit
from jaxecon.data.names import show_all
from jaxecon.errors import InputError
from jaxecon.numerics.linalg import mahalanobis
from jaxecon.quantiles import covariance, solution
from jaxecon.quantiles.state import QuantileState
from jaxecon.results.estimates import Estimates
from jaxecon.results.fit import Fit
from jaxecon.results.info import Capability
from jaxecon.results.test import Test
from jaxecon.rows.groups import Groups
from jaxecon.runtime.compiling import compiled
from jaxecon.runtime.control import is_traced, namespace

MAX_JOINT = 5000


def _joint(fit: Fit, wanted: str, density: str | None) -> tuple[QuantileState, Any]:
    """Return the state and the `(taus, p, taus, p)` covariance of the working coefficients."""
    require_fit(fit, wanted)
    if not fit.can(Capability.QUANTILES) or np.ndim(fit.coef) < 2 or len(fit.coef) < 2:
        raise InputError(f"{wanted} needs a quantile fit of several taus.")
    state = cast(QuantileState, fit.state(wanted))
    if np.size(fit.coef) > MAX_JOINT:
        raise InputError(f"{wanted} takes at most {MAX_JOINT:,} coefficients over all taus, not {np.size(fit.coef):,}.")
    estimator, clustered = state.applied.estimator, fit.info.vcov.clustered
    hessians = state.hessians("kernel" if clustered else density or estimator.kind)
    return state, _joint_covariance(state.solved, hessians, state.problem, estimator if clustered else None)


@compiled()
def _joint_covariance(solved: solution.Solved, hessians: Array, problem: solution.Problem, estimator: Any) -> Array:
    keep, taus = ~problem.program.pinned, solved.tau
    breads, regular = jax.vmap(covariance.regular_inverse, (0, None))(hessians, keep)
    breads = jnp.where(regular[:, None, None], breads, jnp.nan)
    if estimator is None:
        overlap = jnp.minimum(taus, taus[:, None]) - taus * taus[:, None]
        return jnp.einsum("st,spq,tqr->sptr", overlap, breads @ problem.meat, breads)

    def one_way(grouping: Groups, sign: int) -> Array:
        def influence(one: tuple[solution.Solved, Array]) -> tuple[Array, Array]:
            scorer, rows = covariance.score_rows(one[0], problem)
            return grouping.totals(scorer.scores, len(keep), rows)[0] @ one[1], grouping.count(rows)

        sums, count = jax.lax.map(influence, (solved, breads))
        return (
            sign
            * (count[0] / (count[0] - 1) if estimator.kind == "CR1" else 1)
            * jnp.einsum("sgp,tgr->sptr", sums, sums)
        )

    groupings = covariance.on_one_run(estimator, len(problem.counts)).groupings
    return jnp.stack(list(map(one_way, groupings, estimator.signs))).sum(0)


def across_taus(fit: Fit) -> Estimates:
    """Stack a fit's coefficients, tau by tau, with their joint covariance under the fit's own `vcov`.

    >>> je.across_taus(je.quantile("foodexp ~ income", je.datasets.engel(), tau=[0.25, 0.75])).vcov.shape
    (4, 4)
    """
    state, joint = _joint(fit, "across_taus", None)
    xp, joint, to_coef, coef, se, df, nobs = namespace(joint, state.problem.to_coef, fit.coef, fit.se, fit.df, fit.nobs)
    loading = xp.where(xp.isnan(se).reshape(-1, 1), xp.nan, xp.kron(xp.eye(len(coef)), to_coef))
    labels = range(len(coef)) if is_traced(state.taus) else [f"tau={tau}" for tau in show_all(state.taus.tolist())]
    names = tuple(f"{name} | {label}" for label in labels for name in fit.names)
    inner = xp.nan_to_num(joint.reshape(coef.size, -1))
    return Estimates(
        coef.ravel(),
        loading,
        inner,
        df.ravel(),
        nobs[0],
        names,
        fit.info.title,
        fit.info.outcome,
        fit.info.vcov,
        status=fit.status.max(),
    )


def equal_slopes(fit: Fit) -> Test:
    """Test that the slopes are the same at every tau, by Wald's F with the `"nid"` or the clustered covariance.

    >>> je.equal_slopes(je.quantile("foodexp ~ income", je.datasets.engel(), tau=[0.25, 0.5, 0.75])).df[0].item()
    2
    """
    state, joint = _joint(fit, "equal_slopes", "nid")
    intercept = state.sample.codings[0].intercept
    if len(fit.names) == intercept:
        raise InputError("equal_slopes needs a regressor besides the intercept.")
    stat, count = _equal_slopes(state.optimum.theta, joint, state.optimum.keep[0], fit.status, intercept)
    if not is_traced(stat) and np.isnan(stat):
        raise InputError(
            "equal_slopes is undefined here: taus repeat, there are more restrictions than clusters, or too few "
            "rows lie near some tau to estimate the density."
        )
    _, count, nobs, df = namespace(count, fit.nobs, fit.df)
    spare = df[0, 0] if fit.info.vcov.clustered else nobs[0] * len(nobs) - count
    return Test(stat, (count, spare), "Test of equal slopes across quantiles")


@compiled("intercept")
def _equal_slopes(theta: Array, joint: Array, keep: Array, status: Array, intercept: bool) -> tuple[Array, Array]:
    # The working coordinates are triangular, so equal slopes in them are equal slopes in the coefficients.
    tested = jnp.tile(keep & (jnp.arange(len(keep)) >= intercept), len(theta) - 1)
    variance = jnp.diff(jnp.diff(joint, axis=0), axis=2).reshape(len(tested), -1)
    stat = mahalanobis(jnp.diff(theta, axis=0).ravel(), variance, tested) / tested.sum()
    return jnp.where(status.any(), jnp.nan, stat), tested.sum()
