"""Minimize a smooth convex loss with an elastic-net penalty, for one lambda after another.

Each step solves a quadratic model exactly by homotopy. The Hessian is kept for as long as it gives fast
convergence, and only an exact gradient accepts an answer. On wide data the model covers only a working set of
columns, and every column outside it is checked too.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxecon.errors import Status
from jaxecon.numerics.elementwise import safe_divide
from jaxecon.runtime.control import select, unvmap_any, when, while_loop
from jaxecon.runtime.precision import tolerance
from jaxecon.solvers.l1.homotopy import Line, Position, Tableau, travel
from jaxecon.solvers.l1.working_set import Penalty, Smooth, WorkingSet

_MAX_ITERATIONS = 300
_MAX_POLISHES = 16
_LONG_STEP = 1e-2


class Progress(NamedTuple):
    """The solutions for the first `done` lambdas, and the working set to go on with."""

    coefs: Array
    status: Array
    done: Array
    working: WorkingSet

    @staticmethod
    def at_start(working: WorkingSet, count: int, total: int) -> "Progress":
        unsolved = jnp.full(count, int(Status.MAX_ITER), jnp.int32)
        return Progress(jnp.full((count, total), jnp.nan, working.coef.dtype), unsolved, jnp.int32(0), working)

    def recorded(self, closed: Array, status: Array) -> "Progress":
        """Store the working set's coefficients as the next solution, if it is `closed`."""
        count, total = self.coefs.shape
        where = jnp.where(closed, self.done, count)
        coef = jnp.zeros(total, self.coefs.dtype).at[self.working.columns].set(self.working.coef, mode="drop")
        coefs, statuses = self.coefs.at[where].set(coef, mode="drop"), self.status.at[where].set(status, mode="drop")
        return Progress(coefs, statuses, self.done + closed, self.working)


class _State(NamedTuple):
    progress: Progress
    before: Array  # the last coefficients that were accepted
    objective: Array
    violation: Array
    iterations: Array
    stale: Array
    full: Array


class _Polishing(NamedTuple):
    coef: Array
    known: tuple[Array, Array, Any]  # the point before, with its negative gradient and by-row values
    force: Array
    step: Array
    decrement: Array
    going: Array
    failed: Array
    rounds: Array


def follow(smooth: Smooth, penalty: Penalty, lams: Array, progress: Progress, active: Array) -> Progress:
    """Solve for the remaining lambdas, largest first. It returns early if the working set is full."""
    count = len(lams)

    def running(state: _State) -> Array:
        return active & (state.progress.done < count) & ~state.full

    def iterate(state: _State) -> _State:
        going, working, full = running(state), state.progress.working, state.full
        lam, following = (lams[jnp.minimum(state.progress.done + ahead, count - 1)] for ahead in (0, 1))
        coef, own = working.coef, penalty.of(working.columns)
        value, descent, by_row = smooth.evaluate(working.matrix, coef)
        objective = value + own.value(lam, coef)
        slack = tolerance(1e-11) * (jnp.abs(objective) + smooth.scale**2)
        worse = ~(objective <= state.objective + slack) | jnp.isinf(objective)
        violation = own.violation(lam, coef, descent, smooth.scale)
        solved = going & ~worse & (violation <= 1)
        slow = violation > jnp.maximum(_contraction(len(coef)) * state.violation, 1)
        working = working._replace(descent=descent)
        if smooth.descent is not None:
            working, complete, short = working.screened(smooth, penalty, by_row, lam, solved)
            solved, own, full = solved & complete, penalty.of(working.columns), full | short

        # Under separation the gradient fades while the steps stay long.
        drifting = (not smooth.quadratic) & (state.iterations > 8) & (jnp.abs(coef - state.before).max() > _LONG_STEP)
        # Free terms that separate at the first lambda do so at all, where the warm start hides the drift.
        drifting |= state.progress.status[0] == Status.SEPARATED
        closed = solved | going & (state.iterations >= _MAX_ITERATIONS)
        status = jnp.where(solved, jnp.where(drifting, int(Status.SEPARATED), int(Status.OK)), int(Status.MAX_ITER))
        progress, target = state.progress.recorded(closed, status), jnp.where(closed, following, lam)

        steps = going & ~worse & ~full & (progress.done < count)
        working = when(steps & (state.stale | slow), lambda w: w.rebuilt(smooth, penalty, by_row, target), working)
        moved = _step(working, own, lam, target, steps, smooth.scale)
        onward = jnp.where(steps, moved.coef, jnp.where(going & worse, (coef + state.before) / 2, coef))
        stale = jnp.zeros_like(worse)
        if smooth.descent is None:
            # A gradient of six digits cannot finish the step to a new lambda, and must not hurry a drift.
            ready = steps & (smooth.quadratic | ~closed & (jnp.abs(onward - coef).max() <= _LONG_STEP))
            onward, stale = _polish(smooth, moved.tableau, own, target, (coef, descent, by_row), onward, ready)
        remaining = own.violation(target, coef, working.descent, smooth.scale)
        return _State(
            progress._replace(working=working._replace(coef=onward, tableau=moved.tableau)),
            *select(worse, (state.before, state.objective), (coef, value + own.value(target, coef))),
            # A first step also meets the loss's own curvature, which a fresh Hessian would not cure.
            jnp.where(closed & (not smooth.quadratic), jnp.inf, remaining),
            jnp.where(closed, 0, state.iterations + 1),
            stale | worse,
            full,
        )

    infinity, no = jnp.asarray(jnp.inf, lams.dtype), jnp.asarray(False)
    first = _State(progress, progress.working.coef, infinity, infinity, jnp.int32(0), no, no)
    return while_loop(lambda state: unvmap_any(running(state)), iterate, first, (lams, smooth.matrix)).progress


