"""Control flow that runs in Python on concrete values and is staged on traced ones.

A concrete fit then compiles only the routes that it takes, from the same code as a batched fit.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core
from jax.interpreters import batching, mlir

from jaxecon.runtime import platform
from jaxecon.runtime.compiling import compiled
from jaxecon.runtime.steps import BOUNDED_LOOP, RARE_LOOP

T = TypeVar("T")


@functools.cache
def _is_tracer(kind: type) -> bool:
    return issubclass(kind, jax.core.Tracer)


def is_traced(*trees: Any) -> bool:
    """Say whether any leaf belongs to a JAX transformation."""
    return any(map(_is_tracer, set(map(type, jax.tree_util.tree_leaves(trees)))))


def namespace(*trees: Any) -> tuple[Any, ...]:
    """Return an array module and the trees for it.

    It is NumPy, since eager JAX compiles each step, unless some array is traced or should stay on its device.
    """
    leaves, structure = jax.tree_util.tree_flatten(trees)
    xp = jnp if is_traced(leaves) or on_device(leaves) else np
    return (xp, *jax.tree_util.tree_unflatten(structure, map(xp.asarray, leaves)))


def on_device(*trees: Any) -> bool:
    """Say whether any leaf is a concrete array that should stay on its accelerator."""
    possible = platform.has_accelerator() or platform.chosen.value is not None
    return possible and any(map(platform.stays_on_device, jax.tree_util.tree_leaves(trees)))


@compiled()
def _identity(tree: T) -> T:
    return tree


def to_device(tree: T, recurring: bool) -> T:
    """Return JAX arrays. If their shapes are `recurring`, a compiled call takes a seventh of `device_put`'s time."""
    return _identity(tree) if recurring else jax.device_put(tree)


def pvary(tree: T, like: Any) -> T:
    """Mark `tree` as varying over every `shard_map` axis that `like` varies over.

    A constant start would otherwise have its gradient summed over shards, or be refused as a loop's carry.
    """
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return tree
    flags = (jnp.zeros_like(leaf, bool, shape=()) for leaf in jax.tree.leaves(like))
    never = functools.reduce(jnp.logical_or, flags, jnp.asarray(False))
    return jax.tree.map(lambda leaf: jnp.where(never, leaf, leaf), tree)


def select(condition: Any, chosen: T, other: T) -> T:
    """Pick one of two pytrees by a scalar condition."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, other)


def while_loop(
    unfinished: Callable[[T], Any], body: Callable[[T], T], state: T, like: Any = (), kind: str = BOUNDED_LOOP
) -> T:
    """Run a loop that stops on any input, in Python for as long as its test is concrete.

    `like` holds the data that the body reads, which makes the carry suit `shard_map`.
    """
    if kind == RARE_LOOP or not is_traced(state):
        while not is_traced(going := unfinished(state)):
            if not going:
                return state
            state = body(state)
    like = (state, like)
    return lax.while_loop(
        lambda state: checkpoint_name(unfinished(state), kind),
        lambda state: pvary(body(state), like),
        pvary(state, like),
    )


def rare_loop(unfinished: Callable[[T], Any], body: Callable[[T], T], state: T, like: Any) -> T:
    """Run a `while_loop` whose test is seldom true at all, which lets a study leave it out."""
    return while_loop(unfinished, body, state, like, RARE_LOOP)


def rarely(needed: Any, compute: Callable[[Any], T], operands: Any, default: T) -> T:
    """Return `compute(operands)` where needed, else `default`. It has no reverse-mode derivative.

    Under `vmap` a `cond` runs both branches, but this loop is skipped unless some lane needs it.
    """
    if not is_traced(needed):
        return compute(operands) if needed else default

    def body(state: tuple[Array, T]) -> tuple[Array, T]:
        # The barrier stops the compiler from hoisting the work out of the loop.
        flag, held = lax.optimization_barrier((state[0], operands))
        return jnp.zeros_like(flag), compute(held)

    return rare_loop(lambda state: state[0], body, (needed, default), operands)[1]


_any_lane = core.Primitive("any_lane")
_any_lane.def_impl(lambda flag: flag)
_any_lane.def_abstract_eval(lambda flag: flag)
mlir.register_lowering(_any_lane, lambda _, flag: [flag])
batching.primitive_batchers[_any_lane] = lambda flags, _: (unvmap_any(flags[0].any()), None)


def unvmap_any(flag: Array) -> Array:
    """Say whether a flag holds in any lane of any enclosing `vmap`.

    A loop on such a test copies nothing to protect finished lanes, so its body must leave them as they are.
    """
    return _any_lane.bind(flag)


def when(needed: Array, update: Callable[[T], T], state: T) -> T:
    """Update every lane if any needs it. Unlike `cond`, this never copies the state."""
    return while_loop(
        lambda held: held[0], lambda held: (jnp.asarray(False), update(held[1])), (unvmap_any(needed), state)
    )[1]
