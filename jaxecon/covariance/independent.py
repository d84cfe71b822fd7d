"""Covariances for independent rows."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jaxecon.covariance.sandwich import Covariance, Sandwich
from jaxecon.numerics.elementwise import safe_divide
from jaxecon.numerics.linalg import inverse
from jaxecon.rows.blocks import Rows, sum_rows
from jaxecon.runtime.precision import tolerance

ROBUST = ("HC0", "HC1", "HC2", "HC3")


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Independent:
    """The `"classical"`, `"expected"`, `"opg"` and `"HC0"` to `"HC3"` covariances."""

    kind: str

    def estimate(self, fit: Sandwich) -> Covariance:
        if self.kind in ("HC2", "HC3"):
            return _leverage_corrected(fit, 0.5 if self.kind == "HC2" else 1.0)
        if self.kind == "classical":
            matrix = fit.dispersion * fit.bread
        elif self.kind == "expected":
            matrix = inverse(fit.information(), fit.keep)
        elif self.kind == "opg":
            outer = sum_rows(lambda block: fit.scorer.outer_product(block, safe_divide(1, block.weights)), fit.rows)
            matrix = inverse(outer, fit.keep)
        else:
            meat = sum_rows(lambda block: fit.scorer.outer_product(block, safe_divide(1, block.counts)), fit.rows)
            matrix = fit.around(meat) * (fit.nobs / fit.df_resid if self.kind == "HC1" else 1)
        return Covariance(matrix, fit.default_df())


def _leverage_corrected(fit: Sandwich, power: float) -> Covariance:
    """Divide each score by `(1 - leverage)^power`. What rests on a row of leverage one has no standard error."""
    metric = fit.bread if fit.least_squares else inverse(fit.information(), fit.keep)

    def term(block: Rows) -> tuple[Array, Array]:
        left, right = fit.scorer.information(block)
        leverage = ((metric @ left) * right).sum((0, 1)) / jnp.maximum(block.counts, 1)
        pinned = leverage > 1 - tolerance(1e-10)
        divisor = block.counts * jnp.where(pinned, 1, 1 - leverage) ** (2 * power)
        meat = fit.scorer.outer_product(block, safe_divide(1.0 * ~pinned, divisor))
        return meat, jnp.einsum("rpn,rqn->pq", left * pinned, right)

    meat, pinned = sum_rows(term, fit.rows)
    return Covariance(fit.around(meat), fit.default_df(), undefined=metric @ pinned @ metric)
