"""Users' functions as arguments of compiled kernels.

`jax.jit` identifies a function by its address: a fresh lambda compiles again, and a function whose
global has changed silently runs with the old value. A staged function is identified by what it computes.
"""

import dataclasses
import enum
import hashlib
import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxecon.numerics.control import tie

_LOCAL = "@local"
_digests: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class Program:
    """A traced computation, equal to any other with the same steps."""

    jaxpr: Any = dataclasses.field(compare=False, repr=False)
    digest: str

    @property
    def portable(self) -> bool:
        """Whether another process would find the same digest, which it would not if a step holds a callback."""
        return not self.digest.endswith(_LOCAL)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Staged:
    """A function from a pytree to a list of arrays, whose leaves are the arrays that it closed over."""

    constants: list[Any]
    program: Program = dataclasses.field(metadata={"static": True})

    def __call__(self, *args: Any) -> list[Any]:
        return jax.core.eval_jaxpr(self.program.jaxpr, [], *self.constants, *jax.tree.leaves(args))


def stage(function: Callable[..., Any], *examples: Any) -> tuple[Staged, Any]:
    """Trace `function` at arguments like `examples`. Also return its result, with shapes for leaves."""
    traced, shapes = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*examples)
    constants = list(traced.consts)
    # Only the steps are kept: a cache that held the constants would keep users' data alive.
    jaxpr = traced.jaxpr
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    debug_info = jaxpr.debug_info._replace(arg_names=None)
    steps = core.Jaxpr([], inputs, jaxpr.outvars, jaxpr.eqns, jaxpr.effects, debug_info)
    return Staged(constants, Program(steps, _digest(steps))), shapes


def stage_like(function: Callable[..., Any], examples: tuple[Any, ...], like: Any) -> Staged:
    """Stage `function` for arguments that, under `shard_map`, vary as `like` and the function's own constants do."""
    staged = stage(function, *examples)[0]
    if jax.sharding.get_abstract_mesh().manual_axes:
        staged = stage(function, *tie(examples, (like, staged)))[0]
    return staged


def describe(value: Any) -> str:
    """Return text that is equal for equal programs, arrays and settings, in any process."""
    if isinstance(value, core.ClosedJaxpr):
        return _digest(value.jaxpr) + describe(list(value.consts))
    if isinstance(value, core.Jaxpr):
        return _digest(value)
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    if isinstance(value, (tuple, list)):
        return f"({','.join(map(describe, value))})"
    if isinstance(value, (str, enum.Enum, type)) or not hasattr(value, "shape") or not hasattr(value, "__array__"):
        return repr(value)
    if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    array = np.asarray(value)
    return f"{array.dtype}{array.shape}{hashlib.sha256(array.tobytes()).hexdigest()}"


def _digest(jaxpr: Any) -> str:
    if jaxpr in _digests:
        return _digests[jaxpr]
    numbers: dict[Any, str] = {}

    def name(atom: Any) -> str:
        if isinstance(atom, core.Literal):
            return describe(atom.val) + str(atom.aval)
        return numbers.setdefault(atom, f"{len(numbers)}:{atom.aval}")

    lines = [" ".join(map(name, [*jaxpr.constvars, *jaxpr.invars]))]
    for step in jaxpr.eqns:
        # A custom derivative rule is a fresh object on every trace; the function that it belongs to names it.
        ruled = step.primitive.name.startswith(("custom_jvp", "custom_vjp", "custom_vmap"))
        call = step.params.get("call_jaxpr", step.params.get("call"))
        settings = {"call": call} if ruled else step.params
        rule = [call.jaxpr.debug_info.func_name] if ruled else []
        parts = [f"{key}={describe(value)}" for key, value in sorted(settings.items())]
        lines.append(" ".join([step.primitive.name, *rule, *parts, *map(name, [*step.invars, *step.outvars])]))
    lines.append(" ".join(map(name, jaxpr.outvars)))
    text = "\n".join(lines)
    _digests[jaxpr] = hashlib.sha256(text.encode()).hexdigest() + _LOCAL * (" at 0x" in text or _LOCAL in text)
    return _digests[jaxpr]
