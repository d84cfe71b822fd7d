"""Get close to the check loss's optimal vertex: Mehrotra's interior point method, on the rows that matter."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxecon.numerics.elementwise import safe_divide
from jaxecon.numerics.factorizations import square_inverse
from jaxecon.numerics.linalg import column_pairs, gram, inverse, mask_to_identity
from jaxecon.numerics.selection import compress
from jaxecon.runtime.control import pvary, rarely, while_loop
from jaxecon.runtime.precision import tolerance
from jaxecon.solvers.lp.simplex import LinearProgram, choose_basis

_MAX_STEPS = 60
_TO_BOUNDARY = 0.99995


class _Point(NamedTuple):
    theta: Array
    dual: Array  # in (0, 1): one for a row above the fit
    slack: Array  # one less the dual
    above: Array  # the residual's positive part
    below: Array
    steps: Array


def interior_point(
    design: Array, y: Array, tau: Array, free: Array, start: Array, active: Array | bool, steps: int = _MAX_STEPS
) -> tuple[Array, Array]:
    """Minimize the unweighted check loss roughly. Return the coefficients and each row's claim to be interpolated."""
    pairs, present = column_pairs(design), jnp.any(design != 0, axis=0)
    ones, zero = jnp.ones_like(y), jnp.zeros((), y.dtype)

    def gap(point: _Point) -> Array:
        return point.dual @ point.below + point.slack @ point.above

    def firmness(point: _Point) -> Array:
        return point.dual * point.slack / (point.below * point.slack + point.above * point.dual)

    def unfinished(point: _Point) -> Array:
        undecided = ((jnp.minimum(point.dual, point.slack) > 0.02 * tau * (1 - tau)) & present).sum()
        open_gap = gap(point) > tolerance(1e-11) * (tau * point.above + (1 - tau) * point.below).sum()
        return active & (undecided > free.sum()) & open_gap & (point.steps < steps)

    def step(point: _Point) -> _Point:
        _, dual, slack, above, below, _ = point
        weights, over_low, over_high = firmness(point), 1 / (dual * below), 1 / (slack * above)
        over_dual, over_slack = below * over_low, above * over_high
        normal = gram(design, weights, pairs)
        metric = inverse(normal + tolerance(1e-14) * jnp.diag(jnp.diagonal(normal)), free & (jnp.diagonal(normal) > 0))

        def direction(aim_below: Array, aim_above: Array) -> tuple[Array, Array, Array, Array, Array, Array]:
            """Take each aim as a multiple of its part of the residual, so that step lengths need no division."""
            force = above * (1 - aim_above) - below * (1 - aim_below)
            move = metric @ (design @ (weights * force))
            shift = weights * (force - move @ design)
            falls = 1 + shift * over_dual - aim_below, 1 - shift * over_slack - aim_above
            dual_length, length = (
                _TO_BOUNDARY / jnp.maximum(jnp.maximum(*pair).max(), _TO_BOUNDARY)
                for pair in ((-shift * over_dual, shift * over_slack), falls)
            )
            return move, shift, -below * falls[0], -above * falls[1], dual_length, length

        def moved(move: Array, shift: Array, lower: Array, raise_: Array, dual_length: Array, length: Array) -> _Point:
            duals = dual + dual_length * shift, slack - dual_length * shift
            return _Point(
                point.theta + length * move,
                *duals,
                above + length * raise_,
                below + length * lower,
                point.steps + 1,
            )

        _, shift, lower, raise_, _, _ = affine = direction(zero, zero)
        now = gap(point)
        centering = (gap(moved(*affine)) / now) ** 3 * now / (2 * len(y))
        return moved(*direction((centering - shift * lower) * over_low, (centering + shift * raise_) * over_high))

    resid = y - start @ design
    # A mean of roots, which two merged rows do not swamp.
    margin = jnp.sqrt(jnp.abs(resid)).mean() ** 2 + tolerance(1e-12) * jnp.abs(y).mean()
    margin = jnp.where(margin > 0, margin, 1)
    first = _Point(
        start,
        (1 - tau) * ones,
        tau * ones,
        jnp.maximum(resid, 0) + margin,
        jnp.maximum(-resid, 0) + margin,
        jnp.int32(0),
    )
    end = while_loop(unfinished, step, first, (design, y, tau))
    usable = jnp.isfinite(end.theta.sum() + gap(end))
    return jnp.where(usable, end.theta, start), jnp.where(usable, firmness(end), 1)


def screens(size: int, n: int) -> int:
    """Return the number of rows to solve on, or zero if the sample is too small to gain from choosing."""
    kept = max(1024, 24 * size, int(2 * math.sqrt(n * size)))
    return kept if n > 3 * kept else 0


def starting_basis(
    program: LinearProgram, tau: Array, start: Array, active: Array | bool, near: Array | bool = False
) -> Array:
    """Return a basis at or near the optimum, given coefficients that are rough or already `near`."""
    design, y, weights, *_ = program
    if kept := screens(*design.shape):
        return _screened_basis(program, tau, start, kept, active, near)
    _, claims = interior_point(design * weights, y * weights, tau, ~program.pinned, start, active)
    return choose_basis(design, claims * weights**2, program.pinned)


class Window(NamedTuple):
    """A rough fit, and the rows nearest it."""

    theta: Array
    resid: Array
    rows: Array
    filled: Array


