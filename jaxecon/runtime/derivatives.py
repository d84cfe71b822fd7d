"""Derivative rules that hold to every order, under every transformation.

JAX drops a `custom_jvp` rule when it differentiates a `scan` twice, and then silently differentiates the code that the
rule replaced. It never drops a primitive's. A rule here is also traced only when a derivative is asked for.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxecon.errors import InputError
from jaxecon.runtime.compiling import full_precision
from jaxecon.runtime.control import is_traced

T = TypeVar("T")
# Given a function of the operands, return its tangent as they move.
Along = Callable[[Callable[..., Any]], Any]
# Return the value's tangent from `(value, along, *operands)`. It must not close over traced values.
Rule = Callable[..., Any]


@dataclasses.dataclass(frozen=True, eq=False)
class FlatRule:
    """A rule on leaves: the value's `count` come first, then the operands'. None is a tangent of zero."""

    tangents: Callable[[list[Any], list[Any]], list[Any]]
    count: int

    def __repr__(self) -> str:
        return f"rule for {self.count}"


_ruled = core.Primitive("with_rule")
_ruled.multiple_results = True
_ruled.def_impl(lambda *leaves, rule: leaves[: rule.count])
_ruled.def_abstract_eval(lambda *leaves, rule: leaves[: rule.count])
mlir.register_lowering(_ruled, lambda _, *leaves, rule: leaves[: rule.count])


def _jvp(leaves: Sequence[Any], tangents: Sequence[Any], rule: FlatRule) -> tuple[Any, Any]:
    values = _ruled.bind(*leaves, rule=rule)
    moving = [None if type(t) is ad.Zero or t.dtype == jax.dtypes.float0 else t for t in tangents[rule.count :]]
    found = [None] * rule.count
    if any(tangent is not None for tangent in moving):
        with full_precision():
            found = rule.tangents([*values, *leaves[rule.count :]], moving)
    zeros = (ad.Zero(jax.typeof(value).to_tangent_aval()) for value in values)
    return values, [zero if tangent is None else tangent for tangent, zero in zip(found, zeros, strict=True)]


def _vmap(leaves: Sequence[Any], axes: Sequence[int | None], rule: FlatRule) -> tuple[Any, Any]:
    def tangents(leaves: list[Any], moving: list[Any]) -> list[Any]:
        found = jax.vmap(rule.tangents, (list(axes), list(axes[rule.count :])))(leaves, moving)
        # A value that all lanes share has one tangent.
        return [
            None if tangent is None else tangent[0] if axis is None else jnp.moveaxis(tangent, 0, axis)
            for tangent, axis in zip(found, axes, strict=False)
        ]

    return _ruled.bind(*leaves, rule=FlatRule(tangents, rule.count)), axes[: rule.count]


ad.primitive_jvps[_ruled] = _jvp
batching.primitive_batchers[_ruled] = _vmap


def is_rule(step: Any) -> bool:
    """Say whether a step of a traced program only attaches a rule to its first inputs, which are its results."""
    return step.primitive is _ruled


def with_rule(value: T, rule: Rule, *operands: Any) -> T:
    """Return `value`, which was computed from `frozen` operands, with the derivatives in them that `rule` gives."""
    if not is_traced(operands):
        return value
    value_tree: Any
    operand_tree: Any
    (values, value_tree), (inputs, operand_tree) = jax.tree.flatten(value), jax.tree.flatten(operands)
    count = len(values)

    def tangents(leaves: list[Any], moving: list[Any]) -> list[Any]:
        fixed, places = leaves[count:], [j for j, tangent in enumerate(moving) if tangent is not None]

        def along(function: Callable[..., Any]) -> Any:
            def of_moving(*moved: Any) -> Any:
                new = dict(zip(places, moved, strict=True))
                return function(*operand_tree.unflatten([new.get(j, leaf) for j, leaf in enumerate(fixed)]))

            return jax.jvp(of_moving, [fixed[j] for j in places], [moving[j] for j in places])[1]

        found = rule(value_tree.unflatten(leaves[:count]), along, *operand_tree.unflatten(fixed))
        return [_like(*pair) for pair in zip(value_tree.flatten_up_to(found), leaves[:count], strict=True)]

    return value_tree.unflatten(_ruled.bind(*map(jnp.asarray, (*values, *inputs)), rule=FlatRule(tangents, count)))


def _like(tangent: Any, value: Array) -> Array | None:
    if tangent is None or not jnp.issubdtype(value.dtype, jnp.floating):
        return None
    return jnp.broadcast_to(tangent, value.shape).astype(value.dtype)


def frozen(tree: T) -> T:
    """Return `tree` without derivatives, and untouched if it is concrete."""
    return lax.stop_gradient(tree) if is_traced(tree) else tree


def ruled(rule: Rule) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """Differentiate a function by `rule`, and never through its code."""

    def decorate(function: Callable[..., T]) -> Callable[..., T]:
        @functools.wraps(function)
        def call(*operands: Any) -> T:
            return with_rule(function(*frozen(operands)), rule, *operands)

        return call

    return decorate


def with_slope(slope: Callable[[Array], Array]) -> Callable[[Callable[[Array], Array]], Callable[[Array], Array]]:
    """Give an elementwise function of one array its derivative."""
    return ruled(lambda _, along, x: along(lambda x: x) * slope(x))


def with_tangents_of(value: T, recompute: Callable[..., Any], *operands: Any) -> T:
    """Return `value` with the derivatives of `recompute(*operands)`, a slower or less accurate way to the same."""
    return with_rule(value, lambda _, along, *__: along(recompute), *operands)


def by_reverse_mode(function: Callable[..., Array]) -> Callable[..., Array]:
    """Give every kind of derivative to a function of `(vector, *data)` that only reverse mode can differentiate.

    Its reverse derivative is linear in the cotangent, and the reverse derivative of that is the forward one.
    """

    def push_forward(of: Callable[..., Array], *primals: Any) -> Callable[..., Array]:
        value, pull_back = jax.vjp(of, *primals)
        push = jax.vjp(pull_back, jnp.zeros_like(value))[1]
        return lambda *tangents: push(tangents)[0]

    def jacobian(vector: Array, *data: Any) -> Array:
        def of_vector(vector: Array) -> Array:
            return function(vector, *data)

        if jax.eval_shape(of_vector, vector).size <= len(vector):
            return jnp.moveaxis(jax.jacrev(of_vector)(vector), -1, 0)
        return jax.vmap(push_forward(of_vector, vector))(jnp.eye(len(vector), dtype=vector.dtype))

    def in_data(_: Array, along: Along, vector: Array, *data: Any) -> Array:
        leaves, structure = jax.tree.flatten(data)
        places = [j for j, leaf in enumerate(leaves) if jnp.issubdtype(leaf.dtype, jnp.floating)]

        def of_floats(*floats: Array) -> Array:
            moved = dict(zip(places, floats, strict=True))
            return function(vector, *jax.tree.unflatten(structure, [moved.get(j, v) for j, v in enumerate(leaves)]))

        tangents = along(lambda _, *moved: [jax.tree.leaves(moved)[j] for j in places])
        return push_forward(of_floats, *(leaves[j] for j in places))(*tangents)

    def rule(value: Array, along: Along, vector: Array, *data: Any) -> Array:
        # With its Jacobian written out, the tangent in the vector can be transposed again.
        change = jnp.tensordot(along(lambda vector, *_: vector), by_reverse_mode(jacobian)(vector, *data), 1)
        return change + along(lambda _, *moved: with_rule(value, in_data, vector, *moved))

    return ruled(rule)(function)


def without_derivative(name: str) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """Refuse to differentiate a function, whose derivative would otherwise come out as zero."""

    def refuse(*_: Any) -> None:
        raise InputError(f"{name} has no derivative. Compute it outside the function that is differentiated.")

    return ruled(refuse)
