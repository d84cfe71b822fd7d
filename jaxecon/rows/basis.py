"""Centering, orthogonalizing and finding the rank of a design."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxecon.numerics.elementwise import safe_divide
from jaxecon.numerics.factorizations import qr_factor, solve_upper
from jaxecon.numerics.linalg import mask_to_identity
from jaxecon.rows.blocks import Rows
from jaxecon.rows.reduction import fold_rows, sum_rows
from jaxecon.runtime.compiling import compiled
from jaxecon.runtime.control import pvary
from jaxecon.runtime.precision import real, tolerance


class Basis(NamedTuple):
    """An orthonormal basis for the centered columns that are not combinations of earlier ones."""

    rotation: Array  # centered coefficients = rotation @ working coefficients
    root: Array  # working coefficients = root @ centered coefficients
    keep: Array
    null: Array  # column j holds raw coefficients that change no row, if column j was dropped
    rotates: Array  # false for the identity

    @staticmethod
    def identity(size: int) -> "Basis":
        eye = jnp.eye(size, dtype=real())
        return Basis(eye, eye, jnp.ones(size, bool), jnp.zeros_like(eye), jnp.asarray(False))


def find_center(rows: Rows, which: int = 0) -> Array:
    """Regress each column of one of the designs on its first. When that is an intercept, these are the means."""
    return _as_center(sum_rows(_with_first_column, Rows((rows.X[which],), None, rows.weights, None)))


def _with_first_column(block: Rows) -> Array:
    return block.X[0] @ (block.weights * block.X[0][0])


@compiled()
def _as_center(moments: Array) -> Array:
    return safe_divide(moments, moments[0]).at[0].set(0)


def centered(design: Array, center: Array) -> Array:
    """Remove from each column its multiple of the first."""
    return design - center[:, None] * design[0]


def shear(center: Array) -> Array:
    """Return the matrix that takes centered coefficients to raw ones. Its inverse is `shear(-center)`."""
    return jnp.eye(len(center), dtype=center.dtype).at[0].add(-center)


def triangular_factor(columns: Callable[..., Array], size: int, rows: Rows, beside: tuple[Any, ...] = ()) -> Array:
    """Return `R` of the Householder QR of the `(size, rows)` columns, one block at a time."""

    def absorb(factor: Array, *block: Any) -> Array:
        return qr_factor(jnp.concatenate([factor.T, columns(*block)], axis=1).T)

    return fold_rows(absorb, jnp.zeros((size, size), real()), rows, beside)


def orthogonalize(factor: Array, to_raw: Array, allowed: Array, may_drop: Array | bool = True) -> Basis:
    """Build the basis from the centered design's `R`, dropping each column that earlier ones span."""
    identity = jnp.eye(len(factor), dtype=factor.dtype)
    norm = jnp.linalg.norm(factor, axis=0)
    raw_norm = jnp.linalg.norm(factor @ (2 * identity - to_raw), axis=0)
    floor = may_drop * jnp.maximum(tolerance(1e-10) * norm, tolerance(1e-14) * raw_norm)
    root = _gram_schmidt(factor, jnp.where(allowed, floor, jnp.inf))
    keep = jnp.diagonal(root) > 0
    rotation = solve_upper(mask_to_identity(root, keep), identity) * keep

    # Rounding leaves every column a trace of a part in each dependence; only real parts may count.
    noise = tolerance(1e-7) * norm + tolerance(1e-13) * raw_norm
    null = (identity - rotation @ root) * (allowed & ~keep)
    null = jnp.where((jnp.abs(null) * norm[:, None] > noise) | (identity > 0), null, 0)
    raw_null = to_raw @ null
    cancelled = jnp.abs(raw_null) <= tolerance(1e-9) * (jnp.abs(to_raw) @ jnp.abs(null))
    return Basis(rotation, root, keep, jnp.where(cancelled, 0, raw_null), jnp.asarray(True))


def _gram_schmidt(factor: Array, floor: Array) -> Array:
    """Triangularize again, leaving a zero row for each column whose remainder is under its floor."""
    order = jnp.arange(len(factor))

    def step(j: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        remainder, root = state
        length = jnp.linalg.norm(remainder[:, j])
        direction = jnp.where(length > floor[j], safe_divide(remainder[:, j], length), 0)
        row = jnp.where(order >= j, direction @ remainder, 0)
        return remainder - jnp.outer(direction, row), root.at[j].set(row)

    return lax.fori_loop(0, len(factor), step, pvary((factor, jnp.zeros_like(factor)), (factor, floor)))[1]


def departure(null: Array, design: Array) -> Array:
    """Return how far each raw row lies outside the span that `null` annihilates; exactly zero inside it."""
    distance = null.T @ design
    rounding = tolerance(1e-12) * (jnp.abs(null).T @ jnp.abs(design))
    return jnp.where(jnp.abs(distance) <= rounding, 0, distance)
