"""An index model's summed loss and its scores, with derivatives by the chain rule through the design."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxecon.index.chain_rule import row_derivatives, row_gradients
from jaxecon.index.loss import IndexLoss
from jaxecon.index.model import Model
from jaxecon.numerics.elementwise import safe_divide, weigh
from jaxecon.numerics.linalg import gram
from jaxecon.rows.blocks import Rows, first_block
from jaxecon.rows.design import Design
from jaxecon.rows.reduction import map_rows, sum_rows
from jaxecon.runtime.compiling import compiled
from jaxecon.solvers.smooth.newton import Local


@compiled("model")
def curvature_scale(model: Model, rows: Rows) -> Array:
    return model.curvature_scale(rows)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class IndexObjective:
    """The weighted sum of the rows' losses, as a function of the working coefficients."""

    loss: IndexLoss
    rows: Rows
    scale: Array
    design: Design | None  # that of a lone block, made here so that no iteration repeats the work

    @staticmethod
    def of(loss: IndexLoss, rows: Rows) -> "IndexObjective":
        design = loss.view(first_block(rows)).for_reuse() if len(rows.weights) == 1 else None
        return IndexObjective(loss, rows, curvature_scale(loss.model, rows), design)

    def _sum(self, term: Any, theta: Array) -> Any:
        return sum_rows(term, self.rows, self.loss, self.design, theta)

    def value(self, theta: Array) -> Array:
        return self._sum(_value, theta)

    def first_order(self, theta: Array) -> tuple[Array, Array]:
        return self._sum(_first_order, theta)

    def newton(self, theta: Array) -> Local:
        return Local._make([*self._sum(_with_hessian, theta), self.scale])

    def outer_product(self, theta: Array) -> Local:
        return Local._make([*self._sum(_with_outer_product, theta), self.scale])


def _value(block: Rows, loss: IndexLoss, design: Design | None, theta: Array) -> Array:
    return weigh(block.weights, loss.row_loss(block)((design or loss.view(block)).at(theta))).sum()


def _first_order(block: Rows, loss: IndexLoss, design: Design | None, theta: Array) -> tuple[Array, Array]:
    design = design or loss.view(block)
    gradients, values = row_gradients(loss.row_loss(block), design.at(theta))
    return weigh(block.weights, values).sum(), design.gradient(weigh(block.weights, gradients))


def _with_hessian(
    block: Rows, loss: IndexLoss, design: Design | None, theta: Array, observed: bool = True
) -> tuple[Array, Array, Array]:
    design = design or loss.view(block)
    # Indices that share coefficients may be many, so their Hessian is taken along the design instead.
    shared = design.stacked()
    along = None if shared is None else shared.swapaxes(0, 1)
    values, gradients, curvatures = row_derivatives(loss.row_loss(block), design.at(theta), along)
    if not observed:
        curvatures = gradients * (gradients if along is None else design.scores(gradients))[:, None]
    values, gradients, curvatures = (weigh(block.weights, part) for part in (values, gradients, curvatures))
    hessian = design.hessian(curvatures) if along is None else next(design.parts()).collect(curvatures)
    return values.sum(), design.gradient(gradients), hessian


def _with_outer_product(
    block: Rows, loss: IndexLoss, design: Design | None, theta: Array
) -> tuple[Array, Array, Array]:
    return _with_hessian(block, loss, design, theta, observed=False)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class IndexScorer:
    """An index loss at its minimum."""

    loss: IndexLoss
    theta: Array

    def _gradients(self, block: Rows) -> tuple[Design, Array]:
        design = self.loss.view(block)
        return design, weigh(block.weights, row_gradients(self.loss.row_loss(block), design.at(self.theta))[0])

    def scores(self, block: Rows) -> Array:
        design, gradients = self._gradients(block)
        return design.scores(gradients)

    def outer_product(self, block: Rows, multiplier: Array) -> Array:
        design, gradients = self._gradients(block)
        if design.stacked() is not None:
            return gram(design.scores(gradients), multiplier)
        return design.hessian(gradients * gradients[:, None] * multiplier)

    def residual_rows(self, rows: Rows) -> Rows:
        """Return, for least squares, rows that hold the working regressors and the residuals."""

        def parts(block: Rows) -> tuple[Array, Array]:
            design = self.loss.view(block).designs[0]
            return design, block.less_offset().y - self.theta @ design

        design, residuals = map_rows(parts, rows)
        return Rows((design,), residuals, rows.weights, rows.counts)

    def _curvatures(self, block: Rows) -> tuple[Array, Array, Array | None]:
        """Return the margins, their design, and the expected curvature in them if the model knows it."""
        loss, view = self.loss, self.loss.view(block)
        margins = loss.margins(view.at(self.theta), block)
        design = loss.margin_design(block) if loss.basis is None else view.dense()
        return margins, design, loss.model.expected_curvature(margins, block.y)

    def information(self, block: Rows) -> tuple[Array, Array]:
        """Use the expected curvature where the model knows it, as R's working weights do, else the observed."""
        margins, design, curvatures = self._curvatures(block)
        if curvatures is not None:
            return design, weigh(block.weights, (curvatures[:, :, None] * design).sum(1))
        bent = row_derivatives(self.loss.of_margins(block), margins, design.swapaxes(0, 1))[2]
        return design, weigh(block.weights, bent.swapaxes(0, 1))

    def as_regression(self, block: Rows) -> tuple[Array, Array] | None:
        _, design, curvatures = self._curvatures(block)
        if curvatures is None or len(design) > 1:
            return None
        weights = weigh(block.weights, curvatures[0, 0])
        root = jnp.sqrt(jnp.where(weights > 0, weights, 1)) * (weights > 0)
        return design[0] * root, safe_divide(self._gradients(block)[1][0], root)
