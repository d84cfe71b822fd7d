"""Quantile regression: the exact fit at each tau."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxecon.core.optimum import Optimum
from jaxecon.errors import Status
from jaxecon.linear.least_squares import Solution
from jaxecon.losses import check
from jaxecon.numerics.elementwise import safe_divide
from jaxecon.numerics.factorizations import inverse_root, solve_square
from jaxecon.numerics.linalg import gram, mask_to_identity
from jaxecon.numerics.selection import first_true, weighted_quantile
from jaxecon.rows.blocks import Rows, take, unblock
from jaxecon.rows.reduction import concatenate_rows
from jaxecon.runtime import platform
from jaxecon.runtime.compiling import compiled
from jaxecon.runtime.control import is_traced, namespace, pvary
from jaxecon.runtime.threads import map_on_cores
from jaxecon.solvers.lp.interior import Window, basis_in_window, screens, starting_basis
from jaxecon.solvers.lp.simplex import LinearProgram, simplex

_STRIDE = 5
_GROUP = 5


class Problem(NamedTuple):
    """What all the taus share: the rows in one run, on a design that is orthonormal."""

    program: LinearProgram
    counts: Array
    to_coef: Array
    meat: Array  # X'X of the weighted rows
    start: Array
    valid: Array
    null: Array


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
    size = min(math.prod(shape), _GROUP if platform.current(shared).has_cache else 1)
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


@compiled("length")
def prepare(rows: Rows, mean_fit: Solution, valid: Array, length: int) -> Problem:
    """Whiten the design by the least-squares fit, which has also found its rank."""
    loss, keep = mean_fit.loss, mean_fit.loss.keep(rows)
    root = inverse_root(mask_to_identity(mean_fit.hessian, keep)) * keep
    design = concatenate_rows(lambda block: root.T @ loss.view(block).designs[0], rows, length)
    y, weights, counts = (unblock(part, length) for part in (rows.less_offset().y, rows.weights, rows.counts))
    lengths = jnp.sqrt(jnp.square(lax.stop_gradient(design)).sum(0))
    program = LinearProgram(
        design, y, weights, lengths, ~keep, jnp.eye(len(keep), dtype=y.dtype), jnp.zeros(len(keep), y.dtype)
    )
    meat = gram(design, safe_divide(weights**2, counts))
    return Problem(
        program,
        counts,
        loss.to_raw(rows) @ root,
        meat,
        mean_fit.theta @ mean_fit.hessian @ root,
        valid,
        loss.null(rows),
    )


def solve_program(
    program: LinearProgram, tau: Array, start: Array | Window, valid: Array, near: Array | bool = False
) -> Solved:
    """Find and certify the optimal vertex."""
    program, fixed, start = lax.stop_gradient((program, pvary(tau, program), start))
    valid = valid & (fixed > 0) & (fixed < 1)
    if isinstance(start, Window):
        basis = basis_in_window(program, fixed, start, valid)
    else:
        basis = starting_basis(program, fixed, start, valid, near)
    vertex = simplex(program, fixed, basis, valid)
    certified = (vertex.violations.max() == 0) & jnp.isfinite(vertex.theta.sum())
    status = jnp.where(valid, jnp.where(certified, int(Status.OK), int(Status.MAX_ITER)), int(Status.BAD_INPUT))
    return Solved(tau, vertex.basis, vertex.resid == 0, status, vertex.pivots, vertex.theta)


@compiled()
def solve(tau: Array, problem: Problem) -> Solved:
    """Solve at a tau from the least-squares fit."""
    return solve_program(problem.program, tau, problem.start, problem.valid)


@compiled()
def solve_from(guess: tuple[Array, Array | Window, Array | bool], problem: Problem) -> Solved:
    """Solve at a tau from a start, which may be near the optimum already."""
    return solve_program(problem.program, guess[0], guess[1], problem.valid, guess[2])


def solve_all(taus: Any, problem: Problem) -> Solved:
    """Solve at every tau. On a fine grid over many rows, most start between their neighbors' solutions."""
    in_turn = np.size(taus) >= 3 * _STRIDE and not is_traced(taus, problem) and platform.current(problem).has_cache
    if not in_turn or not screens(*problem.program.design.shape):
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
    return solve_square(jnp.where(pinned | pinned[:, None], identity, design.T), jnp.where(pinned, 0, y))


def working_fit(solved: Solved, program: LinearProgram) -> tuple[Array, Array]:
    """Return the working coefficients and the residuals."""
    theta = _through(program.design[:, solved.basis], program.y[solved.basis], program.pinned)
    return theta, jnp.where(solved.ties | (program.weights == 0), 0, program.y - theta @ program.design)


def null_objectives(taus: Any, program: LinearProgram, intercept: bool) -> Any:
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


@compiled()
def optimum_at(solved: Solved, null_objective: Any, problem: Problem, rows: Rows | None) -> Optimum:
    """Return the estimate with its fit statistics. Given the raw `rows`, it is solved from them to the last digit."""
    program, tau = problem.program, solved.tau
    theta, resid = working_fit(solved, program)
    coef = problem.to_coef @ theta
    if rows is not None:
        interpolated = take(rows.less_offset(), solved.basis)
        coef = _through(interpolated.X[0], interpolated.y, program.pinned)
    objective = check(0.0, resid, tau) @ program.weights
    return Optimum(
        scorer=None,  # type: ignore[arg-type]  # it and the bread come with the covariance
        theta=theta,
        bread=None,  # type: ignore[arg-type]
        keep=~program.pinned,
        coef=coef,
        to_coef=problem.to_coef,
        collinear=program.pinned,
        unbounded=jnp.zeros_like(program.pinned),
        rank=(~program.pinned).sum(),
        objective=objective,
        status=solved.status,
        n_iter=solved.pivots,
        null=problem.null,
        stats={
            "tau": tau,
            "r2_pseudo": jnp.where(null_objective > 0, 1 - safe_divide(objective, null_objective), jnp.nan),
        },
    )


@compiled()
def optima_at(group: tuple[Solved, Array], problem: Problem, rows: Rows) -> Optimum:
    return lax.map(lambda one: optimum_at(*one, problem, rows), group)
