"""Least squares with an error covariance that is itself estimated, and estimated again in each resample."""

import dataclasses
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from jaxecon.core.optimum import Optimum
from jaxecon.core.refit import Draw, Refit
from jaxecon.core.state import Nesting
from jaxecon.covariance.sandwich import CovarianceEstimator
from jaxecon.linear.least_squares import least_squares
from jaxecon.linear.state import LinearState
from jaxecon.numerics.elementwise import safe_divide
from jaxecon.results.display import pytree, static
from jaxecon.results.fit import Fit
from jaxecon.rows.blocks import Rows
from jaxecon.runtime.compiling import compiled
from jaxecon.runtime.precision import tolerance


class Whitened(NamedTuple):
    rows: Any  # whose errors have a constant variance, given their weights
    parameters: dict[str, Array]
    log_jacobian: Array | float = 0.0
    status: Array | int = 0
    n_iter: Array | int = 0


class Errors(Protocol):
    """A model of the errors' covariance. It is a pytree."""

    def whitened(self, rows: Rows, drawn: Rows, first: Optimum) -> Whitened:
        """Transform `rows` by what the `drawn` ones, which differ in their weights, say through their `first` fit."""

    def colored(self, innovations: Array, parameters: dict[str, Array]) -> Array:
        """Return the errors that whiten to these."""


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Heteroskedasticity:
    """The variance is `exp(x'g)`, from regressing log squared residuals on the regressors."""

    intercept: bool

    def whitened(self, rows: Rows, drawn: Rows, first: Optimum) -> Whitened:
        auxiliary = _log_squared_residuals(drawn, first, self.intercept)
        return Whitened(rows._replace(weights=_weights(rows, auxiliary, least_squares(auxiliary, True))), {})

    def colored(self, innovations: Array, parameters: dict[str, Array]) -> Array:
        return innovations


@compiled("intercept")
def _log_squared_residuals(rows: Rows, first: Optimum, intercept: bool) -> Rows:
    """Return the variance regression. A residual that is zero to rounding says nothing of the variance."""
    X, y = rows.X[0], rows.less_offset().y
    residual = y - first.coef @ X
    informative = jnp.abs(residual) > tolerance(1e-12) * (jnp.abs(y) + jnp.abs(first.coef) @ jnp.abs(X))
    counts = rows.counts * informative
    squares = jnp.where(counts > 0, residual**2 * safe_divide(rows.weights, rows.counts), 1)
    design = X if intercept else jnp.concatenate([jnp.ones_like(X[:, :1]), X], 1)
    return Rows((design,), jnp.log(squares), counts, counts)


@compiled()
def _weights(rows: Rows, auxiliary: Rows, variance: Optimum) -> Array:
    return rows.weights * jnp.exp(-jnp.clip(variance.coef @ auxiliary.X[0], -700, 700))


@compiled()
def for_the_data(optimum: Optimum, whitened: Whitened) -> Optimum:
    """State a fit of whitened rows for the data that they came from."""
    stats = optimum.stats | {name: optimum.stats[name] + whitened.log_jacobian for name in ("loglik", "loglik_null")}
    stats |= whitened.parameters | {"n_params": stats["n_params"] + len(whitened.parameters)}
    status, n_iter = jnp.maximum(optimum.status, whitened.status), optimum.n_iter + whitened.n_iter
    return dataclasses.replace(optimum, stats=stats, status=status, n_iter=n_iter)


@pytree
@dataclasses.dataclass(frozen=True)
class FeasibleRefit(Refit):
    """The rows hold the whitened residuals, and `data` the sample as it was given."""

    data: Rows
    errors: Errors
    parameters: dict[str, Array]
    coef: Array
    spanned: Array
    intercept: bool = static()

    def __call__(self, draw: Draw) -> tuple[Array, Array]:
        data = self.data.less_offset()
        if draw.resid is not None:
            data = data._replace(y=self.coef @ data.X[0] + self.errors.colored(draw.resid, self.parameters))
        drawn = draw.weigh(data)
        whitened = self.errors.whitened(data, drawn, least_squares(drawn, self.intercept))
        optimum = for_the_data(least_squares(draw.weigh(whitened.rows), self.intercept), whitened._replace(rows=None))
        # When a resample loses a column, those that it depended on change their meaning.
        optimum = dataclasses.replace(optimum, unbounded=(optimum.null * (optimum.keep != self.spanned) != 0).any(1))
        return self.results(optimum, self.for_scores(draw, whitened.rows))


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class FeasibleState(LinearState):
    data: Rows
    errors: Errors
    parameters: dict[str, Array]

    def refit(self, estimator: CovarianceEstimator) -> Refit:
        rows, fitted = self.scorer.residual_rows(self.rows)._replace(X=()), (self.optimum.coef, self.optimum.keep)
        intercept = self.sample.codings[0].intercept
        return FeasibleRefit(rows, estimator, self.data, self.errors, self.parameters, *fitted, intercept)

    def nesting(self, fit: Fit) -> Nesting:
        """Estimated weights are no parameters of the likelihood, so fits with different ones are not nested."""
        found = LinearState.nesting(dataclasses.replace(self, rows=self.data._replace(weights=self.rows.weights)), fit)
        return found._replace(extras=frozenset(self.parameters))
