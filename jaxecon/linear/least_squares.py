"""Linear least squares in closed form: by Cholesky when that is accurate, else by QR and exact refinement."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxecon.core.optimum import Optimum
from jaxecon.data.sample import is_valid
from jaxecon.errors import Status
from jaxecon.index.loss import IndexLoss
from jaxecon.index.model import Model
from jaxecon.index.objective import IndexObjective, IndexScorer
from jaxecon.losses import squared
from jaxecon.numerics.compensated import exact_dot, exact_sum
from jaxecon.numerics.elementwise import safe_divide
from jaxecon.numerics.linalg import gram, inflation, inverse, mask_to_identity
from jaxecon.numerics.logarithm import log
from jaxecon.numerics.normal import LOG_ROOT_2PI
from jaxecon.rows.basis import Basis
from jaxecon.rows.blocks import Rows, mean
from jaxecon.rows.reduction import map_rows, stepwise, sum_rows
from jaxecon.runtime.compiling import compiled
from jaxecon.runtime.control import is_traced, pvary, rarely, while_loop
from jaxecon.runtime.derivatives import frozen, with_tangents_of
from jaxecon.runtime.precision import epsilon, real, tolerance
from jaxecon.solvers.smooth.minimize import attach_derivatives

_MAX_REFINEMENTS = 6


@dataclasses.dataclass(frozen=True)
class Linear(Model):
    """Half the squared error, so that the Hessian is `X'WX`."""

    quadratic, linear_kinds = True, Model.kinds

    def loss(self, margins: Array, y: Array) -> Array:
        return squared(margins[0], y) / 2

    def start(self, rows: Rows) -> tuple[Array, ...]:
        return (mean(rows, rows.y),)

    def curvature_scale(self, rows: Rows) -> Array:
        return jnp.vdot(rows.weights * rows.y, rows.y)

    def predict(self, kind: str, indices: Array, coef: Array, setting: Any) -> Array:
        return indices[0]

    def expected_curvature(self, margins: Array, y: Array) -> Array:
        return jnp.ones_like(margins)[None]


def linear_scorer(size: int) -> IndexScorer:
    """Return the scorer of rows that hold regressors and residuals."""
    return IndexScorer(IndexLoss(Linear(), (None,)), jnp.zeros(size, real()))


class Spread(NamedTuple):
    """The response regressed on the first column alone."""

    level: Array
    around: Array  # the residual squares
    total: Array  # the response's own squares
    size: Array  # those of the outcome, which sets the scale of rounding

    @staticmethod
    @compiled()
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


def _normal_equations(block: Rows, loss: IndexLoss, level: Array | float) -> tuple[Array, Array]:
    design = loss.view(block).designs[0]
    return gram(design, block.weights), design @ (block.weights * (block.less_offset().y - level * design[0]))


def _residual_moments(block: Rows, loss: IndexLoss, level: Array, theta: Array) -> tuple[Array, Array]:
    design = loss.view(block).designs[0]
    residual = block.less_offset().y - level * design[0] - theta @ design
    return design @ (block.weights * residual), (block.weights * residual) @ residual


@compiled()
def _solved(hessian: Array, moments: Array, keep: Array | None) -> tuple[Array, Array]:
    return (bread := inverse(hessian, keep)), bread @ moments


@stepwise()
def _by_cholesky(rows: Rows) -> tuple[Solution, Array, Array]:
    """Also say whether the input was valid, and whether the solution is in doubt."""
    loss, spread = IndexLoss.centered_on(Linear(), rows), Spread.of(rows)
    hessian, moments = sum_rows(_normal_equations, rows, loss, spread.level)
    bread, theta = _solved(hessian, moments, None)
    moments, rss = sum_rows(_residual_moments, rows, loss, spread.level, theta)
    return _refined(rows, Solution(loss, theta, theta, hessian, rss, spread), bread, moments)


@compiled()
def _refined(rows: Rows, rough: Solution, bread: Array, moments: Array) -> tuple[Solution, Array, Array]:
    loss, theta, _, hessian, rss, spread = rough
    theta = (theta + bread @ moments).at[0].add(spread.level)
    # Each test asks whether cancellation could cost over two digits: among the columns, in the residuals,
    # or, with a looser bound, in centering.
    center = 0 if loss.centers[0] is None else loss.centers[0]
    accurate = (inflation(hessian, bread) < len(theta) + 1 / tolerance(1e-4)) & (rss > tolerance(1e-4) * spread.around)
    accurate &= jnp.all(jnp.diagonal(hessian) > tolerance(1e-20) * center**2 * hessian[0, 0])
    # A center is finite only if its column is, which spares a pass.
    valid = is_valid(rows if loss.centers[0] is None else rows._replace(X=(loss.centers[0],)))
    valid &= jnp.isfinite(spread.around) & (rows.counts.sum() >= len(theta))
    return Solution(loss, theta, loss.to_raw(rows) @ theta, hessian, rss, spread), valid, valid & ~accurate


@stepwise()
def _by_qr(rows: Rows) -> Solution:
    loss = _orthonormal(rows)
    return _refined_exactly(rows, loss, *sum_rows(_normal_equations, rows, loss, 0.0))


@compiled()
def _orthonormal(rows: Rows) -> IndexLoss:
    return IndexLoss.orthonormal_on(Linear(), rows, rows.weights[:, None], jnp.ones(rows.X[0].shape[1], bool))


@compiled()
def _refined_exactly(rows: Rows, loss: IndexLoss, hessian: Array, moments: Array) -> Solution:
    keep, to_raw = loss.keep(rows), loss.to_raw(rows)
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
        IndexObjective.of, solution.theta, solution.rss / 2, solution.hessian, keep, loss, rows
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
        tested=keep & (jnp.arange(len(keep)) >= intercept),
        least_squares=True,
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
