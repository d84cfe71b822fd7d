"""Quantile regression: the exact fit at one tau, and its covariance."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxecon.covariance import sparsity
from jaxecon.covariance.cluster import Clustered
from jaxecon.covariance.sandwich import Covariance, Sandwich
from jaxecon.engine.index_loss import IndexLoss, IndexScorer
from jaxecon.engine.least_squares import Linear, Solution
from jaxecon.engine.optimum import Inferred, Optimum, infer
from jaxecon.errors import Status
from jaxecon.losses import check
from jaxecon.numerics.control import is_traced, kernel, namespace, ratio, tie
from jaxecon.numerics.linalg import complete, gram, inflation, inverse, inverse_root
from jaxecon.numerics.parallel import map_on_cores
from jaxecon.numerics.precision import tolerance
from jaxecon.numerics.rows import Rows, concatenate_rows, take, unblock
from jaxecon.numerics.selection import first_true, weighted_quantile
from jaxecon.solvers.interior import Window, basis_in_window, screens, starting_basis
from jaxecon.solvers.simplex import Program, simplex

_STRIDE = 5
_GROUP = 5


class Problem(NamedTuple):
    """What all the taus share: the rows in one run, on a design that is orthonormal."""

    program: Program
    counts: Array
    to_coef: Array
    meat: Array  # X'X of the weighted rows
    start: Array
    valid: Array


class Solved(NamedTuple):
    """The optimal vertex at one tau."""

    tau: Array
    basis: Array
    ties: Array
    status: Array
    pivots: Array
    theta: Array  # without derivatives


def over_taus(function: Callable[..., Any], batched: Any, shared: Any) -> Any:
    """Apply `function(batched, *shared)` at one tau, or at each of a leading tau axis."""
    if np.ndim(jax.tree.leaves(batched)[0]) == 0:
        return function(batched, *shared)
    return map_on_cores(function, batched, shared)


def over_groups(function: Callable[..., Any], batched: Any, shared: Any) -> Any:
    """Do as `over_taus` for a function of a few taus at once, which lets them share their passes over the rows."""
    shape = np.shape(jax.tree.leaves(batched)[0])
    size = min(math.prod(shape), _GROUP)
    _, batched = namespace(batched)
    positions = np.minimum(np.arange(-(-math.prod(shape) // size) * size), math.prod(shape) - 1).reshape(-1, size)
    groups = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[len(shape) :])[positions], batched)
    if len(positions) == 1:
        found = jax.tree.map(
            lambda leaf: leaf[None], namespace(function(jax.tree.map(lambda leaf: leaf[0], groups), *shared))[1]
        )
    else:
        found = map_on_cores(function, groups, shared)
    return jax.tree.map(
        lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[: math.prod(shape)].reshape(shape + leaf.shape[2:]), found
    )


@kernel("length")
def prepare(rows: Rows, mean_fit: Solution, valid: Array, length: int) -> Problem:
    """Whiten the design by the least-squares fit, which has also found its rank."""
    loss, keep = mean_fit.loss, mean_fit.loss.keep(rows)
    root = inverse_root(complete(mean_fit.hessian, keep)) * keep
    design = concatenate_rows(lambda block: root.T @ loss.view(block).designs[0], rows, length)
    y, weights, counts = (unblock(part, length) for part in (rows.less_offset().y, rows.weights, rows.counts))
    lengths = jnp.sqrt(jnp.square(lax.stop_gradient(design)).sum(0))
    program = Program(
        design, y, weights, lengths, ~keep, jnp.eye(len(keep), dtype=y.dtype), jnp.zeros(len(keep), y.dtype)
    )
    meat = gram(design, ratio(weights**2, counts))
    return Problem(program, counts, loss.to_raw(rows) @ root, meat, mean_fit.theta @ mean_fit.hessian @ root, valid)


def _solve(program: Program, tau: Array, start: Array | Window, valid: Array, near: Array | bool = False) -> Solved:
    program, fixed, start = lax.stop_gradient((program, tie(tau, program), start))
    valid = valid & (fixed > 0) & (fixed < 1)
    if isinstance(start, Window):
        basis = basis_in_window(program, fixed, start, valid)
    else:
        basis = starting_basis(program, fixed, start, valid, near)
    vertex = simplex(program, fixed, basis, valid)
    certified = (vertex.violations.max() == 0) & jnp.isfinite(vertex.theta.sum())
    status = jnp.where(valid, jnp.where(certified, int(Status.OK), int(Status.MAX_ITER)), int(Status.BAD_INPUT))
    return Solved(tau, vertex.basis, vertex.resid == 0, status, vertex.pivots, vertex.theta)


@kernel()
def solve(tau: Array, problem: Problem) -> Solved:
    """Find and certify the optimal vertex."""
    return _solve(problem.program, tau, problem.start, problem.valid)


@kernel()
def solve_from(guess: tuple[Array, Array | Window, Array | bool], problem: Problem) -> Solved:
    """Solve at a tau from a start, which may be near the optimum already."""
    return _solve(problem.program, guess[0], guess[1], problem.valid, guess[2])


def solve_all(taus: Any, problem: Problem) -> Solved:
    """Solve at every tau. On a fine grid over many rows, most start between their neighbors' solutions."""
    if np.size(taus) < 3 * _STRIDE or is_traced(taus, problem) or not screens(*problem.program.design.shape):
        return over_taus(solve, taus, (problem,))
    order = np.argsort(taus)
    first = order[np.union1d(np.arange(0, len(taus), _STRIDE), len(taus) - 1)]
    rest = np.setdiff1d(order, first)
    cold = (taus[first], np.tile(problem.start, (len(first), 1)), np.zeros(len(first), bool))
    anchors = map_on_cores(solve_from, cold, (problem,))
    between = np.column_stack([np.interp(taus[rest], taus[first], theta) for theta in anchors.theta.T])
    others = map_on_cores(solve_from, (taus[rest], between.astype(taus.dtype), np.ones(len(rest), bool)), (problem,))
    return jax.tree.map(lambda *parts: np.concatenate(parts)[np.argsort(np.r_[first, rest])], anchors, others)


