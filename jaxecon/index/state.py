"""A fitted index model, and the way from a model and a sample to one."""

import dataclasses
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxecon.core.finish import finish
from jaxecon.core.refit import Refit
from jaxecon.core.state import FitState, Nesting
from jaxecon.covariance.requests import Request
from jaxecon.covariance.sandwich import CovarianceEstimator
from jaxecon.data.names import distinct
from jaxecon.data.parameters import read_start
from jaxecon.data.sample import Sample
from jaxecon.errors import InputError, Status
from jaxecon.index.likelihood import maximize
from jaxecon.index.model import Model
from jaxecon.index.objective import IndexObjective, IndexScorer
from jaxecon.index.prediction import Predictor
from jaxecon.index.refit import from_estimate
from jaxecon.numerics.linalg import inverse, mahalanobis
from jaxecon.results.fit import Fit
from jaxecon.results.info import Info
from jaxecon.rows.blocks import Rows
from jaxecon.rows.reduction import stepwise, sum_rows
from jaxecon.runtime.compiling import compiled
from jaxecon.runtime.control import is_traced
from jaxecon.solvers.smooth.minimize import Options


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class IndexState(FitState):
    scale: Any = None  # what the model removed from the outcome

    @property
    def scorer(self) -> IndexScorer:
        return cast(IndexScorer, self.optimum.scorer)

    def refit(self, estimator: CovarianceEstimator) -> Refit:
        intercepts = self.sample.intercepts(self.rows)
        return from_estimate(self.rows, estimator, self.optimum, self.scorer.loss, self.scale, intercepts).trimmed()

    def doubts(self, fields: dict[str, Any]) -> list[str]:
        return self.scorer.loss.model.doubts(fields["stats"], fields["df_resid"])

    def nesting(self, fit: Fit) -> Nesting:
        sample, others = self.sample, {"offset", "time", *self.request.per_row()}
        given = dict(fit.regression("nesting").arguments) | sample.vectors
        fixed = {name: getattr(values, "codes", values) for name, values in given.items() if name not in others}
        offset = sample.layout.pack(sample.vectors["offset"]) if "offset" in sample.vectors else None
        return Nesting(sample.used_designs(), offset, fixed)

    def score_statistic(self, fit: Fit, restricted: Fit) -> tuple[Array, Array]:
        own = restricted.info.predictor and restricted.info.predictor.regression()
        if not own or own.model != fit.regression("score_test").model:
            raise InputError(
                f"score_test cannot compare {restricted.info.title} with {fit.info.title}. Use je.lr_test."
            )
        small = cast(IndexState, restricted.state("score_test"))
        old, new, rows = small.request.layout(small.sample), self.request.layout(self.sample), small.rows
        if old != new:
            rows = jax.tree.map(lambda leaf: new.pack(old.unpack(leaf), leaf.dtype), rows)
        point = _reproduce(small.scorer, rows, self.scorer, self.rows, self.optimum.keep)
        return score_at(point, self.scorer, self.rows, self.optimum.keep, self.optimum.least_squares)


@compiled()
def _reproduce(small: IndexScorer, small_rows: Rows, large: IndexScorer, rows: Rows, keep: Array) -> Array:
    """Return the full model's working coefficients that give the restricted fit's margins."""

    def term(block: Rows, restricted: Rows) -> tuple[Array, Array]:
        view = large.loss.view(block)
        wanted = small.loss.margins(small.loss.view(restricted).at(small.theta), restricted)
        shortfall = (wanted - large.loss.margins(view.at(large.theta), block)) * block.weights
        design = large.loss.margin_design(block) if large.loss.basis is None else view.dense()
        return jnp.einsum("cpn,cqn->pq", design * block.weights, design), jnp.einsum("cpn,cn->p", design, shortfall)

    moments, target = sum_rows(term, rows, beside=(small_rows,))
    return large.theta + inverse(moments, keep) @ target


@stepwise("least_squares")
def score_at(theta: Array, scorer: IndexScorer, rows: Rows, keep: Array, least_squares: bool) -> tuple[Array, Array]:
    """Return the score statistic, and the objective as a fit reports it."""
    value, gradient, hessian, _ = IndexObjective.of(scorer.loss, rows).newton(theta)
    return _score(value, gradient, hessian, keep, rows, scorer.loss.model, least_squares)


@compiled("model", "least_squares")
def _score(
    value: Array, gradient: Array, hessian: Array, keep: Array, rows: Rows, model: Model, least_squares: bool
) -> tuple[Array, Array]:
    stat, value = mahalanobis(gradient, hessian, keep), value + model.summed_constant(rows)
    return (stat * rows.counts.sum() / (2 * value), 2 * value) if least_squares else (stat, value)


def fit_likelihood(
    model: Model,
    sample: Sample,
    rows: Rows,
    request: Request,
    options: Options,
    start: Any = None,
    *,
    scale: Any = None,
    predictor: Predictor | None = None,
    outcome: Any = None,
) -> Fit:
    """Maximize the likelihood of `rows`, the packed sample. Residuals are measured from the packed `outcome`."""
    names = distinct(model.names(tuple(coding.names for coding in sample.codings)))
    raw_start = None if start is None else model.unconstrain(jnp.asarray(read_start(start, names)), scale)
    rows, optimum = maximize(model, rows, sample.intercepts(rows), raw_start, options, scale)
    if start is not None and not is_traced(optimum) and np.asarray(optimum.status) == Status.BAD_INPUT:
        raise InputError("The likelihood is not finite at start.")
    state = IndexState(sample=sample, rows=rows, optimum=optimum, request=request, outcome=outcome, scale=scale)
    predictor = predictor or Predictor.of(model, sample)
    info = Info(model.title, names, model.capabilities, predictor, remarks=model.remarks(), counted=model.counted)
    return finish(state, info)
