"""A fitted linear regression."""

import dataclasses
from typing import Any

import numpy as np

from jaxecon.core.finish import finish
from jaxecon.core.refit import Refit
from jaxecon.core.state import Nesting
from jaxecon.covariance.sandwich import CovarianceEstimator
from jaxecon.errors import InputError
from jaxecon.index.prediction import Predictor
from jaxecon.index.state import IndexState
from jaxecon.linear.least_squares import Linear
from jaxecon.linear.refit import on_residuals
from jaxecon.numerics.distributions import f_tail
from jaxecon.results.fit import Fit
from jaxecon.results.info import Capability, Info
from jaxecon.runtime.control import is_traced, namespace

REGRESSION = Capability.LEAST_SQUARES | Capability.LINEAR_RESIDUALS
WHITENED = REGRESSION | Capability.OWN_COLUMNS
WEIGHTED = WHITENED | Capability.OWN_ROWS


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class LinearState(IndexState):
    """Its rows are those that were solved on: whitened for GLS, and with any constraints substituted."""

    def finished(self, title: str, capabilities: Capability) -> Fit:
        predictor = Predictor.of(Linear(), self.sample)
        return finish(self, Info(title, self.sample.codings[0].names, capabilities, predictor))

    def refit(self, estimator: CovarianceEstimator) -> Refit:
        return on_residuals(self.rows, estimator, self.optimum, self.scorer).trimmed()

    def nesting(self, fit: Fit) -> Nesting:
        unpack = self.sample.layout.unpack
        _, weights = namespace(unpack(self.rows.weights))
        return Nesting(self.rows.X, self.rows.offset, {"weights": weights / weights.sum(), "y": unpack(self.rows.y)})

    def anova(self, fit: Fit) -> tuple[dict[str, Any], list[str]]:
        """Return as columns each term's sum of squares given those before it, with its F test; and the terms."""
        if is_traced(fit):
            raise InputError("anova needs a concrete fit.")
        if not fit.info.vcov.classical:
            raise InputError(
                "anova's F tests assume the classical covariance. Use je.wald, or fit.with_vcov('classical')."
            )
        coding, keep = self.sample.codings[0], np.asarray(self.optimum.keep)
        first = int(coding.intercept)
        # The working coordinates are triangular in the columns, so the Cholesky factor adds the columns in order.
        factor = np.linalg.cholesky(np.linalg.inv(np.asarray(self.optimum.bread)[np.ix_(keep, keep)]))
        squares = ((np.asarray(self.optimum.theta)[keep] @ factor) ** 2)[first:]
        rounding = (np.abs(np.asarray(fit.coef)) <= np.asarray(fit.stats["noise"]))[keep][first:]
        by_column = np.asarray(coding.terms, object)[keep][first:]
        places = {term: j for j, term in enumerate(dict.fromkeys(by_column))}
        owners = np.array([places[term] for term in by_column], int)
        df = np.append(np.bincount(owners), int(fit.df_resid))
        sums = np.append(np.bincount(owners, squares), float(fit.stats["rss"]))
        # In a perfect fit, terms after the last real one explain only rounding.
        idle = np.logical_and.accumulate((np.bincount(owners, ~rounding) == 0)[::-1])[::-1]
        with np.errstate(all="ignore"):
            means = sums / df
            stats = np.where(np.append(idle, True), np.nan, means / means[-1])
        columns = {"df": df, "sum_sq": sums, "mean_sq": means, "F": stats, "pvalue": f_tail(stats, df, df[-1])}
        return columns, [*places, "Residuals"]
