"""A model's loss as a function of working coefficients."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import block_diag

from jaxecon.index.model import Model
from jaxecon.rows.basis import Basis, centered, find_center, orthogonalize, shear, triangular_factor
from jaxecon.rows.blocks import Rows, unblock
from jaxecon.rows.design import Design
from jaxecon.runtime.compiling import compiled
from jaxecon.runtime.control import rarely
from jaxecon.runtime.derivatives import frozen, with_tangents_of
from jaxecon.runtime.precision import real

LIMIT = 800.0  # a margin this large is as good as infinite: exp(-800) is zero


@compiled("model")
def _model_loss(model: Model, margins: Array, y: Any) -> Array:
    """Being compiled on its own, the loss is traced and differentiated once for all its uses."""
    return model.loss(margins, y)


def _rotate(operands: tuple[Array, Array]) -> Array:
    return operands[0].T @ operands[1]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class IndexLoss:
    """A model in coordinates that suit the data.

    The designs are always centered. With a `basis`, the margins are also rotated to be orthonormal, dependent
    columns are left out, and margins that separation has sent to their limits stay there.
    """

    model: Model = dataclasses.field(metadata={"static": True})
    centers: tuple[Array | None, ...]
    basis: Basis | None = None

    @staticmethod
    def centered_on(model: Model, rows: Rows) -> "IndexLoss":
        plain = (X.ndim == 3 and X.shape[1] > 1 for X in rows.X)
        return IndexLoss(model, tuple(find_center(rows, j) if wanted else None for j, wanted in enumerate(plain)))

    @staticmethod
    def orthonormal_on(model: Model, rows: Rows, weights: Array, allowed: Array, may_drop: Any = True) -> "IndexLoss":
        """Choose coordinates under `(blocks, margins, rows)` weights."""
        loss = IndexLoss.centered_on(model, rows._replace(weights=weights.sum(1)))

        def columns(block: Rows, weights: Array) -> Array:
            return unblock(loss.margin_design(block) * jnp.sqrt(weights)[:, None])

        factor = triangular_factor(columns, len(allowed), rows, (weights,))
        return dataclasses.replace(loss, basis=orthogonalize(factor, loss.shear(rows), allowed, may_drop))

    def uncentered(self) -> "IndexLoss":
        return IndexLoss(self.model, (None,) * len(self.centers))

    def size(self, rows: Rows) -> int:
        """Count the coefficients."""
        return sum(self._sizes(rows)) + len(self.model.ancillary_names()) - self.model.absorbs_intercept

    def _sizes(self, rows: Rows) -> list[int]:
        return [
            X.shape[-2] * (width if X.ndim == 3 else 1) for X, width in zip(rows.X, self.model.widths(), strict=False)
        ]

    def keep(self, rows: Rows) -> Array:
        return jnp.ones(self.size(rows), bool) if self.basis is None else self.basis.keep

    def null(self, rows: Rows) -> Array:
        """Return, as columns, the raw directions that move no margin that is in play."""
        return jnp.zeros((self.size(rows),) * 2, real()) if self.basis is None else self.basis.null

    def shear(self, rows: Rows) -> Array:
        """Return the matrix from centered to raw coefficients."""
        blocks = []
        for center, size in zip(self.centers, self._sizes(rows), strict=True):
            blocks += [jnp.eye(size, dtype=real())] if center is None else [shear(center)] * (size // len(center))
        return block_diag(*blocks, jnp.eye(self.size(rows) - sum(self._sizes(rows)), dtype=real()))

    def to_raw(self, rows: Rows) -> Array:
        """Return the matrix from working to raw coefficients."""
        return self.shear(rows) if self.basis is None else self.shear(rows) @ self.basis.rotation

    def from_raw(self, raw: Array, rows: Rows) -> Array:
        theta = 2 * raw - self.shear(rows) @ raw
        return theta if self.basis is None else self.basis.root @ theta

    def _indices(self, block: Rows) -> Design:
        designs = (X if c is None else centered(X, c) for X, c in zip(block.X, self.centers, strict=True))
        ancillary = self.model.ancillary_designs(block.y, jnp.ones_like(block.weights))
        return Design((*designs, *ancillary), self.model.widths())

    def _margins_of(self, designs: Array, block: Rows) -> Array:
        return jax.vmap(lambda indices: self.model.margins(indices, block.y), 1, 1)(designs)

    def margin_design(self, block: Rows) -> Array:
        """Return the derivatives of the margins in the centered coefficients, `(margins, p, rows)`."""
        return self._margins_of(self._indices(block).dense(), block)

    def view(self, block: Rows) -> Design:
        """Return the map from working coefficients to what `margins` takes."""
        if self.basis is None:
            return self._indices(block)
        designs = self.margin_design(block)
        designs = designs[0] if len(designs) == 1 else designs
        # Most lanes of a batch have the identity, and copying their design is cheaper than multiplying it.
        operands = (self.basis.rotation, designs)
        fixed = frozen(operands)
        rotated = with_tangents_of(rarely(self.basis.rotates, _rotate, fixed, fixed[1]), _rotate, operands)
        return Design((rotated,), (1 if rotated.ndim == 2 else len(rotated),))

    def margins(self, indices: Array, block: Rows) -> Array:
        """Return the margins, offset and limits included."""
        margins = self.model.margins(indices, block.y) if self.basis is None else indices
        if block.offset is not None:
            margins += self.model.margins(self.model.offset_loading()[:, None] * block.offset, block.y)
        return margins if block.limits is None else jnp.where(block.limits == 0, margins, LIMIT * block.limits)

    def in_play(self, block: Rows) -> Array:
        """Mark the margins that still affect their row's loss, `(margins, rows)` or `(rows,)`."""
        if block.limits is None:
            return block.weights > 0
        return (block.weights > 0) & (block.limits == 0) & jnp.logical_not(self.model.moot(block.limits, block.y))

    def of_margins(self, block: Rows) -> Callable[[Array], Array]:
        return lambda margins: _model_loss(self.model, margins, block.y)

    def row_loss(self, block: Rows) -> Callable[[Array], Array]:
        return lambda indices: self.of_margins(block)(self.margins(indices, block))
