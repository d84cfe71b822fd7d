"""Fitted models that a user's function defines."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxecon.core.refit import Draw, Refit
from jaxecon.core.state import FitState
from jaxecon.covariance.sandwich import CovarianceEstimator
from jaxecon.custom.functions import Recipe
from jaxecon.custom.nonlinear import fit_curve, linearized
from jaxecon.custom.rowwise import RowwiseObjective, minimize_rowwise
from jaxecon.errors import InputError, listing
from jaxecon.index.state import score_at
from jaxecon.linear.least_squares import linear_scorer
from jaxecon.numerics.linalg import mahalanobis
from jaxecon.results.display import pytree, static
from jaxecon.results.fit import Fit
from jaxecon.results.info import Capability
from jaxecon.rows.blocks import Rows
from jaxecon.runtime.compiling import compiled
from jaxecon.runtime.precision import real
from jaxecon.runtime.staging import Staged
from jaxecon.solvers.smooth.minimize import Options


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Unavailable:
    """Stands for a function that a pickle does not hold."""

    reason: str = ""

    def __call__(self, *_: Any) -> Any:
        raise InputError(self.reason)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class OwnState(FitState):
    """A traced program cannot be pickled, so a pickle holds the recipe and stages the function again."""

    function: Staged
    recipe: Recipe

    @staticmethod
    def _with_function(fields: dict[str, Any], function: Any) -> dict[str, Any]:
        def is_function(node: Any) -> bool:
            return isinstance(node, (Staged, _Unavailable))

        optimum = jax.tree.map(
            lambda node: function if is_function(node) else node, fields["optimum"], is_leaf=is_function
        )
        return fields | {"function": function, "optimum": optimum}

    def __getstate__(self) -> dict[str, Any]:
        return self._with_function(vars(self), _Unavailable())

    def __setstate__(self, fields: dict[str, Any]) -> None:
        function: Staged | _Unavailable
        try:
            function = fields["recipe"].staged()[0]
        except InputError as error:
            function = _Unavailable(str(error))
        vars(self).update(self._with_function(fields, function))

    def __deepcopy__(self, _: Any) -> "OwnState":
        return self


def _by_name(restricted: Fit, full: Fit) -> Any:
    """Return the full model's coefficients at the restricted fit, those that it lacks being zero."""
    if stray := set(restricted.names) - set(full.names):
        raise InputError(f"The full model has no coefficient {listing(sorted(stray))}, so the models are not nested.")
    return np.array([[name == other for other in restricted.names] for name in full.names], real()) @ restricted.coef


@pytree
@dataclasses.dataclass(frozen=True)
class _RowwiseRefit(Refit):
    loss: Staged
    start: Array
    likelihood: bool = static()

    def __call__(self, draw: Draw) -> tuple[Array, Array]:
        options = Options.checked("newton", None, None)
        optimum = minimize_rowwise(self.loss, draw.weigh(self.rows), self.start, options, self.likelihood)
        return self.results(optimum, self.for_scores(draw, self.rows))


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class RowwiseState(OwnState):
    likelihood: bool

    def refit(self, estimator: CovarianceEstimator) -> Refit:
        return _RowwiseRefit(self.rows, estimator, self.function, self.optimum.coef, self.likelihood)

    def score_statistic(self, fit: Fit, restricted: Fit) -> tuple[Array, Array]:
        objective = RowwiseObjective.of(self.function, self.rows, fit.can(Capability.LIKELIHOOD))
        return _rowwise_score(objective, _by_name(restricted, fit), self.optimum.keep)


@compiled()
def _rowwise_score(objective: RowwiseObjective, theta: Array, keep: Array) -> tuple[Array, Array]:
    local = objective.newton(theta)
    return mahalanobis(local.gradient, local.hessian, keep), local.value


@pytree
@dataclasses.dataclass(frozen=True)
class _CurveRefit(Refit):
    function: Staged
    start: Array
    fitted: Array

    def __call__(self, draw: Draw) -> tuple[Array, Array]:
        rows = self.rows._replace(y=self.fitted + (self.rows.y if draw.resid is None else draw.resid))
        linear, optimum = fit_curve(
            self.function, draw.weigh(rows), self.start, Options.checked("lm", None, 500, ("lm",))
        )
        return self.results(optimum, self.for_scores(draw, rows._replace(X=linear.X, y=linear.y)))


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class CurveState(OwnState):
    """Its rows are the regression of the residuals on the Jacobian."""

    def refit(self, estimator: CovarianceEstimator) -> Refit:
        rows = self.rows._replace(X=self.sample.designs)
        return _CurveRefit(rows, estimator, self.function, self.optimum.coef, self.outcome - rows.y)

    def score_statistic(self, fit: Fit, restricted: Fit) -> tuple[Array, Array]:
        given = Rows(self.sample.designs, self.outcome, self.rows.weights, self.rows.counts)
        rows, scorer = linearized(self.function, _by_name(restricted, fit), given), linear_scorer(len(fit.names))
        return score_at(scorer.theta, scorer, rows, self.optimum.keep, True)
