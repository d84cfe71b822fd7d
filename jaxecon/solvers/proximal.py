"""Minimize a smooth convex loss with an elastic-net penalty, for one lambda after another.

Each step solves a quadratic model exactly by homotopy. The gradient is always exact, but the Hessian is
kept for as long as it gives fast convergence. On wide data the model covers only a working set of columns,
and no answer is accepted until every column outside it has been checked.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxecon.errors import Status
from jaxecon.numerics.control import anywhere, ratio, select, when, while_loop
from jaxecon.numerics.precision import epsilon, tolerance
from jaxecon.solvers.homotopy import Line, Position, Tableau, travel

SWAPS = 24
_MAX_ITERATIONS = 300


class Smooth(NamedTuple):
    """A loss of well-scaled columns, which are the rows of `matrix`: a design, or else a Gram matrix."""

    matrix: Array
    evaluate: Callable[[Array, Array], tuple[Array, Array, Any]]  # (matrix, coef): value, negative gradient, by row
    hessian: Callable[[Array, Array, Any], Array]  # between two sets of columns, given the by-row values
    outside: Callable[[Any], Array] | None  # the negative gradient in all columns, if a working set is used
    scale: Array  # of a gradient
    quadratic: bool


class Penalty(NamedTuple):
    """`lam (l1 |b| + l2 b² / 2)` for each column. One that is not `usable` stays zero."""

    l1: Array
    l2: Array
    unit: Array  # a gradient of `lam * unit` is comparable to lambda
    usable: Array

    def of(self, columns: Array) -> "Penalty":
        return Penalty(*(part[columns] for part in self))

    def value(self, lam: Array, coef: Array) -> Array:
        return lam * (self.l1 @ jnp.abs(coef) + self.l2 @ jnp.square(coef) / 2)

    def allowance(self, lam: Array, coef: Array, scale: Array) -> Array:
        """Return by how much each optimality condition may miss."""
        rounding = 32 * epsilon() * (scale + jnp.abs(coef).sum(-1, keepdims=True))
        return tolerance(1e-9) * jnp.minimum(lam * self.unit, scale) + rounding

    def violation(self, lam: Array, coef: Array, descent: Array, scale: Array) -> Array:
        """Return the worst miss of the optimality conditions, as a multiple of its allowance."""
        descent = descent - lam * self.l2 * coef
        miss = jnp.where(coef == 0, jnp.abs(descent) - lam * self.l1, jnp.abs(descent - lam * self.l1 * jnp.sign(coef)))
        return jnp.where(self.usable, ratio(miss, self.allowance(lam, coef, scale)), 0).max(-1)


class Progress(NamedTuple):
    """The solutions for the first `done` lambdas, and the coefficients to go on from."""

    coefs: Array
    status: Array
    done: Array
    coef: Array

    @staticmethod
    def at_start(coef: Array, count: int) -> "Progress":
        unsolved = jnp.full(count, int(Status.MAX_ITER), jnp.int32)
        return Progress(jnp.full((count, len(coef)), jnp.nan, coef.dtype), unsolved, jnp.int32(0), coef)


class _Working(NamedTuple):
    columns: Array
    matrix: Array
    tableau: Tableau
    frozen: Any  # the by-row values that the tableau was built from
    ridge: Array  # and its lambda
    descent: Array


class _State(NamedTuple):
    progress: Progress
    working: _Working
    before: Array
    objective: Array
    violation: Array
    iterations: Array
    stale: Array
    full: Array


def follow(smooth: Smooth, penalty: Penalty, lams: Array, progress: Progress, capacity: int, active: Array) -> Progress:
    """Solve for the remaining lambdas, largest first. It returns early if the working set is full."""
    total, count = len(progress.coef), len(lams)

    def running(state: _State) -> Array:
        return active & (state.progress.done < count) & ~state.full

    def iterate(state: _State) -> _State:
        going, progress, working = running(state), state.progress, state.working
        index, coef, own = jnp.minimum(progress.done, count - 1), progress.coef, penalty.of(working.columns)
        lam = lams[index]
        value, descent, by_row = smooth.evaluate(working.matrix, coef)
        objective = value + own.value(lam, coef)
        worse = ~(objective <= state.objective + tolerance(1e-11) * (jnp.abs(objective) + smooth.scale**2)) | jnp.isinf(
            objective
        )
        violation = own.violation(lam, coef, descent, smooth.scale)
        solved = going & ~worse & (violation <= 1)
        slow = violation > jnp.maximum(_contraction(capacity) * state.violation, 1)
        working, full = working._replace(descent=descent), state.full

        if smooth.outside is not None:
            following = lams[jnp.minimum(index + 1, count - 1)]
            working, complete, full = _screen(smooth, penalty, working, coef, by_row, lam, following, solved)
            slow, solved, own = slow & ~solved, solved & complete, penalty.of(working.columns)
            full |= state.full

        # Under separation the gradient fades while the steps stay long.
        drifting = (not smooth.quadratic) & (state.iterations > 8) & (jnp.abs(coef - state.before).max() > 1e-2)
        closed = solved | going & (state.iterations >= _MAX_ITERATIONS)
        status = jnp.where(solved, jnp.where(drifting, int(Status.SEPARATED), int(Status.OK)), int(Status.MAX_ITER))
        where = jnp.where(closed, index, count)
        coefs = progress.coefs.at[where].set(
            jnp.zeros(total, coef.dtype).at[state.working.columns].set(coef), mode="drop"
        )
        progress = Progress(coefs, progress.status.at[where].set(status, mode="drop"), progress.done + closed, coef)
        target = lams[jnp.minimum(progress.done, count - 1)]
        steps = going & ~worse & ~full & (progress.done < count)

        def refresh(working: _Working) -> _Working:
            return _built(smooth, penalty, working._replace(frozen=by_row), coef, target)

        working = when(steps & (state.stale | slow), refresh, working)
        moved = _step(working, own, coef, lam, target, steps, smooth.scale)
        violation = own.violation(target, coef, working.descent, smooth.scale)
        return _State(
            progress._replace(
                coef=jnp.where(steps, moved.coef, jnp.where(going & worse, (coef + state.before) / 2, coef))
            ),
            working._replace(tableau=moved.tableau),
            *select(worse, (state.before, state.objective), (coef, value + own.value(target, coef))),
            jnp.where(closed & (not smooth.quadratic), jnp.inf, violation),
            jnp.where(closed, 0, state.iterations + 1),
            worse,
            full,
        )

    working = _first_working_set(smooth, penalty, progress.coef, capacity)
    coef, infinity, no = progress.coef[working.columns], jnp.asarray(jnp.inf, lams.dtype), jnp.asarray(False)
    working = _built(smooth, penalty, working, coef, lams[jnp.minimum(progress.done, count - 1)])
    state = _State(progress._replace(coef=coef), working, coef, infinity, infinity, jnp.int32(0), no, no)
    end = while_loop(lambda state: anywhere(running(state)), iterate, state, (state, lams))
    return end.progress._replace(coef=jnp.zeros_like(progress.coef).at[end.working.columns].set(end.progress.coef))


def _contraction(capacity: int) -> float:
    """Return the slowest convergence worth bearing: a new Hessian costs more steps the more columns it has."""
    return min(max(capacity / 2000, 0.02), 0.15)


def _step(
    working: _Working, penalty: Penalty, coef: Array, lam: Array, target: Array, moves: Array, scale: Array
) -> Position:
    """Solve the quadratic model, from a gradient made to fit the current point to the true one."""
    tableau, thresholds = working.tableau, target * penalty.l1
    descent = working.descent - target * penalty.l2 * coef
    signs = jnp.sign(jnp.where(coef != 0, coef, descent))
    fitting = jnp.where(
        tableau.active, signs * thresholds, jnp.clip(descent * ratio(target, lam), -thresholds, thresholds)
    )
    start = Position.pushed(
        tableau, jnp.where(tableau.active, coef, fitting), signs, descent - fitting, moves.astype(coef.dtype)
    )
    slack = jnp.where(penalty.usable, penalty.allowance(target, coef, scale) / 4, jnp.inf)
    return travel(start, Line(thresholds, jnp.zeros_like(thresholds), slack))[0]


def _urgency(penalty: Penalty, descent: Array) -> Array:
    """Return for each column the lambda at which it would enter, as float32 since only that ranks quickly."""
    entry = jnp.where(penalty.l1 > 0, ratio(jnp.abs(descent), penalty.l1), 1e37)
    return jnp.where(penalty.usable, jnp.minimum(entry, 1e37), -1).astype(jnp.float32)


def _first_working_set(smooth: Smooth, penalty: Penalty, coef: Array, capacity: int) -> _Working:
    _, descent, by_row = smooth.evaluate(smooth.matrix, coef)
    columns, matrix = jnp.arange(len(coef), dtype=jnp.int32), smooth.matrix
    if smooth.outside is not None:
        columns = lax.top_k(jnp.where(coef != 0, jnp.inf, _urgency(penalty, descent)), capacity)[1]
        matrix = matrix[columns]
    return _Working(
        columns,
        matrix,
        Tableau.unswept(jnp.zeros((capacity, capacity), coef.dtype)),
        by_row,
        coef[0],
        descent[columns],
    )


def _built(smooth: Smooth, penalty: Penalty, working: _Working, coef: Array, lam: Array) -> _Working:
    own = penalty.of(working.columns)
    hessian = smooth.hessian(working.matrix, working.matrix, working.frozen) + jnp.diag(lam * own.l2)
    free = (lam * own.l1 == 0) & (smooth.outside is None)
    return working._replace(tableau=Tableau.swept(hessian, own.usable & ((coef != 0) | free)), ridge=lam)


def _screen(
    smooth: Smooth,
    penalty: Penalty,
    working: _Working,
    coef: Array,
    by_row: Any,
    lam: Array,
    following: Array,
    solved: Array,
) -> tuple[_Working, Array, Array]:
    """Check all other columns, and bring in those about to enter. Also say if none violates, and if room is short."""
    assert smooth.outside is not None
    everywhere = when(solved, lambda _: smooth.outside(by_row), jnp.zeros_like(penalty.l1) + 0 * lam)  # type: ignore[misc]
    everywhere = everywhere.at[working.columns].set(0)
    allowance = penalty.allowance(lam, coef, smooth.scale)
    complete = ~jnp.any(penalty.usable & (jnp.abs(everywhere) > lam * penalty.l1 + allowance))
    urgency, entering = lax.top_k(_urgency(penalty, everywhere).at[working.columns].set(-2), SWAPS)
    idle = jnp.where(
        working.tableau.active | (coef != 0),
        -jnp.inf,
        -_urgency(penalty.of(working.columns), working.descent),
    )
    idleness, slots = lax.top_k(idle, SWAPS)
    # Tibshirani's strong rule: a gradient seldom moves faster than lambda does.
    wanted = solved & (~complete | (urgency[0] > 2 * following - lam))
    full = wanted & ((~working.tableau.active).sum() < 2 * SWAPS)

    def swap(working: _Working) -> _Working:
        better = wanted & ~full & (urgency > -idleness)
        new = jnp.where(better, entering, working.columns[slots])
        matrix = working.matrix.at[slots].set(smooth.matrix[new])
        rows = (
            smooth.hessian(smooth.matrix[new], matrix, working.frozen)
            .at[jnp.arange(SWAPS), slots]
            .add(working.ridge * penalty.l2[new])
        )
        descent = working.descent.at[slots].set(jnp.where(better, everywhere[entering], working.descent[slots]))
        return _Working(
            working.columns.at[slots].set(new),
            matrix,
            working.tableau.replaced(slots, rows),
            working.frozen,
            working.ridge,
            descent,
        )

    return when(wanted & ~full, swap, working), complete, full
