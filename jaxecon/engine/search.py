"""Maximize a likelihood: quickly where the data allow it, and with care where they do not."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxecon.engine.index_loss import IndexLoss
from jaxecon.engine.model import Model
from jaxecon.engine.separation import find_limits, gap_derivatives, is_long, still_drifting
from jaxecon.errors import Status
from jaxecon.numerics.basis import Basis
from jaxecon.numerics.control import is_traced, kernel, rare_loop, rarely, select, tie
from jaxecon.numerics.passes import row_kernel
from jaxecon.numerics.precision import tolerance
from jaxecon.numerics.rows import Rows, map_rows, unblock
from jaxecon.solvers.minimize import Options, minimize
from jaxecon.solvers.newton import Local, Minimum, newton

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


def default_start(model: Model, rows: Rows, intercepts: tuple[bool, ...]) -> Array:
    """Return raw coefficients with all slopes zero."""
    starts = model.start(rows)
    parts = []
    for X, width, intercept, start in zip(rows.X, model.widths(), intercepts, starts, strict=False):
        zeros = jnp.zeros((width if X.ndim == 3 else 1, X.shape[-2]), X.dtype)
        parts.append((zeros.at[:, 0].set(start) if intercept else zeros).ravel())
    return tie(jnp.concatenate([*parts, *starts[len(rows.X) :]]), rows)


def search(
    model: Model,
    rows: Rows,
    intercepts: tuple[bool, ...],
    start: Array | None,
    options: Options,
    valid: Any,
    loss: IndexLoss | None = None,
    allowed: Array | None = None,
) -> Search:
    """Run the quick round, then careful rounds for as long as the answer is in doubt.

    A refit passes the centered `loss` to share, and the columns that are `allowed`.
    """
    found = _quick_round(model, rows, intercepts, start, options, valid, loss, allowed)
    found = rarely(found.unsettled, lambda held: _reconsidered(*held), (rows, found), found)
    if not is_traced(found) and not found.unsettled:
        return found

    def careful(found: Search) -> Search:
        operands = (found.loss, found.minimum.theta, rows._replace(limits=found.limits), found.moved)
        new_limits = rarely(found.moved, lambda held: find_limits(*held), operands, jnp.zeros_like(found.limits))
        return _careful_round(rows, intercepts, start, options, found, new_limits)

    return rare_loop(lambda found: found.unsettled, careful, _in_careful_form(found, rows), rows)


def _judge(loss: IndexLoss, minimum: Minimum, rows: Rows, drifts: Callable[..., Array]) -> tuple[Array, Array]:
    """Say whether another round is needed, and whether this one got anywhere."""
    stopped = (minimum.status == Status.SINGULAR) | (minimum.status == Status.STALLED)
    drifting = (minimum.status == Status.OK) & drifts(loss, minimum.theta - minimum.step, minimum.step, rows)
    return stopped | drifting, drifting | stopped & (minimum.n_iter > 0)


@row_kernel()
def _reconsidered(rows: Rows, found: Search) -> Search:
    """Judge the quick round by the exact test, which takes as long to compile as the loss itself."""
    unsettled, moved = _judge(found.loss, found.minimum, rows, still_drifting)
    return found._replace(unsettled=unsettled, moved=moved & found.moved)


@row_kernel("model", "intercepts")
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
    loss = IndexLoss.centered_on(model, rows) if loss is None else loss
    free = loss.keep(rows) if allowed is None else allowed
    theta = loss.from_raw(default_start(model, rows, intercepts) if start is None else tie(start, rows), rows)
    if start is None and rows.weights.size > 64 * _THINNING * max(len(theta), 32):
        theta = _subsample_start(loss, theta, rows, valid)
    minimum = minimize(loss.objective(rows), theta, free, options, convex=model.convex, guarded=True, active=valid)
    unsettled, moved = _judge(loss, minimum, rows, is_long)
    return Search(loss, minimum, unsettled, moved & valid, jnp.int32(0), free)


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


@kernel()
def _in_careful_form(found: Search, rows: Rows) -> Search:
    gaps = jax.eval_shape(lambda: map_rows(found.loss.gap_design, rows))
    loss = dataclasses.replace(
        found.loss, basis=Basis.identity(len(found.independent))._replace(keep=found.independent)
    )
    return found._replace(loss=loss, limits=jnp.zeros((*gaps.shape[:2], gaps.shape[-1]), jnp.int8))


@row_kernel("intercepts")
def _careful_round(
    rows: Rows,
    intercepts: tuple[bool, ...],
    start: Array | None,
    options: Options,
    last: Search,
    new_limits: Array,
) -> Search:
    """Fit in orthonormal coordinates.

    After collinearity or new separation, start again on the gaps that remain. Otherwise the trouble was
    extreme rows, so carry on in coordinates that are orthonormal under the current curvature.
    """
    assert last.loss.basis is not None
    model, old = last.loss.model, last.loss.basis
    rows = rows._replace(limits=last.limits + new_limits)
    restart = ~last.moved | new_limits.any()

    curvature = map_rows(lambda block: gap_derivatives(last.loss, last.minimum.theta, block)[3], rows)
    emphasis = jnp.where(restart, 1, jnp.maximum(jnp.nan_to_num(jnp.abs(curvature), posinf=0), tolerance(1e-32)))
    weighted = rows._replace(extra=rows.weights[:, None] * (rows.limits == 0) * emphasis)
    loss = IndexLoss.orthonormal_on(model, weighted, jnp.where(restart, last.independent, old.keep), restart)
    assert loss.basis is not None
    basis = loss.basis._replace(null=jnp.where(restart, loss.basis.null, old.null))
    loss = dataclasses.replace(loss, basis=basis)

    fresh = default_start(model, rows, intercepts)
    fresh = fresh if start is None else jnp.where((last.rounds == 0) & ~last.moved, start, fresh)
    theta = loss.from_raw(jnp.where(restart, fresh, last.loss.to_raw(rows) @ last.minimum.theta), rows)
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
    exhausted = last.rounds + 1 >= _MAX_ROUNDS
    status = jnp.where(unsettled & (minimum.status == Status.OK), int(Status.STALLED), minimum.status)
    minimum = minimum._replace(status=status, n_iter=minimum.n_iter + spent)
    independent = select(rows.limits.any(), last.independent, basis.keep)
    return Search(loss, minimum, unsettled & ~exhausted, moved & ~exhausted, last.rounds + 1, independent, rows.limits)
