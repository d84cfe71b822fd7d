"""Levenberg-Marquardt for a sum of squares, on the triangular factor of the Jacobian and residuals."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxecon.numerics.factorizations import qr_factor, solve_upper
from jaxecon.runtime.control import select
from jaxecon.runtime.precision import epsilon, tolerance
from jaxecon.solvers.driver import Run, Step, drive

_FIRST_DAMPING = 1e-3


class _State(NamedTuple):
    theta: Array
    factor: Array
    value: Array
    damping: Array
    growth: Array
    decrement: Array


def levenberg_marquardt(
    factorize: Callable[[Array], Array],
    start: Array,
    tol: Array,
    max_iter: Array,
    active: Array | bool = True,
) -> Run:
    """Minimize `|r|²`, where `factorize(theta)` is `R` of the QR of `[J, r]`.

    The run's state is the minimizer and its factor. The damping is not scaled by the columns, which would
    let a parameter of little effect leap. Convergence is judged on the undamped step, so it ignores units.
    """
    size = len(start)
    identity = jnp.eye(size, size + 1, dtype=start.dtype)

    def damped_step(state: _State) -> Array:
        stacked = qr_factor(jnp.concatenate([state.factor[:size], jnp.sqrt(state.damping) * identity]))
        return -solve_upper(stacked[:size, :size], stacked[:size, size])

    def advance(state: _State) -> Step:
        opening = jnp.isinf(state.value)
        # Once the gain is below what the sum of squares can resolve, undamped steps go on without a descent test.
        polishing = ~opening & (state.decrement <= tolerance(1e-11) * state.value + _floor(state, 1e3))
        step = jnp.where(opening, 0, damped_step(state._replace(damping=jnp.where(polishing, 0, state.damping))))
        factor = factorize(state.theta + step)
        value, decrement = factor[:, size] @ factor[:, size], factor[:size, size] @ factor[:size, size]
        accepted = jnp.isfinite(factor.sum()) & jnp.where(polishing, decrement < state.decrement, value < state.value)

        change = state.factor[:size, :size] @ step
        gain = (state.value - value) / -(change @ (2 * state.factor[:size, size] + change))
        relief = jnp.maximum(1 / 3, 1 - (2 * jnp.nan_to_num(gain, nan=1) - 1) ** 3)
        first_damping = _FIRST_DAMPING * jnp.square(factor[:, :size]).sum(0).max() + jnp.finfo(value.dtype).tiny
        damping = jnp.where(opening, first_damping, state.damping * jnp.where(polishing, 1, jnp.minimum(relief, 2)))
        moved = _State(state.theta + step, factor, value, damping, jnp.full_like(value, 2), decrement)
        state = select(accepted, moved, state._replace(damping=state.damping * state.growth, growth=2 * state.growth))
        converged = (state.decrement <= tol**2 * state.value + _floor(state, 4)) | polishing & ~accepted
        return Step(state, state.value, accepted, converged)

    zero = jnp.zeros_like(start, shape=())
    opening = _State(start, zero + jnp.eye(size + 1, dtype=start.dtype), zero + jnp.inf, zero, zero + 2, zero)
    run = drive(advance, opening, max_iter, active)
    return run._replace(state=run.state[:2])


def _floor(state: _State, units: float) -> Array:
    """Return the change in squares that moving each parameter by so many units in its last place would make."""
    return (units * epsilon()) ** 2 * jnp.square(state.factor[:, :-1] * state.theta).sum()
