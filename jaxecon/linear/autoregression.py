"""Least squares with first-order autoregressive errors."""

import dataclasses
from typing import Any, NamedTuple, cast

import jax.numpy as jnp
from jax import Array, lax

from jaxecon.core.optimum import Optimum
from jaxecon.errors import Status
from jaxecon.index.objective import IndexScorer
from jaxecon.linear.feasible import Whitened
from jaxecon.numerics.linalg import gram, inverse
from jaxecon.numerics.selection import compress
from jaxecon.results.display import pytree, static
from jaxecon.rows.blocks import Rows, take, unblock
from jaxecon.rows.layout import Layout
from jaxecon.rows.reduction import map_rows, stepwise, sum_rows
from jaxecon.runtime.compiling import compiled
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


def _carried(gap: Array, rho: Array) -> tuple[Array, Array]:
    """Return the share of an error that is left after `gap` periods, and the scale that evens out what is new."""
    power = jnp.where(gap % 2 == 1, rho, jnp.abs(rho)) * jnp.abs(rho) ** jnp.maximum(gap - 1, 0)
    carried = jnp.where(gap > 0, power, 0)
    return carried, jnp.sqrt((1 - rho**2) / (1 - carried**2))


def _whitened(now: Array, before: Array, gap: Array, rho: Array) -> Array:
    carried, scale = _carried(gap, rho)
    return scale * (now - carried * before)


def _excess(rho: Array, sums: _Moments) -> Array:
    """Return the autocorrelation of the residuals of GLS at `rho`, less `rho`."""
    moments = sums.changes + (1 - rho) * (sums.cross + sums.cross.T + (1 - rho) * sums.lagged)
    moments += gram(_whitened(sums.now, sums.before, sums.gap, rho), sums.weights)
    mix = jnp.append(-inverse(moments[:-1, :-1], sums.keep) @ moments[:-1, -1], 1)
    return 1 + (mix @ sums.cross @ mix) / (mix @ sums.lagged @ mix) - rho


@pytree
@dataclasses.dataclass(frozen=True)
class Autoregression:
    """The rows in time order. At most `breaks` of them come first or after a gap."""

    order: Array
    periods: Array
    valid: Array
    layout: Layout = static()
    breaks: int = static()

    def _gaps(self) -> Array:
        """Return in time order the periods since the row before. The first has none, which is written as zero."""
        return jnp.diff(self.periods[: self.layout.n], prepend=self.periods[0])

    def _in_row_order(self, values: Array) -> Array:
        return self.layout.pack(jnp.zeros_like(values).at[self.order[: self.layout.n]].set(values), values.dtype)

    @compiled()
    def _links(self) -> tuple[Array, Array]:
        """Return each row's predecessor, and the gap to it."""
        return self._in_row_order(jnp.roll(self.order[: self.layout.n], 1)), self._in_row_order(self._gaps())

    def whitened(self, rows: Rows, drawn: Rows, first: Optimum) -> Whitened:
        """Find the autocorrelation at which GLS reproduces itself, as Prais and Winsten iterate to."""
        return _prais_winsten(self, rows, drawn, first)

    def colored(self, innovations: Array, parameters: dict[str, Array]) -> Array:
        carried, scale = _carried(self._gaps(), parameters["rho"])
        fresh = unblock(innovations)[self.order[: self.layout.n]] / scale

        def follow(last: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
            return (step[0] * last + step[1],) * 2

        return self._in_row_order(lax.scan(follow, 0 * fresh[0], (carried, fresh))[1])


def _working(block: Rows, scorer: IndexScorer) -> Array:
    """Return the working regressors and, last, the residuals."""
    design = scorer.loss.view(block).designs[0]
    return jnp.concatenate([design, (block.less_offset().y - scorer.theta @ design)[None]])


def _adjacent(block: Rows, previous: Array, gap: Array, rows: Rows, scorer: IndexScorer) -> tuple[Array, Array, Array]:
    """Rows that follow another need one pass for all rho. In differences, nothing cancels as rho nears one."""
    before, weights = _working(take(rows, previous), scorer), block.weights * (gap == 1)
    change = _working(block, scorer) - before
    return gram(change, weights), (change * weights) @ before.T, gram(before, weights)


@stepwise()
def _prais_winsten(series: Autoregression, rows: Rows, drawn: Rows, first: Optimum) -> Whitened:
    links = series._links()
    return _iterated(series, rows, drawn, first, links, sum_rows(_adjacent, drawn, rows, first.scorer, beside=links))


@compiled()
def _iterated(
    series: Autoregression, rows: Rows, drawn: Rows, first: Optimum, links: tuple[Array, Array], sums: Any
) -> Whitened:
    positions, filled = compress(unblock(links[1] != 1, series.layout.n), series.breaks)
    others, previous, gap = take((drawn, *links), positions)
    pair = (_working(block, cast(IndexScorer, first.scorer)) for block in (others, take(rows, previous)))
    moments, rows = _Moments._make([*sums, *pair, gap, others.weights * filled, first.keep]), rows.less_offset()

    def advance(rho: Array) -> Step:
        step = _excess(rho, frozen(moments))
        converged = jnp.abs(step[0]) <= tolerance(1e-12)
        return Step(rho + step, jnp.sqrt(1 - (rho + step)[0] ** 2), jnp.asarray(True), converged)

    run = drive(advance, pvary(jnp.zeros(1, real()), drawn), _MAX_STEPS)
    rho = implicit(_excess, run.state, jnp.ones(1, bool), moments)[0]

    def transform(block: Rows, previous: Array, gap: Array) -> tuple[Array, Array, Array]:
        before = take(rows, previous)
        X, y = _whitened(block.X[0], before.X[0], gap, rho), _whitened(block.y, before.y, gap, rho)
        return X, y, jnp.log(_carried(gap, rho)[1]) @ block.weights

    X, y, log_jacobian = map_rows(transform, rows, links)
    status = jnp.where(series.valid, run.status, int(Status.BAD_INPUT))
    return Whitened(rows._replace(X=(X,), y=y), {"rho": rho}, log_jacobian.sum(), status, run.n_iter)
