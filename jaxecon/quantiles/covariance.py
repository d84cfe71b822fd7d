"""The sandwich covariance of a quantile fit, under each estimate of the density."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxecon.core import inference
from jaxecon.core.inference import Inferred, infer
from jaxecon.core.optimum import Optimum
from jaxecon.covariance.cluster import Clustered
from jaxecon.covariance.sandwich import Covariance, CovarianceEstimator, Sandwich
from jaxecon.errors import Status
from jaxecon.index.objective import IndexScorer
from jaxecon.linear.least_squares import linear_scorer
from jaxecon.numerics.elementwise import safe_divide
from jaxecon.numerics.linalg import gram, inflation, inverse, mask_to_identity
from jaxecon.quantiles import sparsity
from jaxecon.quantiles.solution import Problem, Solved, solve, solve_program, working_fit
from jaxecon.rows.blocks import Rows, unblock
from jaxecon.runtime.compiling import compiled
from jaxecon.runtime.precision import tolerance
from jaxecon.solvers.lp.simplex import LinearProgram


def _kernel_weights(solved: Solved, problem: Problem) -> Array:
    program = problem.program
    precision = safe_divide(program.weights, problem.counts)
    density = sparsity.kernel_density(precision * working_fit(solved, program)[1], problem.counts, solved.tau)
    return density * precision * program.weights


@compiled()
def kernel_hessians(group: Solved, problem: Problem) -> Array:
    """Return Powell's Hessian for each of a few taus."""
    weights = lax.map(lambda solved: _kernel_weights(solved, problem), group)
    return jax.vmap(gram, (None, 0))(problem.program.design, weights)


@compiled()
def _neighbors(tau: Array, problem: Problem) -> tuple[Array, Array]:
    width = sparsity.bandwidth(tau, problem.counts.sum())
    return tau - width, tau + width


@compiled()
def _difference_hessian(lower: Solved, upper: Solved, problem: Problem) -> Array:
    program = problem.program
    low, high = (working_fit(solved, program)[0] for solved in (lower, upper))
    size = lax.stop_gradient(jnp.linalg.norm(low) + jnp.linalg.norm(high)) * program.lengths
    density = sparsity.difference_density((high - low) @ program.design, size, (upper.tau - lower.tau) / 2)
    return jnp.where(lower.status + upper.status == 0, gram(program.design, density * program.weights), jnp.nan)


@compiled("room")
def _constant_hessian(solved: Solved, problem: Problem, room: int) -> Array:
    program = problem.program
    resid = safe_divide(program.weights, problem.counts) * working_fit(solved, program)[1]
    ranks, values, used = sparsity.nearest_residuals(resid, problem.counts, solved.tau, (~program.pinned).sum(), room)
    span = ranks[-1] - ranks[0]
    design, none = jnp.stack([jnp.ones_like(ranks), (ranks - ranks[0]) / span]), jnp.zeros(2, ranks.dtype)
    line = LinearProgram(design, values, 1.0 * used, jnp.linalg.norm(design, axis=0), none > 0, jnp.diag(none), none)
    median = solve_program(line, jnp.asarray(0.5, ranks.dtype), none, used.any())
    slope = working_fit(median, line)[0][1] / span
    return jnp.where((median.status == Status.OK) & (slope > 0), problem.meat / slope, jnp.nan)


@dataclasses.dataclass(frozen=True)
class Density:
    """One estimate of the density `f`. The iid one reads at most `room` residuals."""

    kind: str
    room: int = 0

    def __call__(self, solved: Solved, problem: Problem) -> Array:
        """Return `sum f x x'`."""
        if self.kind == "nid":
            return _difference_hessian(*(solve(tau, problem) for tau in _neighbors(solved.tau, problem)), problem)
        if self.kind == "iid":
            return _constant_hessian(solved, problem, self.room)
        return gram(problem.program.design, _kernel_weights(solved, problem))


def regular_inverse(matrix: Array, keep: Array) -> tuple[Array, Array]:
    """Return the inverse, or zeros, and whether there is one."""
    regular = inflation(mask_to_identity(matrix, keep), inverse(matrix, keep)) < 1 / tolerance(1e-12)
    diagonal = jnp.diagonal(matrix)
    regular &= jnp.where(keep, diagonal, jnp.inf).min() > tolerance(1e-14) * diagonal.max()
    return regular * inverse(jnp.where(regular, matrix, jnp.eye(len(keep), dtype=matrix.dtype)), keep), regular


def score_rows(solved: Solved, problem: Problem) -> tuple[IndexScorer, Rows]:
    """Return a scorer and rows whose scores are `x (tau - 1[r < 0])`, up to sign."""
    program = problem.program
    signs = solved.tau - (working_fit(solved, program)[1] < 0)
    rows = Rows((program.design[None],), signs[None], program.weights[None], problem.counts[None])
    return linear_scorer(len(problem.start)), rows


@compiled()
def influence(fit: tuple[Solved, Optimum, Array], problem: Problem) -> Array:
    """Return each observation's first-order effect on the coefficients, `(rows, k)`, given the Hessian."""
    solved, optimum, curvature = fit
    (bread, regular), (scorer, rows) = regular_inverse(curvature, optimum.keep), score_rows(solved, problem)
    optimum = dataclasses.replace(optimum, scorer=scorer, bread=jnp.where(regular, bread, jnp.nan))
    return inference.influence(rows, optimum)[0].T


def on_one_run(estimator: Any, length: int) -> Any:
    """Lay the cluster codes out as the problem's rows are."""
    return jax.tree.map(lambda codes: unblock(codes, length)[None], estimator)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _QuantileCovariance(CovarianceEstimator):
    meat: Array
    regular: Array
    clustered: Clustered | None

    def estimate(self, fit: Sandwich) -> Covariance:
        found = (
            Covariance(fit.around(self.meat), fit.df_resid) if self.clustered is None else self.clustered.estimate(fit)
        )
        return found._replace(matrix=jnp.where(self.regular, found.matrix, jnp.nan))


@compiled()
def covariance(
    solved: Solved, optimum: Optimum, curvature: Array, problem: Problem, estimator: Any, n_dropped: Any
) -> Inferred:
    """Return the fit's numbers under the sandwich with this Hessian; `estimator` is None unless it is clustered."""
    bread, regular = regular_inverse(curvature, optimum.keep)
    scorer, rows = score_rows(solved, problem)
    clustered = None if estimator is None else on_one_run(estimator, len(problem.counts))
    estimator = _QuantileCovariance(solved.tau * (1 - solved.tau) * problem.meat, regular, clustered)
    return infer(estimator, rows, dataclasses.replace(optimum, scorer=scorer, bread=bread), n_dropped)


@compiled()
def covariance_group(group: tuple[Solved, Optimum, Array], *shared: Any) -> Inferred:
    return lax.map(lambda one: covariance(*one, *shared), group)
