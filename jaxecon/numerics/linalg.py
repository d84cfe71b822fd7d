"""Operations on small symmetric matrices."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxecon.numerics.control import ratio
from jaxecon.numerics.precision import tolerance


def gram(design: Array, weights: Array) -> Array:
    """Return `X' W X` for a design of shape `(k, rows)`."""
    return (design * weights) @ design.T


def inverse_root(matrix: Array) -> Array:
    """Return the upper triangular `T` with `T T' = inv(matrix)`; NaN unless it is positive definite."""
    lower = lax.linalg.cholesky(matrix, symmetrize_input=False)
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)
    return lax.linalg.triangular_solve(lower, identity, left_side=True, lower=True, transpose_a=True)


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
