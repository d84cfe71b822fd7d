"""Refit a model on its own rows under other weights or other residuals."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxecon.core.optimum import Optimum, infer
from jaxecon.custom.nonlinear import fit_curve
from jaxecon.custom.rowwise import RowwiseScorer, minimize_rowwise
from jaxecon.errors import Status
from jaxecon.index.likelihood import summarize_search
from jaxecon.index.loss import IndexLoss
from jaxecon.index.search import search
from jaxecon.linear.least_squares import Linear
from jaxecon.numerics.elementwise import safe_divide
from jaxecon.numerics.linalg import column_pairs, gram, inverse
from jaxecon.quantiles import covariance as quantile_covariance
from jaxecon.quantiles import solution as quantile
from jaxecon.results.display import pytree, static
from jaxecon.results.fit import Fit
from jaxecon.rows.blocks import Rows, sum_rows
from jaxecon.runtime.compiling import compiled
from jaxecon.runtime.control import rarely
from jaxecon.runtime.derivatives import frozen, with_tangents_of
from jaxecon.runtime.precision import tolerance
from jaxecon.solvers.lp.interior import Window, window_for_resamples
from jaxecon.solvers.lp.simplex import LinearProgram
from jaxecon.solvers.smooth.minimize import Options


class Draw(NamedTuple):
    """How one resample differs: each row's multiple, and in least squares perhaps other residuals."""

    multiples: Array
    resid: Array | None = None

    def weigh(self, rows: Rows) -> Rows:
        return rows._replace(weights=rows.weights * self.multiples, counts=rows.counts * self.multiples)

    def for_scores(self, rows: Rows, estimator: Any) -> Rows:
        """Return the rows for a covariance. A cluster drawn m times adds m outer products, not m² of them."""
        if not hasattr(estimator, "groupings"):
            return self.weigh(rows)
        return rows._replace(weights=rows.weights * jnp.sqrt(self.multiples))


def _outcome(optimum: Optimum, rows: Rows, estimator: Any, least_squares: bool) -> tuple[Array, Array]:
    """Return the coefficients and standard errors, NaN where the refit has none."""
    absent = (optimum.status != Status.OK) | optimum.collinear | optimum.unbounded
    variance = jnp.diagonal(infer(estimator, rows, optimum, 0, least_squares).fields["vcov"])
    return jnp.where(absent, jnp.nan, optimum.coef), jnp.sqrt(variance)


def _options() -> Options:
    return Options.checked("newton", None, None)


class Refit:
    """Returns a draw's coefficients and standard errors under a covariance `estimator`. A draw reweights its `rows`."""

    def __call__(self, draw: Draw, estimator: Any) -> tuple[Array, Array]:
        raise NotImplementedError

    def coefficients(self, draw: Draw, estimator: Any) -> Array:
        return self(draw, estimator)[0]


@pytree
@dataclasses.dataclass(frozen=True)
class IndexRefit(Refit):
    """Refits start from the estimate and keep its centering, so that all draws share one design.

    In least squares the rows hold the residuals, and `base + to_coef @ refit` is the draw.
    """

    rows: Rows
    loss: IndexLoss
    start: Array
    scale: Any
    spanned: Array  # the columns that the fit itself kept
    base: Any
    to_coef: Array | None
    intercepts: tuple[bool, ...] = static()

    def __call__(self, draw: Draw, estimator: Any) -> tuple[Array, Array]:
        rows = self.rows if draw.resid is None else self.rows._replace(y=draw.resid)
        drawn = draw.weigh(rows)
        found = search(
            self.loss.model,
            frozen(drawn),
            self.intercepts,
            frozen(self.start),
            _options(),
            jnp.asarray(True),
            self.loss,
            self.spanned,
        )
        optimum = summarize_search(
            drawn._replace(limits=found.limits),
            found._replace(limits=None),
            self.intercepts,
            self.scale,
            None,
        )
        # When a resample loses a column, those that it depended on change their meaning.
        assert found.loss.basis is not None
        null = found.loss.basis.null * (found.independent != self.spanned)
        if self.to_coef is None:
            involved = (
                jax.jacfwd(self.loss.model.constrain)(found.loss.to_raw(rows) @ found.minimum.theta, self.scale) != 0
            )
            optimum = dataclasses.replace(optimum, unbounded=optimum.unbounded | (involved & (null != 0).any(1)).any(1))
        else:
            optimum = dataclasses.replace(
                optimum,
                coef=self.base + self.to_coef @ optimum.coef,
                to_coef=self.to_coef @ optimum.to_coef,
                collinear=jnp.zeros(len(self.to_coef), bool),
                unbounded=(
                    jnp.abs(self.to_coef @ null) > tolerance(1e-7) * (jnp.abs(self.to_coef) @ jnp.abs(null))
                ).any(1),
                stats={"rss": 2 * optimum.objective},
                slopes=None,
            )
        scored = draw.for_scores(rows, estimator)._replace(limits=found.limits)
        return _outcome(optimum, scored, estimator, self.to_coef is not None)

    def coefficients(self, draw: Draw, estimator: Any) -> Array:
        """Take a least-squares draw's from one pass over the rows, unless it is near singular."""
        if self.to_coef is None:
            return super().coefficients(draw, estimator)
        rows = self.rows if draw.resid is None else self.rows._replace(y=draw.resid)

        def normal_equations(block: Rows) -> tuple[Array, Array]:
            design = block.X[0]
            return gram(design, block.weights, column_pairs(design)), (design * block.y) @ block.weights

        hessian, moments = sum_rows(normal_equations, draw.weigh(rows))
        whole = sum_rows(lambda block: jnp.square(block.X[0]) @ block.weights, rows)
        bread = inverse(hessian, self.spanned)
        regular = whole @ jnp.diagonal(bread) < 1 / tolerance(1e-6)
        quick = frozen(self.base + self.to_coef @ (bread @ moments))
        found = rarely(~regular, lambda held: Refit.coefficients(*held), frozen((self, draw, estimator)), quick)
        return with_tangents_of(found, Refit.coefficients, self, draw, estimator)


