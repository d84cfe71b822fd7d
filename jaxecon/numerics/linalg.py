"""Operations on small symmetric matrices."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxecon.numerics.control import ratio, tie
from jaxecon.numerics.precision import tolerance

_LARGE, _PIECE = 2**18, 2048
# From 32 rows LAPACK wakes its own threads, which then spin and take cores from XLA's. Large matrices repay that.
_BY_PANELS = range(32, 640)
_NARROW = 12
_VERY_NARROW = 8  # where even a product for each column beats the matrix product


def against(design: Array, values: Array) -> Array:
    """Return `X'v` for each `(..., rows)` vector, ordering the product so that XLA never transposes the design."""
    flat = values.reshape(-1, values.shape[-1])
    return (design @ flat[0] if len(flat) == 1 else (design @ flat.T).T).reshape(*values.shape[:-1], len(design))


def column_pairs(design: Array) -> Array | None:
    """Return the products of each two columns of a narrow `(k, rows)` design, else None.

    `X'WX` is then one matrix-vector product, which XLA does three times faster than a thin matrix product.
    """
    if design.ndim != 2 or not 0 < len(design) <= _NARROW:
        return None
    return jnp.concatenate([design[j:] * design[j] for j in range(len(design))])


def gram(design: Array, weights: Array, pairs: Array | None = None) -> Array:
    """Return `X'WX` for each `(..., rows)` vector of weights. A loop can pass the design's `column_pairs`."""
    long = design.size > _LARGE and design.shape[-1] > 2 * _PIECE and design.shape[-1] % _PIECE == 0
    if pairs is None and weights.ndim == 1 and long and jax.default_backend() == "cpu":
        return _in_pieces(design, weights)
    if pairs is None and weights.ndim == 1 and len(design) <= _VERY_NARROW:
        return jnp.stack([design @ (column * weights) for column in design])
    pairs = column_pairs(design) if pairs is None and weights.ndim > 1 else pairs
    if pairs is None:
        return against(design, design * weights[..., None, :])
    return from_triangle(against(pairs, weights), len(design))


def _in_pieces(design: Array, weights: Array) -> Array:
    """Sum `gram` over runs of rows, which spares a weighted copy of the design."""

    def add(piece: Array, total: Array) -> Array:
        columns, own = (lax.dynamic_slice_in_dim(part, piece * _PIECE, _PIECE, -1) for part in (design, weights))
        return total + gram(columns, own, column_pairs(columns))

    return lax.fori_loop(
        0, len(weights) // _PIECE, add, tie(jnp.zeros((len(design),) * 2, design.dtype), (design, weights))
    )


def from_triangle(entries: Array, size: int) -> Array:
    """Build symmetric matrices from their upper triangles, which run row by row along the last axis."""
    first, second = np.triu_indices(size)
    position = np.zeros((size, size), int)
    position[first, second] = position[second, first] = np.arange(len(first))
    return entries[..., position]


def inverse_root(matrix: Array) -> Array:
    """Return the upper triangular `T` with `T T' = inv(matrix)`; NaN unless it is positive definite."""
    if len(matrix) in _BY_PANELS and jax.default_backend() == "cpu":
        return _inverse_root_by_panels(matrix)
    lower = lax.linalg.cholesky(matrix, symmetrize_input=False)
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)
    return lax.linalg.triangular_solve(lower, identity, left_side=True, lower=True, transpose_a=True)


def _inverse_root_by_panels(matrix: Array) -> Array:
    """Eliminate a few rows at a time from `[matrix | I]`, which leaves `[L' | inv(L)]`."""
    size = len(matrix)
    panels = -(-size // (_BY_PANELS.start - 1))
    width = -(-size // panels)
    full = panels * width
    identity = jnp.eye(full, dtype=matrix.dtype)

    def eliminate(both: Array, first: Array) -> tuple[Array, Array]:
        rows = lax.dynamic_slice_in_dim(both, first, width)
        rows = inverse_root(lax.dynamic_slice_in_dim(rows, first, width, 1)).T @ rows
        return both - rows[:, :full].T @ rows, rows[:, full:]

    both = jnp.concatenate([identity.at[:size, :size].set(matrix), identity], 1)
    root = lax.scan(eliminate, both, width * jnp.arange(panels))[1].reshape(full, full)[:size, :size].T
    return jnp.where(jnp.isfinite(root[-1, -1]), root, jnp.nan)


def complete(matrix: Array, keep: Array) -> Array:
    """Replace the rows and columns outside `keep` by the identity's."""
    return jnp.where(keep & keep[:, None], matrix, jnp.eye(len(keep), dtype=matrix.dtype))


def inverse(matrix: Array, keep: Array | None = None) -> Array:
    """Invert a positive definite matrix, or its `keep` part with zeros elsewhere."""
    root = inverse_root(matrix) if keep is None else inverse_root(complete(matrix, keep)) * keep
    return root @ root.T


def inflation(matrix: Array, its_inverse: Array) -> Array:
    """Return the sum of the variance inflation factors: a squared condition number that ignores units."""
    return jnp.sum(jnp.diagonal(matrix) * jnp.diagonal(its_inverse))


def mahalanobis(vector: Array, covariance: Array, keep: Array) -> Array:
    """Return `v' inv(V) v` over the `keep` entries, or NaN where that part of `V` is singular."""
    precision = inverse(covariance, keep)
    vector = jnp.where(keep, vector, 0)
    regular = inflation(complete(covariance, keep), precision) < 1 / tolerance(1e-13)
    return jnp.where(regular, vector @ precision @ vector, jnp.nan)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def spectral(function: Callable[[Array], Array], matrix: Array) -> Array:
    """Apply a function to a symmetric matrix's eigenvalues. Unlike `eigh`, it is differentiable at ties."""
    values, vectors = jnp.linalg.eigh(matrix)
    return (vectors * function(values)[..., None, :]) @ vectors.mT


@spectral.defjvp
def _spectral_jvp(
    function: Callable[[Array], Array], primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    values, vectors = jnp.linalg.eigh(primals[0])
    mapped, slopes = jax.jvp(function, (values,), (jnp.ones_like(values),))
    apart = values[..., :, None] - values[..., None, :]
    tied = jnp.abs(apart) <= tolerance(1e-8) * jnp.abs(values).max(-1)[..., None, None]
    divided = jnp.where(tied, slopes[..., None], ratio(mapped[..., :, None] - mapped[..., None, :], apart))
    change = vectors @ (divided * (vectors.mT @ tangents[0] @ vectors)) @ vectors.mT
    return spectral(function, primals[0]), change
