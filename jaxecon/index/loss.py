"""A model's loss as a function of working coefficients."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import block_diag

from jaxecon.index.model import Model
from jaxecon.numerics.elementwise import weigh
from jaxecon.numerics.linalg import gram
from jaxecon.rows.basis import Basis, centered, find_center, orthogonalize, shear, triangular_factor
from jaxecon.rows.blocks import Rows, map_rows, repeated_sum, unblock
from jaxecon.rows.design import Design, row_derivatives, row_slopes
from jaxecon.runtime.compiling import compiled
from jaxecon.runtime.control import rarely
from jaxecon.runtime.derivatives import frozen, with_tangents_of
from jaxecon.runtime.precision import real
from jaxecon.solvers.smooth.minimize import Objective
from jaxecon.solvers.smooth.newton import Local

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
        def center(j: int) -> Array | None:
            plain = rows.X[j].ndim == 3 and rows.X[j].shape[1] > 1
            return find_center(lambda block: block.X[j], rows) if plain else None

        return IndexLoss(model, tuple(map(center, range(len(rows.X)))))

    @staticmethod
    def orthonormal_on(model: Model, rows: Rows, allowed: Array, may_drop: Any = True) -> "IndexLoss":
        """Choose coordinates under the weights that `rows.extra` gives to each margin."""
        loss = IndexLoss.centered_on(model, rows._replace(weights=rows.extra.sum(1)))

        def columns(block: Rows) -> Array:
            return unblock(loss.margin_design(block) * jnp.sqrt(block.extra)[:, None])

        factor = triangular_factor(columns, len(allowed), rows)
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

    def objective(self, rows: Rows) -> Objective:
        """Return the weighted sum of losses, with its derivatives by the chain rule through the indices."""
        total, unit = repeated_sum(self.view, rows, Design.for_reuse), self.model.unit(rows)

        def value(theta: Array) -> Array:
            return total(lambda view, block: weigh(block.weights, self.row_loss(block)(view.at(theta))).sum())

        def first_order(theta: Array) -> tuple[Array, Array]:
            def term(view: Design, block: Rows) -> tuple[Array, Array]:
                slopes, values = row_slopes(self.row_loss(block), view.at(theta))
                return weigh(block.weights, values).sum(), view.gradient(weigh(block.weights, slopes))

            return total(term)

        def local(theta: Array, observed: bool) -> Local:
            def term(view: Design, block: Rows) -> tuple[Array, Array, Array]:
                # Design that share coefficients may be many, so their Hessian is taken along the design instead.
                design = view.stacked()
                along = None if design is None else design.swapaxes(0, 1)
                values, slopes, curvatures = row_derivatives(self.row_loss(block), view.at(theta), along)
                if not observed:
                    curvatures = slopes * (slopes if along is None else view.scores(slopes))[:, None]
                values, slopes, curvatures = (weigh(block.weights, part) for part in (values, slopes, curvatures))
                hessian = view.hessian(curvatures) if along is None else next(view.parts()).collect(curvatures)
                return values.sum(), view.gradient(slopes), hessian

            return Local(*total(term), unit)

        return Objective(value, first_order, lambda theta: local(theta, True), lambda theta: local(theta, False))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class IndexScorer:
    """An index loss at its minimum."""

    loss: IndexLoss
    theta: Array

    def _slopes(self, block: Rows) -> tuple[Design, Array]:
        view = self.loss.view(block)
        return view, weigh(block.weights, row_slopes(self.loss.row_loss(block), view.at(self.theta))[0])

    def scores(self, block: Rows) -> Array:
        view, slopes = self._slopes(block)
        return view.scores(slopes)

    def outer_product(self, block: Rows, multiplier: Array) -> Array:
        view, slopes = self._slopes(block)
        if view.stacked() is not None:
            return gram(view.scores(slopes), multiplier)
        return view.hessian(slopes * slopes[:, None] * multiplier)

    def residual_rows(self, rows: Rows) -> Rows:
        """Return, for least squares, rows that hold the working regressors and the residuals."""

        def parts(block: Rows) -> tuple[Array, Array]:
            design = self.loss.view(block).designs[0]
            return design, block.less_offset().y - self.theta @ design

        design, residuals = map_rows(parts, rows)
        return Rows((design,), residuals, rows.weights, rows.counts)

    def information(self, block: Rows) -> tuple[Array, Array]:
        """Use the expected curvature where the model knows it, as R's working weights do, else the observed."""
        loss, view = self.loss, self.loss.view(block)
        margins = loss.margins(view.at(self.theta), block)
        design = loss.margin_design(block) if loss.basis is None else view.dense()
        curvatures = loss.model.expected_curvature(margins, block.y)
        if curvatures is not None:
            return design, weigh(block.weights, (curvatures[:, :, None] * design).sum(1))
        bent = row_derivatives(loss.of_margins(block), margins, design.swapaxes(0, 1))[2]
        return design, weigh(block.weights, bent.swapaxes(0, 1))
