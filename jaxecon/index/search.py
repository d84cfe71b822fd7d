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
from jaxecon.index.separation import find_limits, is_long, margin_derivatives, still_drifting
from jaxecon.rows.basis import Basis
from jaxecon.rows.blocks import Rows, map_rows, unblock
from jaxecon.rows.passes import row_compiled
from jaxecon.runtime.compiling import compiled
from jaxecon.runtime.control import is_traced, pvary, rare_loop, rarely, select, while_loop
from jaxecon.runtime.derivatives import frozen
from jaxecon.runtime.precision import tolerance
from jaxecon.solvers.smooth.minimize import Options, attach_derivatives, minimize
from jaxecon.solvers.smooth.newton import Local, Minimum, newton

_MAX_ROUNDS = 16
_THINNING = 16
_WORTH_A_BORROWED_HESSIAN = 16  # coefficients; with fewer, a Hessian costs little more than a gradient


class Search(NamedTuple):
    """The state of the search after one round."""

    loss: IndexLoss
    minimum: Minimum
    unsettled: Array
    moved: Array  # the round got far enough for its fit to point at separated rows
    rounds: Array
    independent: Array  # the columns that are not collinear in the whole sample
    limits: Any = None


class _Attempts(NamedTuple):
    """Where a likelihood is not concave, the searches from one start after another."""

    next: Search
    best: Search
    count: Array


def default_start(model: Model, rows: Rows, intercepts: tuple[bool, ...]) -> Array:
    """Return raw coefficients with all slopes zero."""
    return _with_zero_slopes(model, rows, intercepts, model.start(rows))


def _with_zero_slopes(model: Model, rows: Rows, intercepts: tuple[bool, ...], starts: tuple[Array, ...]) -> Array:
    parts = []
    for X, width, intercept, start in zip(rows.X, model.widths(), intercepts, starts, strict=False):
        zeros = jnp.zeros((width if X.ndim == 3 else 1, X.shape[-2]), X.dtype)
        parts.append((zeros.at[:, 0].set(start) if intercept else zeros).ravel())
    return pvary(jnp.concatenate([*parts, *starts[len(rows.X) :]]), rows)


@compiled("model", "intercepts")
def _all_starts(model: Model, rows: Rows, intercepts: tuple[bool, ...]) -> Array:
    starts = (model.start(rows), *model.other_starts(rows))
    return jnp.stack([_with_zero_slopes(model, rows, intercepts, start) for start in starts])


class Null(NamedTuple):
    """The best fit with all slopes zero."""

    raw: Array  # in the full model's coefficients
    value: Array


def slope_mask(model: Model, rows: Rows, intercepts: tuple[bool, ...]) -> np.ndarray:
    """Mark the raw coefficients that are neither intercepts nor ancillary."""
    masks = [
        np.tile(np.arange(X.shape[-2]) >= intercept, width if X.ndim == 3 else 1)
        for X, width, intercept in zip(rows.X, model.widths(), intercepts, strict=False)
    ]
    return np.pad(np.concatenate(masks), (0, len(model.ancillary_names()) - model.absorbs_intercept))


@row_compiled("model", "intercepts")
def fit_null(model: Model, rows: Rows, intercepts: tuple[bool, ...]) -> Null:
    slopes = slope_mask(model, rows, intercepts)
    rows = rows._replace(X=tuple(X[..., : int(has), :] for X, has in zip(rows.X, intercepts, strict=True)))
    loss, theta = IndexLoss(model, (None,) * len(rows.X)), default_start(model, rows, intercepts)
    if len(theta) == 0 or (model.null_is_start and rows.offset is None and all(intercepts)):
        value = loss.objective(rows).value(theta)
    else:
        free, rough = loss.keep(rows), tolerance(1e-5)  # the value is then off by its cube
        objective = loss.objective(frozen(rows)).newton
        least = newton(objective, frozen(theta), free, rough, 100, convex=model.convex, guarded=False)
        theta, value, _ = attach_derivatives(
            IndexLoss.objective, least.theta, least.value, least.hessian, free, loss, rows
        )
    return Null(jnp.zeros(len(slopes), theta.dtype).at[np.flatnonzero(~slopes)].set(theta), value)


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
    others = _all_starts(model, rows, intercepts)[int(start is None) :]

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
        (state.count == 0) | jnp.where(solved == was_solved, lower, solved), found._replace(minimum=new), state.best
    )
    raw = jnp.concatenate([others, null.raw[None]])[state.count]
    wanted = (state.count < len(others) * thorough) | (state.count <= len(others)) & (best.minimum.status != Status.OK)
    restart = first.minimum._replace(theta=first.loss.from_raw(raw, rows))
    return _Attempts(
        first._replace(minimum=restart, unsettled=wanted, moved=jnp.zeros_like(wanted)), best, state.count + 1
    )


