"""Least squares with first-order autoregressive errors."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxecon.core.optimum import Optimum
from jaxecon.errors import Status
from jaxecon.numerics.linalg import gram, inverse
from jaxecon.numerics.selection import compress
from jaxecon.rows.blocks import Rows, map_rows, sum_rows, take, unblock
from jaxecon.rows.layout import Layout
from jaxecon.rows.passes import row_compiled
from jaxecon.runtime.control import pvary
from jaxecon.runtime.derivatives import frozen
from jaxecon.runtime.precision import real, tolerance
from jaxecon.solvers.driver import Step, drive, implicit

_MAX_STEPS = 1000


class _Moments(NamedTuple):
    """The regressors and residuals: summed where a row follows another, and listed for the rest."""

    changes: Array
    cross: Array
    lagged: Array
    now: Array
    before: Array
    gap: Array
    weights: Array
    keep: Array


def _whitened(now: Array, before: Array, gap: Array, rho: Array) -> tuple[Array, Array]:
    """Return rows less what they carry over from `gap` periods before, rescaled, and that scale."""
    carried = jnp.where(
        gap > 0, jnp.where(gap % 2 == 1, rho, jnp.abs(rho)) * jnp.abs(rho) ** jnp.maximum(gap - 1, 0), 0
    )
    scale = jnp.sqrt((1 - rho**2) / (1 - carried**2))
    return scale * (now - carried * before), scale


def _excess(rho: Array, sums: _Moments) -> Array:
    """Return the autocorrelation of the residuals of GLS at `rho`, less `rho`."""
    moments = sums.changes + (1 - rho) * (sums.cross + sums.cross.T + (1 - rho) * sums.lagged)
    moments += gram(_whitened(sums.now, sums.before, sums.gap, rho)[0], sums.weights)
    mix = jnp.append(-inverse(moments[:-1, :-1], sums.keep) @ moments[:-1, -1], 1)
    return 1 + (mix @ sums.cross @ mix) / (mix @ sums.lagged @ mix) - rho


@row_compiled("layout", "breaks")
def prais_winsten(
    rows: Rows, first: Optimum, order: Array, periods: Array, valid: Array, layout: Layout, breaks: int
) -> tuple[Rows, Array, Array, Array, Array]:
    """Find the autocorrelation at which GLS reproduces itself. Return the rows whitened by it, in their own order.

    At most `breaks` rows come first or after a gap.
    """
    rows, n = rows.less_offset(), layout.n
    order, gaps = order[:n], jnp.diff(periods[:n], prepend=-1)
    previous = layout.pack(jnp.zeros_like(order).at[order].set(jnp.roll(order, 1)), order.dtype)
    # The first row has no predecessor, which is written as a gap of zero.
    gap = layout.pack(jnp.zeros_like(gaps).at[order].set(gaps.at[0].set(0)))
    linked = rows._replace(extra=(previous, gap))
    loss = first.scorer.loss

    def working(block: Rows) -> Array:
        design = loss.view(block).designs[0]
        return jnp.concatenate([design, (block.y - first.theta @ design)[None]])

    def adjacent(block: Rows) -> tuple[Array, Array, Array]:
        before, weight = working(take(rows, block.extra[0])), 1.0 * (block.extra[1] == 1)
        change = working(block) - before
        return gram(change, weight), (change * weight) @ before.T, gram(before, weight)

    # Rows that follow another need one pass for all rho. In differences, nothing cancels as rho nears one.
    sums = sum_rows(adjacent, linked)
    positions, filled = compress(unblock(gap != 1, n), breaks)
    others = take(linked, positions)
    pair = working(others), working(take(rows, others.extra[0]))
    moments = _Moments(*sums, *pair, others.extra[1], others.weights * filled, first.keep)

    def advance(rho: Array) -> Step:
        step = _excess(rho, frozen(moments))
        converged = jnp.abs(step[0]) <= tolerance(1e-12)
        return Step(rho + step, jnp.sqrt(1 - (rho + step)[0] ** 2), jnp.asarray(True), converged)

    run = drive(advance, pvary(jnp.zeros(1, real()), rows), _MAX_STEPS)
    rho = implicit(_excess, run.state, jnp.ones(1, bool), moments)[0]

    def transform(block: Rows) -> tuple[Array, Array, Array]:
        before, gap = take(rows, block.extra[0]), block.extra[1]
        X, scale = _whitened(block.X[0], before.X[0], gap, rho)
        return X, _whitened(block.y, before.y, gap, rho)[0], jnp.log(scale) @ block.weights

    X, y, log_jacobian = map_rows(transform, linked)
    status = jnp.where(valid, run.status, int(Status.BAD_INPUT))
    return rows._replace(X=(X,), y=y), rho, log_jacobian.sum(), status, run.n_iter
