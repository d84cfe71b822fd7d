"""Data in blocks of rows.

Every array has blocks on its first axis and rows on its last, so a design is `(blocks, k, rows)`.
"""

from typing import Any, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxecon.numerics.elementwise import weigh
from jaxecon.runtime.control import namespace

T = TypeVar("T")


class Blocked(Protocol):
    """A pytree of arrays in blocks, among them the rows' weights."""

    @property
    def weights(self) -> Array: ...


class Rows(NamedTuple):
    """A sample. Rows of zero weight, which include the padding, take no part in any estimate."""

    X: tuple[Array, ...]
    y: Any  # a pytree, in the model's own coding
    weights: Array  # the product of both kinds of weight
    counts: Any  # the number of observations that a row stands for
    offset: Array | None = None
    limits: Any = None  # the sign of each margin that separation has sent to infinity, else zero

    def less_offset(self) -> "Rows":
        """Move the offset of a linear regression into its outcome."""
        return self if self.offset is None else self._replace(y=self.y - self.offset, offset=None)


def first_block(blocked: T) -> T:
    return jax.tree.map(lambda leaf: leaf[0], blocked)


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
