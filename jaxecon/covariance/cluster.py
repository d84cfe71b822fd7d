"""Cluster-robust covariances."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxecon.covariance.sandwich import Covariance, Sandwich
from jaxecon.errors import InputError, choose
from jaxecon.numerics.elementwise import safe_divide
from jaxecon.numerics.factorizations import cholesky, eigh, inverse_root
from jaxecon.numerics.linalg import absolute, inverse_sqrt, mask_to_identity
from jaxecon.rows.blocks import Rows, fold_rows
from jaxecon.runtime.control import pvary
from jaxecon.runtime.precision import tolerance

MAX_WAYS = 6
_CHUNK_ENTRIES = 2**23
_GROUP = 16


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


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Groups:
    """Each row's cluster as a code below `size`, and the term's sign in inclusion and exclusion."""

    codes: Array
    size: int = dataclasses.field(metadata={"static": True})
    sign: int = dataclasses.field(metadata={"static": True})

    def totals(self, values: Callable[[Rows], Array], shape: tuple[int, ...], rows: Rows) -> Array:
        """Sum `(*shape, rows)` values within clusters. Codes outside the range are left out."""

        def add(total: Array, block: Rows) -> Array:
            return total.at[block.extra].add(jnp.moveaxis(values(block), -1, 0), mode="drop")

        return fold_rows(add, jnp.zeros((self.size, *shape), rows.weights.dtype), rows._replace(extra=self.codes))

    def count(self, rows: Rows) -> Array:
        """Count the clusters that have any observations."""
        return (jnp.zeros(self.size, rows.counts.dtype).at[self.codes].add(rows.counts) > 0).sum()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Clustered:
    """A `Cluster` request on coded labels: one grouping for each way, then their intersections."""

    groupings: tuple[Groups, ...]
    kind: str = dataclasses.field(metadata={"static": True})
    ways: int = dataclasses.field(metadata={"static": True})

    def estimate(self, fit: Sandwich) -> Covariance:
        counts = [grouping.count(fit.rows) for grouping in self.groupings]
        terms = [self._one_way(fit, grouping, count) for grouping, count in zip(self.groupings, counts, strict=True)]
        stats = {"n_clusters": jnp.stack(counts[: self.ways])}
        fewest = stats["n_clusters"].min()
        meat, df, undefined = terms[0]
        if self.ways > 1:
            meat = jnp.stack([g.sign * term[0] for g, term in zip(self.groupings, terms, strict=True)]).sum(0)
            undefined = None if undefined is None else sum(term[2] for term in terms[: self.ways])
            matrix, stats["clipped"] = _clipped(fit, meat)
        else:
            matrix = fit.around(meat)
        return Covariance(matrix, fewest - 1.0 if df is None else df, undefined, stats, valid=fewest > 1)

    def _one_way(self, fit: Sandwich, grouping: Groups, count: Array) -> tuple[Array, Any, Any]:
        sums = grouping.totals(fit.scorer.scores, fit.keep.shape, fit.rows)
        if self.kind in ("CR2", "CR3"):
            meat, df, undefined = _adjusted(fit, grouping, sums, self.kind, with_df=self.ways == 1)
            return meat * ((count - 1) / count if self.kind == "CR3" else 1), df, undefined
        small_sample = count / (count - 1) * ((fit.nobs - 1) / fit.df_resid if fit.least_squares else 1)
        return sums.T @ sums * (small_sample if self.kind == "CR1" else 1), None, None


def _clipped(fit: Sandwich, meat: Array) -> tuple[Array, Array]:
    """Remove negative eigenvalues, in coordinates where the bread is the identity so that units cannot matter."""
    root = cholesky(mask_to_identity(fit.bread, fit.keep)).T * fit.keep
    whitened = root.T @ meat @ root
    values = eigh(whitened)[0]
    negative = values[0] < -tolerance(1e-10) * values[-1]
    return root @ jnp.where(negative, (whitened + absolute(whitened)) / 2, whitened) @ root.T, negative


def _adjusted(fit: Sandwich, grouping: Groups, sums: Array, kind: str, with_df: bool) -> tuple[Array, Any, Any]:
    """Return the CR2 or CR3 meat, CR2's degrees of freedom, and the directions where CR3 does not exist.

    With the information whitened to the identity and `M` a cluster's share of it, multiplying the cluster's
    residuals by `(I - H_gg)^a` multiplies its score by `(I - M)^a`. So all matrices here are p by p.
    """
    size = len(fit.keep)
    information = mask_to_identity(fit.information(), fit.keep)
    root = inverse_root(information) * fit.keep
    contrasts = fit.to_coef @ root

    def moments(shares: Array, scores: Array) -> dict[str, Array]:
        rest = jnp.eye(size, dtype=shares.dtype) - root.T @ shares @ root
        half = jax.vmap(inverse_sqrt)(rest)
        adjustment = half if kind == "CR2" else half @ half
        adjusted = jnp.einsum("gpq,gq->gp", adjustment, scores @ root)
        found = {"meat": adjusted.T @ adjusted}
        if kind == "CR3":
            found["lost"] = (jnp.eye(size, dtype=rest.dtype) - adjustment @ rest).sum(0)
        elif with_df:
            found |= _satterthwaite_moments(rest, half, contrasts)
        return found

    total = _sum_over_clusters(moments, fit, grouping, sums)
    unwhiten = information @ root
    meat = unwhiten @ total["meat"] @ unwhiten.T
    if kind == "CR3":
        return meat, None, root @ total["lost"] @ root.T
    if not with_df:
        return meat, None, None
    spread = total["squares"] + jnp.square(total["cross"]).sum((1, 2))
    return meat, jnp.maximum(safe_divide(total["trace"] ** 2, spread), 1), None


def _satterthwaite_moments(rest: Array, half: Array, contrasts: Array) -> dict[str, Array]:
    """Sum what gives `tr(P)² / |P|²` for each coefficient, where the G by G matrix `P` is diagonal plus rank p."""
    share = jnp.eye(rest.shape[-1], dtype=rest.dtype) - rest
    reach = contrasts @ half
    loading = reach @ share
    diagonal = ((loading @ rest) * reach).sum(-1)
    return {
        "trace": diagonal.sum(0),
        "squares": (diagonal**2 - jnp.square(loading).sum(-1) ** 2).sum(0),
        "cross": jnp.einsum("gkp,gkq->kpq", loading, loading),
    }


def _sum_over_clusters(moments: Callable[..., Any], fit: Sandwich, grouping: Groups, sums: Array) -> Any:
    """Sum `moments(informations, scores)` over clusters, holding a bounded number of their matrices at once."""
    size = len(fit.keep)
    group = min(_GROUP, grouping.size)
    groups = min(-(-grouping.size // group), max(1, _CHUNK_ENTRIES // (group * size * size)))
    chunk = groups * group
    sums = jnp.pad(sums, ((0, -len(sums) % chunk), (0, 0))).reshape(-1, groups, group, size)
    last_code = grouping.codes.max()

    def outer(block: Rows) -> Array:
        left, right = fit.scorer.information(block)
        return (left[:, :, None] * right[:, None]).sum(0)

    def add_group(total: Any, inputs: tuple[Array, Array, Array]) -> tuple[Any, None]:
        first, *arrays = inputs
        # Traced labels reserve a code for every row, and most go unused.
        return lax.cond(first <= last_code, lambda: jax.tree.map(jnp.add, total, moments(*arrays)), lambda: total), None

    def add_chunk(total: Any, inputs: tuple[Array, Array]) -> tuple[Any, None]:
        first, scores = inputs
        codes = jnp.where(grouping.codes >= first, grouping.codes - first, chunk)
        shares = Groups(codes, chunk, 1).totals(outer, (size, size), fit.rows)
        firsts = first + group * jnp.arange(groups)
        return lax.scan(add_group, total, (firsts, shares.reshape(groups, group, size, size), scores))[0], None

    shapes = jax.eval_shape(moments, jnp.zeros((group, size, size), sums.dtype), sums[0, 0])
    zeros = pvary(jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes), sums)
    return lax.scan(add_chunk, zeros, (chunk * jnp.arange(len(sums)), sums))[0]
