"""The loop that every iterative solver runs in, and the derivative rule that they share."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxecon.errors import Status
from jaxecon.numerics.factorizations import square_inverse
from jaxecon.numerics.linalg import mask_to_identity
from jaxecon.runtime.compiling import compiled
from jaxecon.runtime.control import namespace, pvary, while_loop
from jaxecon.runtime.derivatives import Along, frozen, with_rule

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
    status: Any
    n_iter: Any
    rejections: Any


def drive(advance: Callable[[Any], Step], state: Any, max_iter: Array | int, active: Array | bool = True) -> Run:
    """Make trials until one settles the matter. An inactive lane of a batch does not hold up the others."""

    def body(run: Run) -> Run:
        step = advance(run.state)
        return Run(step.state, *_verdict(run._replace(state=None), step._replace(state=None), max_iter))

    xp, active = namespace(active)
    status = xp.where(active, RUNNING, int(Status.BAD_INPUT)).astype(np.int32)
    run = while_loop(_is_running, body, Run(state, status, np.int32(-1), np.int32(0)))
    return run._replace(n_iter=namespace(run.n_iter)[0].maximum(run.n_iter, 0))


def _is_running(run: Run) -> Array:
    return namespace(run.status)[1] == RUNNING


@compiled()
def _verdict(run: Run, step: Step, max_iter: Array | int) -> tuple[Array, Array, Array]:
    n_iter, rejections = run.n_iter + step.accepted, jnp.where(step.accepted, 0, run.rejections + 1)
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
    return status, n_iter, rejections


def implicit(
    equations: Callable[..., Array],
    solution: Array,
    free: ArrayLike,
    *args: Any,
    solve: Callable[..., Array] | None = None,
) -> Array:
    """Give a root of `equations(theta, *args)` its derivatives in `args`. Only the `free` coordinates move.

    `solve(jacobian_times, vector, free)` replaces the dense solve.
    """

    def rule(root: Array, along: Along, free: Array, *args: Any) -> Array:
        push = along(lambda _, *moved: equations(root, *moved))
        return -(solve or _dense_solve)(jax.linearize(lambda theta: equations(theta, *args), root)[1], push, free)

    return with_rule(frozen(solution), rule, free, *args)


def _dense_solve(jacobian_times: Callable[[Array], Array], vector: Array, free: Array) -> Array:
    jacobian = jax.vmap(jacobian_times, 0, 1)(pvary(jnp.eye(len(free), dtype=vector.dtype), (vector, free)))
    scale = frozen(lax.rsqrt(jnp.where(free, jnp.abs(jnp.diagonal(jacobian)), 1)))
    inverse = square_inverse(mask_to_identity(jacobian * scale * scale[:, None], free)) * free * free[:, None]
    return scale * (inverse @ (scale * jnp.where(free, vector, 0)))
