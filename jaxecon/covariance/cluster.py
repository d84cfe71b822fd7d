"""Cluster-robust covariances."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxecon.covariance.sandwich import Covariance, CovarianceEstimator, Sandwich
from jaxecon.errors import InputError, choose
from jaxecon.numerics.factorizations import eigh, inverse_root
from jaxecon.numerics.linalg import absolute, mask_to_identity
from jaxecon.rows.groups import Groups
from jaxecon.runtime.compiling import compiled
from jaxecon.runtime.derivatives import frozen
from jaxecon.runtime.precision import tolerance

MAX_WAYS = 6


class Cluster:
    """A covariance that allows any correlation among rows with the same label.

    Give one set of labels, or several for multiway clustering; each is a vector or a column name.
    `kind` is `"CR0"` (no correction), `"CR1"` (Stata's), `"CR2"` (Bell-McCaffrey, with Satterthwaite
    degrees of freedom) or `"CR3"` (the jackknife).

    >>> fit = je.ols("lwg ~ inc", je.datasets.mroz(), vcov=je.Cluster("age"))
    """

    def __init__(self, ids: Any, *more_ids: Any, kind: str = "CR1") -> None:
        self.ids = (ids, *more_ids)
        self.kind = choose("kind", kind, ("CR0", "CR1", "CR2", "CR3"))
        if len(self.ids) > MAX_WAYS:
            raise InputError(f"Cluster takes at most {MAX_WAYS} sets of labels, not {len(self.ids)}.")


class OneWay(NamedTuple):
    """The estimate for one grouping."""

    meat: Array
    squares: Array  # of the scores, over all rows
    df: Array | None = None
    undefined: Array | None = None
    whitening: Any = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Clustered(CovarianceEstimator):
    """CR0 or CR1 on coded labels: one grouping for each way, then their intersections."""

    groupings: tuple[Groups, ...]
    signs: tuple[int, ...] = dataclasses.field(metadata={"static": True})  # in inclusion and exclusion
    kind: str = dataclasses.field(metadata={"static": True})

    @property
    def ways(self) -> int:
        return len(self.signs).bit_length()

    @property
    def clusters(self) -> Groups:
        return self.groupings[0]

    @compiled()
    def estimate(self, fit: Sandwich) -> Covariance:
        counts = [grouping.count(fit.rows) for grouping in self.groupings]
        terms = [self.one_way(fit, way, count) for way, count in enumerate(counts)]
        stats, first = {"n_clusters": jnp.stack(counts[: self.ways])}, terms[0]
        fewest, undefined = stats["n_clusters"].min(), first.undefined
        matrix = fit.around(jnp.stack([sign * term.meat for sign, term in zip(self.signs, terms, strict=True)]).sum(0))
        if self.ways > 1:
            undefined = jax.tree.map(lambda *own: sum(own), *(term.undefined for term in terms[: self.ways]))
            matrix, stats["clipped"] = _clipped(fit, matrix)
        df, sizes = fewest - 1.0 if first.df is None else first.df, jnp.sqrt(frozen(first.squares))
        return Covariance(matrix, df, undefined, stats, fewest > 1, sizes, first.whitening)

    def one_way(self, fit: Sandwich, way: int, count: Array) -> OneWay:
        sums, squares = self.groupings[way].totals(fit.scorer.scores, fit.bread.shape[1], fit.rows)
        small_sample = count / (count - 1) * ((fit.nobs - 1) / fit.df_resid if fit.least_squares else 1)
        return OneWay(sums.T @ sums * (small_sample if self.kind == "CR1" else 1), squares)


def _clipped(fit: Sandwich, matrix: Array) -> tuple[Array, Array]:
    """Remove negative eigenvalues, in coordinates where the Hessian is the identity so that units cannot matter."""
    metric = mask_to_identity(fit.metric, fit.keep)
    whiten = inverse_root(metric) * fit.keep
    whitened, back = whiten.T @ matrix @ whiten, metric @ whiten
    values = eigh(whitened)[0]
    negative = values[0] < -tolerance(1e-10) * values[-1]
    return jnp.where(negative, back @ (whitened + absolute(whitened)) @ back.T / 2, matrix), negative
