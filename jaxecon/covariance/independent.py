"""Covariances for independent rows."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jaxecon.covariance.sandwich import Covariance, CovarianceEstimator, Sandwich, Scorer, leverages
from jaxecon.numerics.elementwise import safe_divide
from jaxecon.numerics.linalg import masked_inverse
from jaxecon.rows.blocks import Rows
from jaxecon.rows.reduction import sum_rows
from jaxecon.runtime.precision import tolerance

ROBUST = ("HC0", "HC1", "HC2", "HC3")
_LEVERAGE_POWERS = {"HC2": 1.0, "HC3": 2.0}


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Independent(CovarianceEstimator):
    """The `"classical"`, `"expected"`, `"opg"` and `"HC0"` to `"HC3"` covariances."""

    kind: str

    @property
    def is_classical(self) -> bool:
        return self.kind == "classical"

    @property
    def trusts_model(self) -> bool:
        return self.kind in ("classical", "expected", "opg")

    def estimate(self, fit: Sandwich) -> Covariance:
        if self.kind in _LEVERAGE_POWERS:
            metric = fit.inverse_information()
            meat, pinned = sum_rows(_corrected_meat, fit.rows, self, fit.scorer, metric)
            return Covariance(fit.around(meat), fit.default_df(), undefined=metric @ pinned @ metric)
        if self.kind == "classical":
            matrix = fit.dispersion * fit.metric
        elif self.kind == "expected":
            matrix = fit.inverse_information()
        elif self.kind == "opg":
            matrix = masked_inverse(sum_rows(_outer_product, fit.rows, fit.scorer), fit.keep)
        else:
            meat = sum_rows(_meat, fit.rows, fit.scorer)
            matrix = fit.around(meat * (fit.nobs / fit.df_resid) if self.kind == "HC1" else meat)
        return Covariance(matrix, fit.default_df())


def _outer_product(block: Rows, scorer: Scorer) -> Array:
    return scorer.outer_product(block, safe_divide(1, block.weights))


def _meat(block: Rows, scorer: Scorer) -> Array:
    return scorer.outer_product(block, safe_divide(1, block.counts))


def _corrected_meat(block: Rows, estimator: Independent, scorer: Scorer, metric: Array) -> tuple[Array, Array]:
    """Divide each squared score by a power of `1 - leverage`. Also sum the information of rows of leverage one."""
    leverage, (left, right) = leverages(block, scorer, metric), scorer.information(block)
    pinned = leverage > 1 - tolerance(1e-10)
    divisor = block.counts * jnp.where(pinned, 1, 1 - leverage) ** _LEVERAGE_POWERS[estimator.kind]
    meat = scorer.outer_product(block, safe_divide(1.0 * ~pinned, divisor))
    return meat, jnp.einsum("rpn,rqn->pq", left * pinned, right)