def _through(design: Array, y: Array, pinned: Array) -> Array:
    """Return the coefficients that interpolate k rows. All derivatives in the data come from here."""
    identity = jnp.eye(len(pinned), dtype=y.dtype)
    return jnp.linalg.solve(jnp.where(pinned | pinned[:, None], identity, design.T), jnp.where(pinned, 0, y))


def working_fit(solved: Solved, program: Program) -> tuple[Array, Array]:
    """Return the working coefficients and the residuals."""
    theta = _through(program.design[:, solved.basis], program.y[solved.basis], program.pinned)
    return theta, jnp.where(solved.ties | (program.weights == 0), 0, program.y - theta @ program.design)


def null_objectives(taus: Any, program: Program, intercept: bool) -> Any:
    """Return the least loss without regressors at each tau."""
    xp, taus, y, weights = namespace(taus, program.y, program.weights)
    if not intercept:
        return (taus * xp.maximum(y, 0).dot(weights)) + (1 - taus) * xp.maximum(-y, 0).dot(weights)
    if xp is jnp and taus.ndim == 0:  # XLA counts far faster than it sorts
        row = first_true((y == weighted_quantile(y, weights, taus * weights.sum())) & (weights > 0))
        return check(y[row], y, taus) @ weights
    order = xp.argsort(y)
    y, weights = y[order] - y[weights.argmax()], weights[order]
    mass, moment = xp.cumsum(weights), xp.cumsum(weights * y)
    place = xp.minimum(xp.searchsorted(mass, taus * mass[-1]), len(y) - 1)
    return taus * (moment[-1] - y[place] * mass[-1]) - (moment[place] - y[place] * mass[place])


@kernel()
def describe(solved: Solved, null_objective: Any, problem: Problem, rows: Rows | None) -> Optimum:
    """Return the estimate with its fit statistics. Given the raw `rows`, it is solved from them to the last digit."""
    program, tau = problem.program, solved.tau
    theta, resid = working_fit(solved, program)
    coef = problem.to_coef @ theta
    if rows is not None:
        interpolated = take(rows.less_offset(), solved.basis)
        coef = _through(interpolated.X[0], interpolated.y, program.pinned)
    objective = check(0.0, resid, tau) @ program.weights
    return Optimum(
        scorer=None,
        theta=theta,
        bread=problem.meat,
        keep=~program.pinned,
        coef=coef,
        to_coef=problem.to_coef,
        collinear=program.pinned,
        unbounded=jnp.zeros_like(program.pinned),
        rank=(~program.pinned).sum(),
        objective=objective,
        status=solved.status,
        n_iter=solved.pivots,
        facts={
            "tau": tau,
            "r2_pseudo": jnp.where(null_objective > 0, 1 - ratio(objective, null_objective), jnp.nan),
        },
    )


@kernel()
def describe_group(group: tuple[Solved, Array], problem: Problem, rows: Rows) -> Optimum:
    return lax.map(lambda one: describe(*one, problem, rows), group)


def _kernel_weights(solved: Solved, problem: Problem) -> Array:
    program = problem.program
    precision = ratio(program.weights, problem.counts)
    density = sparsity.kernel_density(precision * working_fit(solved, program)[1], problem.counts, solved.tau)
    return density * precision * program.weights


@kernel()
def kernel_hessians(group: Solved, problem: Problem) -> Array:
    """Return Powell's Hessian for each of a few taus."""
    weights = lax.map(lambda solved: _kernel_weights(solved, problem), group)
    return jax.vmap(gram, (None, 0))(problem.program.design, weights)


