"""Decide whether a likelihood has a finite maximum, and find the rows that prevent one."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxecon.index.loss import IndexLoss
from jaxecon.numerics.elementwise import safe_divide
from jaxecon.rows.basis import departure, orthogonalize, triangular_factor
from jaxecon.rows.blocks import Rows, map_rows, sum_rows, unblock
from jaxecon.rows.design import row_derivatives, row_slopes
from jaxecon.runtime.compiling import compiled
from jaxecon.solvers.lp.cone import one_sided

_NEARLY_CERTAIN = 1e-3


def margin_derivatives(loss: IndexLoss, theta: Array, block: Rows) -> tuple[Array, Array, Array, Array]:
    """Return the margins, the direction on those still free, and the loss's slope and curvature in each."""
    margins = loss.margins(loss.view(block).at(theta), block)
    slopes = row_slopes(loss.of_margins(block), margins)[0]
    curvatures = loss.model.curvature_bound(slopes)
    if curvatures is None:
        curvatures = jnp.diagonal(row_derivatives(loss.of_margins(block), margins)[2]).T
    return margins, loss.model.recession_direction(margins, block.y) * loss.in_play(block), slopes, curvatures


def _change(loss: IndexLoss, theta: Array, step: Array, rows: Rows) -> Callable[[Rows], Array]:
    if loss.basis is None:  # the tests below need few digits, so they can spare themselves the centering
        theta, step, loss = loss.shear(rows) @ theta, loss.shear(rows) @ step, loss.uncentered()
    return lambda block: jax.jvp(lambda theta: loss.margins(loss.view(block).at(theta), block), (theta,), (step,))[1]


def is_long(loss: IndexLoss, theta: Array, step: Array, rows: Rows, length: float = 0.25 / 750) -> Array:
    """Say whether a step moves any margin by over `length`.

    By default, a step that does not is never `still_drifting`: short of underflow, curvature over slope is below 750.
    """
    change = _change(loss, theta, step, rows)
    return sum_rows(lambda block: (jnp.abs(change(block)) * (block.weights > 0)).max() > length, rows)


def still_drifting(loss: IndexLoss, theta: Array, step: Array, rows: Rows) -> Array:
    """Say whether the last Newton step fails to prove that the maximum is finite.

    The slopes predicted after a full step sum to a zero gradient. If each keeps its sign, no direction can
    improve every row at once (Stiemke's lemma). Under separation the step wipes out some slope entirely.
    """
    change = _change(loss, theta, step, rows)

    def drifts(block: Rows) -> Array:
        _, direction, slopes, curvatures = margin_derivatives(loss, theta, block)
        return ((direction != 0) & (jnp.abs(curvatures * change(block)) > 0.25 * jnp.abs(slopes))).any()

    return is_long(loss, theta, step, rows) & sum_rows(drifts, rows)


@compiled()
def find_limits(loss: IndexLoss, theta: Array, rows: Rows, active: Array) -> Array:
    """Return the sign of each margin that can go to infinity while no other row's fit worsens.

    Only margins that the fit already predicts almost perfectly can qualify, so the search is confined to the
    directions that move none of the others. Whatever it returns is a true separation, however the fit ended.
    """
    size = len(theta)

    _, direction, slopes, _ = map_rows(lambda block: margin_derivatives(loss, theta, block), rows)
    signs = direction * (jnp.abs(slopes) < _NEARLY_CERTAIN)
    uncertain = map_rows(loss.in_play, rows) & (signs == 0)
    basis = IndexLoss.orthonormal_on(loss.model, rows._replace(extra=1.0 * uncertain), loss.keep(rows)).basis
    assert basis is not None

    def departures(block: Rows) -> Array:
        designs = loss.uncentered().margin_design(block)
        return unblock(departure(basis.null, designs) * block.extra[:, None])

    rows = rows._replace(extra=signs)
    identity = jnp.eye(size, dtype=theta.dtype)
    whitening = orthogonalize(triangular_factor(departures, size, rows), identity, jnp.ones(size, bool)).rotation

    def unit_vectors(block: Rows) -> Array:
        vectors = whitening.T @ departures(block)
        return safe_divide(vectors, jnp.linalg.norm(vectors, axis=0))

    found = one_sided(map_rows(unit_vectors, rows), active)
    signs = signs * found.reshape(signs.shape)
    # Where the loss is not monotone in a margin, as in a dispersion, the limit must also be the better end.
    gains = jnp.where(signs == 0, 0, -signs * slopes * rows.weights[:, None]).sum((0, 2)) >= 0
    return (signs * gains[:, None]).astype(rows.limits.dtype)