def _polish(
    smooth: Smooth,
    tableau: Tableau,
    penalty: Penalty,
    lam: Array,
    known: tuple[Array, Array, Any],
    coef: Array,
    moves: Array,
) -> tuple[Array, Array]:
    """Refine on a fixed active set, by cheap gradients. Also say if that was slow enough to want a new Hessian."""
    signs, allowance = jnp.sign(coef), penalty.allowance(lam, coef, smooth.scale) / 4
    limit = _MAX_POLISHES if smooth.quadratic else round(math.log(1e-7) / math.log(_contraction(len(coef))))

    def refine(state: _Polishing) -> _Polishing:
        before, descent, by_row = state.known
        change, by_row = smooth.moved(by_row, state.coef - before)
        force = (descent + change - lam * (penalty.l2 * state.coef + penalty.l1 * signs)) * tableau.active
        step = -tableau.times(force) * tableau.active
        # Anderson's mixing with the round before takes out the stale Hessian's worst error.
        turn = force - state.force
        mix = jnp.where(state.rounds > 0, safe_divide(turn @ step, turn @ (step - state.step)), 0)
        decrement, refined = force @ step, state.coef + step - mix * (state.coef - before + step - state.step)
        unfinished = state.going & ~jnp.all(jnp.abs(force) <= allowance)
        failed = unfinished & ~(decrement < state.decrement / 4)
        going = unfinished & ~failed & jnp.all((jnp.sign(refined) == signs) | (penalty.l1 == 0))
        kept = jnp.where(going, refined, jnp.where(failed, before, state.coef))
        known = (state.coef, descent + change, by_row)
        return _Polishing(kept, known, force, step, decrement, going, state.failed | failed, state.rounds + 1)

    start = _Polishing(
        coef, known, 0 * coef, 0 * coef, jnp.full_like(lam, jnp.inf), moves, jnp.zeros_like(moves), jnp.int32(0)
    )
    end = while_loop(lambda state: unvmap_any(state.going) & (state.rounds < limit), refine, start)
    return end.coef, end.going | end.failed


def _contraction(capacity: int) -> float:
    """Return the slowest convergence worth bearing: a new Hessian costs more steps the more columns it has."""
    return min(max(capacity / 2000, 0.02), 0.15)


def _step(working: WorkingSet, penalty: Penalty, lam: Array, target: Array, moves: Array, scale: Array) -> Position:
    """Solve the quadratic model, from a gradient made to fit the current point to the true one."""
    tableau, coef, thresholds = working.tableau, working.coef, target * penalty.l1
    descent = working.descent - target * penalty.l2 * coef
    signs = jnp.sign(jnp.where(coef != 0, coef, descent))
    scaled = descent * safe_divide(target, lam)
    excess = safe_divide(jnp.abs(scaled), thresholds) * (penalty.usable & ~tableau.active)
    # Only the worst violator starts at its threshold. If all did, the path could cycle among their ties.
    inside = jnp.clip(jnp.where(excess > 1, safe_divide(scaled, excess.max()), scaled), -thresholds, thresholds)
    fitting = jnp.where(tableau.active, signs * thresholds, inside)
    start = Position.pushed(
        tableau, jnp.where(tableau.active, coef, fitting), signs, descent - fitting, moves.astype(coef.dtype)
    )
    slack = jnp.where(penalty.usable, penalty.allowance(target, coef, scale) / 4, jnp.inf)
    return travel(start, Line(thresholds, jnp.zeros_like(thresholds), slack))[0]
