"""Operations on small symmetric matrices."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxecon.numerics.elementwise import safe_divide
from jaxecon.numerics.factorizations import definite_inverse, eigh
from jaxecon.runtime import platform
from jaxecon.runtime.compiling import compiled
from jaxecon.runtime.control import pvary
from jaxecon.runtime.derivatives import Along, ruled
from jaxecon.runtime.precision import tolerance

_LARGE, _PIECE = 2**18, 2048
_NARROW = 12
_VERY_NARROW = 8  # where even a product for each column beats the matrix product


def crossprod(design: Array, values: Array) -> Array:
    """Return `X'v` for each `(..., rows)` vector, ordering the product so that XLA never transposes the design."""
    flat = values.reshape(-1, values.shape[-1])
    return (design @ flat[0] if len(flat) == 1 else (design @ flat.T).T).reshape(*values.shape[:-1], len(design))


def column_pairs(design: Array) -> Array | None:
    """Return the products of each two columns of a narrow `(k, rows)` design, else None.

    `X'WX` is then one matrix-vector product, which XLA does three times faster than a thin matrix product.
    """
    if design.ndim != 2 or not 0 < len(design) <= _NARROW or platform.current().thin_products:
        return None
    return jnp.concatenate([design[j:] * design[j] for j in range(len(design))])


def gram(design: Array, weights: Array, pairs: Array | None = None) -> Array:
    """Return `X'WX` for each `(..., rows)` vector of weights. A loop can pass the design's `column_pairs`."""
    if pairs is None and weights.ndim == 1 and not platform.current().thin_products:
        if design.size > _LARGE and design.shape[-1] > 2 * _PIECE and design.shape[-1] % _PIECE == 0:
            return _in_pieces(design, weights)
        if len(design) <= _VERY_NARROW:
            return jnp.stack([design @ (column * weights) for column in design])
    pairs = column_pairs(design) if pairs is None and weights.ndim > 1 else pairs
    if pairs is None:
        return crossprod(design, design * weights[..., None, :])
    return from_triangle(crossprod(pairs, weights), len(design))


def _in_pieces(design: Array, weights: Array) -> Array:
    """Sum `gram` over runs of rows, which spares a weighted copy of the design."""

    def add(piece: Array, total: Array) -> Array:
        columns, own = (lax.dynamic_slice_in_dim(part, piece * _PIECE, _PIECE, -1) for part in (design, weights))
        return total + gram(columns, own, column_pairs(columns))

    return lax.fori_loop(
        0, len(weights) // _PIECE, add, pvary(jnp.zeros((len(design),) * 2, design.dtype), (design, weights))
    )


def from_triangle(entries: Array, size: int) -> Array:
    """Build symmetric matrices from their upper triangles, which run row by row along the last axis."""
    first, second = np.triu_indices(size)
    position = np.zeros((size, size), int)
    position[first, second] = position[second, first] = np.arange(len(first))
    return entries[..., position]


def mask_to_identity(matrix: Array, keep: Array) -> Array:
    """Replace the rows and columns outside `keep` by the identity's."""
    return jnp.where(keep & keep[:, None], matrix, jnp.eye(len(keep), dtype=matrix.dtype))


def inverse(matrix: Array, keep: Array | None = None) -> Array:
    """Invert a positive definite matrix, or its `keep` part with zeros elsewhere."""
    return (
        definite_inverse(matrix)
        if keep is None
        else definite_inverse(mask_to_identity(matrix, keep)) * keep * keep[:, None]
    )


masked_inverse = compiled()(inverse)  # for code that may run in Python


def inflation(matrix: Array, its_inverse: Array) -> Array:
    """Return the sum of the variance inflation factors: a squared condition number that ignores units."""
    return jnp.sum(jnp.diagonal(matrix) * jnp.diagonal(its_inverse))


def mahalanobis(vector: Array, covariance: Array, keep: Array) -> Array:
    """Return `v' inv(V) v` over the `keep` entries, or NaN where that part of `V` is singular."""
    precision = inverse(covariance, keep)
    vector = jnp.where(keep, vector, 0)
    regular = inflation(mask_to_identity(covariance, keep), precision) < 1 / tolerance(1e-13)
    return jnp.where(regular, vector @ precision @ vector, jnp.nan)


def absolute_inverse(matrix: Array) -> Array:
    """Invert a well-scaled symmetric matrix as if its eigenvalues were all positive. It has no derivative."""
    return _spectral(lambda values: 1 / jnp.maximum(jnp.abs(values), tolerance(1e-8)), matrix)


def _spectral(function: Callable[[Array], Array], matrix: Array) -> Array:
    values, vectors = eigh(matrix)
    return (vectors * function(values)) @ vectors.T


def _sylvester(matrix: Array, sides: Array) -> Array:
    """Solve `A X + X A = sides` for a semidefinite `A`. Unlike eigenvectors, this is differentiable at ties."""
    values, vectors = eigh(matrix)
    sums = values + values[:, None]
    gains = jnp.where(sums > tolerance(1e-14) * values[-1], safe_divide(1, sums), 0)

    def solve(_: Any, sides: Array) -> Array:
        return vectors @ (gains * (vectors.T @ sides @ vectors)) @ vectors.T

    return lax.custom_linear_solve(lambda X: matrix @ X + X @ matrix, sides, solve, symmetric=True)


def _inverse_sqrt_rule(root: Array, along: Along, matrix: Array) -> Array:
    # With P the projector on the null space, root + P is the inverse square root of matrix + P.
    change, pseudo_inverse = along(lambda matrix: matrix), root @ root
    null = jnp.eye(len(matrix), dtype=matrix.dtype) - pseudo_inverse @ matrix
    turn = -(pseudo_inverse @ change @ null + null @ change @ pseudo_inverse)
    inverse = pseudo_inverse + null
    return _sylvester(root + null, -inverse @ (change + turn) @ inverse) - turn


@ruled(_inverse_sqrt_rule)
def inverse_sqrt(matrix: Array) -> Array:
    """Return the symmetric square root of the pseudo-inverse of a matrix whose eigenvalues are from zero to one."""

    def invert(values: Array) -> Array:
        regular = values > tolerance(1e-10)
        return regular * lax.rsqrt(jnp.where(regular, values, 1))

    return _spectral(invert, matrix)


@ruled(lambda absolute, along, _: _sylvester(absolute, along(lambda matrix: matrix @ matrix)))
def absolute(matrix: Array) -> Array:
    """Return a symmetric matrix with the signs of its eigenvalues removed."""
    return _spectral(jnp.abs, matrix)
