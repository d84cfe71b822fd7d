"""The bootstrap, by reweighting the rows of a fit."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxecon.core.delta import require_fit
from jaxecon.core.refit import Draw, Refit
from jaxecon.core.state import FitState
from jaxecon.covariance.cluster import Cluster
from jaxecon.covariance.hac import HAC
from jaxecon.covariance.independent import Independent
from jaxecon.covariance.sandwich import CovarianceEstimator
from jaxecon.errors import InputError, Status, choose, warn, whole_number
from jaxecon.numerics.elementwise import safe_divide
from jaxecon.random import read_key
from jaxecon.results.bootstrap import Bootstrap
from jaxecon.results.display import pytree, static
from jaxecon.results.fit import Fit
from jaxecon.results.info import Capability, VcovInfo
from jaxecon.rows.blocks import Rows, mean
from jaxecon.rows.groups import Groups
from jaxecon.rows.layout import bucket
from jaxecon.runtime import platform
from jaxecon.runtime.compiling import compiled, program_cache
from jaxecon.runtime.control import is_traced, namespace
from jaxecon.runtime.dispatch import inside_a_trace
from jaxecon.runtime.replication import collect, replication_key
from jaxecon.runtime.staging import Staged, stage

MAX_REPS = 10**7
_BATCH_ENTRIES = 2**15  # rows times draws that are refitted together under a transformation


def read_reps(reps: Any) -> int:
    if whole_number("reps", reps, 2) > MAX_REPS:
        raise InputError(f"reps must be at most {MAX_REPS:,}.")
    return int(reps)


def one_way_clusters(state: FitState, cluster: Any, wanted: str) -> tuple[CovarianceEstimator | None, str]:
    """Return the clusters to resample, by default those of the fit's covariance, and a name for them."""
    vcov = state.request.vcov
    if cluster is None and isinstance(vcov, HAC):
        raise InputError(
            f"{wanted} treats rows or clusters as independent, but the fit is HAC. Pass blocks of periods as cluster=."
        )
    own = cluster is None and isinstance(vcov, Cluster)
    cluster = vcov if own else cluster
    if cluster is None:
        return None, ""
    ids = cluster.ids if isinstance(cluster, Cluster) else (cluster,)
    if len(ids) > 1:
        raise InputError(f"{wanted} resamples one set of clusters. Name it with cluster=.")
    request = dataclasses.replace(state.request, vcov=Cluster(ids[0]))
    estimator, name = (request if own else request.switched(request.vcov, state.sample).detached(state.sample)).resolve(
        state.sample
    )
    return estimator, name.removeprefix("CR1")


