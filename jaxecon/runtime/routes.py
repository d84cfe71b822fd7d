"""Split a staged program into the route that nearly all inputs take and the one that serves them all.

Most of a fit's code handles collinearity, separation and the like, in loops that usually run zero times. The usual
route leaves those loops out and reports whether any would have run, so it compiles and runs much sooner.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxecon.runtime import steps
from jaxecon.runtime.compiling import program_cache
from jaxecon.runtime.derivatives import is_rule
from jaxecon.runtime.staging import Program, Staged, stage, without_numbers


class Routes(NamedTuple):
    """Two forms of one function, neither differentiable. `usual` also returns, last, whether `complete` is needed."""

    usual: Staged
    complete: Staged


def routes(function: Staged) -> Routes:
    """Return the function's two routes, each without the steps that its results do not depend on."""
    bare = _without_numbers(function.program, True)
    usual, complete = _routes(bare.program)
    shared = [*complete.constants, *bare.constants, *function.constants]
    return Routes(Staged([*usual.constants, *shared], usual.program), Staged(shared, complete.program))


_without_numbers = program_cache(without_numbers)


@program_cache
def _routes(program: Program) -> Routes:
    complete = _restaged(_inlined, program)
    return Routes(_restaged(_without_rare_loops, complete.program), complete)


def _restaged(evaluate: Callable[..., list[Any]], program: Program) -> Staged:
    jaxpr = program.jaxpr
    staged = stage(lambda *values: evaluate(jaxpr, values), *map(steps.example, jaxpr.invars))[0]
    return Staged(staged.constants, dataclasses.replace(staged.program, jaxpr=steps.pruned(staged.program.jaxpr)))


def _evaluate(jaxpr: Any, values: Sequence[Any], is_special: Callable[[Any], bool], run: Callable[..., Any]) -> list:
    """Evaluate a program, with `run(step, inputs)` in place of each special step."""
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], values, strict=True))
    for special, group in itertools.groupby(jaxpr.eqns, is_special):
        for part in group if special else [steps.excerpt(jaxpr, list(group))]:
            inputs = steps.read(known, part.invars)
            found = run(part, inputs) if special else jax.core.eval_jaxpr(part, [], *inputs)
            known.update(zip(part.outvars, found, strict=True))
    return steps.read(known, jaxpr.outvars)


def _inlined(jaxpr: Any, values: Sequence[Any]) -> list[Any]:
    """Evaluate a program with its calls opened and its derivative rules left out."""

    def enter(step: Any, inputs: list[Any]) -> list[Any]:
        called = steps.called_by(step)
        return inputs[: len(step.outvars)] if called is None else _inlined(called.jaxpr, [*called.consts, *inputs])

    return _evaluate(jaxpr, values, lambda step: steps.called_by(step) is not None or is_rule(step), enter)


def _needs_true_values(step: Any) -> bool:
    """Say whether a step holds a callback, or a loop that may not end on values that no replication has."""
    return any("callback" in s.primitive.name or steps.kind_of_loop(s) == "" for s in steps.every_step(step))


def _without_rare_loops(jaxpr: Any, values: Sequence[Any]) -> list[Any]:
    # Once a needed loop is skipped the values after it are wrong.
    safe = itertools.takewhile(lambda step: not (step.effects or _needs_true_values(step)), reversed(jaxpr.eqns))
    rare = {id(step) for step in safe if steps.kind_of_loop(step) == steps.RARE_LOOP}
    needed = [jnp.asarray(False)]

    def skip(step: Any, inputs: list[Any]) -> list[Any]:
        own, start = step.params["cond_nconsts"], inputs[-len(step.outvars) :]
        needed.append(jnp.any(core.jaxpr_as_fun(step.params["cond_jaxpr"])(*inputs[:own], *start)[0]))
        return start

    return [*_evaluate(jaxpr, values, lambda step: id(step) in rare, skip), functools.reduce(jnp.logical_or, needed)]
