"""Rows that share a label, such as the members of a cluster."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxecon.rows.blocks import Rows
from jaxecon.rows.layout import bucket
from jaxecon.rows.reduction import fold_rows
from jaxecon.runtime.control import is_traced


def compact(labels: Any) -> tuple[Any, int]:
    """Number the distinct labels from zero. Also return a bound on their count that is known when compiling."""
    if is_traced(labels):
        return jnp.unique(labels, return_inverse=True, size=len(labels))[1], len(labels)
    import pandas as pd

    codes, distinct = pd.factorize(getattr(labels, "codes", labels))
    return codes, bucket(len(distinct))


def members_of(codes: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Return `(largest group, groups)` positions, a column for each code from zero, short ones ending in -1."""
    sizes, order = np.bincount(codes), np.argsort(codes, kind="stable")
    members = np.full((sizes.max(), len(sizes)), -1, np.int32)
    members[np.arange(len(codes)) - (np.cumsum(sizes) - sizes)[codes[order]], codes[order]] = positions[order]
    return members


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Groups:
    """Each row's group, as a code below `size`, in blocks as the rows are."""

    codes: Array
    size: int = dataclasses.field(metadata={"static": True})

    def totals(self, values: Callable[[Rows], Array], length: int, rows: Rows) -> tuple[Array, Array]:
        """Sum `(length, rows)` values within groups. Also sum their squares over all rows, to judge rounding by."""

        def add(total: tuple[Array, Array], block: Rows, codes: Array) -> tuple[Array, Array]:
            own = values(block)
            return total[0].at[codes].add(own.T), total[1] + jnp.square(own).sum(1)

        zeros = jnp.zeros((self.size, length), rows.weights.dtype)
        return fold_rows(add, (zeros, zeros[0]), rows, (self.codes,))

    def count(self, rows: Rows) -> Array:
        """Count the groups that have any observations."""
        return (jnp.zeros(self.size, rows.counts.dtype).at[self.codes].add(rows.counts) > 0).sum()
