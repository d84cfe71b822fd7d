"""The loop that every iterative solver runs in, and the derivative rule that they share."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxecon.errors import Status
from jaxecon.numerics.control import shadow, variation, while_loop
from jaxecon.numerics.linalg import inverse

RUNNING = -1
_MAX_REJECTIONS = 60


class Step(NamedTuple):
    """What one trial did. The first trial only evaluates the start."""

    state: Any
    value: Array
    accepted: Array
    converged: Array
    singular: Array | bool = False


class Run(NamedTuple):
    """Where a solver stopped, and why."""

    state: Any
    status: Array
    n_iter: Array
    rejections: Array


def drive(advance: Callable[[Any], Step], state: Any, max_iter: Array | int, active: Array | bool = True) -> Run:
    """Make trials until one settles the matter. An inactive lane of a batch does not hold up the others."""

    def body(run: Run) -> Run:
        step = advance(run.state)
        n_iter = run.n_iter + step.accepted
        rejections = jnp.where(step.accepted, 0, run.rejections + 1)
        verdicts = [
            (~jnp.isfinite(step.value), Status.BAD_INPUT),
            (step.singular, Status.SINGULAR),
            (step.converged, Status.OK),
            (n_iter >= max_iter, Status.MAX_ITER),
            (rejections >= _MAX_REJECTIONS, Status.STALLED),
        ]
        status = jnp.int32(RUNNING)
        for holds, verdict in reversed(verdicts):
            status = jnp.where(holds, int(verdict), status)
        return Run(step.state, status, n_iter, rejections)

    status = jnp.where(active, RUNNING, int(Status.BAD_INPUT)).astype(jnp.int32)
    first = Run(state, status, jnp.int32(-1), jnp.int32(0))
    run = while_loop(lambda run: run.status == RUNNING, body, first)
    return run._replace(n_iter=jnp.maximum(run.n_iter, 0))


def implicit(
    gradient: Callable[[Array], Array],
    solution: Array,
    free: Array,
    solve: Callable[..., Array] | None = None,
) -> Array:
    """Give a root of `gradient` its derivatives in whatever `gradient` closes over.

    `solve(hessian_times, vector)` replaces the dense solve on the `free` coordinates.
    """
    solution = lax.stop_gradient(solution)

    def dense(hessian_times: Callable[[Array], Array], vector: Array) -> Array:
        return inverse(jax.jacfwd(hessian_times)(solution), free) @ vector

    def stay(gradient: Callable[[Array], Array], known: Array) -> Array:
        # A Newton step of length zero, whose derivative stands in where JAX drops the rule (see `shadow`).
        value, hessian_times = jax.linearize(gradient, known)
        return known - (solve or dense)(hessian_times, variation(value))

    return shadow(solution, lax.custom_root(gradient, solution, stay, solve or dense))
