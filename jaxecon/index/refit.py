"""Fit an index model to a resample."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxecon.core.optimum import Optimum
from jaxecon.core.refit import Draw, Refit
from jaxecon.covariance.sandwich import CovarianceEstimator
from jaxecon.index.likelihood import summarize_search
from jaxecon.index.loss import IndexLoss
from jaxecon.index.search import Search, search
from jaxecon.results.display import pytree
from jaxecon.rows.blocks import Rows
from jaxecon.runtime.compiling import compiled
from jaxecon.runtime.derivatives import frozen
from jaxecon.solvers.smooth.minimize import Options


@pytree
@dataclasses.dataclass(frozen=True)
class IndexRefit(Refit):
    """Refits start from the estimate and keep its centering, so that all draws share one design."""

    loss: IndexLoss
    start: Array
    scale: Any
    spanned: Array  # the columns that the fit itself kept
    intercepts: tuple[bool, ...] = dataclasses.field(metadata={"static": True})

    def __call__(self, draw: Draw) -> tuple[Array, Array]:
        found, optimum, null = self.solve(draw.weigh(self.rows))
        raw = found.loss.to_raw(self.rows) @ found.minimum.theta
        involved = (jax.jacfwd(self.loss.model.constrain)(raw, self.scale) != 0) & (null != 0).any(1)
        optimum = dataclasses.replace(optimum, unbounded=optimum.unbounded | involved.any(1))
        return self.results(optimum, self.for_scores(draw, self.rows)._replace(limits=found.limits))

    def solve(self, drawn: Rows) -> tuple[Search, Optimum, Array]:
        """Also return the directions that the resample has lost. The coefficients in them change their meaning."""
        options, start = Options.checked("newton", None, None), frozen(self.start)
        found = search(
            self.loss.model, frozen(drawn), self.intercepts, start, options, jnp.asarray(True), self.loss, self.spanned
        )
        limited = drawn._replace(limits=found.limits)
        optimum = summarize_search(limited, found._replace(limits=None), self.intercepts, self.scale, None)
        return found, optimum, found.loss.null(drawn) * (found.independent != self.spanned)


@compiled("intercepts")
def from_estimate(
    rows: Rows,
    estimator: CovarianceEstimator,
    optimum: Optimum,
    loss: IndexLoss,
    scale: Any,
    intercepts: tuple[bool, ...],
) -> IndexRefit:
    start, centered = loss.to_raw(rows) @ optimum.theta, IndexLoss(loss.model, loss.centers)
    return IndexRefit(rows._replace(limits=None), estimator, centered, start, scale, optimum.independent, intercepts)
