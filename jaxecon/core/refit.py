"""Fit a model again on its own rows, under other weights or with other residuals."""

import dataclasses
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxecon.core.inference import infer
from jaxecon.core.optimum import Optimum
from jaxecon.covariance.sandwich import CovarianceEstimator
from jaxecon.errors import Status
from jaxecon.rows.blocks import Rows
from jaxecon.rows.layout import bucket
from jaxecon.runtime.control import is_traced, namespace


class Draw(NamedTuple):
    """How one resample differs: each row's multiple, and in least squares perhaps other residuals."""

    multiples: Array
    resid: Array | None = None

    def weigh(self, rows: Rows) -> Rows:
        return rows._replace(weights=rows.weights * self.multiples, counts=rows.counts * self.multiples)


@dataclasses.dataclass(frozen=True)
class Refit:
    """Returns a draw's coefficients and standard errors. It is a pytree."""

    rows: Rows  # that a draw reweights. In least squares their `y` is the residuals.
    estimator: CovarianceEstimator

    def __call__(self, draw: Draw) -> tuple[Array, Array]:
        raise NotImplementedError

    def coefficients(self, draw: Draw) -> Array:
        return self(draw)[0]

    def for_scores(self, draw: Draw, rows: Rows) -> Rows:
        """Return the rows for a covariance. A cluster drawn m times adds m outer products, not m² of them."""
        if self.estimator.clusters is None:
            return draw.weigh(rows)
        return rows._replace(weights=rows.weights * jnp.sqrt(draw.multiples))

    def results(self, optimum: Optimum, scored: Rows) -> tuple[Array, Array]:
        """Return the coefficients and standard errors, NaN where the refit has none."""
        ended = (optimum.status == Status.OK) | (optimum.status == Status.SEPARATED)
        vcov = infer(self.estimator, scored, dataclasses.replace(optimum, tested=None), 0).fields["vcov"]
        absent = ~ended | optimum.collinear | optimum.unbounded
        return jnp.where(absent, jnp.nan, optimum.coef), jnp.sqrt(jnp.diagonal(vcov))

    def trimmed(self) -> Self:
        """Cut the padding of a lone block, which is cheap in one fit and dear in a thousand."""
        if len(self.rows.weights) > 1 or is_traced(self):
            return self
        length = bucket(int(np.flatnonzero(self.rows.weights)[-1]) + 1, 4)
        rows, estimator = jax.tree.map(lambda leaf: namespace(leaf)[1][..., :length], (self.rows, self.estimator))
        return dataclasses.replace(self, rows=rows, estimator=estimator)
