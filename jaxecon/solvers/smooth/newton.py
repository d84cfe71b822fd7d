"""Damped Newton with a backtracking line search. With the scores' outer product as curvature it is BHHH."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxecon.errors import Status
from jaxecon.numerics.elementwise import safe_divide
from jaxecon.numerics.linalg import absolute_inverse, inflation, inverse, mask_to_identity
from jaxecon.runtime.compiling import compiled
from jaxecon.runtime.control import rarely, select
from jaxecon.runtime.precision import epsilon, tolerance
from jaxecon.solvers.driver import Run, Step, drive

Mask = Array | np.ndarray  # a concrete one costs no compilation to make


class Local(NamedTuple):
    """An objective's quadratic model at one point."""

    value: Array
    gradient: Array
    hessian: Array
    scale: Array  # the decrement of a step that moves every row's fit by one standard deviation


class Minimum(NamedTuple):
    """A solver's answer. The last `step` is already part of `theta`."""

    theta: Array
    step: Array
    value: Array
    hessian: Array
    status: Array
    n_iter: Array
    reach: Array  # how far each coordinate had to move, at the start, to change the objective by its scale

    @staticmethod
    @compiled()
    def blank(starts: Array) -> "Minimum":
        """Return a placeholder for the minimum from any row of `starts`."""
        zeros, count = jnp.zeros_like(starts[0]), jnp.int32(0)
        return Minimum(zeros, zeros, zeros.sum(), jnp.diag(zeros), count, count, zeros)


class _State(NamedTuple):
    theta: Array
    value: Array
    hessian: Array
    direction: Array
    decrement: Array
    length: Array
    first_curvature: Array
    reach: Array


def newton(
    evaluate: Callable[[Array], Local],
    start: Array,
    free: Mask,
    tol: Array | float,
    max_iter: Array | int,
    *,
    convex: bool,
    guarded: bool,
    active: Array | bool = True,
) -> Minimum:
    """Minimize over the `free` coordinates until the Newton step is under `tol` in the objective's own scale.

    A guarded run stops as `SINGULAR` once the Hessian is too ill-conditioned for an accurate inverse,
    so that its caller can go on in better coordinates.
    """

    def advance(state: _State) -> Step:
        theta = _trial(state)
        return _judged(state, theta, evaluate(theta), start, free, tol, convex, guarded)

    return _minimum(drive(advance, _opening(start), max_iter, active))


@compiled()
def _opening(start: Array) -> _State:
    zero, zeros = jnp.zeros_like(start, shape=()), jnp.zeros_like(start)
    return _State(start, zero + jnp.inf, jnp.diag(zeros), zeros, zero, zero, zeros, zeros)


@compiled()
def _trial(state: _State) -> Array:
    return state.theta + state.length * state.direction


@compiled("convex", "guarded")
def _judged(
    state: _State, theta: Array, local: Local, start: Array, free: Array, tol: Array, convex: bool, guarded: bool
) -> Step:
    """Accept a trial and find the next direction from it, or else shorten the step."""
    hessian = mask_to_identity(local.hessian, free)
    curvature = jnp.abs(jnp.diagonal(hessian))
    opening = jnp.isinf(state.value)
    first_curvature = jnp.where(opening, curvature, state.first_curvature)
    reach = jnp.where(opening, jnp.sqrt(local.scale / curvature), state.reach)

    slack = tolerance(1e-13) * (jnp.abs(local.value) + local.scale)
    enough = state.value - 1e-4 * state.length * state.decrement + slack
    accepted = (local.value <= enough) & jnp.isfinite(local.value + local.gradient.sum() + hessian.sum())

    metric = inverse(hessian)
    definite = jnp.isfinite(metric.sum())
    if not convex:
        metric = rarely(accepted & ~definite, _descent_metric, hessian, metric)
    direction = -metric @ jnp.where(free, local.gradient, 0)
    decrement = -direction @ local.gradient

    stationary = _negligible(decrement, state.decrement, local.scale, curvature @ theta**2, tol)
    singular = ~jnp.isfinite(decrement) | stationary & ~definite
    if guarded:
        singular |= inflation(hessian, metric) > len(start) + 1 / tolerance(1e-6)
        singular |= first_curvature @ jnp.diagonal(metric) > 1 / tolerance(1e-10)

    length = jnp.ones_like(decrement)
    if guarded and not convex:  # near an inflection the step is vast, and could land on a plateau
        room = 4 * (local.scale + decrement) + first_curvature @ (theta - start) ** 2 / 4
        length = jnp.minimum(jnp.sqrt(safe_divide(room, first_curvature @ direction**2)), 1)
    moved = _State(theta, local.value, hessian, direction, decrement, length, first_curvature, reach)
    state = select(accepted, moved, state._replace(length=_shorten(state, local.value)))
    return Step(state, state.value, accepted, accepted & stationary, accepted & singular)


@compiled()
def _minimum(run: Run) -> Minimum:
    end = run.state
    step = jnp.where(run.status == Status.OK, end.direction, 0)
    value = end.value - jnp.where(run.status == Status.OK, end.decrement / 2, 0)
    return Minimum(end.theta + step, step, value, end.hessian, run.status, run.n_iter, end.reach)


def _negligible(decrement: Array, previous: Array, scale: Array, size: Array, tol: Array | float) -> Array:
    """Say whether a step is under the tolerance, or as small as rounding will let it get."""
    stuck = (decrement <= tolerance(1e-15) * scale) & (decrement >= 0.9 * previous) & (previous > 0)
    return (decrement <= tol**2 * scale + (16 * epsilon()) ** 2 * size) | stuck


def _shorten(state: _State, trial_value: Array) -> Array:
    """Return the next step length: the minimum of the parabola through the failed trial, within bounds."""
    slope = state.length * state.decrement
    share = jnp.nan_to_num(slope / (2 * (trial_value - state.value + slope)), nan=0.1)
    return state.length * jnp.clip(share, 0.1, 0.5)


def _descent_metric(hessian: Array) -> Array:
    """Invert an indefinite Hessian as if its curvatures were all positive, whatever the units."""
    size = jnp.sqrt(jnp.abs(jnp.diagonal(hessian)))
    scale = jnp.where(size > 0, safe_divide(1, size), 1)
    scale = jnp.outer(scale, scale)
    return scale * absolute_inverse(hessian * scale)
