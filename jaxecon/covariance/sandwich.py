"""What a covariance estimator is given and what it returns."""

import dataclasses
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxecon.numerics.linalg import masked_inverse
from jaxecon.rows.blocks import Rows
from jaxecon.rows.groups import Groups
from jaxecon.rows.reduction import sum_rows
from jaxecon.runtime.compiling import compiled


class Scorer(Protocol):
    """The `q` estimating functions at the estimate, row by row, each times the row's total weight. It is a pytree."""

    def scores(self, block: Rows) -> Array:
        """Return them as `(q, rows)`. For a loss they are its gradients."""

    def outer_product(self, block: Rows, multiplier: Array) -> Array:
        """Return the sum of the scores' outer products, each times its row's multiplier."""

    def information(self, block: Rows) -> tuple[Array, Array]:
        """Return two `(r, q, rows)` arrays: a row's working information is the sum of their `r` outer products."""

    def as_regression(self, block: Rows) -> tuple[Array, Array] | None:
        """Return `(q, rows)` regressors `x` and residuals `e` if a row's information is `x x'` and its score `x e`."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sandwich:
    """A fit of `p` working coefficients. To first order they move by `-bread` times the summed scores."""

    scorer: Scorer
    rows: Rows
    bread: Array  # `(p, q)`
    metric: Array  # `(p, p)`, the inverse Hessian; for a loss it is the bread
    keep: Array
    to_coef: Array
    dispersion: Array
    nobs: Array
    df_resid: Array
    least_squares: bool = dataclasses.field(metadata={"static": True})

    def around(self, meat: Array) -> Array:
        return _around(self.bread, meat)

    def information(self) -> Array:
        """Return the working information, which leverages are measured against."""
        return sum_rows(_information, self.rows, self.scorer)

    def inverse_information(self) -> Array:
        return self.metric if self.least_squares else masked_inverse(self.information(), self.keep)

    def default_df(self) -> Array | None:
        """Return the t degrees of freedom in least squares, and None for the normal elsewhere."""
        return self.df_resid if self.least_squares else None


@compiled()
def _around(bread: Array, meat: Array) -> Array:
    return bread @ meat @ bread.T


def _information(block: Rows, scorer: Scorer) -> Array:
    return jnp.einsum("rpn,rqn->pq", *scorer.information(block))


def leverages(block: Rows, scorer: Scorer, inverse_information: Array) -> Array:
    """Return each observation's share of the information in its own direction."""
    left, right = scorer.information(block)
    return ((inverse_information @ left) * right).sum((0, 1)) / jnp.maximum(block.counts, 1)


class Covariance(NamedTuple):
    """A covariance in working coordinates."""

    matrix: Array
    df: Array | None  # one number, or one for each coefficient
    undefined: Array | None = None  # spans the directions in which no standard error exists
    stats: dict[str, Array] = {}  # noqa: RUF012
    valid: Any = True
    score_sizes: Array | None = None  # if the scores are summed, their root sums of squares, which set the rounding
    whitening: Any = None  # what `CovarianceEstimator.freedom` needs


class Freedom(Protocol):
    """Degrees of freedom that depend on what is tested. Contrasts are rows over the working coefficients."""

    def each(self, contrasts: Array) -> Array:
        """Return those of each contrast's t."""

    def joint(self, contrasts: ArrayLike, tested: ArrayLike) -> tuple[Array, Array]:
        """Return the denominator's of the F test of the `tested` contrasts, and the factor on that statistic."""

    def is_affordable(self, contrasts: int) -> bool:
        """Say whether a joint test of so many contrasts is cheap enough to make unasked."""


class CovarianceEstimator:
    """One way to estimate a covariance, with whatever it needs for each row. It is a pytree."""

    kind: str
    why_undefined = "they rest on a row whose leverage is one"

    @property
    def clusters(self) -> Groups | None:
        """The first set of clusters, if there is one."""
        return None

    @property
    def is_classical(self) -> bool:
        return False

    @property
    def trusts_model(self) -> bool:
        """Whether it assumes that the model is right, and so needs no residual degrees of freedom."""
        return False

    def estimate(self, fit: Sandwich) -> Covariance:
        raise NotImplementedError

    def freedom(self, scorer: Scorer, rows: Rows, whitening: Any) -> Freedom | None:
        """Return None if all contrasts have the same degrees of freedom."""
        return None
