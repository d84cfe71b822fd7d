"""Follow the exact solution of a quadratic with an L1 penalty as its data move along a line.

The solution is piecewise linear. At each kink one variable enters or leaves the active set, which is one
sweep of the Hessian: a rank-one update.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxecon.numerics.elementwise import safe_divide
from jaxecon.numerics.linalg import inverse
from jaxecon.runtime.control import pvary, unvmap_any, when, while_loop
from jaxecon.runtime.precision import tolerance

_PIVOT_FLOOR = 1e-11


class Tableau(NamedTuple):
    """A well-scaled Hessian swept on the active set: `matrix - pending' diag(scales) pending + diag(shift)`.

    Sweeps wait in `pending` and are applied many at a time, as one matrix product.
    """

    matrix: Array
    pending: Array
    scales: Array
    shift: Array
    waiting: Array
    active: Array

    @staticmethod
    def unswept(hessian: Array) -> "Tableau":
        size = len(hessian)
        pending = jnp.zeros((8 if size <= 48 else 32, size), hessian.dtype)
        return Tableau(hessian, pending, pending[:, 0], pending[0], jnp.int32(0), jnp.zeros(size, bool))

    @staticmethod
    def swept(hessian: Array, active: Array) -> "Tableau":
        metric = inverse(hessian + tolerance(_PIVOT_FLOOR) * jnp.diag(jnp.diagonal(hessian) + tolerance(1e-12)), active)
        others = hessian * ~active
        loading = metric @ others
        matrix = (others - hessian @ loading) * ~active[:, None] + loading + loading.T - metric
        return Tableau.unswept(matrix)._replace(active=active)

    def times(self, vectors: Array) -> Array:
        """Multiply a vector, or each row of a matrix."""
        return (
            vectors @ self.matrix - ((self.pending @ vectors.T).T * self.scales) @ self.pending + self.shift * vectors
        )

    def column(self, j: Array) -> Array:
        own = jnp.arange(len(self.shift)) == j
        return self.matrix[j] - (self.pending[:, j] * self.scales) @ self.pending + self.shift * own

    def flushed(self) -> "Tableau":
        matrix = self.matrix - (self.pending.T * self.scales) @ self.pending
        return self._replace(matrix=matrix, scales=jnp.zeros_like(self.scales), waiting=jnp.zeros_like(self.waiting))

    def replaced(self, slots: Array, hessian_rows: Array) -> "Tableau":
        """Put new variables, given by their rows of the Hessian, into inactive slots."""
        seen = hessian_rows * self.active
        explained = self.times(seen)
        rows = (hessian_rows * ~self.active - explained).at[:, slots].set(hessian_rows[:, slots] + seen @ explained.T)
        matrix = self.matrix.at[slots].set(rows).at[:, slots].set(rows.T)
        return self._replace(matrix=matrix, pending=self.pending.at[:, slots].set(0), shift=self.shift.at[slots].set(0))


class Line(NamedTuple):
    """With `left` still to travel, the thresholds are `base + left * slope`. They may be passed by `slack`."""

    base: Array
    slope: Array
    slack: Array


class Position(NamedTuple):
    """A point on the way. For an active variable `values` is its coefficient, and for another its negative gradient."""

    tableau: Tableau
    values: Array
    rates: Array
    signs: Array
    left: Array

    @staticmethod
    def pushed(tableau: Tableau, values: Array, signs: Array, force: Array, left: Array) -> "Position":
        """Start where the negative gradient gains `force` for each unit travelled."""
        rates = force * ~tableau.active - tableau.times(force * tableau.active)
        return Position(tableau, values, rates, signs, left)

    @property
    def coef(self) -> Array:
        return jnp.where(self.tableau.active, self.values, 0)


def _to_next_kink(position: Position, line: Line) -> Position:
    tableau, values, rates, signs, left = position
    active, arrival = tableau.active, values + left * rates
    side = jnp.where(active, signs, jnp.sign(arrival))
    penalized = (line.base > 0) | (line.slope > 0)
    blocked = jnp.where(active, penalized & (side * arrival < 0), jnp.abs(arrival) > line.base + line.slack)
    room = jnp.where(active, side * values, line.base + left * line.slope - side * values)
    speed = jnp.where(active, -side * rates, side * rates + line.slope)
    distance = jnp.where(blocked & (left > 0), jnp.maximum(safe_divide(room, speed), 0), jnp.inf)
    j = distance.argmin()
    turns, step = distance[j] < left, jnp.minimum(distance[j], left)

    own, leaving = (jnp.arange(len(values)) == j) & turns, active[j]
    column = tableau.column(j)
    # A column that the active ones span gets a little curvature, and so displaces one of them at once.
    pivot = jnp.where(
        leaving,
        jnp.minimum(column[j], -tolerance(_PIVOT_FLOOR)),
        jnp.maximum(column[j], tolerance(_PIVOT_FLOOR)),
    )
    scale, bound = turns / pivot, side[j] * (line.base[j] + (left - step) * line.slope[j])
    push = scale * jnp.where(leaving, rates[j], rates[j] + side[j] * line.slope[j])
    values = jnp.where(own, jnp.where(leaving, bound, 0), values + step * rates)
    rates = jnp.where(own, jnp.where(leaving, -side[j] * line.slope[j] - push, push), rates - push * column)

    direction = jnp.where(leaving, -1, 1)
    tableau = tableau._replace(
        pending=tableau.pending.at[tableau.waiting].set(jnp.where(own, pivot - direction, column)),
        scales=tableau.scales.at[tableau.waiting].set(scale),
        shift=tableau.shift + own * (pivot - column[j] - 2 * direction),
        waiting=tableau.waiting + 1,
        active=active ^ own,
    )
    return Position(tableau, values, rates, jnp.where(own, side, signs), left - step)


def travel(position: Position, line: Line, stops: Array | None = None) -> tuple[Position, Array]:
    """Travel to the line's end. Also return the coefficients wherever `left` equals one of `stops`."""
    capacity, size = position.tableau.pending.shape
    remembered = 0 if stops is None else capacity

    def unfinished(state: tuple) -> Array:
        return unvmap_any(state[0].left > 0) & (state[-1] < 100 + 20 * size)

    def kink(state: tuple) -> tuple:
        position, knots, steps = state
        if stops is not None:
            knot = (position.left, position.coef, position.rates * position.tableau.active)
            knots = tuple(kept.at[position.tableau.waiting].set(new) for kept, new in zip(knots, knot, strict=True))
        return _to_next_kink(position, line), knots, steps + 1

    def stretch(state: tuple) -> tuple:
        position, found, steps = state
        blank = jnp.zeros((remembered, size), found.dtype)
        inner = pvary((position, (jnp.full(remembered, -1, found.dtype), blank, blank), steps), state)
        ended, (lefts, coefs, rates), steps = while_loop(
            lambda state: unfinished(state) & (state[0].tableau.waiting < capacity), kink, inner
        )
        if stops is not None:
            latest = jnp.where(lefts >= stops[:, None], jnp.arange(capacity), -1).max(1)
            between = coefs[latest] + (lefts[latest] - stops)[:, None] * rates[latest]
            found = jnp.where((latest >= 0)[:, None], between, found)
        return (
            ended._replace(tableau=when(ended.tableau.waiting == capacity, Tableau.flushed, ended.tableau)),
            found,
            steps,
        )

    found = jnp.broadcast_to(position.coef, (0 if stops is None else len(stops), size))
    return while_loop(unfinished, stretch, (position, found, jnp.int32(0)), (position, line))[:2]


def lasso_path(gram: Array, moments: Array, factors: Array, usable: Array, lams: Array) -> Array:
    """Minimize `b'Gb / 2 - m'b + lam sum(factors |b|)` for every lambda."""
    zeros, rounding = jnp.zeros_like(moments), tolerance(1e-14) * jnp.abs(moments).max()
    barred = jnp.where(usable, 0, jnp.inf)
    free = Line(jnp.where(factors > 0, 4 * jnp.abs(moments).sum() / tolerance(1e-8), 0), zeros, barred + rounding)
    null = travel(Position(Tableau.unswept(gram), zeros, moments, zeros, 1 + zeros[0]), free)[0]

    lowest = lams.min()
    highest = jnp.where(usable & ~null.tableau.active, safe_divide(jnp.abs(null.values), factors), 0).max()
    span = jnp.where(highest > lowest * (1 + tolerance(1e-12)), highest - lowest, 0)
    line = Line(lowest * factors, factors, barred + rounding + tolerance(1e-10) * lowest * factors)
    stops = jnp.where(lams < highest * (1 - tolerance(1e-12)), lams - lowest, jnp.inf)
    return travel(null._replace(rates=zeros, left=span), line, stops)[1]
