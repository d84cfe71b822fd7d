"""The change in a model's prediction when some of its inputs change, row by row and on average."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxecon.index.model import Model
from jaxecon.index.responses import Points, indices_at, offset_indices, response, unidentified
from jaxecon.numerics.linalg import crossprod
from jaxecon.results.info import Solutions
from jaxecon.rows.design import Design
from jaxecon.rows.reduction import map_rows, stepwise, sum_rows
from jaxecon.runtime.compiling import compiled
from jaxecon.runtime.control import namespace


class Columns(NamedTuple):
    """New values for some columns of one design: their positions, and `(blocks, columns, rows)` or constants."""

    positions: Any
    values: Any

    def into(self, design: Array) -> Array:
        return design.at[self.positions].set(jnp.broadcast_to(self.values, (len(self.positions), design.shape[-1])))


class Shift(NamedTuple):
    """New values, or derivatives, of some columns of each design and of some per-row arguments."""

    columns: tuple[Columns, ...]
    arguments: dict[str, Any]

    def into(self, designs: tuple[Array, ...]) -> tuple[Array, ...]:
        return tuple(part.into(design) for part, design in zip(self.columns, designs, strict=True))


class Effect(NamedTuple):
    """Under `imposed`: the prediction; its derivative along `first`, times `scale`; or its change from `base`."""

    imposed: Shift | None = None
    first: Shift | None = None
    base: Shift | None = None
    scale: Any = None


class Target(NamedTuple):
    """What is predicted, and whether its logarithm is taken."""

    model: Model
    kind: str
    logged: bool = False

    @property
    def is_linear(self) -> bool:
        return not self.logged and self.kind in self.model.linear_kinds


class _Inputs(NamedTuple):
    designs: tuple[Array, ...]
    offset: Any
    indices: Array
    setting: dict[str, Array]


def _index_change(model: Model, coef: Array, block: Points, steps: tuple[Columns, ...], offset: Any) -> Array:
    """Return the change in the indices from changes in a few columns and in the offset."""
    parts = Design(block.X, model.widths()[: len(block.X)]).parts()
    chosen = jnp.concatenate([
        (jnp.arange(part.coefficients.start, part.coefficients.stop, len(part.design))[:, None] + own.positions).ravel()
        for part, own in zip(parts, steps, strict=True)
    ])  # fmt: skip
    narrow = tuple(jnp.broadcast_to(own.values, (len(own.positions), len(block.weights))) for own in steps)
    padded = jnp.concatenate([jnp.zeros(int(model.absorbs_intercept), coef.dtype), coef])
    change = Design(narrow, model.widths()[: len(narrow)]).at(padded[chosen])
    return change if offset is None else change + offset_indices(model, offset, len(change))


def _row_effects(target: Target, coef: Array, block: Points) -> Array:
    """Return `(outcomes, rows)` effects."""
    model, effect = target.model, block.effect

    def predicted(indices: Array, setting: dict[str, Array]) -> Array:
        value = response(model, target.kind, coef, indices, setting)
        return jnp.log(jnp.where((block.weights == 0) & (value <= 0), 1, value)) if target.logged else value

    def moved(old: _Inputs, shift: Shift) -> _Inputs:
        steps = tuple(
            c._replace(values=c.values - X[c.positions]) for c, X in zip(shift.columns, old.designs, strict=True)
        )
        new = {name: jnp.broadcast_to(values, block.weights.shape) for name, values in shift.arguments.items()}
        offset = new.pop("offset", None)
        change = _index_change(model, coef, block, steps, None if offset is None else offset - old.offset)
        return _Inputs(
            shift.into(old.designs), old.offset if offset is None else offset, old.indices + change, old.setting | new
        )

    at = _Inputs(block.X, block.offset, indices_at(model, coef, block), block.setting)
    at = at if effect.imposed is None else moved(at, effect.imposed)
    if effect.first is None:
        return predicted(at.indices, at.setting)
    if effect.base is not None:
        up, down = moved(at, effect.first), moved(at, effect.base)
        return predicted(up.indices, up.setting) - predicted(down.indices, down.setting)
    rates = {name: jnp.broadcast_to(values, block.weights.shape) for name, values in effect.first.arguments.items()}
    change = _index_change(model, coef, block, effect.first.columns, rates.pop("offset", None))
    moving = {name: at.setting[name] for name in rates}
    value, slope = jax.jvp(lambda u, own: predicted(u, at.setting | own), (at.indices, moving), (change, rates))
    return (slope if effect.scale is None else slope * effect.scale) + (0 * value if target.logged else 0)


def _undetermined(target: Target, solutions: Solutions | None, block: Points) -> Array:
    """Mark the rows whose effect differs among the fit's equivalent solutions."""
    model, effect = target.model, block.effect
    # Separation settles a row of the sample, and any move from it that the solutions agree on.
    origins = model.origins(block.X, block.setting) if block.limits is None else block.X
    designs = block.X if effect.imposed is None else effect.imposed.into(block.X)
    if effect.first is None:
        lost = unidentified(model, solutions, designs, origins)
    elif effect.base is None:
        lost = unidentified(model, solutions, effect.first.into(tuple(map(jnp.zeros_like, designs))), exact=True)
        lost = lost if target.is_linear else lost | unidentified(model, solutions, designs, origins)
    else:
        up, down = effect.first.into(designs), effect.base.into(designs)
        lost = unidentified(model, solutions, up, down)
        lost = lost if target.is_linear else lost | unidentified(model, solutions, down, origins)
    return lost.any(0)


@compiled("target")
def each_row(target: Target, coef: Array, solutions: Solutions | None, points: Points) -> Array:
    def of_block(block: Points) -> Array:
        return jnp.where(_undetermined(target, solutions, block), jnp.nan, _row_effects(target, coef, block))

    return map_rows(of_block, points)


class Average(NamedTuple):
    values: Any  # `(groups, outcomes)`
    jacobian: Any  # in the coefficients, on a last axis
    undetermined: Any  # by group


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Averaging:
    target: Target
    count: int


def _totals(block: Points, how: _Averaging, coef: Array, solutions: Solutions | None) -> tuple[Average, Array]:
    live = block.weights > 0
    members = live[None] if block.groups is None else live & (block.groups == jnp.arange(how.count)[:, None])
    weights = members * block.weights
    lost = (members & _undetermined(how.target, solutions, block)).any(1)
    block = block._replace(X=tuple(jnp.where(live, X, 0) for X in block.X))

    def totals(coef: Array) -> tuple[Array, Array]:
        total = crossprod(jnp.where(live, _row_effects(how.target, coef, block), 0), weights)
        return total, total

    jacobian, total = (jax.jacrev if how.count <= len(coef) else jax.jacfwd)(totals, has_aux=True)(coef)
    return Average(total, jacobian, lost), weights.sum(1)


@stepwise("target", "count")
def average(target: Target, coef: Array, solutions: Solutions | None, rows: Points, count: int) -> Average:
    """Return the weighted means of an effect within `count` groups."""
    xp, (total, jacobian, lost), weight = namespace(
        *sum_rows(_totals, rows, _Averaging(target, count), coef, solutions)
    )
    with np.errstate(all="ignore"):
        values = xp.where(lost[:, None], xp.nan, total / weight[:, None])
        return Average(values, xp.where(xp.isnan(values)[..., None], xp.nan, jacobian / weight[:, None, None]), lost)