@pytree
@dataclasses.dataclass(frozen=True)
class OwnRefit(Refit):
    """A user's function. For `nls`, `rows.y` holds the residuals and `fitted` the rest of the outcome."""

    rows: Rows
    function: Any
    start: Array
    fitted: Array | None
    likelihood: bool = static()

    def __call__(self, draw: Draw, estimator: Any) -> tuple[Array, Array]:
        rows = draw.weigh(self.rows)
        if self.fitted is None:
            optimum = minimize_rowwise(self.function, rows, self.start, _options(), self.likelihood)
            return _outcome(optimum, draw.for_scores(self.rows, estimator), estimator, False)
        rows = rows._replace(y=self.fitted + (rows.y if draw.resid is None else draw.resid))
        linear, optimum = fit_curve(self.function, rows, self.start, Options.checked("lm", None, 500, ("lm",)))
        return _outcome(
            optimum, draw.for_scores(self.rows._replace(X=linear.X, y=linear.y), estimator), estimator, True
        )


@pytree
@dataclasses.dataclass(frozen=True)
class QuantileRefit(Refit):
    """Every tau of a quantile fit, on the same resample."""

    rows: Rows
    problem: quantile.Problem
    taus: Array
    starts: Array | Window

    def __call__(self, draw: Draw, estimator: Any) -> tuple[Array, Array]:
        def under(rows: Rows) -> quantile.Problem:
            program = self.problem.program._replace(weights=rows.weights[0])
            meat = gram(program.design, safe_divide(rows.weights[0] ** 2, rows.counts[0]))
            return self.problem._replace(program=program, counts=rows.counts[0], meat=meat)

        problem, scored = under(draw.weigh(self.rows)), under(draw.for_scores(self.rows, estimator))

        def at(pair: tuple[Array, Array | Window]) -> tuple[Array, Array]:
            solved = quantile.solve_from((*pair, True), problem)
            optimum = quantile.describe(solved, 0.0, problem, None)
            curvature = quantile_covariance.hessian(solved, problem, "kernel", 0)
            fields = quantile_covariance.covariance(
                solved, optimum, curvature, scored, estimator if hasattr(estimator, "groupings") else None, 0
            ).fields
            failed = (solved.status != Status.OK) | optimum.collinear
            return jnp.where(failed, jnp.nan, optimum.coef), jnp.sqrt(jnp.diagonal(fields["vcov"]))

        return at((self.taus, self.starts)) if self.taus.ndim == 0 else jax.lax.map(at, (self.taus, self.starts))


@compiled()
def _starts(program: LinearProgram, theta: Array) -> Array | Window:
    if theta.ndim > 1:
        return jax.vmap(_starts, (None, 0))(program, theta)
    return window_for_resamples(program, theta) or theta


@compiled()
def _on_residuals(rows: Rows, optimum: Optimum) -> IndexRefit:
    rows, zeros = optimum.scorer.residual_rows(rows), jnp.zeros_like(optimum.theta)
    return IndexRefit(
        rows,
        IndexLoss(Linear(), (zeros if len(zeros) > 1 else None,)),
        zeros,
        None,
        optimum.keep,
        optimum.coef,
        optimum.to_coef,
        (False,),
    )


@compiled("intercepts")
def _from_estimate(rows: Rows, optimum: Optimum, scale: Any, intercepts: tuple[bool, ...]) -> IndexRefit:
    loss = optimum.scorer.loss
    start = loss.to_raw(rows) @ optimum.theta
    return IndexRefit(
        rows._replace(limits=None),
        IndexLoss(loss.model, loss.centers),
        start,
        scale,
        optimum.independent,
        None,
        None,
        intercepts,
    )


def refitter(fit: Fit) -> Any:
    """Return the `Refit` for a fit's model."""
    state = fit.state("bootstrap")
    rows, optimum = state.rows, state.optimum
    if fit.info.family == "quantile":
        problem = state.problem
        return QuantileRefit(
            Rows((), None, problem.program.weights[None], problem.counts[None]),
            problem,
            state.solved.tau,
            _starts(problem.program, optimum.theta),
        )
    if isinstance(optimum.scorer, RowwiseScorer):
        return OwnRefit(rows, optimum.scorer.loss, optimum.coef, None, fit.info.family == "likelihood")
    if not state.sample.codings:
        return OwnRefit(
            rows._replace(X=state.sample.designs),
            state.problem,
            optimum.coef,
            state.response - rows.y,
            False,
        )
    if fit.info.family == "least squares":
        return _on_residuals(rows, optimum)
    return _from_estimate(rows, optimum, state.problem, state.sample.intercepts(rows))
