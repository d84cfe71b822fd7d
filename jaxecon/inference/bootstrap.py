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
from jaxecon.core.refit import Draw, refitter
from jaxecon.covariance.cluster import Cluster, Clustered
from jaxecon.covariance.hac import HAC
from jaxecon.covariance.independent import Independent
from jaxecon.errors import InputError, Status, choose, warn, whole_number
from jaxecon.numerics.elementwise import safe_divide
from jaxecon.random import read_key
from jaxecon.results.bootstrap import Bootstrap
from jaxecon.results.display import pytree, static
from jaxecon.results.fit import Fit
from jaxecon.rows.blocks import Rows, mean, unblock
from jaxecon.rows.layout import bucket
from jaxecon.runtime.compiling import compiled, program_cache
from jaxecon.runtime.control import is_traced, namespace
from jaxecon.runtime.replication import collect, replication_key
from jaxecon.runtime.staging import Staged, stage
from jaxecon.runtime.threads import inside_a_trace

MAX_REPS = 10**7
_BATCH_ENTRIES = 2**15  # rows times draws that are refitted together under a transformation


def read_reps(reps: Any) -> int:
    if whole_number("reps", reps, 2) > MAX_REPS:
        raise InputError(f"reps must be at most {MAX_REPS:,}.")
    return int(reps)


def one_way_clusters(state: Any, cluster: Any, wanted: str) -> tuple[Clustered | None, str]:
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
    estimator, name = (request if own else request.switched(request.vcov, state.sample)).resolve(state.sample)
    return estimator, name.removeprefix("CR1")


@pytree
@dataclasses.dataclass(frozen=True)
class _Resampler:
    """Draws units, which are rows or clusters, each as likely as its `sizes` says."""

    refit: Any
    estimator: Any
    sizes: Array
    tickets: Array | None  # a unit for each observation, if they are known and few enough to list
    kind: str = static()

    def _by_row(self, values: Array) -> Array:
        shape = self.refit.rows.weights.shape
        return (
            values[self.estimator.groupings[0].codes]
            if isinstance(self.estimator, Clustered)
            else values.reshape(shape)
        )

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
            errors = rows.y * root - mean(rows._replace(weights=rows.counts), rows.y * root)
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
    return resampler.refit.coefficients(resampler.draw(key), resampler.estimator)


@compiled()
def _errors(key: Array, resampler: _Resampler) -> Array:
    return resampler.refit(resampler.draw(key), resampler.estimator)[1]


@program_cache
def _staged(one: Callable[..., Array], structure: Any, shapes: tuple[Any, ...]) -> Staged:
    return stage(one, *structure.unflatten([jax.ShapeDtypeStruct(*shape) for shape in shapes]))[0]


@compiled()
def _own_errors(resampler: _Resampler) -> Array:
    return resampler.refit(Draw(jnp.ones_like(resampler.refit.rows.weights)), resampler.estimator)[1]


@dataclasses.dataclass(frozen=True, eq=False)
class _Details:
    resampler: _Resampler
    key: Array
    reps: int

    def run(self, one: Callable[[Array, _Resampler], Array]) -> Any:
        """Return what `one` finds in every draw, as `(..., reps, k)`."""
        if not is_traced(self.resampler, self.key) and not inside_a_trace():
            leaves, structure = jax.tree.flatten((self.key, self.resampler))
            staged = _staged(one, structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves))
            draws = collect(staged, self.key, self.resampler, self.reps)[0]
            return np.moveaxis(draws, 0, -2)
        size = min(max(_BATCH_ENTRIES // self.resampler.refit.rows.weights.size, 1), 64, self.reps)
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
    resampler = _resampler(fit, kind, estimator)
    details = _Details(resampler, read_key(seed), reps)

    xp, samples, coef, status = namespace(details.run(_coefficients), fit.coef, fit.status)
    samples = xp.where(xp.isnan(coef)[..., None, :] | (status != int(Status.OK))[..., None, None], xp.nan, samples)
    if kind == "residual":  # residuals are smaller than errors
        _, nobs, df_resid = namespace(fit.nobs, fit.df_resid)
        samples = coef + (samples - coef) * xp.sqrt(nobs / df_resid)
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
        name,
        samples=samples,
        tau=fit.stats.get("tau"),
        process=coef.ndim > 1,
    )
    notes = ["The intervals are percentile intervals."]
    if xp is np and (failed := int(np.max(result.failed))):
        notes.append(
            f"{failed:,} of {reps:,} bootstrap draws gave no estimate of some coefficient, and are left out for it."
        )
        warn(notes[1:])
    return dataclasses.replace(result, details=details, notes=tuple(notes))


def _check(fit: Fit, kind: str, clustered: bool) -> None:
    if kind == "cluster" and not clustered:
        raise InputError("kind='cluster' needs cluster=, or a fit with a clustered covariance.")
    if kind in ("residual", "wild") and fit.info.family != "least squares":
        raise InputError(f"kind={kind!r} applies to least squares, not to this model ({fit.info.title}).")
    if kind == "residual" and clustered:
        raise InputError("kind='residual' treats errors as independent. With clusters use 'wild' or 'cluster'.")
    if kind in ("residual", "wild") and not clustered and "freq_weights" in fit.info.weighting:
        raise InputError(
            f"kind={kind!r} needs a residual for each observation. Repeat the rows instead of using freq_weights."
        )
    if not is_traced(fit) and not np.all(fit.converged):
        raise InputError(
            f"bootstrap needs a fit that converged, but its status is {Status(int(np.max(fit.status))).name}."
        )


def _resampler(fit: Fit, kind: str, estimator: Any) -> _Resampler:
    state, refit = fit._state, refitter(fit)
    rows = refit.rows
    if fit.info.family == "quantile":
        estimator = jax.tree.map(lambda codes: unblock(codes, rows.weights.size)[None], estimator)
    elif len(rows.weights) == 1 and not is_traced(refit) and state.sample.codings:
        # Padding is cheap in one fit and dear in a thousand.
        length = bucket(int(np.flatnonzero(rows.weights)[-1]) + 1, 4)
        rows, estimator = jax.tree.map(lambda leaf: np.asarray(leaf)[..., :length], (rows, estimator))
        refit = dataclasses.replace(refit, rows=rows)
    frequent = estimator is None and "freq_weights" in state.sample.vectors
    sizes = _unit_sizes(rows, estimator)
    tickets: Any = None
    if not is_traced(sizes) and sizes.sum() <= 20 * len(sizes):
        tickets = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes.astype(int))
        tickets = np.pad(tickets, (0, bucket(len(tickets), 4) - len(tickets)))
    if frequent and (kind == "bayesian" or tickets is None):
        kind = "bayesian by frequency" if kind == "bayesian" else "by frequency"
    if estimator is None:
        robust = kind != "residual" or state.request.vcov != "classical"
        estimator = Independent("HC1" if robust else "classical")
    resampler = _Resampler(refit, estimator, sizes, tickets, "pairs" if kind == "cluster" else kind)
    return resampler if is_traced(resampler) else jax.device_put(resampler)


def _unit_sizes(rows: Rows, estimator: Clustered | None) -> Any:
    """Return how many observations each row stands for, or one for each cluster that has any."""
    xp, counts, estimator = namespace(rows.counts, estimator)
    if estimator is None:
        return counts.ravel()
    codes, size = estimator.groupings[0].codes.ravel(), estimator.groupings[0].size
    totals = np.bincount(codes, counts.ravel(), size) if xp is np else jnp.bincount(codes, counts.ravel(), length=size)
    return (totals > 0).astype(counts.dtype)
