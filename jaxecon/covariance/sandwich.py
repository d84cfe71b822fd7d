"""What a covariance estimator is given and what it returns."""

from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array

from jaxecon.rows.blocks import Rows, sum_rows


class Scorer(Protocol):
    """A loss's derivatives at the estimate, row by row, each times the row's total weight."""

    def scores(self, block: Rows) -> Array:
        """Return the gradients, `(p, rows)`."""

    def outer_product(self, block: Rows, multiplier: Array) -> Array:
        """Return the sum of the scores' outer products, each times its row's multiplier."""

    def information(self, block: Rows) -> tuple[Array, Array]:
        """Return two `(r, p, rows)` arrays: a row's working information is the sum of their `r` outer products."""


class Sandwich(NamedTuple):
    """A fit, in its working coordinates."""

    scorer: Scorer
    rows: Rows
    bread: Array
    keep: Array
    to_coef: Array
    dispersion: Array | float
    nobs: Array
    df_resid: Array
    least_squares: bool

    def around(self, meat: Array) -> Array:
        return self.bread @ meat @ self.bread

    def information(self) -> Array:
        """Return the working information, which leverages are measured against."""
        return sum_rows(lambda block: jnp.einsum("rpn,rqn->pq", *self.scorer.information(block)), self.rows)

    def default_df(self) -> Array | None:
        """Return the t degrees of freedom in least squares, and None for the normal elsewhere."""
        return self.df_resid if self.least_squares else None


class Covariance(NamedTuple):
    """A covariance in working coordinates."""

    matrix: Array
    df: Array | None
    undefined: Array | None = None  # spans the directions in which no standard error exists
    stats: dict[str, Array] = {}  # noqa: RUF012
    valid: Any = True