class _Screen(NamedTuple):
    theta: Array
    width: Array  # of the window about the fit, in residual per unit of row length
    resid: Array
    rows: Array
    filled: Array
    again: Array
    rounds: Array


def _screened_basis(
    program: LinearProgram, tau: Array, start: Array, kept: int, active: Array | bool, near: Array | bool
) -> Array:
    """Move close to the optimum by Newton steps, then solve on the `kept` rows nearest the fit."""
    design, y, weights, lengths, pinned, *_ = program
    size, n = design.shape
    live = weights > 0

    def screen(state: _Screen) -> _Screen:
        resid = y - state.theta @ design
        distance = jnp.where(live, jnp.abs(resid) / lengths, jnp.inf)

        def adjust(window: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            width = window[0] * jnp.clip(0.9 * kept / window[1], 1 / 16, 16)
            return width, (distance <= width).astype(y.dtype).sum(), window[2] + 1

        def unfit(window: tuple[Array, Array, Array]) -> Array:
            return active & ((window[1] > kept) | (window[1] < 0.7 * kept)) & (window[2] < 12)

        width = while_loop(unfit, adjust, adjust((state.width, 0.9 * kept + 0 * state.width, 0 * state.rounds)))[0]
        return _Screen(state.theta, width, resid, *compress(distance <= width, kept), state.again, state.rounds)

    def newton(state: _Screen) -> _Screen:
        state = screen(state)
        density = safe_divide(weights[state.rows] * state.filled, 2 * state.width * lengths[state.rows])
        hessian = gram(design[:, state.rows], density)
        hessian = mask_to_identity(hessian + 0.1 * jnp.trace(hessian) / size * jnp.eye(size, dtype=y.dtype), ~pinned)
        move = inverse(hessian) @ (design @ (weights * (tau - (state.resid < 0))))
        # A mass of ties leaves no density to measure, and the fit is then on them already.
        move = jnp.where(jnp.isfinite(move.sum()), move, 0)
        again = jnp.linalg.norm(move) > 0.4 * state.width * math.sqrt(size)
        return state._replace(theta=state.theta + again * move, again=again, rounds=state.rounds + 1)

    spread = (jnp.arange(kept) * (n / kept) + jnp.arange(kept) * 0.618034 % 1 * (n // kept)).astype(jnp.int32)
    state = pvary(
        _Screen(start, 0 * tau, y, spread, jnp.ones(kept, bool), jnp.asarray(active), jnp.int32(0)),
        (program, tau),
    )
    cold, scale = active & jnp.logical_not(near), weights[spread]
    theta = interior_point(design[:, spread] * scale, y[spread] * scale, tau, ~pinned, start, cold, 6)[0]
    typical = jnp.where(
        live[spread], safe_divide(jnp.abs(y[spread] - theta @ design[:, spread]), lengths[spread]), 0
    ).mean()
    state = state._replace(theta=theta, width=typical * kept / n + jnp.finfo(y.dtype).tiny)
    state = while_loop(lambda state: state.again & (state.rounds < 10), newton, state)
    return basis_in_window(program, tau, Window(state.theta, state.resid, state.rows, state.filled), active)


def window_for_resamples(program: LinearProgram, theta: Array) -> Window | None:
    """Return the rows that a resample's fit is likely to cross, unless `starting_basis` chooses as well."""
    size, n = program.design.shape
    kept = 32 * math.ceil(3 * math.sqrt(n * size) / 32)  # about three standard errors on each side
    if screens(size, n) or 2 * kept > n:
        return None
    resid = program.y - theta @ program.design
    nearness, rows = lax.top_k(
        jnp.where(program.weights > 0, -safe_divide(jnp.abs(resid), program.lengths), -jnp.inf), kept
    )
    return Window(theta, resid, rows, nearness > -jnp.inf)


def basis_in_window(program: LinearProgram, tau: Array, window: Window, active: Array | bool) -> Array:
    """Solve on the window's rows, with the others above the fit and below it merged into two (Portnoy-Koenker)."""
    design, y, weights, lengths, pinned, *_ = program
    live, scale = weights > 0, weights[window.rows] * window.filled
    outside = jnp.ones_like(y).at[jnp.where(window.filled, window.rows, len(y))].set(0, mode="drop")
    sides = weights * (outside * (window.resid >= 0)), weights * (outside * (window.resid < 0))
    small = jnp.concatenate([design[:, window.rows] * scale, jnp.stack([design @ side for side in sides], 1)], 1)
    outcome = jnp.concatenate([y[window.rows] * scale, jnp.stack([y @ side for side in sides])])
    claims = interior_point(small, outcome, tau, ~pinned, window.theta, active)[1][:-2] * scale**2

    # A rare dummy may have no row in the window, and then any row that has it must do.
    basis = window.rows[choose_basis(design[:, window.rows], claims, pinned)]
    equations = jnp.where(pinned[:, None], program.constraints, safe_divide(design[:, basis], lengths[basis]).T)
    singular = ~(jnp.abs(square_inverse(equations)).max() < 1 / tolerance(1e-9)) | ~jnp.all(live[basis] | pinned)

    def from_all_rows(_: None) -> Array:
        # A mass of ties can leave the window empty, and all its claims zero.
        relative = jnp.nan_to_num(claims / claims.max())
        priority = (live * (relative.min() + tolerance(1e-9))).at[window.rows].add(relative)
        return choose_basis(design, priority, pinned)

    return rarely(active & singular, from_all_rows, None, basis)
