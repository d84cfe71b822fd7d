"""Linear least squares in closed form: by Cholesky when that is accurate, else by QR and exact refinement."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxecon.core.optimum import Optimum
from jaxecon.data.sample import is_valid
from jaxecon.errors import Status
from jaxecon.index.loss import IndexLoss, IndexScorer
from jaxecon.index.model import Model
from jaxecon.losses import squared
from jaxecon.numerics.compensated import exact_dot, exact_sum
from jaxecon.numerics.elementwise import safe_divide
from jaxecon.numerics.linalg import gram, inflation, inverse, mask_to_identity
from jaxecon.numerics.logarithm import log
from jaxecon.numerics.normal import LOG_ROOT_2PI
from jaxecon.rows.basis import Basis
from jaxecon.rows.blocks import Rows, map_rows, mean, repeated_sum, sum_rows
from jaxecon.rows.passes import row_compiled
from jaxecon.runtime.compiling import compiled
from jaxecon.runtime.control import is_traced, pvary, rarely, while_loop
from jaxecon.runtime.derivatives import frozen, with_tangents_of
from jaxecon.runtime.precision import epsilon, tolerance
from jaxecon.solvers.smooth.minimize import attach_derivatives

_MAX_REFINEMENTS = 6


@dataclasses.dataclass(frozen=True)
class Linear(Model):
    """Half the squared error, so that the Hessian is `X'WX`."""

    linear_kinds = Model.kinds

    def loss(self, margins: Array, y: Array) -> Array:
        return squared(margins[0], y) / 2

    def start(self, rows: Rows) -> tuple[Array, ...]:
        return (mean(rows, rows.y),)

    def unit(self, rows: Rows) -> Array:
        return jnp.vdot(rows.weights * rows.y, rows.y)

    def predict(self, kind: str, indices: Array, coef: Array, setting: Any) -> Array:
        return indices[0]


class Spread(NamedTuple):
    """The response regressed on the first column alone."""

    level: Array
    around: Array  # the residual squares
    total: Array  # the response's own squares
    size: Array  # those of the outcome, which sets the scale of rounding

    @staticmethod
    def of(rows: Rows) -> "Spread":
        def squares(values: Array) -> Array:
            return jnp.vdot(rows.weights * values, values)

        first, y = rows.X[0][:, 0], rows.less_offset().y
        length = squares(first)
        level = safe_divide(jnp.vdot(rows.weights * first, y), length)
        around = squares(y - level * first)
        total = around + level**2 * length
        return Spread(level, around, total, total if rows.offset is None else squares(rows.y))

    def tss(self, intercept: bool) -> Array:
        """Return the residual squares with all slopes zero; exactly zero if the outcome varies only by rounding."""
        return jnp.where(self.around > (32 * epsilon()) ** 2 * self.size, self.around, 0) if intercept else self.total


class Solution(NamedTuple):
    loss: IndexLoss
    theta: Array
    coef: Array
    hessian: Array
    rss: Array
    spread: Spread


def solve(rows: Rows) -> tuple[Solution, Array]:
    """Return the solution, without derivatives, and whether the input was valid."""
    rows = frozen(rows)
    solution, valid, doubtful = _by_cholesky(rows)
    if is_traced(doubtful):
        loss = dataclasses.replace(solution.loss, basis=Basis.identity(len(solution.theta)))
        solution = solution._replace(loss=loss)
    return rarely(doubtful, _by_qr, rows, solution), valid


@row_compiled()
def _by_cholesky(rows: Rows) -> tuple[Solution, Array, Array]:
    loss = IndexLoss.centered_on(Linear(), rows)
    total = repeated_sum(lambda block: loss.view(block).designs[0], rows)
    spread = Spread.of(rows)
    level = spread.level

    def residual_moments(design: Array, block: Rows, theta: Array) -> tuple[Array, Array]:
        residual = block.less_offset().y - level * design[0] - theta @ design
        return design @ (block.weights * residual), (block.weights * residual) @ residual

    def normal_equations(design: Array, block: Rows) -> tuple[Array, Array]:
        return gram(design, block.weights), design @ (block.weights * (block.less_offset().y - level * design[0]))

    hessian, moments = total(normal_equations)
    bread = inverse(hessian)
    theta = bread @ moments
    moments, rss = total(lambda design, block: residual_moments(design, block, theta))
    theta = (theta + bread @ moments).at[0].add(level)

    # Each test asks whether cancellation could cost over two digits: among the columns, in the residuals,
    # or, with a looser bound, in centering.
    center = 0 if loss.centers[0] is None else loss.centers[0]
    accurate = (inflation(hessian, bread) < len(theta) + 1 / tolerance(1e-4)) & (rss > tolerance(1e-4) * spread.around)
    accurate &= jnp.all(jnp.diagonal(hessian) > tolerance(1e-20) * center**2 * hessian[0, 0])
    # A center is finite only if its column is, which spares a pass.
    valid = is_valid(rows if loss.centers[0] is None else rows._replace(X=loss.centers))
    valid &= jnp.isfinite(spread.around) & (rows.counts.sum() >= len(theta))
    return Solution(loss, theta, loss.to_raw(rows) @ theta, hessian, rss, spread), valid, valid & ~accurate


@row_compiled()
def _by_qr(rows: Rows) -> Solution:
    size = rows.X[0].shape[1]
    loss = IndexLoss.orthonormal_on(Linear(), rows._replace(extra=rows.weights[:, None]), jnp.ones(size, bool))
    keep, to_raw = loss.keep(rows), loss.to_raw(rows)

    def normal_equations(block: Rows) -> tuple[Array, Array]:
        design = loss.view(block).designs[0]
        return gram(design, block.weights), design @ (block.weights * block.less_offset().y)

    hessian, moments = sum_rows(normal_equations, rows)
    bread = inverse(hessian, keep)

    def refine(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        coef, _, rounds, _ = state
        moments, rss = _exact_moments(coef, rows)
        step = bread @ (moments @ to_raw)
        change = to_raw @ step
        # The error that remains is this change times the small factor by which one round contracts.
        large = (step @ step > tolerance(1e-12) * rss) | jnp.any(jnp.abs(change) > tolerance(1e-11) * jnp.abs(coef))
        return (
            coef + change,
            rss,
            rounds + 1,
            large & jnp.any(coef + change != coef) & (rounds + 1 < _MAX_REFINEMENTS),
        )

    first = (to_raw @ (bread @ moments), jnp.zeros((), moments.dtype), jnp.int32(0), jnp.asarray(True))
    coef, rss, _, _ = while_loop(lambda state: state[-1], refine, first, rows)
    return Solution(loss, loss.from_raw(coef, rows), coef, mask_to_identity(hessian, keep), rss, Spread.of(rows))


def _exact_moments(coef: Array, rows: Rows) -> tuple[Array, Array]:
    """Return `X'Wr` and `r'Wr`, with no digits lost in the residuals `r` or in their sums."""

    def term(block: Rows) -> tuple[tuple[Array, Array], Array]:
        design = block.X[0]
        fit_high, fit_low = exact_dot(design, -coef[:, None], 0)
        parts = jnp.stack([block.y, fit_high, fit_low, *([] if block.offset is None else [-block.offset])])
        high, low = exact_sum(parts, jnp.zeros_like(parts), 0)
        moment_high, moment_low = exact_dot(design, (block.weights * high)[None], 1)
        return (moment_high, moment_low + design @ (block.weights * low)), (block.weights * high) @ high

    moments, rss = map_rows(term, rows)
    return exact_sum(*moments, 0)[0], rss.sum()


@compiled("intercept")
def summarize(rows: Rows, solution: Solution, valid: Array, intercept: bool) -> Optimum:
    """Attach derivatives and the fit statistics to a solution."""
    loss = solution.loss
    keep, to_raw = loss.keep(rows), loss.to_raw(rows)
    theta, half_rss, bread = attach_derivatives(
        IndexLoss.objective, solution.theta, solution.rss / 2, solution.hessian, keep, loss, rows
    )
    rss, rank = 2 * half_rss, keep.sum()
    rounding = _rounding(solution)
    spread = with_tangents_of(solution.spread, Spread.of, rows)
    noise = (rss <= rounding**2) * rounding * jnp.sqrt(((to_raw @ bread) * to_raw).sum(1))
    stats = gaussian_stats(rows, rss, spread.tss(intercept), rank, intercept) | {"noise": lax.stop_gradient(noise)}
    return Optimum(
        scorer=IndexScorer(loss, theta),
        theta=theta,
        bread=bread,
        keep=keep,
        coef=with_tangents_of(solution.coef, jnp.matmul, to_raw, theta),
        to_coef=to_raw,
        collinear=~keep,
        unbounded=jnp.zeros_like(keep),
        rank=rank,
        objective=rss,
        status=jnp.where(valid, int(Status.OK), int(Status.BAD_INPUT)),
        n_iter=jnp.int32(0),
        stats=stats,
        null=loss.null(rows),
        slopes=keep & (jnp.arange(len(keep)) >= intercept),
    )


def _rounding(solution: Solution) -> Array:
    """Bound the residual norm that rounding the data to floating point could produce by itself."""
    loss = solution.loss
    lengths = (
        jnp.diagonal(solution.hessian)
        if loss.basis is None
        else jnp.diagonal(loss.basis.root.T @ solution.hessian @ loss.basis.root)
    )
    center = 0 if loss.centers[0] is None else loss.centers[0]
    outcome = jnp.sqrt(solution.spread.size)
    return 4 * epsilon() * (outcome + jnp.abs(solution.coef) @ jnp.sqrt(lengths + center**2 * lengths[0]))


def gaussian_stats(rows: Rows, rss: Array, tss: Array | None, rank: Array, intercept: bool) -> dict[str, Array]:
    """Return the statistics of a least-squares fit."""
    n, live = rows.counts.sum(), rows.counts > 0
    log_weights = (rows.counts * log(jnp.where(live, safe_divide(rows.weights, rows.counts), 1))).sum()

    def loglik(squares: Array) -> Array:
        return log_weights / 2 - n * (LOG_ROOT_2PI + (1 + jnp.log(squares / n)) / 2)

    stats = {"rss": rss, "loglik": loglik(rss), "n_params": rank + 1}
    if tss is not None:
        stats |= {"tss": tss, "loglik_null": loglik(tss), "df_total": n - intercept, "total_weight": n}
    return stats


def least_squares(rows: Rows, intercept: bool) -> Optimum:
    """Minimize the weighted sum of squares."""
    rows = rows._replace(weights=pvary(rows.weights, rows))
    return summarize(rows, *solve(rows), intercept)
