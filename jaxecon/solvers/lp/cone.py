"""Which of many vectors can be put strictly on one side of a plane that has none on the other.

With `c` the sum of the vectors, let `d` be the shortest `c + sum(b_i a_i)` over `b >= 0`. Its optimality
condition is `a_i'd >= 0` for all `i`, so either `d` is zero and no plane exists, or `d` is the plane's
normal. Lawson and Hanson's active set method finds it exactly.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxecon.numerics.elementwise import safe_divide
from jaxecon.numerics.factorizations import qr, solve_upper
from jaxecon.runtime.control import select, while_loop
from jaxecon.runtime.precision import tolerance


class _State(NamedTuple):
    held: Array  # the active vectors, as columns
    multipliers: Array
    used: Array
    found: Array
    steps: Array
    done: Array


def one_sided(vectors: Array, active: Array) -> Array:
    """Return the largest such set among `(blocks, p, rows)` vectors, each of length one or zero."""
    size = vectors.shape[1]

    def step(state: _State) -> _State:
        total = jnp.einsum("bpr,br->p", vectors, (~state.found).astype(vectors.dtype))
        target, normal = _project(state, total)
        length = jnp.linalg.norm(normal)
        margins = jnp.where(state.found, 0, jnp.einsum("p,bpr->br", safe_divide(normal, length), vectors))
        vanished = length <= tolerance(1e-8) + tolerance(1e-13) * jnp.abs(target).sum()

        block, row = jnp.unravel_index(margins.argmin(), margins.shape)
        slot = state.used.argmin()
        grown = state._replace(
            held=state.held.at[:, slot].set(vectors[block, :, row]),
            multipliers=target,
            used=state.used.at[slot].set(True),
        )
        # Vectors near the plane stay for the next round, in which the clear ones no longer pull on it.
        clear = margins > jnp.maximum(1e-3 * margins.max(), tolerance(1e-8))
        peeled = state._replace(multipliers=target, found=state.found | clear & ~vanished, done=vanished | ~clear.any())
        onward = select(~vanished & (margins.min() < -tolerance(1e-11)), grown, peeled)
        state = select(jnp.all(~state.used | (target > 0)), onward, _retreat(state, target))
        return state._replace(steps=state.steps + 1)

    zeros = jnp.zeros(size, vectors.dtype)
    nothing = jnp.zeros(vectors.shape[::2], bool)
    first = _State(jnp.diag(zeros), zeros, zeros > 0, nothing, jnp.int32(0), ~active)
    return while_loop(lambda s: ~s.done & (s.steps < 100 + 50 * size), step, first, vectors).found


def _project(state: _State, total: Array) -> tuple[Array, Array]:
    """Return the multipliers that shorten `total` most, signs aside, and what is then left of it."""
    size = len(total)
    stacked = jnp.concatenate([state.held * state.used, jnp.diag(1.0 * ~state.used)])
    q, r = qr(stacked)
    q = q[:size]
    left = total - q @ (total @ q)
    target = solve_upper(r, -(total @ q))
    return target * state.used, left - q @ (left @ q)


def _retreat(state: _State, target: Array) -> _State:
    """Move the multipliers toward their target until one reaches zero, and release its vector."""
    room = jnp.where(state.used & (target <= 0), safe_divide(state.multipliers, state.multipliers - target), jnp.inf)
    used = state.used.at[room.argmin()].set(False)
    moved = state.multipliers + jnp.minimum(room.min(), 1) * (target - state.multipliers)
    return state._replace(multipliers=moved * used, used=used)