def _judge(loss: IndexLoss, minimum: Minimum, rows: Rows, drifts: Callable[..., Array]) -> tuple[Array, Array]:
    """Say whether another round is needed, and whether this one got anywhere."""
    stopped = (minimum.status == Status.SINGULAR) | (minimum.status == Status.STALLED)
    drifting = (minimum.status == Status.OK) & drifts(loss, minimum.theta - minimum.step, minimum.step, rows)
    return stopped | drifting, drifting | stopped & (minimum.n_iter > 0)


def _starts_from_subsample(start: Array | None, size: int, rows: Rows) -> bool:
    return start is None and rows.weights.size > 64 * _THINNING * max(size, 32)


@row_compiled("intercepts")
def _reconsidered(rows: Rows, intercepts: tuple[bool, ...], start: Array | None, found: Search) -> Search:
    """Judge the quick round by the exact test, which takes as long to compile as the loss itself."""
    loss, minimum = found.loss, found.minimum
    unsettled, moved = _judge(loss, minimum, rows, still_drifting)
    if _starts_from_subsample(start, len(minimum.theta), rows):
        # An outlier that the subsample lacked can make its answer far worse than the plain start.
        plain = loss.from_raw(default_start(loss.model, rows, intercepts), rows)
        misled = (minimum.status != Status.OK) & ~(minimum.value <= loss.objective(rows).value(plain))
        unsettled, moved = unsettled | misled, moved & ~misled
        minimum = minimum._replace(theta=jnp.where(misled, plain, minimum.theta))
    return found._replace(minimum=minimum, unsettled=unsettled, moved=moved & found.moved)


@row_compiled("model", "intercepts")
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
    free = centered.keep(rows) if allowed is None else allowed
    shortcut = _starts_from_subsample(start, len(free), rows)

    def descend(raw: Array) -> Minimum:
        theta = centered.from_raw(raw, rows)
        theta = _subsample_start(centered, theta, rows, valid) if shortcut else theta
        return minimize(centered.objective(rows), theta, free, options, convex=model.convex, guarded=True, active=valid)

    if start is None and model.multimodal:
        minimum = _lowest(descend, _all_starts(model, rows, intercepts), rows)
    else:
        minimum = descend(default_start(model, rows, intercepts) if start is None else pvary(start, rows))
    unsettled, moved = _judge(centered, minimum, rows, is_long)
    if shortcut:
        unsettled |= valid & (minimum.status != Status.OK)
    return Search(centered, minimum, unsettled, moved & valid, jnp.int32(0), free)


def _lowest(descend: Callable[[Array], Minimum], starts: Array, rows: Rows) -> Minimum:
    """Descend from each start, with the solver compiled once. A later start must do better by more than rounding."""

    def from_next(state: tuple[Array, Minimum]) -> tuple[Array, Minimum]:
        count, best = state
        found = descend(starts[count])
        lower = found.value < best.value - tolerance(1e-10) * (jnp.abs(found.value) + rows.weights.sum())
        return count + 1, select((count == 0) | lower, found, best)

    descend = jax.jit(descend)
    blank = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), jax.eval_shape(descend, starts[0]))
    return while_loop(lambda state: state[0] < len(starts), from_next, (jnp.int32(0), blank), rows)[1]


