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

from jaxecon.numerics.code_memory import make_room_to_compile

T = TypeVar("T")
RARE_LOOP = "rare_route_is_needed"  # the name of its test, by which `routes` finds it


@functools.cache
def _is_tracer(kind: type) -> bool:
    return issubclass(kind, jax.core.Tracer)


def is_traced(*trees: Any) -> bool:
    """Say whether any leaf belongs to a JAX transformation."""
    return any(map(_is_tracer, set(map(type, jax.tree_util.tree_leaves(trees)))))


def namespace(*trees: Any) -> tuple[Any, ...]:
    """Return an array module and the trees for it: NumPy when concrete, since eager JAX compiles each step."""
    leaves, structure = jax.tree_util.tree_flatten(trees)
    xp = jnp if is_traced(leaves) else np
    return (xp, *jax.tree_util.tree_unflatten(structure, map(xp.asarray, leaves)))


@jax.jit
def _identity(tree: T) -> T:
    return tree


def to_device(tree: T, recurring: bool) -> T:
    """Return JAX arrays. If their shapes are `recurring`, a compiled call takes a seventh of `device_put`'s time."""
    return _identity(tree) if recurring else jax.device_put(tree)


def kernel(*static: str) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """Compile a function, with full-precision matrix products and the named arguments static."""

    def decorate(function: Callable[..., T]) -> Callable[..., T]:
        @functools.wraps(function)
        def precise(*args: Any, **kwargs: Any) -> T:
            make_room_to_compile()
            # A CPU is always exact, and asking it to be turns off its fast matrix-vector products.
            with jax.default_matmul_precision(None if jax.default_backend() == "cpu" else "highest"):
                return function(*args, **kwargs)

        return jax.jit(precise, static_argnames=static)

    return decorate


def tie(tree: T, like: Any) -> T:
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


def while_loop(unfinished: Callable[[T], Any], body: Callable[[T], T], state: T, like: Any = ()) -> T:
    """Run `lax.while_loop` with a carry that suits `shard_map`; `like` holds the data that the body reads."""
    like = (state, like)
    return lax.while_loop(unfinished, lambda state: tie(body(state), like), tie(state, like))


def rare_loop(unfinished: Callable[[T], Any], body: Callable[[T], T], state: T, like: Any) -> T:
    """Apply `body` while `unfinished`, which is seldom true at all; `like` holds the data that the body reads."""
    while not is_traced(going := unfinished(state)):
        if not going:
            return state
        state = body(state)

    def rare_route_is_needed(state: T) -> Any:
        return unfinished(state)

    return while_loop(rare_route_is_needed, body, state, like)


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


@jax.custom_jvp
def shadow(known: Any, recomputed: Any) -> Any:
    """Return `known` with the derivatives of `recomputed`, which is dead code until it is differentiated."""
    return known


@shadow.defjvp
def _shadow_jvp(primals: tuple[Any, Any], tangents: tuple[Any, Any]) -> tuple[Any, Any]:
    # JAX drops custom rules when it differentiates a scan twice, so higher derivatives must not rely on this one.
    return jax.tree.map(lambda known, again: lax.stop_gradient(known) + variation(again), *primals), tangents[1]


def variation(value: Array) -> Array:
    """Return zero, with the derivatives of `value`."""
    return jnp.where(jnp.isfinite(value), value - lax.stop_gradient(value), 0)


def ratio(top: Any, bottom: Any) -> Array:
    """Divide, giving zero and a finite derivative where the denominator is zero."""
    return jnp.where(bottom == 0, 0, top / jnp.where(bottom == 0, 1, bottom))


@jax.custom_batching.custom_vmap
def anywhere(flag: Array) -> Array:
    """Say whether a flag holds in any lane of any enclosing `vmap`.

    A loop on such a test copies nothing to protect finished lanes, so its body must leave them as they are.
    """
    return flag


@anywhere.def_vmap
def _anywhere_vmap(size: int, batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return anywhere(flags.any()), False


def when(needed: Array, update: Callable[[T], T], state: T) -> T:
    """Update every lane if any needs it. Unlike `cond`, this never copies the state."""
    return while_loop(
        lambda held: held[0], lambda held: (jnp.asarray(False), update(held[1])), (anywhere(needed), state)
    )[1]
