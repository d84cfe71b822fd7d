"""The restricted wild bootstrap test, with no refitting (Roodman, MacKinnon, Nielsen and Webb)."""

import functools
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxecon.core.delta import require_fit
from jaxecon.core.inference import ROUNDING
from jaxecon.core.optimum import Optimum
from jaxecon.data.restrictions import read_restrictions
from jaxecon.errors import InputError, Status, choose
from jaxecon.index.objective import IndexScorer
from jaxecon.inference.bootstrap import one_way_clusters, read_reps, unit_sizes
from jaxecon.random import read_key
from jaxecon.results.fit import Fit
from jaxecon.results.info import Capability
from jaxecon.results.test import Test
from jaxecon.rows.blocks import Rows, unblock
from jaxecon.rows.groups import Groups
from jaxecon.rows.reduction import map_rows
from jaxecon.runtime import platform
from jaxecon.runtime.compiling import compiled
from jaxecon.runtime.control import is_traced, namespace
from jaxecon.runtime.precision import tolerance

_VALUES = {
    "rademacher": np.array([1.0, -1.0]),
    "webb": np.sqrt([1, 0.5, 1.5, 1, 0.5, 1.5]) * np.repeat([1, -1], 3),
}
_CHUNK_ENTRIES = 2**16
_FEW = 5  # clusters, with which the least p-value of Rademacher's weights is 1/16


def wild_test(
    fit: Fit,
    restriction: Any,
    reps: int = 9999,
    seed: Any = 0,
    *,
    weights: str | None = None,
    cluster: Any = None,
) -> Test:
    """Test one linear restriction in least squares by the wild bootstrap, imposing the null.

    Clusters are the fit's, or `cluster`; without either each row is its own. The statistic is the CR1 or HC1 t.
    `weights` is `"rademacher"` or `"webb"`. By default it is Webb's with five clusters or fewer, where Rademacher's
    cannot reject at 5%. If there are at most `reps` patterns of them, all are used.

    >>> fit = je.ols("lwg ~ inc", je.datasets.mroz(), vcov=je.Cluster("k618"))
    >>> float(je.wild_test(fit, "inc = 0").pvalue) * 2**9 % 1
    0.0
    """
    require_fit(fit, "wild_test", Capability.LINEAR_RESIDUALS)
    state = fit.state("wild_test")
    R, r = read_restrictions(restriction, fit.names)
    if len(R) != 1:
        raise InputError(f"wild_test takes one restriction, not {len(R)}.")
    estimator, by = one_way_clusters(state, cluster, "wild_test")
    if estimator is None and "freq_weights" in fit.info.weights:
        raise InputError(
            "wild_test needs a residual for each observation. Repeat the rows instead of using freq_weights."
        )
    groups = None if estimator is None else estimator.clusters
    test = functools.partial(_wild, state.rows, state.optimum, groups, R[0], r[0], read_key(seed), read_reps(reps))
    if weights is None and not is_traced(few := namespace(unit_sizes(state.rows, groups))[1].sum() <= _FEW):
        weights = "webb" if few else "rademacher"
    if weights is None:
        stat, pvalue = lax.cond(few, lambda: test("webb"), lambda: test("rademacher"))
    else:
        stat, pvalue = test(choose("weights", weights, _VALUES))
    if not is_traced(stat) and np.isnan(stat):
        raise InputError(
            "wild_test is undefined here: the restriction is on a dropped or fixed coefficient, the fit is perfect, "
            "or the clustered standard error is zero."
        )
    kind = "" if weights is None else f", {weights.capitalize()} weights"
    return Test(stat, None, f"Wild bootstrap test{by}{kind}", pvalue, "t")


@compiled("reps", "weights")
def _wild(
    rows: Rows, optimum: Optimum, groups: Groups | None, R: Array, r: Array, key: Array, reps: int, weights: str
) -> tuple[Array, Array]:
    contrast, excess = R @ optimum.to_coef, R @ optimum.coef - r
    direction = optimum.bread @ contrast
    restricted = optimum.theta - direction * excess / (contrast @ direction)

    def by_row(block: Rows) -> Array:
        design = cast(IndexScorer, optimum.scorer).loss.view(block).designs[0]
        resid = block.less_offset().y - restricted @ design
        return (
            jnp.concatenate([design * resid, design * (direction @ design), jnp.ones_like(design[:1])]) * block.weights
        )

    size = len(direction)
    sums = unblock(map_rows(by_row, rows)).T if groups is None else groups.totals(by_row, 2 * size + 1, rows)[0]
    scores, reach, present = sums[:, :size], sums[:, size:-1] @ optimum.bread, sums[:, -1] > 0
    own = scores @ direction

    def statistics(multipliers: Array) -> Array:
        """Return the t of each column of `(clusters, draws)` multipliers, but for its small-sample factor."""
        leftover = own[:, None] * multipliers - reach @ (scores.T @ multipliers)
        return own @ multipliers / jnp.sqrt(jnp.ones_like(own) @ jnp.square(leftover))

    observed = statistics(jnp.ones_like(own)[:, None])[0]
    values, count = jnp.asarray(_VALUES[weights], own.dtype), present.sum()
    patterns = jnp.float32(len(values)) ** count
    exhaustive = patterns < reps + 0.5
    total = jnp.where(exhaustive, len(values) ** jnp.where(exhaustive, count, 0), reps)
    place = len(values) ** jnp.where(exhaustive, jnp.maximum(jnp.cumsum(present) - 1, 0), 0).astype(jnp.int32)
    chunk = max(platform.current().chunk(_CHUNK_ENTRIES) // len(own) // 32, 1) * 32
    chunk = min(chunk, -(-reps // 32) * 32)

    def exceedances(number: Array, so_far: Array) -> Array:
        draws = (number * chunk + jnp.arange(chunk)).astype(jnp.int32)
        digits = lax.cond(
            exhaustive,
            lambda: draws // place[:, None] % len(values),
            lambda: _random_digits(jax.random.fold_in(key, number), len(own), chunk, len(values)),
        )
        multipliers = 1 - 2 * digits.astype(own.dtype) if len(values) == 2 else values[digits]
        return so_far + ((jnp.abs(statistics(multipliers)) >= jnp.abs(observed) * (1 - 1e-9)) & (draws < total)).sum()

    exceeding = lax.fori_loop(0, -(-total // chunk), exceedances, 0 * count)
    n, df_resid = rows.counts.sum(), rows.counts.sum() - optimum.rank
    stat = observed / jnp.sqrt(count / (count - 1) * (n - 1) / df_resid)
    undefined = (
        jnp.any((R != 0) & optimum.collinear)
        | optimum.stats["noise"].any()
        | (optimum.status != Status.OK)
        | ~jnp.isfinite(stat)
        | (jnp.square(own.sum() / observed) <= tolerance(ROUNDING) * direction @ contrast * optimum.stats["rss"] / n)
    )
    return jnp.where(undefined, jnp.nan, stat), jnp.where(undefined, jnp.nan, exceeding / total)


def _random_digits(key: Array, rows: int, columns: int, base: int) -> Array:
    """Return uniform digits: 32 binary ones from a random word, or four in base six, to one part in a million."""
    each = 32 if base == 2 else 4
    words = jax.random.bits(key, (rows, 1, columns // each), jnp.uint32)
    places = jnp.arange(each, dtype=jnp.uint32)[:, None]
    return (words >> places & 1 if base == 2 else words // base**places % base).astype(jnp.int32).reshape(rows, columns)
