"""Visit groups one by one, each with all its rows, in bundles of groups that are about as large as one another."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxecon.numerics.selection import compress
from jaxecon.rows.blocks import Rows, take
from jaxecon.rows.layout import bucket
from jaxecon.runtime import platform
from jaxecon.runtime.control import is_traced, pvary, unvmap_any

T = TypeVar("T")
_MOST_GROUPS = 64  # at once
_FREE_ROWS = 2**14  # of padding, which one fit passes over sooner than it compiles another bundle


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Bundle:
    """Groups of at most `width` rows, as runs of the sorted rows. A slot that is not in use has size zero."""

    starts: Array | np.ndarray
    sizes: Array | np.ndarray
    width: int = dataclasses.field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Bundles:
    """All the groups."""

    order: Array | np.ndarray  # the rows' positions, sorted by group
    bundles: tuple[Bundle, ...]

    @staticmethod
    def of(codes: Any, padded: bool) -> "Bundles":
        """Bundle the groups of codes from zero. If they are `padded`, similar data gives the same shapes."""
        if is_traced(codes):
            return _of_any_sizes(codes)
        sizes = np.bincount(codes)
        starts, left, bundles = np.cumsum(sizes) - sizes, np.argsort(-sizes, kind="stable"), []
        while len(left):
            padding = np.cumsum(sizes[left[0]] - sizes[left])
            own, left = np.split(left, [(padding <= np.cumsum(sizes[left]) // 2 + _FREE_ROWS * padded).sum()])
            slots, width = (bucket(len(own), 2), bucket(int(sizes[own[0]]), 4)) if padded else (len(own), sizes[own[0]])
            spare = (0, slots - len(own))
            bundles.append(Bundle(np.pad(starts[own], spare), np.pad(sizes[own], spare), int(width)))
        order = np.argsort(codes.astype(np.min_scalar_type(len(sizes))), kind="stable").astype(np.int32)
        return Bundles(np.pad(order, (0, (bucket(len(order), 2) - len(order)) * padded)), tuple(bundles))

    def most(self) -> int:
        """Bound the number of groups."""
        return sum(len(bundle.sizes) for bundle in self.bundles)

    def steps(self, entries: Callable[[int], int]) -> list[int]:
        """Count the steps in which `fold` visits each bundle."""
        own = platform.current()
        most = _MOST_GROUPS if own.has_cache else 16 * _MOST_GROUPS
        return [-(-len(b.sizes) // max(min(own.chunk(2**21) // entries(b.width), most), 1)) for b in self.bundles]

    def fold(self, update: Callable[[T, Rows, int], T], total: T, rows: Rows, entries: Callable[[int], int]) -> T:
        """Run `total = update(total, block, width)` on a few groups at a time, each taking `entries(width)` of memory.

        The block holds one group after another, each padded to `width` by rows of no weight.
        """
        total = pvary(total, (self, rows))
        for bundle, steps in zip(self.bundles, self.steps(entries), strict=True):
            total = self._fold_bundle(update, total, rows, bundle, steps)
        return total

    def _fold_bundle(self, update: Callable[[T, Rows, int], T], total: T, rows: Rows, bundle: Bundle, steps: int) -> T:
        each, within = -(-len(bundle.sizes) // steps), jnp.arange(bundle.width, dtype=jnp.int32)

        def visit(total: T, starts: Any, sizes: Any) -> T:
            inside = within < sizes[:, None]
            block = take(rows, jnp.asarray(self.order)[starts[:, None] + within * inside].ravel())
            return update(total, block._replace(weights=block.weights * inside.ravel()), bundle.width)

        def step(total: T, runs: tuple[Array, Array]) -> tuple[T, None]:
            return lax.cond(unvmap_any(runs[1].any()), visit, lambda total, *_: total, total, *runs), None

        if steps == len(self.bundles) == 1:
            return visit(total, bundle.starts, bundle.sizes)
        runs = [jnp.pad(part, (0, steps * each - len(part))) for part in (bundle.starts, bundle.sizes)]
        return lax.scan(step, total, (runs[0].reshape(steps, each), runs[1].reshape(steps, each)))[0]


def _of_any_sizes(codes: Array) -> Bundles:
    """Make room for groups of every size, for codes that are traced."""
    n = len(codes)
    sizes = jnp.zeros(n, jnp.int32).at[codes].add(1)
    starts, bundles, smaller = jnp.cumsum(sizes) - sizes, [], 0
    while smaller < n:
        width = min(max(8 * smaller, 4), n)
        own, filled = compress((sizes > smaller) & (sizes <= width), n // (smaller + 1))
        bundles.append(Bundle(starts[own], sizes[own] * filled, width))
        smaller = width
    return Bundles(jnp.argsort(codes).astype(jnp.int32), tuple(bundles))