def _subsample_start(loss: IndexLoss, theta: Array, rows: Rows, valid: Array) -> Array:
    """Make the early iterations on a few rows from every block, then use their Hessian on all rows."""
    thinned = jax.tree.map(lambda leaf: unblock(leaf[..., : leaf.shape[-1] // _THINNING])[None], rows)
    objective, free = loss.objective(thinned).newton, loss.keep(rows)
    rough = newton(objective, theta, free, 1e-3, 12, convex=loss.model.convex, guarded=True, active=valid)
    settled = (rough.status == Status.OK) & ~is_long(loss, rough.theta, rough.step, thinned, 0.05)
    if len(theta) < _WORTH_A_BORROWED_HESSIAN:
        return jnp.where(settled, rough.theta, theta)
    unit, shear, raw = loss.model.unit(rows), loss.shear(rows), loss.uncentered().objective(rows)

    def borrowed(theta: Array) -> Local:
        value, gradient = raw.first_order(shear @ theta)
        return Local(value, gradient @ shear, rough.hessian * (unit / loss.model.unit(thinned)), unit)

    near = newton(borrowed, rough.theta, free, tolerance(1e-9), 7, convex=True, guarded=False, active=settled)
    return jnp.where(settled, near.theta, theta)


@compiled()
def _in_careful_form(found: Search, rows: Rows) -> Search:
    margins = jax.eval_shape(lambda: map_rows(found.loss.margin_design, rows))
    loss = dataclasses.replace(
        found.loss, basis=Basis.identity(len(found.independent))._replace(keep=found.independent)
    )
    return found._replace(loss=loss, limits=jnp.zeros((*margins.shape[:2], margins.shape[-1]), jnp.int8))


@row_compiled("intercepts")
def _careful_round(
    rows: Rows,
    intercepts: tuple[bool, ...],
    start: Array | None,
    options: Options,
    last: Search,
    new_limits: Array,
) -> Search:
    """Fit in orthonormal coordinates.

    After collinearity or new separation, start again on the margins that remain. Otherwise the trouble was
    extreme rows, so carry on in coordinates that are orthonormal under the current curvature.
    """
    assert last.loss.basis is not None
    model, old = last.loss.model, last.loss.basis
    rows = rows._replace(limits=last.limits + new_limits)
    restart = ~last.moved | new_limits.any()

    curvature = map_rows(lambda block: margin_derivatives(last.loss, last.minimum.theta, block)[3], rows)
    emphasis = jnp.where(restart, 1, jnp.maximum(jnp.nan_to_num(jnp.abs(curvature), posinf=0), tolerance(1e-32)))
    weighted = rows._replace(extra=rows.weights[:, None] * map_rows(last.loss.in_play, rows) * emphasis)
    loss = IndexLoss.orthonormal_on(model, weighted, jnp.where(restart, last.independent, old.keep), restart)
    assert loss.basis is not None
    basis = loss.basis._replace(null=jnp.where(restart & last.independent, loss.basis.null, old.null))
    loss = dataclasses.replace(loss, basis=basis)

    raw = last.loss.to_raw(rows) @ last.minimum.theta
    if model.convex:  # elsewhere a fresh start could lead to another peak
        fresh = default_start(model, rows, intercepts)
        fresh = fresh if start is None else jnp.where((last.rounds == 0) & ~last.moved, start, fresh)
        raw = jnp.where(restart, fresh, raw)
    theta = loss.from_raw(raw, rows)
    spent = jnp.where(restart, 0, last.minimum.n_iter)
    strict = Options("newton", jnp.minimum(options.tol, tolerance(1e-10)), options.max_iter - spent)
    minimum = minimize(
        loss.objective(rows),
        theta,
        basis.keep,
        strict,
        convex=model.convex,
        guarded=True,
        active=last.unsettled,
    )

    unsettled, moved = _judge(loss, minimum, rows, still_drifting)
    # A round that starts again and gets nowhere would only be repeated.
    exhausted = (last.rounds + 1 >= _MAX_ROUNDS) | ~last.moved & ~moved
    status = jnp.where(unsettled & (minimum.status == Status.OK), int(Status.STALLED), minimum.status)
    minimum = minimum._replace(status=status, n_iter=minimum.n_iter + spent)
    independent = select(rows.limits.any(), last.independent, basis.keep)
    return Search(loss, minimum, unsettled & ~exhausted, moved & ~exhausted, last.rounds + 1, independent, rows.limits)
