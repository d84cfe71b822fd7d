"""Find columns that depend on one another but for the rounding of the narrow floats that they arrived in."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxecon.numerics.elementwise import safe_divide
from jaxecon.numerics.linalg import gram, inflation, inverse
from jaxecon.rows.basis import centered, find_center, shear, triangular_factor
from jaxecon.rows.blocks import Rows
from jaxecon.rows.reduction import sum_rows
from jaxecon.runtime.compiling import compiled
from jaxecon.runtime.control import is_traced, pvary, rarely
from jaxecon.runtime.derivatives import frozen
from jaxecon.runtime.precision import epsilon, tolerance


def rounding_of(dtype: Any) -> float:
    """Return the relative error to expect in values that were computed in this type, or zero if it is no narrower."""
    dtype = getattr(dtype, "numpy_dtype", dtype)
    if not isinstance(dtype, np.dtype) or not jnp.issubdtype(dtype, jnp.floating) or jnp.finfo(dtype).eps <= epsilon():
        return 0.0
    # Half-precision values are computed in float32 and rounded once.
    return max(2 * float(np.finfo(np.float32).eps), float(jnp.finfo(dtype).eps) / 2)


def with_exact_dependence(design: Array, weights: Array, rounding: np.ndarray) -> Array:
    """Replace each column that earlier ones span to within `rounding` by that combination of them.

    Every model then finds it collinear, whatever it does to the design first.
    """
    if not rounding.any():
        return design
    held = (frozen(Rows((design,), None, weights, weights)), rounding)
    # What holds in every row holds in the first block, which clears nearly all designs.
    suspect = _may_depend(held[0]._replace(X=(held[0].X[0][:1],), weights=held[0].weights[:1], counts=None), rounding)
    if len(weights) > 1:
        suspect = rarely(suspect, lambda held: _may_depend(*held), held, suspect)
    if not is_traced(suspect) and not suspect:
        return design
    return _mixed(rarely(suspect, lambda held: _mixing(*held), held, jnp.eye(len(rounding))), design)


_mixed = compiled()(jnp.matmul)


@compiled()
def _may_depend(rows: Rows, rounding: Array) -> Array:
    center = find_center(rows)
    products = sum_rows(lambda block: gram(centered(block.X[0], center), block.weights), rows)
    metric, to_raw = inverse(products), shear(center)
    noise = rounding**2 * (jnp.diagonal(products) + center**2 * products[0, 0])
    clear = len(noise) * noise @ ((to_raw @ metric) * to_raw).sum(1) < 0.01
    return jnp.isfinite(products.sum()) & ~(clear & (inflation(products, metric) < 1 / tolerance(1e-12)))


@compiled()
def _mixing(rows: Rows, rounding: Array) -> Array:
    """Return the matrix that takes the design to its exact form."""
    size, center = len(rounding), find_center(rows)
    factor = triangular_factor(lambda block: centered(block.X[0], center) * jnp.sqrt(block.weights), size, rows)
    to_raw, identity = shear(center), jnp.eye(size, dtype=factor.dtype)
    norms, raw_norms = (jnp.linalg.norm(part, axis=0) for part in (factor, factor @ shear(-center)))

    def is_rounded(block: Rows) -> Array:
        values = block.X[0]  # small whole numbers are stored exactly
        return (((values != jnp.round(values)) | (jnp.abs(values) * rounding[:, None] > 4)) & (block.weights > 0)).any(
            1
        )

    noise = (rounding * sum_rows(is_rounded, rows) + tolerance(1e-14)) * raw_norms

    def step(j: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        combinations, mixing = state
        remainders = factor @ combinations
        length, floor = jnp.linalg.norm(remainders[:, j]), jnp.abs(to_raw @ combinations[:, j]) @ noise
        dependent = length <= floor
        shares = jnp.where(
            (jnp.arange(size) > j) & ~dependent, safe_divide(remainders[:, j] @ remainders, length**2), 0
        )
        # Rounding gives every earlier column a trace of a part, and only real parts may count.
        parts = to_raw @ jnp.where(
            (jnp.abs(combinations[:, j]) * norms > floor) | (identity[j] > 0), combinations[:, j], 0
        )
        parts = jnp.where(jnp.abs(parts) * raw_norms > floor, parts, 0) * (1 - identity[j])
        return (
            combinations - jnp.outer(combinations[:, j], shares),
            mixing.at[j].set(jnp.where(dependent, -parts, identity[j])),
        )

    return lax.fori_loop(0, size, step, pvary((identity, identity), rows))[1]
