"""Cross-validate a penalized path.

A fold's sums are the whole sample's less those of the rows held out. Where an extreme value among those rows leaves
that difference few digits, the fold is set up from its own rows instead.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxecon.errors import Status
from jaxecon.numerics.elementwise import safe_divide, weigh
from jaxecon.penalized.paths import Problem, Solved, finish_path, hat_diagonal, solve_fold, training_fold
from jaxecon.penalized.problem import Data, Settings, held_out, in_row_space, prepare
from jaxecon.rows.blocks import Rows
from jaxecon.runtime import platform
from jaxecon.runtime.compiling import compiled
from jaxecon.runtime.control import is_traced, rarely, unvmap_any
from jaxecon.runtime.derivatives import frozen, with_tangents_of
from jaxecon.runtime.dispatch import inside_a_trace
from jaxecon.runtime.precision import tolerance
from jaxecon.runtime.threads import map_on_cores
from jaxecon.solvers.l1.ridge import Pencil

_BATCHED_FOLD_ENTRIES = 2**18


class _Score(NamedTuple):
    """One fold's result at each lambda."""

    status: Array
    error: Array
    weight: Array  # of the rows held out


def solve_path(problem: Problem, rows: Rows, lams: Array, folds: Any) -> Solved:
    """Solve for falling lambdas. `folds` is None, `"loo"`, or each fold's positions as the rows of an array."""
    if folds is None or isinstance(folds, str):
        coefs, status = solve_fold(problem, problem.no_rows(), lams)
        return finish_path(
            problem, coefs, status, None if folds is None else _leave_one_out(problem, rows, lams, coefs)
        )
    # The whole sample is one more fold, with nothing held out.
    positions = np.concatenate([np.full_like(folds[:1], len(problem.data.y)), folds])
    threaded = platform.current(problem).has_cache and not is_traced(problem, lams) and not inside_a_trace()
    run = _in_threads if threaded else _in_one_program
    return _pool_folds(problem, *run(problem, rows, lams, positions))


def _in_threads(problem: Problem, rows: Rows, lams: Array, positions: np.ndarray) -> tuple[Array, _Score]:
    whole = []  # the folds' own coefficients would take several times the memory of a wide design

    def score(own: np.ndarray) -> _Score:
        fold = training_fold(problem, own)
        if fold.lost_digits:
            return _score_apart(own, problem, rows, lams)
        coefs, status = solve_fold(problem, own, lams, fold)
        if own[0] == len(problem.data.y):
            whole.append(coefs)
        return _Score(status, *_held_out_error(problem.settings, problem.data, own, coefs))

    scores = map_on_cores(score, positions, ())
    return whole[0], scores


@compiled()
def _in_one_program(problem: Problem, rows: Rows, lams: Array, positions: Array) -> tuple[Array, _Score]:
    fixed, fixed_lams = frozen((problem, lams))

    def score(own: Array) -> tuple[Array, _Score, Array]:
        fold = training_fold(fixed, own)
        coefs, status = solve_fold(fixed, own, fixed_lams, fold)
        return coefs, _Score(status, *_held_out_error(fixed.settings, fixed.data, own, coefs)), fold.lost_digits

    def all_apart(operands: tuple[Array, Problem, Rows, Array]) -> _Score:
        return lax.map(lambda own: _score_apart(own, *operands[1:]), operands[0])

    few = len(positions) * len(problem.factors) ** 2 <= platform.current().chunk(_BATCHED_FOLD_ENTRIES)
    coefs, scores, lost_digits = jax.vmap(score)(positions) if few else lax.map(score, positions)
    operands = (positions, problem, rows, lams)
    scores = rarely(problem.data.valid & lost_digits.any(), all_apart, frozen(operands), scores)
    return (
        problem.differentiable(problem.no_rows(), lams, coefs[0]),
        with_tangents_of(scores, all_apart, operands),
    )


def _score_apart(positions: Any, problem: Problem, rows: Rows, lams: Array) -> _Score:
    """Score a fold that is centered, scaled and summed on its own rows."""
    data, sums = prepare(problem.settings, _without(rows, positions), len(problem.data.y))
    own = dataclasses.replace(problem, data=data._replace(valid=problem.data.valid), sums=sums)
    coefs, status = solve_fold(own, own.no_rows(), lams)
    return _Score(status, *_held_out_error(own.settings, data._replace(weights=problem.data.weights), positions, coefs))


