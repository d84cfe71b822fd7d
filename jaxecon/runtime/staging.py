"""Users' functions as arguments of compiled kernels.

`jax.jit` identifies a function by its address: a fresh lambda compiles again, and a function whose
global has changed silently runs with the old value. A staged function is identified by what it computes.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core

from jaxecon.runtime import steps
from jaxecon.runtime.collector import without_collecting
from jaxecon.runtime.compiling import trace_epoch
from jaxecon.runtime.control import pvary
from jaxecon.runtime.derivatives import by_reverse_mode
from jaxecon.runtime.digests import digest, own_rules
from jaxecon.runtime.privacy import PRIVATE, holds_numbers, with_literals_as_inputs

_ORDERS = 5  # a sandwich takes two derivatives of a loss, and a user may take three more of the sandwich
_epochs = itertools.count()


@dataclasses.dataclass(frozen=True)
class Program:
    """A traced computation, equal to any other with the same steps and the same callbacks."""

    jaxpr: Any = dataclasses.field(compare=False, repr=False)
    digest: str
    callbacks: tuple[Any, ...] = dataclasses.field(hash=False, repr=False)
    reverse_only: bool = False  # it is a loss of a vector and its data, with a rule that forward mode cannot use


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Staged:
    """A function from a pytree to a list of arrays, whose leaves are the arrays that it closed over."""

    constants: list[Any]
    program: Program = dataclasses.field(metadata={"static": True})

    def __call__(self, *args: Any) -> list[Any]:
        run, leaves = functools.partial(jax.core.eval_jaxpr, self.program.jaxpr, []), jax.tree.leaves(args)
        if not self.program.reverse_only:
            return run(*self.constants, *leaves)

        def first_result(first: Any, constants: list[Any], others: list[Any]) -> Any:
            return run(*constants, first, *others)[0]

        return [by_reverse_mode(first_result)(leaves[0], self.constants, leaves[1:])]


def stage(function: Callable[..., Any], *examples: Any) -> tuple[Staged, Any]:
    """Trace `function` at arguments like `examples`. Also return its result, with shapes for leaves.

    The program is for evaluating only, since its identity leaves out any custom derivative rules.
    """
    jaxpr, constants, shapes = _traced(function, examples)
    return Staged(constants, _identified(jaxpr)), shapes


def without_numbers(program: Program, spare_round: bool) -> Staged:
    """Make the user's numbers constants that come first, and mark the program if some cannot be reached."""
    jaxpr, constants = program.jaxpr, list[Any]()
    if holds_numbers(jaxpr):
        jaxpr, constants, _ = _traced(functools.partial(_marked, jaxpr), tuple(map(steps.example, jaxpr.invars)))
    jaxpr, literals = with_literals_as_inputs(jaxpr, spare_round)
    return Staged(literals + constants, _identified(jaxpr))


@without_collecting()
def _traced(function: Callable[..., Any], examples: tuple[Any, ...]) -> tuple[Any, list[Any], Any]:
    """Return steps that take their constants first, because a cache that held those would keep users' data alive."""
    traced, shapes = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*examples)
    jaxpr, debug_info = traced.jaxpr, traced.jaxpr.debug_info._replace(arg_names=None)
    bare = core.Jaxpr([], [*jaxpr.constvars, *jaxpr.invars], jaxpr.outvars, jaxpr.eqns, jaxpr.effects, debug_info)
    return bare, list(traced.consts), shapes


def _marked(jaxpr: Any, *values: Any) -> list[Any]:
    return checkpoint_name(jax.core.eval_jaxpr(jaxpr, [], *values), PRIVATE)


def _identified(jaxpr: Any) -> Program:
    found = digest(jaxpr)
    return Program(jaxpr, found.exact, found.callbacks)


def afresh() -> Any:
    """Return a context in which JAX reuses no earlier trace of a user's code, such as the body of a `scan`."""
    return trace_epoch(next(_epochs))


def stage_loss(function: Callable[..., Any], examples: tuple[Any, ...], like: Any) -> Staged:
    """Stage a user's function that will be differentiated, so that its derivative rules are part of its identity.

    Under `shard_map` its arguments vary as `like` and the function's own constants do.
    """
    with afresh():
        staged = stage(function, *examples)[0]
        if jax.sharding.get_abstract_mesh().manual_axes:
            staged = stage(function, *pvary(examples, (like, staged)))[0]
        reverse_only = any(step.primitive.name == "custom_vjp_call" for step in own_rules(staged.program.jaxpr))
        # Round numbers go too, so that a study's fingerprint has the same outline whichever way they were rounded.
        bare = without_numbers(staged.program, False)
        program = dataclasses.replace(_with_rules(bare.program), reverse_only=reverse_only)
        return Staged(bare.constants + staged.constants, program)


def _with_rules(program: Program) -> Program:
    identity, callbacks, level = program.digest, program.callbacks, [program.jaxpr]
    for _ in range(_ORDERS):
        try:
            derivatives = [_derivative(step) for jaxpr in level for step in own_rules(jaxpr)]
        except Exception:  # a rule that cannot be traced yet may never be needed, but cannot be compared either
            return Program(program.jaxpr, identity, (object(),))
        found = [digest(derivative) for derivative in derivatives]
        # A rule that calls its own function gives the same derivative at each level.
        level = [d.jaxpr for d, own in zip(derivatives, found, strict=True) if own.exact not in identity]
        identity += "".join(own.exact for own in found)
        callbacks += tuple(callback for own in found for callback in own.callbacks)
    return Program(program.jaxpr, identity, callbacks)


def _derivative(step: Any) -> Any:
    """Trace the reverse derivative of one step in all its inputs but its closure's."""
    alone, fixed = steps.alone(step), step.params["num_consts"]

    def pulled_back(*inputs: Any) -> Any:
        values, pull = jax.vjp(lambda *own: jax.core.eval_jaxpr(alone, [], *inputs[:fixed], *own), *inputs[fixed:])
        return values, pull(values)

    return jax.make_jaxpr(pulled_back)(*map(steps.example, step.invars))