@kernel()
def _neighbors(tau: Array, problem: Problem) -> tuple[Array, Array]:
    width = sparsity.bandwidth(tau, problem.counts.sum())
    return tau - width, tau + width


@kernel()
def _difference_hessian(lower: Solved, upper: Solved, problem: Problem) -> Array:
    program = problem.program
    low, high = (working_fit(solved, program)[0] for solved in (lower, upper))
    size = lax.stop_gradient(jnp.linalg.norm(low) + jnp.linalg.norm(high)) * program.lengths
    density = sparsity.difference_density((high - low) @ program.design, size, (upper.tau - lower.tau) / 2)
    return jnp.where(lower.status + upper.status == 0, gram(program.design, density * program.weights), jnp.nan)


@kernel("room")
def _constant_hessian(solved: Solved, problem: Problem, room: int) -> Array:
    program = problem.program
    resid = ratio(program.weights, problem.counts) * working_fit(solved, program)[1]
    ranks, values, used = sparsity.nearest_residuals(resid, problem.counts, solved.tau, (~program.pinned).sum(), room)
    span = ranks[-1] - ranks[0]
    design, none = jnp.stack([jnp.ones_like(ranks), (ranks - ranks[0]) / span]), jnp.zeros(2, ranks.dtype)
    line = Program(design, values, 1.0 * used, jnp.linalg.norm(design, axis=0), none > 0, jnp.diag(none), none)
    median = _solve(line, jnp.asarray(0.5, ranks.dtype), none, used.any())
    slope = working_fit(median, line)[0][1] / span
    return jnp.where((median.status == Status.OK) & (slope > 0), problem.meat / slope, jnp.nan)


def hessian(solved: Solved, problem: Problem, kind: str, room: int) -> Array:
    """Return `sum f x x'` under one estimate of the density `f`."""
    if kind == "nid":
        return _difference_hessian(*(solve(tau, problem) for tau in _neighbors(solved.tau, problem)), problem)
    return (
        _constant_hessian(solved, problem, room)
        if kind == "iid"
        else gram(problem.program.design, _kernel_weights(solved, problem))
    )


def regular_inverse(matrix: Array, keep: Array) -> tuple[Array, Array]:
    """Return the inverse, or zeros, and whether there is one."""
    regular = inflation(complete(matrix, keep), inverse(matrix, keep)) < 1 / tolerance(1e-12)
    diagonal = jnp.diagonal(matrix)
    regular &= jnp.where(keep, diagonal, jnp.inf).min() > tolerance(1e-14) * diagonal.max()
    return regular * inverse(jnp.where(regular, matrix, jnp.eye(len(keep), dtype=matrix.dtype)), keep), regular


def score_rows(solved: Solved, problem: Problem) -> tuple[IndexScorer, Rows]:
    """Return a scorer and rows whose scores are `x (tau - 1[r < 0])`, up to sign."""
    program = problem.program
    slopes = solved.tau - (working_fit(solved, program)[1] < 0)
    scorer = IndexScorer(IndexLoss(Linear(), (None,)), jnp.zeros_like(problem.start))
    return scorer, Rows((program.design[None],), slopes[None], program.weights[None], problem.counts[None])


def on_one_run(plan: Clustered, length: int) -> Clustered:
    """Lay the cluster codes out as the problem's rows are."""
    return jax.tree.map(lambda codes: unblock(codes, length)[None], plan)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _QuantileCovariance:
    meat: Array
    regular: Array
    clustered: Clustered | None

    def estimate(self, fit: Sandwich) -> Covariance:
        found = (
            Covariance(fit.around(self.meat), fit.df_resid) if self.clustered is None else self.clustered.estimate(fit)
        )
        return found._replace(matrix=jnp.where(self.regular, found.matrix, jnp.nan))


@kernel()
def covariance(
    solved: Solved, optimum: Optimum, curvature: Array, problem: Problem, plan: Any, n_dropped: Any
) -> Inferred:
    """Return the fit's numbers under the sandwich with this Hessian; `plan` is None unless it is clustered."""
    bread, regular = regular_inverse(curvature, optimum.keep)
    scorer, rows = score_rows(solved, problem)
    clustered = None if plan is None else on_one_run(plan, len(problem.counts))
    estimator = _QuantileCovariance(solved.tau * (1 - solved.tau) * problem.meat, regular, clustered)
    return infer(estimator, rows, dataclasses.replace(optimum, scorer=scorer, bread=bread), n_dropped, False)


@kernel()
def covariance_group(group: tuple[Solved, Optimum, Array], *shared: Any) -> Inferred:
    return lax.map(lambda one: covariance(*one, *shared), group)
