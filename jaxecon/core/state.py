"""The interface through which everything that follows a fit reaches its data."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxecon.core import inference
from jaxecon.core.optimum import Optimum
from jaxecon.core.refit import Refit
from jaxecon.covariance.requests import Request, Vcov
from jaxecon.covariance.sandwich import CovarianceEstimator, Freedom
from jaxecon.data.sample import Sample
from jaxecon.errors import InputError
from jaxecon.results.display import derived
from jaxecon.results.fit import Fit
from jaxecon.rows.blocks import Rows
from jaxecon.runtime.control import is_traced, namespace


class Nesting(NamedTuple):
    """What decides whether one regression is a special case of another on the same rows."""

    designs: tuple[Array, ...]  # packed, as the offset is
    offset: Array | None
    fixed: dict[str, Any]  # the values for each row, such as limits, that must be the same in both
    extras: frozenset[str] = frozenset()  # its parameters that are not among the coefficients


class Applied(NamedTuple):
    """The covariance that a fit reports."""

    estimator: CovarianceEstimator
    working_vcov: Array
    whitening: Any
    notes: tuple[str, ...]


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class FitState:
    """A fitted model. Each family has a subclass, and `finish` turns any of them into a `Fit`.

    The optimum gives the scores and the bread. What else applies is declared by the fit's `Capability`.
    """

    sample: Sample
    rows: Rows  # those that the scores are of
    optimum: Optimum
    request: Request
    outcome: Any  # for each row of the sample, packed; None if it is not a point
    applied: Applied = None  # type: ignore[assignment]  # set by `finish`

    def infer(self, estimator: CovarianceEstimator) -> inference.Inferred:
        return inference.infer(estimator, self.rows, self.optimum, self.sample.n_dropped)

    def refit(self, estimator: CovarianceEstimator) -> Refit:
        """Return what fits the model again on a resample, with standard errors by this estimator."""
        raise InputError("This model cannot be fitted again on a resample, so it has no bootstrap.")

    def nesting(self, fit: Fit) -> Nesting | None:
        """Return None if only the user can know what the model nests."""
        return None

    def score_statistic(self, fit: Fit, restricted: Fit) -> tuple[Array, Array]:
        """Return the score test's statistic at the restricted fit, and this model's objective there."""
        raise InputError(f"score_test is not defined for this model ({fit.info.title}).")

    def doubts(self, fields: dict[str, Any]) -> list[str]:
        """Say what in a concrete fit's numbers tells against a covariance that trusts the model."""
        return []

    def why_no_se(self) -> str | None:
        """Name the model's own reason for a missing standard error, if it has one."""
        return None

    def split(self, fit: Fit) -> Iterator[Fit]:
        """Yield the members of a fit that has a leading axis of its own, each with its data."""
        return (self.pick(fit, j) for j in range(len(fit.coef)))

    def pick(self, fit: Fit, index: Any) -> Fit:
        raise NotImplementedError

    def freedom(self) -> Freedom:
        """Return the contrasts' own degrees of freedom, under a covariance that gives them such."""
        found = self.applied.estimator.freedom(self.optimum.scorer, self.rows, self.applied.whitening)
        assert found is not None
        return found

    def overall(self, fit: Fit) -> tuple[Array, Array]:
        """Finish the overall F test where its degrees of freedom were left for later."""
        if not is_traced(stat := fit.stats["overall_unscaled"]) and np.isnan(stat):
            return stat, stat
        _, stat, (df, factor) = namespace(stat, inference.overall_freedom(self.freedom(), self.optimum))
        return stat * factor, df

    def with_vcov(self, fit: Fit, vcov: Vcov) -> Fit:
        from jaxecon.core.finish import finish

        request = self.request.switched(vcov, self.sample)
        return finish(dataclasses.replace(self, request=request), fit.info, known=self.applied.notes)

    @derived
    def resid(self, fit: Fit) -> Array:
        fitted = fit.fitted
        if self.outcome is None:
            raise InputError(f"resid is not defined for this model ({fit.info.title}): the outcome is not a point.")
        xp, y, fitted = namespace(self.sample.layout.unpack(self.outcome), fitted)
        if fit.predictor("resid").outcomes():
            y = y[:, None] == xp.arange(fitted.shape[-1])
        return y - fitted

    @derived
    def influence(self) -> Array:
        return self.request.layout(self.sample).unpack(inference.influence(self.rows, self.optimum)).T

    @derived
    def leverage(self) -> Array:
        return self.request.layout(self.sample).unpack(inference.leverage(self.rows, self.optimum))
