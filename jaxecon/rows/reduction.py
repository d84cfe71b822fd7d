"""The passes over blocks of rows.

A pass calls a function of `(block, *beside, *args)`, where `beside` holds more arrays that are in blocks as the rows
are. A block's temporaries stay in cache, and a pass needs no memory beyond its result.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxecon.rows.blocks import Blocked, first_block
from jaxecon.runtime import platform
from jaxecon.runtime.compiling import compiled
from jaxecon.runtime.control import is_traced, pvary
from jaxecon.runtime.dispatch import inside_a_trace
from jaxecon.runtime.threads import ONE_CORE_EACH, Threads

T = TypeVar("T")
_BLOCKS_PER_THREAD = 24  # fewer take less time than handing them over


def _threads_for(rows: Blocked, *others: Any) -> int:
    """Count the threads to share a sum among. XLA alone would walk the blocks on one core."""
    threads = min(platform.cores(), len(rows.weights) // _BLOCKS_PER_THREAD)
    concrete = threads > 1 and not is_traced(rows, others) and not inside_a_trace()
    return threads if concrete and platform.current(rows).has_cache else 1


def stepwise(*static: str) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """Compile a function of `rows` that spends its time summing them, but run it in Python if threads share the sums.

    Its loops then run in Python too, so all else that it does should be in compiled functions.
    """

    def decorate(function: Callable[..., T]) -> Callable[..., T]:
        whole, place = compiled(*static)(function), list(inspect.signature(function).parameters).index("rows")

        @functools.wraps(function)
        def run(*args: Any) -> T:
            return function(*args) if _threads_for(args[place], args) > 1 else whole(*args)

        return run

    return decorate


def sum_rows(term: Callable[..., T], rows: Blocked, *args: Any, beside: tuple[Any, ...] = ()) -> T:
    """Add up a term, which may be any pytree, over the blocks that have any weight. Booleans add as `or`.

    On concrete rows the term is compiled by its identity, so it must get all its arrays as arguments.
    """
    if len(rows.weights) == 1:
        return term(*first_block((rows, *beside)), *args)
    blocked, threads = (rows, *beside), _threads_for(rows, beside, args)
    if threads == 1:
        return _sum_chosen(term, blocked, args, _occupied(rows))
    occupied = np.asarray(_occupied(rows))
    owner = (np.cumsum(occupied) - 1) * threads // max(occupied.sum(), 1)
    # Python's numbers are weakly typed, and a loop that began with them would compile a second time.
    args = jax.tree.map(lambda leaf: leaf if isinstance(leaf, jax.Array) else np.asarray(leaf), args)
    _sum_on_one_core(term, blocked, args, np.zeros_like(occupied))  # or every thread would compile it
    with Threads(threads) as pool:
        parts = pool.map(lambda j: _sum_on_one_core(term, blocked, args, occupied & (owner == j)), range(threads))
    with np.errstate(all="ignore"):
        return jax.tree.map(lambda *terms: functools.reduce(np.add, terms), *parts)


@compiled()
def _occupied(rows: Blocked) -> Array:
    return (rows.weights != 0).any(-1)


def _sum_chosen(term: Callable[..., T], blocked: tuple[Any, ...], args: tuple[Any, ...], chosen: Array) -> T:
    of_block = jax.jit(lambda *block: term(*block, *args))  # so that it is traced once for its shape and its use
    zeros = jax.tree.map(
        lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), jax.eval_shape(of_block, *first_block(blocked))
    )
    return _fold_chosen(lambda total, *block: jax.tree.map(jnp.add, total, of_block(*block)), zeros, blocked, chosen)


_sum_on_one_core = compiled("term", options=ONE_CORE_EACH)(_sum_chosen)


def _fold_chosen(update: Callable[..., T], total: T, blocked: tuple[Any, ...], chosen: Array) -> T:
    def step(total: T, index: Array) -> tuple[T, None]:
        def visit(total: T) -> T:
            return update(total, *jax.tree.map(lambda leaf: leaf[index], blocked))

        return lax.cond(chosen[index], visit, lambda total: total, total), None

    return lax.scan(step, pvary(total, blocked), jnp.arange(len(chosen)))[0]


def fold_rows(update: Callable[..., T], total: T, rows: Blocked, beside: tuple[Any, ...] = ()) -> T:
    """Run `total = update(total, block, *beside)` over the blocks that have any weight."""
    if len(rows.weights) == 1:
        return update(total, *first_block((rows, *beside)))
    return _fold_chosen(update, total, (rows, *beside), _occupied(rows))


def map_rows(function: Callable[..., T], rows: Blocked, beside: tuple[Any, ...] = ()) -> T:
    """Apply a function to every block and stack the results."""
    if len(rows.weights) == 1:
        return jax.tree.map(lambda leaf: leaf[None], function(*first_block((rows, *beside))))
    return lax.map(lambda block: function(*block), (rows, *beside))


def concatenate_rows(function: Callable[[Any], Array], rows: Blocked, length: int) -> Array:
    """Return the first `length` rows of a function's `(..., rows)` results, with no second copy of them."""
    if len(rows.weights) == 1:
        return function(first_block(rows))[..., :length]
    size, shape = rows.weights.shape[-1], jax.eval_shape(function, first_block(rows))
    blocks = -(-length // size)

    def write(index: Array, out: Array) -> Array:
        values = function(jax.tree.map(lambda leaf: leaf[index], rows))
        return lax.dynamic_update_slice_in_dim(out, values, index * size, -1)

    empty = pvary(jnp.zeros((*shape.shape[:-1], blocks * size), shape.dtype), rows)
    return lax.fori_loop(0, blocks, write, empty)[..., :length]
