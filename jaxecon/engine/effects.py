"""The change in a model's prediction when some columns of its designs change, row by row and on average."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxecon.engine.indices import Indices
from jaxecon.engine.model import Model
from jaxecon.engine.prediction import indices_at, response, unidentified
from jaxecon.numerics.compiling import kernel
from jaxecon.numerics.linalg import against
from jaxecon.numerics.passes import row_kernel
from jaxecon.numerics.rows import Rows, map_rows, sum_rows


class Columns(NamedTuple):
    """New values for some columns of one design: their positions, and `(blocks, columns, rows)` or constants."""

    positions: Any
    values: Any

    def into(self, design: Array) -> Array:
        return design.at[self.positions].set(jnp.broadcast_to(self.values, (len(self.positions), design.shape[-1])))


class Effect(NamedTuple):
    """A derivative along `first` times `scale`, or, given `base`, the change from `base` to `first`."""

    first: tuple[Columns, ...]
    base: tuple[Columns, ...] | None
    scale: Any


def _row_effects(model: Model, predict: str, logged: bool, coef: Array, null: Array | None, block: Rows) -> Array:
    """Return `(outcomes, rows)` effects. The block's `counts` slot carries what is imposed and the effect."""
    imposed, effect = block.counts

    def replaced(designs: tuple[Array, ...], new: tuple[Columns, ...]) -> tuple[Array, ...]:
        return tuple(part.into(design) for part, design in zip(new, designs, strict=True))

    def predicted(indices: Array) -> Array:
        value = response(model, predict, coef, indices, block.extra)
        return jnp.log(jnp.where((block.weights == 0) & (value <= 0), 1, value)) if logged else value

    def shift(new: tuple[Columns, ...], old: tuple[Array, ...] | None) -> tuple[Array, Array]:
        """Return the change in the indices from new values of a few columns, and where it is not identified."""
        steps = [
            part.values - (0 if old is None else design[part.positions])
            for part, design in zip(new, old or block.X, strict=True)
        ]
        chosen = jnp.concatenate(_coefficient_positions(model, block.X, new))
        narrow = tuple(jnp.broadcast_to(step, (len(step), len(block.weights))) for step in steps)
        change = Indices(narrow, model.widths()[: len(narrow)]).at(padded[chosen])
        full = replaced(
            tuple(map(jnp.zeros_like, block.X)),
            tuple(p._replace(values=s) for p, s in zip(new, steps, strict=True)),
        )
        return change, unidentified(model, null, full).any(0)

    padded = jnp.concatenate([jnp.zeros(int(model.absorbs_intercept), coef.dtype), coef])
    designs, indices = block.X, indices_at(model, coef, block)
    lost = unidentified(model, null, designs).any(0) if block.limits is None else False
    if imposed is not None:
        change, also = shift(imposed, designs)
        designs, indices, lost = replaced(designs, imposed), indices + change, lost | also
    if effect.base is None:
        change, also = shift(effect.first, None)
        value, slope = jax.jvp(predicted, (indices,), (change,))
        value = (slope if effect.scale is None else slope * effect.scale) + (0 * value if logged else 0)
    else:
        (up, also), (down, too) = shift(effect.first, designs), shift(effect.base, designs)
        value, also = predicted(indices + up) - predicted(indices + down), also | too
    return value if null is None else jnp.where(lost | also, jnp.nan, value)


def _coefficient_positions(model: Model, designs: tuple[Array, ...], new: tuple[Columns, ...]) -> list[Array]:
    parts = Indices(designs, model.widths()[: len(designs)]).parts()
    return [
        (jnp.arange(part.coefficients.start, part.coefficients.stop, len(part.design))[:, None] + own.positions).ravel()
        for part, own in zip(parts, new, strict=True)
    ]


@kernel("model", "predict", "logged")
def each_row(
    model: Model, predict: str, logged: bool, coef: Array, null: Any, rows: Rows, imposed: Any, effect: Effect
) -> Array:
    return map_rows(
        lambda block: _row_effects(model, predict, logged, coef, null, block),
        rows._replace(counts=(imposed, effect)),
    )


@row_kernel("model", "predict", "logged", "count")
def average(
    model: Model,
    predict: str,
    logged: bool,
    coef: Array,
    null: Any,
    rows: Rows,
    imposed: Any,
    effect: Effect,
    count: int,
) -> tuple[Array, Array]:
    """Return the `(groups, outcomes)` weighted means and their Jacobian in the coefficients."""

    def term(block: Rows) -> tuple[Array, Array, Array]:
        weights = block.weights[None] if block.y is None else block.weights * (block.y == jnp.arange(count)[:, None])

        block = block._replace(X=tuple(jnp.where(block.weights > 0, X, 0) for X in block.X))

        def totals(coef: Array) -> tuple[Array, Array]:
            values = _row_effects(model, predict, logged, coef, null, block)
            total = against(jnp.where(block.weights > 0, values, 0), weights)
            return total, total

        jacobian, total = (jax.jacrev if count <= len(coef) else jax.jacfwd)(totals, has_aux=True)(coef)
        return total, jacobian, weights.sum(1)

    total, jacobian, weight = sum_rows(term, rows._replace(counts=(imposed, effect)))
    values = total / weight[:, None]
    return values, jnp.where(jnp.isnan(values)[..., None], jnp.nan, jacobian / weight[:, None, None])
