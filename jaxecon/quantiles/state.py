"""A fitted quantile regression, at one tau or several."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxecon.core import inference
from jaxecon.core.refit import Draw, Refit
from jaxecon.core.state import FitState
from jaxecon.covariance.sandwich import CovarianceEstimator
from jaxecon.errors import InputError, Status, UndefinedError
from jaxecon.index.prediction import Predictor
from jaxecon.numerics.distributions import critical_value
from jaxecon.numerics.elementwise import safe_divide
from jaxecon.numerics.linalg import gram
from jaxecon.quantiles import covariance, solution
from jaxecon.quantiles.rank_interval import rank_limits
from jaxecon.results.display import derived, pytree
from jaxecon.results.estimates import check_level
from jaxecon.results.fit import Fit
from jaxecon.rows.blocks import Rows
from jaxecon.rows.layout import bucket
from jaxecon.runtime.compiling import compiled
from jaxecon.runtime.control import is_traced, namespace
from jaxecon.solvers.lp.interior import Window, window_for_resamples
from jaxecon.solvers.lp.simplex import LinearProgram


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class QuantileState(FitState):
    """Its optimum may have a leading tau axis, and gets its scorer and bread with each estimate of the density."""

    problem: solution.Problem
    taus: Any
    solved: solution.Solved
    mean_coef: Array  # the least-squares fit, which plots show

    def hessians(self, kind: str) -> Any:
        """Return each tau's Hessian under the named estimate of the density."""
        if kind == "kernel":
            return solution.over_groups(covariance.kernel_hessians, self.solved, (self.problem,))
        return solution.over_taus(covariance.Density(kind, self._room(kind)), self.solved, (self.problem,))

    def _room(self, kind: str) -> int:
        """Bound the number of residuals that the iid sparsity is read from."""
        counts = self.sample.vectors.get("freq_weights", np.int64(self.sample.n))
        if kind != "iid":
            return 0
        if is_traced(counts):
            raise InputError("vcov='iid' needs concrete freq_weights.")
        return bucket(int(counts.sum() ** (2 / 3)) + len(self.problem.start) + 3, 2)

    def infer(self, estimator: CovarianceEstimator) -> inference.Inferred:
        clustered = estimator.clusters is not None
        if clustered and estimator.kind not in ("CR0", "CR1"):
            raise InputError(f"Quantile regression has no leverages for {estimator.kind}. Use CR1, or je.bootstrap.")
        batched = self.solved, self.optimum, self.hessians("kernel" if clustered else estimator.kind)
        shared = self.problem, estimator if clustered else None, self.sample.n_dropped
        inferred = solution.over_groups(covariance.covariance_group, batched, shared)
        return inferred if is_traced(inferred) else jax.device_put(inferred)

    def why_no_se(self) -> str:
        return "too few rows lie near this quantile to estimate the density there"

    def pick(self, fit: Fit, index: Any) -> Fit:
        """Return the fit at some of its taus, still with its data."""
        _, batched = namespace((fit, self.solved, self.optimum, self.applied.working_vcov, self.taus))
        one, solved, optimum, working_vcov, taus = jax.tree.map(lambda leaf: leaf[index], batched)
        applied = self.applied._replace(working_vcov=working_vcov)
        state = dataclasses.replace(self, solved=solved, optimum=optimum, applied=applied, taus=taus)
        return dataclasses.replace(one, _state=state)

    @derived
    def influence(self) -> Any:
        estimator = self.applied.estimator
        batched = self.solved, self.optimum, self.hessians(estimator.kind if estimator.clusters is None else "kernel")
        return solution.over_taus(covariance.influence, batched, (self.problem,))[..., : self.sample.n, :]

    def leverage(self) -> Any:
        raise UndefinedError(
            "Quantile regression has no leverages: the fit passes through k rows, and ignores the rest."
        )

    @derived
    def rank_interval(self, fit: Fit, level: float) -> Any:
        check_level(level)
        if fit.info.vcov.clustered:
            raise InputError("Rank intervals assume independent rows, and this fit is clustered.")
        critical = critical_value(level, namespace(fit.df_resid)[1].ravel()[:1] * 1.0)[0]
        return solution.over_taus(rank_limits, self.solved, (self.problem, critical))

    def refit(self, estimator: CovarianceEstimator) -> Refit:
        problem = self.problem
        rows = Rows((), None, problem.program.weights[None], problem.counts[None])
        starts = _starts(problem.program, self.optimum.theta)
        return _QuantileRefit(
            rows, covariance.on_one_run(estimator, len(problem.counts)), problem, self.solved.tau, starts
        )


@compiled()
def _starts(program: LinearProgram, theta: Array) -> Array | Window:
    if theta.ndim > 1:
        return jax.vmap(_starts, (None, 0))(program, theta)
    return window_for_resamples(program, theta) or theta


@pytree
@dataclasses.dataclass(frozen=True)
class _QuantileRefit(Refit):
    """Every tau of a quantile fit, on the same resample."""

    problem: solution.Problem
    taus: Array
    starts: Array | Window

    def __call__(self, draw: Draw) -> tuple[Array, Array]:
        def under(rows: Rows) -> solution.Problem:
            program = self.problem.program._replace(weights=rows.weights[0])
            meat = gram(program.design, safe_divide(rows.weights[0] ** 2, rows.counts[0]))
            return self.problem._replace(program=program, counts=rows.counts[0], meat=meat)

        problem, scored = under(draw.weigh(self.rows)), under(self.for_scores(draw, self.rows))
        clustered = None if self.estimator.clusters is None else self.estimator

        def at(pair: tuple[Array, Array | Window]) -> tuple[Array, Array]:
            solved = solution.solve_from((*pair, True), problem)
            optimum = solution.optimum_at(solved, 0.0, problem, None)
            curvature = covariance.Density("kernel")(solved, problem)
            vcov = covariance.covariance(solved, optimum, curvature, scored, clustered, 0).fields["vcov"]
            failed = (solved.status != Status.OK) | optimum.collinear
            return jnp.where(failed, jnp.nan, optimum.coef), jnp.sqrt(jnp.diagonal(vcov))

        return at((self.taus, self.starts)) if self.taus.ndim == 0 else jax.lax.map(at, (self.taus, self.starts))


class QuantilePredictor(Predictor):
    """Adds `rearrange=True`, which sorts each row's predictions so that quantiles do not cross."""

    @derived
    def predict(self, fit: Fit, new: Any, kind: str, **options: Any) -> Any:
        rearrange = options.pop("rearrange", False)
        xp, values, taus = namespace(super().predict(fit, new, kind, **options), fit.tau)
        if not rearrange:
            return values
        if taus.ndim == 0:
            raise InputError("rearrange=True needs a fit of several taus.")
        return xp.take_along_axis(xp.sort(values, -2), xp.argsort(xp.argsort(taus))[..., None], -2)
