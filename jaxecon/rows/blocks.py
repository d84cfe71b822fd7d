"""Data in blocks of rows, and the passes over it.

Every array has blocks on its first axis and rows on its last, so a design is `(blocks, k, rows)`.
A block's temporaries stay in cache, and a pass needs no memory beyond its result.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxecon.numerics.elementwise import weigh
from jaxecon.runtime.control import namespace, pvary

T = TypeVar("T")


class Rows(NamedTuple):
    """A sample. Rows of zero weight, which include the padding, take no part in any estimate."""

    X: tuple[Any, ...]
    y: Any
    weights: Any  # the product of both kinds of weight
    counts: Any  # the number of observations that a row stands for
    offset: Any = None
    limits: Any = None  # the sign of each margin that separation has sent to infinity, else zero
    extra: Any = None  # whatever else one pass needs for each row

    def less_offset(self) -> "Rows":
        """Move the offset of a linear regression into its outcome."""
        return self if self.offset is None else self._replace(y=self.y - self.offset, offset=None)


def _first(tree: T) -> T:
    return jax.tree.map(lambda leaf: leaf[0], tree)


def _occupied(rows: Rows) -> Array:
    return (rows.weights != 0).any(-1)


def _fold_blocks(update: Callable[[T, Rows], T], total: T, rows: Rows, chosen: Array) -> T:
    def step(total: T, index: Array) -> tuple[T, None]:
        def visit(total: T) -> T:
            return update(total, jax.tree.map(lambda leaf: leaf[index], rows))

        return lax.cond(chosen[index], visit, lambda total: total, total), None

    return lax.scan(step, pvary(total, rows), jnp.arange(len(rows.weights)))[0]


def fold_rows(update: Callable[[T, Rows], T], total: T, rows: Rows) -> T:
    """Run `total = update(total, block)` over the blocks that have any weight."""
    if len(rows.weights) == 1:
        return update(total, _first(rows))
    return _fold_blocks(update, total, rows, _occupied(rows))


def sum_rows(term: Callable[[Rows], T], rows: Rows) -> T:
    """Add up `term(block)`, which may be any pytree. Booleans add as `or`."""
    if len(rows.weights) == 1:
        return term(_first(rows))
    term = jax.jit(term)  # so that it is traced once for its shape and its use
    shapes = jax.eval_shape(term, _first(rows))

    def add_up(chosen: Array) -> T:
        zeros = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)
        return _fold_blocks(lambda total, block: jax.tree.map(jnp.add, total, term(block)), zeros, rows, chosen)

    add_up.__name__ = name_of_sum(jax.tree.leaves(shapes))
    return jax.jit(add_up)(_occupied(rows))


def name_of_sum(results: Iterable[Any]) -> str:
    """Name a sum for `passes` to find. A transformation keeps the name but changes the results, so it is left alone."""
    return "_".join(["sum_over_blocks", *(str(result.size) for result in results)])


def repeated_sum(
    prepare: Callable[[Rows], Any], rows: Rows, for_reuse: Callable[[Any], Any] = lambda prepared: prepared
) -> Callable[[Callable[[Any, Rows], T]], T]:
    """Return a summer of `term(prepare(block), block)` for a loop. A lone block is prepared only once."""
    if len(rows.weights) > 1:
        return lambda term: sum_rows(lambda block: term(prepare(block), block), rows)
    prepared = for_reuse(prepare(_first(rows)))
    return lambda term: term(prepared, _first(rows))


def map_rows(function: Callable[[Rows], T], rows: Rows) -> T:
    """Apply `function` to every block and stack the results."""
    if len(rows.weights) == 1:
        return jax.tree.map(lambda leaf: leaf[None], function(_first(rows)))
    return lax.map(function, rows)


def concatenate_rows(function: Callable[[Rows], Array], rows: Rows, length: int) -> Array:
    """Return the first `length` rows of `function`'s `(..., rows)` results, with no second copy of them."""
    if len(rows.weights) == 1:
        return function(_first(rows))[..., :length]
    size, shape = rows.weights.shape[-1], jax.eval_shape(function, _first(rows))
    blocks = -(-length // size)

    def write(index: Array, out: Array) -> Array:
        values = function(jax.tree.map(lambda leaf: leaf[index], rows))
        return lax.dynamic_update_slice_in_dim(out, values, index * size, -1)

    empty = pvary(jnp.zeros((*shape.shape[:-1], blocks * size), shape.dtype), rows)
    return lax.fori_loop(0, blocks, write, empty)[..., :length]


def unblock(blocked: Any, n: int | None = None) -> Any:
    """Turn `(blocks, ..., rows)` into `(..., n)`."""
    xp, blocked = namespace(blocked)
    if len(blocked) == 1:
        return blocked[0][..., :n]
    return xp.moveaxis(blocked, 0, -2).reshape(*blocked.shape[1:-1], len(blocked) * blocked.shape[-1])[..., :n]


def take(blocked: Any, positions: Array) -> Any:
    """Gather rows by position into one block, which has no block axis."""

    def gather(leaf: Array) -> Array:
        block, row = jnp.divmod(positions, leaf.shape[-1])
        return jnp.moveaxis(jnp.moveaxis(leaf, -1, 1)[block, row], 0, -1)

    return jax.tree.map(gather, blocked)


def mean(rows: Rows, values: Array) -> Array:
    """Return the weighted mean of `(blocks, ..., rows)` values."""
    weights = rows.weights.reshape(len(values), *[1] * (values.ndim - 2), -1)
    return weigh(weights, values).sum((0, -1)) / rows.weights.sum()
