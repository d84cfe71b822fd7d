"""Decide whether a likelihood has a finite maximum, and find the rows that prevent one."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxecon.index.chain_rule import row_derivatives, row_gradients
from jaxecon.index.loss import IndexLoss
from jaxecon.numerics.elementwise import safe_divide
from jaxecon.numerics.selection import compress
from jaxecon.rows.basis import departure, orthogonalize, triangular_factor
from jaxecon.rows.blocks import Rows, unblock
from jaxecon.rows.layout import bucket
from jaxecon.rows.reduction import map_rows, sum_rows
from jaxecon.runtime.compiling import compiled
from jaxecon.runtime.control import is_traced
from jaxecon.solvers.lp.cone import one_sided

_NEARLY_CERTAIN = 1e-3
_LARGE = 2**24  # entries of the candidates' vectors, above which those that are zero are left out


def margin_derivatives(loss: IndexLoss, theta: Array, block: Rows) -> tuple[Array, Array, Array, Array]:
    """Return the margins, the recession direction of those still free, and the loss's slope and curvature in each."""
    margins = loss.margins(loss.view(block).at(theta), block)
    gradients = row_gradients(loss.of_margins(block), margins)[0]
    curvatures = loss.model.curvature_bound(gradients)
    if curvatures is None:
        curvatures = jnp.diagonal(row_derivatives(loss.of_margins(block), margins)[2]).T
    return margins, loss.model.recession_direction(margins, block.y) * loss.in_play(block), gradients, curvatures


@compiled()
def _uncentered(loss: IndexLoss, theta: Array, step: Array, rows: Rows) -> tuple[IndexLoss, Array, Array]:
    """The tests of a step need few digits, so they can spare themselves the centering."""
    if loss.basis is not None:
        return loss, theta, step
    return loss.uncentered(), loss.shear(rows) @ theta, loss.shear(rows) @ step


def _change(block: Rows, loss: IndexLoss, theta: Array, step: Array) -> Array:
    return jax.jvp(lambda theta: loss.margins(loss.view(block).at(theta), block), (theta,), (step,))[1]


def _exceeds(block: Rows, length: float, *move: Any) -> Array:
    return (jnp.abs(_change(block, *move)) * (block.weights > 0)).max() > length


def is_long(loss: IndexLoss, theta: Array, step: Array, rows: Rows, length: float = 0.25 / 750) -> Array:
    """Say whether a step moves any margin by over `length`.

    By default, a step that does not is never `still_drifting`: short of underflow, curvature over slope is below 750.
    """
    return sum_rows(_exceeds, rows, length, *_uncentered(loss, theta, step, rows))


def _drifts(block: Rows, loss: IndexLoss, theta: Array, *move: Any) -> Array:
    _, direction, gradients, curvatures = margin_derivatives(loss, theta, block)
    return ((direction != 0) & (jnp.abs(curvatures * _change(block, *move)) > 0.25 * jnp.abs(gradients))).any()


def still_drifting(loss: IndexLoss, theta: Array, step: Array, rows: Rows) -> Array:
    """Say whether the last Newton step fails to prove that the maximum is finite.

    The gradients predicted after a full step sum to a zero gradient. If each keeps its sign, no direction can
    improve every row at once (Stiemke's lemma). Under separation the step wipes out some slope entirely.
    """
    drifts = sum_rows(_drifts, rows, loss, theta, *_uncentered(loss, theta, step, rows))
    return is_long(loss, theta, step, rows) & drifts


class _Candidates(NamedTuple):
    """The margins that are nearly certain, and the directions that move none of the others."""

    signs: Array  # zero for all other margins
    gradients: Array
    null: Array
    whitening: Array
    most: Array  # in one block, of those that these directions move


def find_limits(loss: IndexLoss, theta: Array, rows: Rows, active: Array) -> Array:
    """Return the sign of each margin that can go to infinity while no other row's fit worsens.

    Only margins that the fit already predicts almost perfectly can qualify, so the search is confined to the
    directions that move none of the others. Whatever it returns is a true separation, however the fit ended.
    """
    found = _candidates(loss, theta, rows)
    every = found.signs[0].size
    few = not is_traced(found) and found.signs.size * len(theta) > _LARGE
    return _separated(loss, rows, found, active, min(bucket(max(int(found.most), 64)), every) if few else every)


def _departures(block: Rows, signs: Array, loss: IndexLoss, null: Array) -> Array:
    return unblock(departure(null, loss.uncentered().margin_design(block)) * signs[:, None])


@compiled()
def _candidates(loss: IndexLoss, theta: Array, rows: Rows) -> _Candidates:
    _, direction, gradients, _ = map_rows(lambda block: margin_derivatives(loss, theta, block), rows)
    signs = direction * (jnp.abs(gradients) < _NEARLY_CERTAIN)
    uncertain = map_rows(loss.in_play, rows) & (signs == 0)
    null = IndexLoss.orthonormal_on(loss.model, rows, 1.0 * uncertain, loss.keep(rows)).null(rows)
    departures, size = functools.partial(_departures, loss=loss, null=null), len(theta)
    factor = triangular_factor(departures, size, rows, (signs,))
    whitening = orthogonalize(factor, jnp.eye(size, dtype=theta.dtype), jnp.ones(size, bool)).rotation
    most = map_rows(lambda *block: departures(*block).any(0).sum(), rows, (signs,)).max()
    return _Candidates(signs, gradients, null, whitening, most)


@compiled("room")
def _separated(loss: IndexLoss, rows: Rows, candidates: _Candidates, active: Array, room: int) -> Array:
    """Search among the candidates, of which each block has at most `room`."""
    signs, every = candidates.signs, candidates.signs[0].size

    def unit_vectors(block: Rows, signs: Array) -> tuple[Array, Array]:
        vectors, places = _departures(block, signs, loss, candidates.null), jnp.arange(every)
        if room < every:
            places, filled = compress(vectors.any(0), room)
            vectors = vectors[:, places] * filled
        vectors = candidates.whitening.T @ vectors
        return safe_divide(vectors, jnp.linalg.norm(vectors, axis=0)), places

    vectors, places = map_rows(unit_vectors, rows, (signs,))
    found = one_sided(vectors, active)
    if room < every:
        found = jax.vmap(lambda places, found: jnp.zeros(every, bool).at[places].max(found))(places, found)
    signs = signs * found.reshape(signs.shape)
    # Where the loss is not monotone in a margin, as in a dispersion, the limit must also be the better end.
    gains = jnp.where(signs == 0, 0, -signs * candidates.gradients * rows.weights[:, None]).sum((0, 2)) >= 0
    return (signs * gains[:, None]).astype(rows.limits.dtype)
