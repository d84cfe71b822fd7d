"""optax's L-BFGS, in coordinates that make it indifferent to units."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxecon.runtime.control import select
from jaxecon.solvers.driver import Run, Step, drive


def lbfgs(
    objective: Callable[[Array], Array],
    start: Array,
    root: Array,
    tol: Array | float,
    max_iter: Array | int,
    active: Array | bool = True,
) -> Run:
    """Minimize an objective whose Hessian is roughly `inv(root root')`. The run's state is the minimizer."""
    import optax

    def whitened(position: Array) -> Array:
        value = objective(start + root @ position)
        return jnp.where(jnp.isnan(value), jnp.inf, value)

    solver = optax.lbfgs()

    def advance(state: tuple[Array, Array, Any]) -> Step:
        _, position, memory = state
        value, gradient = optax.value_and_grad_from_state(whitened)(position, state=memory)
        update, memory = solver.update(gradient, memory, position, value=value, grad=gradient, value_fn=whitened)
        # A line search that finds no descent has reached what function values can resolve.
        descends = optax.tree_utils.tree_get(memory, "value") < value
        converged = (jnp.linalg.norm(gradient) <= tol) | ~descends
        following = select(descends, position + update, position)
        return Step((position, following, memory), value, jnp.asarray(True), converged)

    origin = jnp.zeros_like(start)
    run = drive(advance, (origin, origin, solver.init(origin)), max_iter, active)
    return run._replace(state=start + root @ run.state[0])
