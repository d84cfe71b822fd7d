"""Maximize a likelihood: quickly where the data allow it, and with care where they do not."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxecon.errors import Status
from jaxecon.index.loss import IndexLoss
from jaxecon.index.model import Model
from jaxecon.index.objective import IndexObjective
from jaxecon.index.separation import find_limits, is_long, margin_derivatives, still_drifting
from jaxecon.index.starts import Null, all_starts, default_start, has_rows_to_spare, subsample_start
from jaxecon.rows.basis import Basis
from jaxecon.rows.blocks import Rows
from jaxecon.rows.reduction import map_rows, stepwise
from jaxecon.runtime.compiling import compiled
from jaxecon.runtime.control import is_traced, namespace, pvary, rare_loop, rarely, select, while_loop
from jaxecon.runtime.precision import tolerance
from jaxecon.solvers.smooth.minimize import Options, minimize
from jaxecon.solvers.smooth.newton import Minimum

_MAX_ROUNDS = 16


class Search(NamedTuple):
    """The state of the search after one round."""

    loss: IndexLoss
    minimum: Minimum
    unsettled: Array
    moved: Array  # the round got far enough for its fit to point at separated rows
    rounds: Any
    independent: Array  # the columns that are not collinear in the whole sample
    limits: Any = None


class _Attempts(NamedTuple):
    """Where a likelihood is not concave, the searches from one start after another."""

    next: Search
    best: Search
    made: Any


def search(
    model: Model,
    rows: Rows,
    intercepts: tuple[bool, ...],
    start: Array | None,
    options: Options,
    valid: Any,
    loss: IndexLoss | None = None,
    allowed: Array | None = None,
    null: Null | None = None,
) -> Search:
    """Run the quick round, then careful rounds for as long as the answer is in doubt.

    A likelihood that is not concave needs its `null`, which a solution must not fall short of. A refit passes the
    centered `loss` to share, and the columns that are `allowed`.
    """
    found = _quick_round(model, rows, intercepts, start, options, valid, loss, allowed)
    found = rarely(
        found.unsettled, lambda held: _reconsidered(held[0], intercepts, *held[1:]), (rows, start, found), found
    )

    def careful(found: Search) -> Search:
        operands = (found.loss, found.minimum.theta, rows._replace(limits=found.limits), found.moved)
        new_limits = rarely(found.moved, lambda held: find_limits(*held), operands, jnp.zeros_like(found.limits))
        return _careful_round(rows, intercepts, start, options, found, new_limits)

    def settle(found: Search) -> Search:
        return rare_loop(lambda found: found.unsettled, careful, found, rows)

    doubtful = found.unsettled if null is None else _is_doubtful(found, null, rows)
    if not is_traced(found, doubtful) and not doubtful:
        return found
    first = _in_careful_form(found, rows)
    if null is None:
        return settle(first)
    # The first of the starts has been tried, unless the user gave another.
    others = all_starts(model, rows, intercepts)[int(start is None) :]

    def attempt(state: _Attempts) -> _Attempts:
        return _after_attempt(state, settle(state.next), first, others, null, rows, start is None)

    state = _Attempts(first._replace(unsettled=doubtful), first, np.int32(0))
    return rare_loop(lambda state: state.next.unsettled, attempt, state, rows).best


def _falls_short(minimum: Minimum, null: Null, rows: Rows) -> Array:
    return minimum.value > null.value + tolerance(1e-9) * (jnp.abs(null.value) + rows.weights.sum())


@compiled()
def _is_doubtful(found: Search, null: Null, rows: Rows) -> Array:
    return found.unsettled | (found.minimum.status == Status.OK) & _falls_short(found.minimum, null, rows)


@compiled("thorough")
def _after_attempt(
    state: _Attempts, found: Search, first: Search, others: Array, null: Null, rows: Rows, thorough: bool
) -> _Attempts:
    """Keep the better solution and set up the next start: the model's others, and last the null's, which cannot lose.

    Unless the search is `thorough`, the first solution ends it.
    """
    below_null = (found.minimum.status == Status.OK) & _falls_short(found.minimum, null, rows)
    new, old = (
        found.minimum._replace(status=jnp.where(below_null, int(Status.STALLED), found.minimum.status)),
        state.best.minimum,
    )
    lower = new.value < old.value - tolerance(1e-10) * (jnp.abs(old.value) + rows.weights.sum())
    solved, was_solved = new.status == Status.OK, old.status == Status.OK
    best = select(
        (state.made == 0) | jnp.where(solved == was_solved, lower, solved), found._replace(minimum=new), state.best
    )
    raw = jnp.concatenate([others, null.raw[None]])[state.made]
    wanted = (state.made < len(others) * thorough) | (state.made <= len(others)) & (best.minimum.status != Status.OK)
    restart = first.minimum._replace(theta=first.loss.from_raw(raw, rows))
    return _Attempts(
        first._replace(minimum=restart, unsettled=wanted, moved=jnp.zeros_like(wanted)), best, state.made + 1
    )


def _judge(loss: IndexLoss, minimum: Minimum, rows: Rows, drifts: Callable[..., Array]) -> tuple[Array, Array]:
    """Say whether another round is needed, and whether this one got anywhere."""
    _, status, theta, step, n_iter = namespace(minimum.status, minimum.theta, minimum.step, minimum.n_iter)
    stopped = (status == int(Status.SINGULAR)) | (status == int(Status.STALLED))
    drifting = (status == int(Status.OK)) & drifts(loss, theta - step, step, rows)
    return stopped | drifting, drifting | stopped & (n_iter > 0)


@stepwise("intercepts")
def _reconsidered(rows: Rows, intercepts: tuple[bool, ...], start: Array | None, found: Search) -> Search:
    """Judge the quick round by the exact test, which takes as long to compile as the loss itself."""
    loss, minimum = found.loss, found.minimum
    unsettled, moved = _judge(loss, minimum, rows, still_drifting)
    if start is None and has_rows_to_spare(len(minimum.theta), rows):
        # An outlier that the subsample lacked can make its answer far worse than the plain start.
        plain = _in_coordinates(loss, default_start(loss.model, rows, intercepts), rows)
        misled = (minimum.status != Status.OK) & ~(minimum.value <= IndexObjective.of(loss, rows).value(plain))
        unsettled, moved = unsettled | misled, moved & ~misled
        minimum = minimum._replace(theta=jnp.where(misled, plain, minimum.theta))
    return found._replace(minimum=minimum, unsettled=unsettled, moved=moved & found.moved)


_in_coordinates = compiled()(IndexLoss.from_raw)


@stepwise("model", "intercepts")
def _quick_round(
    model: Model,
    rows: Rows,
    intercepts: tuple[bool, ...],
    start: Array | None,
    options: Options,
    valid: Array,
    loss: IndexLoss | None,
    allowed: Array | None,
) -> Search:
    """Fit on centered columns, giving up as soon as the Hessian looks ill-conditioned."""
    centered = IndexLoss.centered_on(model, rows) if loss is None else loss
    free: Any = np.ones(centered.size(rows), bool) if allowed is None else allowed
    shortcut = start is None and has_rows_to_spare(len(free), rows)

    def descend(raw: Array) -> Minimum:
        theta = _in_coordinates(centered, raw, rows)
        theta = subsample_start(centered, theta, rows, valid) if shortcut else theta
        objective = IndexObjective.of(centered, rows)
        return minimize(objective, theta, free, options, convex=model.convex, guarded=True, active=valid)

    if start is None and model.multimodal:
        minimum = _lowest(descend, all_starts(model, rows, intercepts), rows)
    else:
        minimum = descend(default_start(model, rows, intercepts) if start is None else pvary(start, rows))
    unsettled, moved = _judge(centered, minimum, rows, is_long)
    if shortcut:
        unsettled |= valid & (namespace(minimum.status)[1] != int(Status.OK))
    return Search(centered, minimum, unsettled, moved & valid, np.int32(0), free)


def _lowest(descend: Callable[[Array], Minimum], starts: Array, rows: Rows) -> Minimum:
    """Descend from each start, with the solver compiled once."""

    def from_next(state: tuple[Any, Minimum]) -> tuple[Any, Minimum]:
        count, best = state
        return count + 1, _better(descend(namespace(starts)[1][count]), best, count == 0, rows.weights)

    blank = (np.int32(0), Minimum.blank(starts))
    return while_loop(lambda state: state[0] < len(starts), from_next, blank, rows)[1]


@compiled()
def _better(found: Minimum, best: Minimum, first: Array, weights: Array) -> Minimum:
    """A later start must do better by more than rounding."""
    lower = found.value < best.value - tolerance(1e-10) * (jnp.abs(found.value) + weights.sum())
    return select(first | lower, found, best)


@compiled()
def _in_careful_form(found: Search, rows: Rows) -> Search:
    margins = jax.eval_shape(lambda: map_rows(found.loss.margin_design, rows))
    loss = dataclasses.replace(
        found.loss, basis=Basis.identity(len(found.independent))._replace(keep=found.independent)
    )
    return found._replace(loss=loss, limits=jnp.zeros((*margins.shape[:2], margins.shape[-1]), jnp.int8))


@compiled("intercepts")
def _next_coordinates(
    rows: Rows, intercepts: tuple[bool, ...], start: Array | None, last: Search, new_limits: Array
) -> tuple[IndexLoss, Array, Array, Array]:
    """Return orthonormal coordinates, the start in them, all the limits, and the iterations that still count.

    After collinearity or new separation, start again on the margins that remain. Otherwise the trouble was
    extreme rows, so carry on in coordinates that are orthonormal under the current curvature.
    """
    assert last.loss.basis is not None
    model, old = last.loss.model, last.loss.basis
    rows = rows._replace(limits=last.limits + new_limits)
    restart = ~last.moved | new_limits.any()

    curvature = map_rows(lambda block: margin_derivatives(last.loss, last.minimum.theta, block)[3], rows)
    emphasis = jnp.where(restart, 1, jnp.maximum(jnp.nan_to_num(jnp.abs(curvature), posinf=0), tolerance(1e-32)))
    weights = rows.weights[:, None] * map_rows(last.loss.in_play, rows) * emphasis
    loss = IndexLoss.orthonormal_on(model, rows, weights, jnp.where(restart, last.independent, old.keep), restart)
    assert loss.basis is not None
    basis = loss.basis._replace(null=jnp.where(restart & last.independent, loss.basis.null, old.null))
    loss = dataclasses.replace(loss, basis=basis)

    raw = last.loss.to_raw(rows) @ last.minimum.theta
    if model.convex:  # elsewhere a fresh start could lead to another peak
        fresh = default_start(model, rows, intercepts)
        fresh = fresh if start is None else jnp.where((last.rounds == 0) & ~last.moved, start, fresh)
        raw = jnp.where(restart, fresh, raw)
    return loss, loss.from_raw(raw, rows), rows.limits, jnp.where(restart, 0, last.minimum.n_iter)


@stepwise("intercepts")
def _careful_round(
    rows: Rows, intercepts: tuple[bool, ...], start: Array | None, options: Options, last: Search, new_limits: Array
) -> Search:
    """Fit in orthonormal coordinates."""
    loss, theta, limits, spent = _next_coordinates(rows, intercepts, start, last, new_limits)
    rows, keep = rows._replace(limits=limits), loss.keep(rows)
    xp, tol, most, spent = namespace(options.tol, options.max_iter, spent)
    strict, objective = (
        Options("newton", xp.minimum(tol, tolerance(1e-10)), most - spent),
        IndexObjective.of(loss, rows),
    )
    minimum = minimize(objective, theta, keep, strict, convex=loss.model.convex, guarded=True, active=last.unsettled)
    found = Search(loss, minimum, *_judge(loss, minimum, rows, still_drifting), last.rounds + 1, keep, limits)
    return _after_round(found, last, spent)


@compiled()
def _after_round(found: Search, last: Search, spent: Array) -> Search:
    # A round that starts again and gets nowhere would only be repeated.
    exhausted, minimum = (found.rounds >= _MAX_ROUNDS) | ~last.moved & ~found.moved, found.minimum
    status = jnp.where(found.unsettled & (minimum.status == Status.OK), int(Status.STALLED), minimum.status)
    return found._replace(
        minimum=minimum._replace(status=status, n_iter=minimum.n_iter + spent),
        unsettled=found.unsettled & ~exhausted,
        moved=found.moved & ~exhausted,
        independent=select(found.limits.any(), last.independent, found.independent),
    )
