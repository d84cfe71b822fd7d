"""An index model's predictions on packed rows, and which of them its fit does not determine."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxecon.index.loss import LIMIT
from jaxecon.index.model import Model
from jaxecon.results.info import Solutions
from jaxecon.rows.design import Design
from jaxecon.rows.reduction import map_rows
from jaxecon.runtime.compiling import compiled
from jaxecon.runtime.control import rarely, while_loop
from jaxecon.runtime.derivatives import frozen
from jaxecon.runtime.precision import tolerance


class Points(NamedTuple):
    """Rows to predict at, in blocks."""

    X: tuple[Any, ...]
    weights: Any
    offset: Any
    setting: dict[str, Any]  # what else the model's prediction reads, such as its limits
    limits: Any = None  # in the fitted sample, the sign of each index that separation has sent to infinity
    groups: Any = None  # to average within
    effect: Any = None


def regression_indices(model: Model, designs: tuple[Array, ...]) -> Design:
    """Return the map from reported coefficients to the indices that have regressors."""
    designs = (designs[0][1:], *designs[1:]) if model.absorbs_intercept else designs
    return Design(designs, model.widths()[: len(designs)])


def offset_indices(model: Model, offset: Array, count: int) -> Array:
    return model.offset_loading()[:count, None] * offset


def indices_at(model: Model, coef: Array, block: Points) -> Array:
    """Return a block's indices. Those of separated rows are at their limits."""
    indices = regression_indices(model, block.X).at(coef)
    if block.offset is not None:
        indices += offset_indices(model, block.offset, len(indices))
    if block.limits is None:
        return indices
    limits = block.limits[: len(indices)]
    return jnp.where(limits == 0, indices, LIMIT * limits)


def response(model: Model, kind: str, coef: Array, indices: Array, setting: Any) -> Array:
    """Return a prediction as `(outcomes, rows)`."""
    return indices if kind == "index" else jnp.atleast_2d(model.predict(kind, indices, coef, setting))


def unidentified(
    model: Model, solutions: Solutions | None, designs: tuple[Array, ...], origins: Any = None, exact: bool = False
) -> Array:
    """Mark, as `(m, rows)`, where the indices of `designs` less `origins` differ among the equivalent solutions.

    An `exact` design is a direction, to which the rounding of the data does not apply.
    """
    widths = model.widths()[: len(designs)]
    nowhere = jnp.zeros((sum(widths), designs[0].shape[-1]), bool)
    if solutions is None:
        return nowhere

    def compare(held: Any) -> Array:
        solutions, designs, origins = held
        origins = origins or tuple(map(jnp.zeros_like, designs))
        steps, sizes = zip(
            *(
                (X - origin, tolerance(1e-10) * (jnp.abs(X) + jnp.abs(origin)) + noise[:, None] * (not exact))
                for X, origin, noise in zip(designs, origins, solutions.noise, strict=True)
            ),
            strict=True,
        )

        def visit(direction: Array, found: Array) -> Array:
            return found | (jnp.abs(Design(steps, widths).at(direction)) > Design(sizes, widths).at(jnp.abs(direction)))

        moving = jnp.argsort(~solutions.null.any(0))
        return while_loop(
            lambda state: state[0] < solutions.null.any(0).sum(),
            lambda state: (state[0] + 1, visit(solutions.null[:, moving[state[0]]], state[1])),
            (jnp.int32(0), nowhere),
            held,
        )[1]

    return rarely(solutions.null.any(), compare, frozen((solutions, designs, origins)), nowhere)


def predict_block(model: Model, kind: str, coef: Array, block: Points) -> Array:
    """Return predictions, taking the fit's solution as the only one."""
    values = response(model, kind, coef, indices_at(model, coef, block), block.setting)
    if kind != "index" or block.limits is None:
        return values
    limits = block.limits[: len(values)]
    return jnp.where(limits == 0, values, jnp.where(limits > 0, jnp.inf, -jnp.inf))


@compiled("model", "kind")
def predict_rows(
    model: Model, kind: str, coef: Array, solutions: Solutions | None, points: Points
) -> tuple[Array, Array]:
    """Return the predictions, NaN where the fit does not determine them, and whether it fails to anywhere."""

    def of_block(block: Points) -> tuple[Array, Array]:
        lost = unidentified(model, solutions, block.X, model.origins(block.X, block.setting))
        settled = False if block.limits is None else block.limits[: len(lost)] != 0
        lost = lost & ~jnp.asarray(settled) if kind == "index" else lost.any(0) & ~jnp.atleast_2d(settled).any(0)
        return jnp.where(lost, jnp.nan, predict_block(model, kind, coef, block)), lost.any()

    values, lost = map_rows(of_block, points)
    return values, lost.any()


@compiled("model", "kind")
def predict_gradient(model: Model, kind: str, coef: Array, points: Points) -> Array:
    def one_row(row: Points) -> Array:
        block = jax.tree.map(lambda leaf: leaf[..., None], row)
        return jax.jacrev(lambda coef: predict_block(model, kind, coef, block)[:, 0])(coef)

    return map_rows(jax.vmap(one_row, -1, -1), points)
