"""Run a kernel on large concrete data with its sums over rows shared among threads.

XLA walks the blocks of rows on one core. So the kernel's program is cut at each `sum_rows`: what lies between is
compiled as usual, the loops around the sums run in Python, and each thread sums some of the blocks.
"""

import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

from jaxecon.rows.blocks import name_of_sum
from jaxecon.runtime import steps
from jaxecon.runtime.compiling import compiled, program_cache
from jaxecon.runtime.control import is_traced
from jaxecon.runtime.threads import ONE_CORE_EACH, Threads, cores, inside_a_trace

T = TypeVar("T")
_Runner = Callable[[Threads, list[Any]], list[Any]]
_BLOCKS_PER_THREAD = 24  # fewer take less time than handing them over


def row_compiled(*static: str) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """Compile as `kernel` does a function that is given `Rows`, all by position, and spends its time summing them."""

    def decorate(function: Callable[..., T]) -> Callable[..., T]:
        whole = compiled(*static)(function)
        is_static = [name in static for name in inspect.signature(function).parameters]

        @program_cache
        def cut_up(fixed: tuple[Any, ...], structure: Any, shapes: tuple[Any, ...]) -> tuple[_Runner, Any]:
            def call(*traced: Any) -> T:
                return whole(*(a if s else b for a, b, s in zip(fixed, traced, is_static, strict=True)))

            examples = structure.unflatten([jax.ShapeDtypeStruct(*shape) for shape in shapes])
            program, results = jax.make_jaxpr(call, return_shape=True)(*examples)
            return _runner(program.jaxpr, program.consts), jax.tree.structure(results)

        @functools.wraps(function)
        def run(*args: Any) -> T:
            blocks = next(len(arg.weights) for arg in args if isinstance(arg, tuple) and hasattr(arg, "weights"))
            threads = min(cores(), blocks // _BLOCKS_PER_THREAD)
            if threads < 2 or is_traced(args) or inside_a_trace():
                return whole(*args)
            fixed = tuple(arg if s else None for arg, s in zip(args, is_static, strict=True))
            leaves, structure = jax.tree.flatten([None if s else arg for arg, s in zip(args, is_static, strict=True)])
            runner, results = cut_up(fixed, structure, tuple((t.shape, t.dtype) for t in map(jax.typeof, leaves)))
            with Threads(threads) as pool:
                found = runner(pool, leaves)
            return results.unflatten(leaf if isinstance(leaf, jax.Array) else jax.device_put(leaf) for leaf in found)

        return run

    return decorate


def _is_sum(step: Any) -> bool:
    named = step.primitive.name == "jit" and step.params["name"] == name_of_sum(out.aval for out in step.outvars)
    return named and step.invars[-1].aval.dtype == bool  # the blocks to visit; a derivative ends in a tangent


def _is_cut(step: Any) -> bool:
    opens = step.primitive.name == "while" or steps.called_by(step) is not None
    return opens and any(map(_is_sum, steps.every_step(step)))


def _runner(jaxpr: Any, constants: list[Any]) -> _Runner:
    jaxpr = steps.pruned(jaxpr)
    pieces: list[tuple[Any, _Runner]] = []
    for cut, group in itertools.groupby(jaxpr.eqns, _is_cut):
        if cut:
            pieces += [(step, _opened(step)) for step in group]
        else:
            part = steps.excerpt(jaxpr, list(group))
            pieces.append((part, _whole(part)))

    def run(pool: Threads, values: list[Any]) -> list[Any]:
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *values], strict=True))
        for piece, runner in pieces:
            known.update(zip(piece.outvars, runner(pool, steps.read(known, piece.invars)), strict=True))
        return steps.read(known, jaxpr.outvars)

    return run


def _compiled(jaxpr: Any, constants: list[Any], **options: Any) -> Callable[[list[Any]], list[Any]]:
    function = jax.jit(lambda values: jax.core.eval_jaxpr(jaxpr, constants, *values), **options)
    dtypes = [variable.aval.dtype for variable in jaxpr.invars]
    # Python's numbers are weakly typed, and a loop that began with them would compile a second time.
    return lambda values: function(
        [v if isinstance(v, jax.Array) else np.asarray(v, dtype) for v, dtype in zip(values, dtypes, strict=True)]
    )


def _whole(jaxpr: Any) -> _Runner:
    compiled = _compiled(jaxpr, [])
    return lambda pool, values: compiled(values)


def _opened(step: Any) -> _Runner:
    if step.primitive.name == "while":
        return _loop(step.params)
    called = steps.called_by(step)
    return (_shared_sum if _is_sum(step) else _runner)(called.jaxpr, called.consts)


def _loop(params: dict[str, Any]) -> _Runner:
    test, body = (_runner(params[name].jaxpr, params[name].consts) for name in ("cond_jaxpr", "body_jaxpr"))
    first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

    def run(pool: Threads, values: list[Any]) -> list[Any]:
        state = values[second:]
        while test(pool, [*values[:first], *state])[0]:
            state = body(pool, [*values[first:second], *state])
        return state

    return run


def _shared_sum(jaxpr: Any, constants: list[Any]) -> _Runner:
    compiled, ready = _compiled(jaxpr, constants, compiler_options=ONE_CORE_EACH), False

    def run(pool: Threads, values: list[Any]) -> list[Any]:
        nonlocal ready
        *shared, occupied = values
        occupied = np.asarray(occupied)
        if not ready:  # or every thread would compile it
            compiled([*shared, np.zeros_like(occupied)])
            ready = True
        owner = (np.cumsum(occupied) - 1) * pool.count // max(occupied.sum(), 1)
        parts = pool.map(lambda j: compiled([*shared, occupied & (owner == j)]), range(pool.count))
        with np.errstate(all="ignore"):
            return [functools.reduce(np.add, terms) for terms in zip(*parts, strict=True)]

    return run
