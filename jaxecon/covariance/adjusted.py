"""CR2 and CR3, which undo the shrinking of each cluster's residuals, and CR2's degrees of freedom.

With the information whitened to the identity and `M` a cluster's share of it, multiplying the cluster's residuals by
`(I - H_gg)^a` multiplies its score by `(I - M)^a`. So each cluster is worked in the smaller of its size and `p`.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxecon.covariance.cluster import Clustered, OneWay
from jaxecon.covariance.sandwich import Sandwich, Scorer
from jaxecon.numerics.elementwise import safe_divide
from jaxecon.numerics.factorizations import inverse_root
from jaxecon.numerics.linalg import inverse_sqrt, mask_to_identity
from jaxecon.rows.blocks import Rows, take
from jaxecon.rows.bundles import Bundles
from jaxecon.runtime import platform
from jaxecon.runtime.compiling import compiled

T = TypeVar("T")
_AFFORDABLE = 2e10  # multiplications


class _Shares(NamedTuple):
    """Some clusters, on the first axis, each in `d` coordinates of its own, which are its rows or else all `p`."""

    rest: Array  # `I - M`, `(d, d)`
    half: Array  # the square root of its pseudo-inverse
    into: Array  # `(d, p)`, from whitened coefficients
    back: Array  # `(d, p)`, such that `M = into' back`
    residuals: Array  # whose product with `into` is the score
    scores: Array  # `(p,)`, whitened
    variance: Array  # `(d, d)`, that of the residuals under the working model
    squares: Array  # of the scores over all these rows


def _shares(block: Rows, width: int, scorer: Scorer, root: Array) -> _Shares:
    def by_cluster(values: Array) -> Array:
        return values.reshape(*values.shape[:-1], -1, width)

    by_row, regression = scorer.scores(block), scorer.as_regression(block)
    scores = by_cluster(by_row).sum(-1).T @ root
    if regression is not None and width <= len(root):
        into = back = lax.optimization_barrier((regression[0].T @ root).reshape(-1, width, len(root)))
        rest = variance = jnp.eye(width, dtype=root.dtype) - into @ lax.optimization_barrier(into.swapaxes(1, 2))
        residuals = by_cluster(regression[1])
    else:
        back = root.T @ jnp.einsum("rpgm,rqgm->gpq", *map(by_cluster, scorer.information(block))) @ root
        into, residuals = jnp.broadcast_to(jnp.eye(len(root), dtype=root.dtype), back.shape), scores
        rest = into - back
        variance = back @ rest
    half = jax.vmap(inverse_sqrt)(rest)
    return _Shares(rest, half, into, back, residuals, scores, variance, jnp.square(by_row).sum(1))


class _Spread(NamedTuple):
    """For pairs of contrasts, the variance of their estimated covariance under the working model, as it is summed."""

    variance: Array
    cross: Array | None  # the sum of the two loadings' outer products over the clusters so far, if more may follow

    @staticmethod
    def zero(pairs: int, root: Array, walk: "_Walk") -> "_Spread":
        cross = None if walk.is_one_step() else jnp.zeros((pairs, *root.shape), root.dtype)
        return _Spread(jnp.zeros(pairs, root.dtype), cross)

    def plus(self, shares: _Shares, first: Array, second: Array | None = None) -> "_Spread":
        """Add more clusters. Without `second`, each contrast is paired with itself.

        Two clusters' contributions covary by minus the product of their loadings.
        """

        def loadings(contrasts: Array) -> tuple[Array, Array]:
            s = shares.half @ (shares.into @ contrasts.T)
            return s, lax.optimization_barrier(s.swapaxes(1, 2) @ shares.back).swapaxes(0, 1)

        (s, a), (t, b) = (loadings(first),) * 2 if second is None else map(loadings, (first, second))

        def own(a: Array, b: Array) -> Array:
            return ((shares.variance @ a) * b).sum(1)

        def between(a: Array, b: Array) -> Array:
            return jnp.einsum("kgp,khp->kgh", a, b) * (1 - jnp.eye(a.shape[1], dtype=a.dtype))

        mixed = between(a, b)
        among = between(a, a) * between(b, b) + mixed * (mixed if second is None else mixed.swapaxes(1, 2))
        variance = self.variance + (own(s, t) ** 2 + own(s, s) * own(t, t)).sum(0) + among.sum((1, 2))
        if self.cross is None:
            return _Spread(variance, None)
        cross = a.swapaxes(1, 2) @ b
        return _Spread(variance + 2 * (self.cross * (cross + cross.swapaxes(1, 2))).sum((1, 2)), self.cross + cross)


class _Whitening(NamedTuple):
    root: Array  # working coefficients = root @ whitened ones
    expected: Array  # the mean of CR2 under the working model: the identity, less what single clusters determine


def _at_once(size: int) -> int:
    """Count the pairs of contrasts that one pass over the clusters serves."""
    return max(platform.current().chunk(2**22) // (size * max(size, 64)), 1)


class _Walk(NamedTuple):
    """A pass over the clusters that serves so many pairs of contrasts."""

    scorer: Scorer
    rows: Rows
    bundles: Bundles
    root: Array
    pairs: int

    def _entries(self, width: int) -> int:
        scorer, size, one_row = self.scorer, len(self.root), take(self.rows, jnp.zeros(1, jnp.int32))
        regression, (left, _) = jax.eval_shape(lambda: (scorer.as_regression(one_row), scorer.information(one_row)))
        return max(len(left) * width, self.pairs, size * (regression is None)) * size

    def is_one_step(self) -> bool:
        return self.bundles.steps(self._entries) == [1]

    def fold(self, update: Callable[[T, _Shares], T], total: T) -> T:
        """Run `total = update(total, shares)`."""

        def visit(total: T, block: Rows, width: int) -> T:
            return update(total, _shares(block, width, self.scorer, self.root))

        return self.bundles.fold(visit, total, self.rows, self._entries)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Satterthwaite:
    """CR2's degrees of freedom: Satterthwaite's for one contrast, and Pustejovsky and Tipton's HTZ for several."""

    scorer: Scorer
    rows: Rows
    bundles: Bundles
    whitening: _Whitening

    def variances(self, first: Array, second: Array | None) -> Array:
        """Return `_Spread.variance` for pairs of whitened contrasts, in as many passes as their memory needs."""
        count, size = first.shape
        passes = -(-count // _at_once(size))
        each = -(-count // passes)

        def one_pass(pairs: tuple[Array, Array | None]) -> Array:
            walk = _Walk(self.scorer, self.rows, self.bundles, self.whitening.root, each)
            return walk.fold(lambda total, own: total.plus(own, *pairs), _Spread.zero(each, walk.root, walk)).variance

        def in_passes(contrasts: Array) -> Array:
            return jnp.pad(contrasts, ((0, passes * each - count), (0, 0))).reshape(passes, each, size)

        return lax.map(jax.checkpoint(one_pass), jax.tree.map(in_passes, (first, second))).ravel()[:count]

    @compiled()
    def each(self, contrasts: Array) -> Array:
        whitened = jnp.nan_to_num(contrasts) @ self.whitening.root
        return _freedom(whitened, self.whitening.expected, self.variances(whitened, None))

    @compiled()
    def joint(self, contrasts: Array, tested: Array) -> tuple[Array, Array]:
        whitened, count = contrasts @ self.whitening.root, tested.sum()
        mean = mask_to_identity(whitened @ self.whitening.expected @ whitened.T, tested)
        standard = (inverse_root(mean) * tested).T @ whitened
        s, t = np.triu_indices(len(tested))
        total = self.variances(standard[s], standard[t]) @ np.where(s == t, 1.0, 2.0)
        df = count * (count + 1) / total
        return df - count + 1, jnp.where(df > count - 1, (df - count + 1) / df, jnp.nan)

    def is_affordable(self, contrasts: int) -> bool:
        size = len(self.whitening.root)
        return self.bundles.most() * contrasts**2 * size * (size + 200) / 2 < _AFFORDABLE


def _freedom(contrasts: Array, expected: Array, variances: Array) -> Array:
    return jnp.maximum(safe_divide(2 * ((contrasts @ expected) * contrasts).sum(1) ** 2, variances), 1)


class _Sums(NamedTuple):
    meat: Array
    lost: Array  # the projections on what only one cluster determines
    squares: Array
    spread: _Spread | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Adjusted(Clustered):
    """CR2 or CR3, with the bundles of each of its groupings."""

    bundles: tuple[Bundles, ...]
    why_undefined = "leaving out one cluster leaves them unidentified"

    @property
    def has_own_df(self) -> bool:
        return self.kind == "CR2" and self.ways == 1

    def freedom(self, scorer: Scorer, rows: Rows, whitening: _Whitening) -> Satterthwaite | None:
        return Satterthwaite(scorer, rows, self.bundles[0], whitening) if self.has_own_df else None

    def one_way(self, fit: Sandwich, way: int, count: Array) -> OneWay:
        metric = fit.inverse_information()
        unwhiten = inverse_root(mask_to_identity(metric, fit.keep)) * fit.keep
        root = metric @ unwhiten
        contrasts = fit.to_coef @ root
        pairs = len(contrasts) * (self.has_own_df and len(contrasts) <= _at_once(len(root)))

        def add(total: _Sums, own: _Shares) -> _Sums:
            identity, inverse = jnp.eye(own.rest.shape[1], dtype=root.dtype), own.half @ own.half
            gain = (own.half if self.kind == "CR2" else inverse) - identity
            adjusted = own.scores + jnp.einsum("gdp,gd->gp", own.into, (gain * own.residuals[:, None]).sum(-1))
            lost = jnp.einsum("gdp,gdq->pq", own.into, (identity - inverse @ own.rest) @ own.into)
            spread = None if total.spread is None else total.spread.plus(own, contrasts)
            return _Sums(total.meat + adjusted.T @ adjusted, total.lost + lost, total.squares + own.squares, spread)

        zeros, walk = jnp.zeros_like(root), _Walk(fit.scorer, fit.rows, self.bundles[way], root, pairs)
        total = walk.fold(add, _Sums(zeros, zeros, zeros[0], _Spread.zero(pairs, root, walk) if pairs else None))
        found = OneWay(unwhiten @ total.meat @ unwhiten.T, total.squares)
        if self.kind == "CR3":
            return found._replace(meat=found.meat * (count - 1) / count, undefined=root @ total.lost @ root.T)
        whitening = _Whitening(root, jnp.eye(len(root), dtype=root.dtype) - total.lost)
        if (freedom := self.freedom(fit.scorer, fit.rows, whitening)) is None:
            return found
        variances = freedom.variances(contrasts, None) if total.spread is None else total.spread.variance
        return found._replace(df=_freedom(contrasts, whitening.expected, variances), whitening=whitening)
