"""Split a staged program into the route that nearly all inputs take and the one that serves them all.

Most of a fit's code handles collinearity, separation and the like, in loops that usually run zero times. The usual
route leaves those loops out and reports whether any would have run, so it compiles and runs much sooner.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxecon.errors import PACKAGE
from jaxecon.numerics import steps
from jaxecon.numerics.control import RARE_LOOP
from jaxecon.numerics.staging import Program, Staged, stage


class Routes(NamedTuple):
    """Two forms of one function, neither differentiable. `usual` also returns, last, whether `complete` is needed."""

    usual: Staged
    complete: Staged


def routes(function: Staged) -> Routes:
    """Return the function's two routes, each without the steps that its results do not depend on."""
    usual, complete = _routes(function.program)
    return Routes(
        Staged([*usual.constants, *complete.constants, *function.constants], usual.program),
        Staged([*complete.constants, *function.constants], complete.program),
    )


@functools.lru_cache(maxsize=64)
def _routes(program: Program) -> Routes:
    complete = _restaged(_inlined, program)
    return Routes(_restaged(_without_rare_loops, complete.program), complete)


def _restaged(evaluate: Callable[..., list[Any]], program: Program) -> Staged:
    jaxpr = program.jaxpr
    inputs = [jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype, weak_type=v.aval.weak_type) for v in jaxpr.invars]
    staged = stage(lambda *values: evaluate(jaxpr, values), *inputs)[0]
    return Staged(staged.constants, Program(steps.pruned(staged.program.jaxpr), staged.program.digest))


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
    def enter(step: Any, inputs: list[Any]) -> list[Any]:
        called = steps.called_by(step)
        return _inlined(called.jaxpr, [*called.consts, *inputs])

    return _evaluate(jaxpr, values, lambda step: steps.called_by(step) is not None, enter)


def _test_of(step: Any) -> Any:
    return step.params["cond_jaxpr"] if step.primitive.name == "while" else None


def _may_not_end(step: Any) -> bool:
    """Say whether a step holds a loop from outside this package, whose loops all stop on any input."""
    tests = filter(None, map(_test_of, steps.every_step(step)))
    return any(not (test.jaxpr.debug_info.func_filename or "").startswith(PACKAGE) for test in tests)


def _without_rare_loops(jaxpr: Any, values: Sequence[Any]) -> list[Any]:
    # Once a needed loop is skipped the values are wrong, and they must reach no effect and no foreign loop.
    safe = itertools.takewhile(lambda step: not _may_not_end(step), [] if jaxpr.effects else reversed(jaxpr.eqns))
    rare = {id(step) for step in safe if (test := _test_of(step)) and test.jaxpr.debug_info.func_name == RARE_LOOP}
    needed = [jnp.asarray(False)]

    def skip(step: Any, inputs: list[Any]) -> list[Any]:
        own, start = step.params["cond_nconsts"], inputs[-len(step.outvars) :]
        needed.append(jnp.any(core.jaxpr_as_fun(_test_of(step))(*inputs[:own], *start)[0]))
        return start

    return [*_evaluate(jaxpr, values, lambda step: id(step) in rare, skip), functools.reduce(jnp.logical_or, needed)]
