"""Least squares with first-order autoregressive errors."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxecon.data.layout import Layout
from jaxecon.engine.optimum import Optimum
from jaxecon.errors import Status
from jaxecon.numerics.control import tie
from jaxecon.numerics.linalg import gram, inverse
from jaxecon.numerics.passes import row_kernel
from jaxecon.numerics.precision import real, tolerance
from jaxecon.numerics.rows import Rows, map_rows, sum_rows, take, unblock
from jaxecon.numerics.selection import compress
from jaxecon.solvers.driver import Step, drive

_MAX_STEPS = 1000


@row_kernel("layout", "breaks")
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

    def memory(rho: Array, gap: Array) -> Array:
        return jnp.where(
            gap > 0, jnp.where(gap % 2 == 1, rho, jnp.abs(rho)) * jnp.abs(rho) ** jnp.maximum(gap - 1, 0), 0
        )

    def whitened(values: Any, rho: Array, block: Rows) -> tuple[Array, Array]:
        carried = memory(rho, block.extra[1])
        scale = jnp.sqrt((1 - rho**2) / (1 - carried**2))
        return scale * (values(block) - carried * values(take(rows, block.extra[0]))), scale

    def adjacent(block: Rows) -> tuple[Array, Array, Array]:
        before, weight = working(take(rows, block.extra[0])), 1.0 * (block.extra[1] == 1)
        change = working(block) - before
        return gram(change, weight), (change * weight) @ before.T, gram(before, weight)

    # Rows that follow another need one pass for all rho. In differences, nothing cancels as rho nears one.
    changes, cross, lagged = sum_rows(adjacent, linked)
    positions, filled = compress(unblock(gap != 1, n), breaks)
    others = take(linked, positions)

    def update(rho: Array) -> Array:
        moments = changes + (1 - rho) * (cross + cross.T + (1 - rho) * lagged)
        moments += gram(whitened(working, rho, others)[0], others.weights * filled)
        mix = jnp.append(-inverse(moments[:-1, :-1], first.keep) @ moments[:-1, -1], 1)
        return 1 + (mix @ cross @ mix) / (mix @ lagged @ mix)

    def solve(excess: Any, rho: Array) -> tuple[Array, Array]:
        def advance(rho: Array) -> Step:
            step = excess(rho)
            return Step(
                rho + step,
                jnp.sqrt(1 - (rho + step) ** 2),
                jnp.asarray(True),
                jnp.abs(step) <= tolerance(1e-12),
            )

        run = drive(advance, tie(rho, rows), _MAX_STEPS)
        return run.state, jnp.stack([run.status, run.n_iter]).astype(rho.dtype)

    start = tie(jnp.zeros((), real()), rows)
    rho, report = lax.custom_root(
        lambda rho: update(rho) - rho, start, solve, lambda g, b: b / g(1 + start), has_aux=True
    )

    def transform(block: Rows) -> tuple[Array, Array, Array]:
        X, scale = whitened(lambda rows: rows.X[0], rho, block)
        return X, whitened(lambda rows: rows.y, rho, block)[0], jnp.log(scale) @ block.weights

    X, y, log_jacobian = map_rows(transform, linked)
    status, n_iter = lax.stop_gradient(report).astype(jnp.int32)
    return (
        rows._replace(X=(X,), y=y),
        rho,
        log_jacobian.sum(),
        jnp.where(valid, status, int(Status.BAD_INPUT)),
        n_iter,
    )