@compiled()
def _without(rows: Rows, positions: Array) -> Rows:
    return rows._replace(weights=rows.weights.ravel().at[positions].set(0, mode="drop").reshape(rows.weights.shape))


def _row_errors(settings: Settings, data: Data, coefs: Array) -> Array:
    """Return each row's squared error or deviance, `(lams, rows)`."""
    index = (coefs @ data.design + data.offset)[None]
    return 2 * (settings.model.loss(index, data.y) - settings.model.least_loss(data.y))


@compiled("settings")
def _held_out_error(settings: Settings, data: Data, positions: Array, coefs: Array) -> tuple[Array, Array]:
    held = held_out(data, positions)
    weight = held.weights.sum()
    return safe_divide(weigh(held.weights, _row_errors(settings, held, coefs)).sum(1), weight), weight


def _pooled(errors: Array, weights: Array) -> tuple[Array, Array]:
    shares = weights / weights.sum()
    error = shares @ errors
    return error, jnp.sqrt(shares @ jnp.square(errors - error) / ((weights > 0).sum() - 1))


@compiled()
def _pool_folds(problem: Problem, coefs: Array, scores: _Score) -> Solved:
    status = scores.status
    worst = jnp.where(status[0] == Status.OK, status.max(0), status[0])
    solved = finish_path(problem, coefs, status[0], _pooled(scores.error[1:], scores.weight[1:]))
    return solved._replace(status=jnp.where(problem.data.valid, worst, solved.status))


def _leave_one_out(problem: Problem, rows: Rows, lams: Array, coefs: Array) -> tuple[Array, Array]:
    """Divide each residual of a Gaussian ridge by one less its leverage, and refit where that is nearly zero."""
    operands = (*_leverage_corrected(problem, lams, coefs), problem, rows, lams)
    errors, lost_digits = frozen(operands[:2])
    errors = rarely(lost_digits.any(), lambda held: _refitted(*held), frozen(operands), errors)
    return _pool_rows(with_tangents_of(errors, _refitted, *operands), problem.data.weights)


_pool_rows = compiled()(_pooled)


@compiled()
def _leverage_corrected(problem: Problem, lams: Array, coefs: Array) -> tuple[Array, Array]:
    """Return the `(rows, lams)` errors, and mark the rows where they cannot be trusted."""
    data, fold = frozen(problem.data), training_fold(problem, problem.no_rows())
    if problem.settings.wide:
        data, fold, _ = in_row_space(problem.settings, data, fold, problem.known_free())
    assert fold.gram is not None
    pencil = Pencil.of(fold.gram, fold.penalty.l2, fold.penalty.usable)
    leverage = pencil.gains(frozen(lams)) @ jnp.square(pencil.vectors.T @ data.design) * fold.weights
    rest = 1 - with_tangents_of(leverage, _leverages, problem, lams)
    lost_digits = problem.data.valid & (rest.min(0) < tolerance(1e-8))
    return (_row_errors(problem.settings, problem.data, coefs) / jnp.where(lost_digits, 1, rest) ** 2).T, lost_digits


def _leverages(problem: Problem, lams: Array) -> Array:
    fold = problem.whole_sample()
    return lax.map(lambda lam: hat_diagonal(problem, fold.weights, lam * fold.penalty.l2, fold.penalty.usable), lams)


@compiled()
def _refitted(errors: Array, wanted: Array, problem: Problem, rows: Rows, lams: Array) -> Array:
    """Replace the wanted rows' errors by those of a fit without the row, under the whole sample's penalty."""
    fold = problem.whole_sample()
    unscaled = dataclasses.replace(
        problem,
        factors=fold.penalty.l2 * problem.data.scale**2,
        settings=dataclasses.replace(problem.settings, standardize=False),
    )

    @jax.checkpoint
    def one(row: Array) -> Array:
        def refit() -> Array:
            error = _score_apart(row[None], unscaled, rows, lams / (1 - fold.weights[row])).error
            return jnp.where(wanted[row], error, errors[row])

        return lax.cond(unvmap_any(wanted[row]), refit, lambda: errors[row])

    return lax.map(one, jnp.arange(len(wanted), dtype=jnp.int32))