@pytree
@dataclasses.dataclass(frozen=True)
class _Resampler:
    """Draws units, which are rows or clusters, each as likely as its `sizes` says."""

    refit: Refit
    sizes: Array
    tickets: Array | None  # a unit for each observation, if they are known and few enough to list
    inflation: Array  # of the residuals, which are smaller than the errors
    kind: str = static()

    def _by_row(self, values: Array) -> Array:
        clusters = self.refit.estimator.clusters
        return values.reshape(self.refit.rows.weights.shape) if clusters is None else values[clusters.codes]

    def _picks(self, key: Array, count: int) -> Array:
        """Return `count` units, drawn with replacement, two from each random word."""
        words = jax.random.bits(
            key,
            (-(-count // 2), 2) if self.sizes.dtype != jnp.float64 else (-(-count // 2),),
            jnp.dtype(f"uint{8 * self.sizes.dtype.itemsize}"),
        )
        # Interleaved, so that the first picks do not depend on the count, which padding changes.
        halves = (words if words.ndim == 2 else jnp.stack([words >> 32, words & 0xFFFFFFFF], 1)).ravel()
        shares = (halves[:count] >> 1).astype(jnp.int32).astype(self.sizes.dtype) * 2.0**-31
        total = self.sizes.sum()
        places = jnp.minimum(jnp.floor(shares * total), total - 1)
        return (
            jnp.searchsorted(jnp.cumsum(self.sizes), places, side="right")
            if self.tickets is None
            else self.tickets[places.astype(jnp.int32)]
        )

    def draw(self, key: Array) -> Draw:
        rows, sizes = self.refit.rows, self.sizes
        ones = jnp.ones_like(rows.weights)
        if self.kind == "wild":
            return Draw(ones, rows.y * self._by_row(jax.random.rademacher(key, sizes.shape, sizes.dtype)))
        if self.kind == "residual":
            root = jnp.sqrt(rows.weights)
            errors = self.inflation * (rows.y * root - mean(rows._replace(weights=rows.counts), rows.y * root))
            return Draw(ones, safe_divide(self._by_row(errors.ravel()[self._picks(key, len(sizes))]), root))
        if self.kind == "bayesian":
            times = jax.random.exponential(key, sizes.shape, sizes.dtype) * sizes
        elif self.kind == "bayesian by frequency":
            times = jax.random.gamma(key, jnp.maximum(sizes, 1), dtype=sizes.dtype)
        elif self.kind == "by frequency":
            times = jax.random.multinomial(key, sizes.sum(), sizes / sizes.sum(), dtype=sizes.dtype)
        else:
            count = len(sizes if self.tickets is None else self.tickets)
            times = jnp.zeros_like(sizes).at[self._picks(key, count)].add(1.0 * (jnp.arange(count) < sizes.sum()))
        return Draw(self._by_row(safe_divide(times, sizes)))


@compiled()
def _coefficients(key: Array, resampler: _Resampler) -> Array:
    return resampler.refit.coefficients(resampler.draw(key))


@compiled()
def _errors(key: Array, resampler: _Resampler) -> Array:
    return resampler.refit(resampler.draw(key))[1]


@program_cache
def _staged(one: Callable[..., Array], structure: Any, shapes: tuple[Any, ...]) -> Staged:
    return stage(one, *structure.unflatten([jax.ShapeDtypeStruct(*shape) for shape in shapes]))[0]


@compiled()
def _own_errors(resampler: _Resampler) -> Array:
    return resampler.refit(Draw(jnp.ones_like(resampler.refit.rows.weights)))[1]


@dataclasses.dataclass(frozen=True, eq=False)
class _Details:
    """What makes the draws again, for their standard errors."""

    state: FitState
    clustered: CovarianceEstimator | None
    kind: str
    key: Array
    reps: int

    @functools.cached_property
    def resampler(self) -> _Resampler:
        return _resampler(self.state, self.kind, self.clustered)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "resampler"}

    def run(self, one: Callable[[Array, _Resampler], Array]) -> Any:
        """Return what `one` finds in every draw, as `(..., reps, k)`."""
        if not is_traced(self.resampler, self.key) and not inside_a_trace():
            leaves, structure = jax.tree.flatten((self.key, self.resampler))
            staged = _staged(one, structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves))
            draws = collect(staged, self.key, self.resampler, self.reps)[0]
            return np.moveaxis(draws, 0, -2)
        own = platform.current()
        size = min(
            max(own.chunk(_BATCH_ENTRIES) // self.resampler.refit.rows.weights.size, 1), own.most_lanes // 4, self.reps
        )
        indices = jnp.arange(self.reps + -self.reps % size)  # whole batches, as a remainder would compile again
        draws = lax.map(lambda index: one(replication_key(self.key, index), self.resampler), indices, batch_size=size)
        return jnp.moveaxis(draws[: self.reps], 0, -2)

    @functools.cached_property
    def standard_errors(self) -> tuple[Any, Any]:
        return _own_errors(self.resampler), self.run(_errors)


def bootstrap(fit: Fit, reps: int = 999, kind: str = "pairs", cluster: Any = None, seed: Any = 0) -> Bootstrap:
    """Refit on resampled data. The result's `confint` takes `method="percentile"`, `"basic"` or `"studentized"`.

    `kind` is `"pairs"`, `"cluster"`, `"bayesian"`, or in least squares `"residual"` or `"wild"`. Whole clusters are
    resampled if `cluster` is given or the fit's covariance is clustered. `seed` may be a JAX key.

    >>> je.bootstrap(je.ols("foodexp ~ income", je.datasets.engel()), reps=199).draws.shape
    (199, 2)
    """
    require_fit(fit, "bootstrap")
    choose("kind", kind, ("pairs", "cluster", "bayesian", "residual", "wild"))
    state, reps = fit.state("bootstrap"), read_reps(reps)
    estimator, by = one_way_clusters(state, cluster, "bootstrap")
    _check(fit, kind, estimator is not None)
    details = _Details(state, estimator, kind, read_key(seed), reps)

    xp, samples, coef, status = namespace(details.run(_coefficients), fit.coef, fit.status)
    ended = (status == int(Status.OK)) | (status == int(Status.SEPARATED))
    samples = xp.where(xp.isnan(coef)[..., None, :] | ~ended[..., None, None], xp.nan, samples)
    present = ~xp.isnan(samples)
    count = present.sum(-2, keepdims=True)
    deviations = xp.where(
        present, samples - xp.where(present, samples, 0).sum(-2, keepdims=True) / xp.maximum(count, 1), 0
    )
    deviations = deviations / xp.sqrt(xp.maximum(count - 1, 1))
    loading = xp.where(xp.swapaxes(count, -1, -2) > 1, xp.eye(len(fit.names)), xp.nan)
    name = f"{kind.capitalize() if kind == 'bayesian' else kind} bootstrap{by}, {reps:,} draws"
    result = Bootstrap(
        coef,
        loading,
        xp.swapaxes(deviations, -1, -2) @ deviations,
        None,
        fit.nobs,
        fit.names,
        fit.info.title,
        fit.info.outcome,
        VcovInfo(name),
        status=status,
        samples=samples,
        tau=fit.stats.get("tau"),
        process=coef.ndim > 1,
    )
    notes = ["The intervals are percentile intervals."]
    if not is_traced(samples) and (failed := int(np.max(result.failed))):
        notes.append(
            f"{failed:,} of {reps:,} bootstrap draws gave no estimate of some coefficient, and are left out for it."
        )
        warn(notes[1:])
    return dataclasses.replace(result, details=details, notes=tuple(notes))


def _check(fit: Fit, kind: str, clustered: bool) -> None:
    if kind == "cluster" and not clustered:
        raise InputError("kind='cluster' needs cluster=, or a fit with a clustered covariance.")
    if kind in ("residual", "wild"):
        fit.require(Capability.LEAST_SQUARES, f"kind={kind!r}")
    if kind == "residual" and clustered:
        raise InputError("kind='residual' treats errors as independent. With clusters use 'wild' or 'cluster'.")
    if kind in ("residual", "wild") and not clustered and "freq_weights" in fit.info.weights:
        raise InputError(
            f"kind={kind!r} needs a residual for each observation. Repeat the rows instead of using freq_weights."
        )
    if not is_traced(fit) and (failed := set(np.ravel(fit.status).tolist()) - {Status.OK, Status.SEPARATED}):
        raise InputError(f"bootstrap needs a fit that converged, but its status is {Status(max(failed)).name}.")
    if not is_traced(fit) and np.isnan(fit.coef).all():
        raise InputError("bootstrap needs a fit that has an estimate, and separation has left this one none.")


def _resampler(state: FitState, kind: str, clustered: CovarianceEstimator | None) -> _Resampler:
    classical = kind == "residual" and state.applied.estimator.is_classical
    refit = state.refit(clustered or Independent("classical" if classical else "HC1"))
    sizes = unit_sizes(refit.rows, refit.estimator.clusters)
    tickets: Any = None
    if not is_traced(sizes) and sizes.sum() <= 20 * len(sizes):
        tickets = np.repeat(np.arange(len(sizes), dtype=np.int32), np.asarray(sizes, int))
        tickets = np.pad(tickets, (0, bucket(len(tickets), 4) - len(tickets)))
    if clustered is None and "freq_weights" in state.sample.vectors and (kind == "bayesian" or tickets is None):
        kind = "bayesian by frequency" if kind == "bayesian" else "by frequency"
    xp, nobs, rank = namespace(sizes.sum(), state.optimum.rank if kind == "residual" else 0)
    inflation = xp.sqrt(nobs / xp.maximum(nobs - rank, 1))
    resampler = _Resampler(refit, sizes, tickets, inflation, "pairs" if kind == "cluster" else kind)
    return resampler if is_traced(resampler) else jax.device_put(resampler)


def unit_sizes(rows: Rows, clusters: Groups | None) -> Any:
    """Return how many observations each row stands for, or one for each cluster that has any."""
    xp, counts, codes = namespace(rows.counts, clusters and clusters.codes)
    if clusters is None:
        return counts.ravel()
    if xp is np:
        return (np.bincount(codes.ravel(), counts.ravel(), clusters.size) > 0).astype(counts.dtype)
    return (jnp.bincount(codes.ravel(), counts.ravel(), length=clusters.size) > 0).astype(counts.dtype)
