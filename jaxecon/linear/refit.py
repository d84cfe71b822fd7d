"""Fit a linear regression to a resample."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jaxecon.core.optimum import Optimum
from jaxecon.core.refit import Draw, Refit
from jaxecon.covariance.sandwich import CovarianceEstimator
from jaxecon.index.loss import IndexLoss
from jaxecon.index.objective import IndexScorer
from jaxecon.index.refit import IndexRefit
from jaxecon.linear.least_squares import Linear
from jaxecon.numerics.linalg import column_pairs, gram, inverse
from jaxecon.results.display import pytree
from jaxecon.rows.blocks import Rows
from jaxecon.rows.reduction import sum_rows
from jaxecon.runtime.compiling import compiled
from jaxecon.runtime.control import rarely
from jaxecon.runtime.derivatives import frozen, with_tangents_of
from jaxecon.runtime.precision import tolerance


@pytree
@dataclasses.dataclass(frozen=True)
class LinearRefit(IndexRefit):
    """The rows hold the working regressors and the residuals, and `base + to_coef @ refit` is the draw."""

    base: Array
    to_coef: Array

    def _rows(self, draw: Draw) -> Rows:
        return self.rows if draw.resid is None else self.rows._replace(y=draw.resid)

    def __call__(self, draw: Draw) -> tuple[Array, Array]:
        found, optimum, null = self.solve(draw.weigh(self._rows(draw)))
        moved = jnp.abs(self.to_coef @ null) > tolerance(1e-7) * (jnp.abs(self.to_coef) @ jnp.abs(null))
        optimum = dataclasses.replace(
            optimum,
            coef=self.base + self.to_coef @ optimum.coef,
            to_coef=self.to_coef @ optimum.to_coef,
            collinear=jnp.zeros(len(self.to_coef), bool),
            unbounded=moved.any(1),
            stats={"rss": 2 * optimum.objective},
            least_squares=True,
        )
        return self.results(optimum, self.for_scores(draw, self._rows(draw))._replace(limits=found.limits))

    def coefficients(self, draw: Draw) -> Array:
        """Take them from one pass over the rows, unless the draw is near singular."""

        def normal_equations(block: Rows) -> tuple[Array, Array]:
            design = block.X[0]
            return gram(design, block.weights, column_pairs(design)), (design * block.y) @ block.weights

        hessian, moments = sum_rows(normal_equations, draw.weigh(self._rows(draw)))
        whole = sum_rows(lambda block: jnp.square(block.X[0]) @ block.weights, self.rows)
        bread = inverse(hessian, self.spanned)
        regular = whole @ jnp.diagonal(bread) < 1 / tolerance(1e-6)
        quick = frozen(self.base + self.to_coef @ (bread @ moments))
        found = rarely(~regular, lambda held: Refit.coefficients(*held), frozen((self, draw)), quick)
        return with_tangents_of(found, Refit.coefficients, self, draw)


@compiled()
def on_residuals(rows: Rows, estimator: CovarianceEstimator, optimum: Optimum, scorer: IndexScorer) -> LinearRefit:
    zeros = jnp.zeros_like(optimum.theta)
    loss = IndexLoss(Linear(), (zeros if len(zeros) > 1 else None,))
    rows = scorer.residual_rows(rows)
    return LinearRefit(rows, estimator, loss, zeros, None, optimum.keep, (False,), optimum.coef, optimum.to_coef)
