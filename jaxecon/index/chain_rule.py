"""Each row's derivatives in its own indices, by autodiff. `rows.design` carries them on to the coefficients."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array


def row_gradients(loss: Callable[[Array], Array], indices: Array) -> tuple[Array, Array]:
    """Return each row's derivatives in its own indices, `(m, rows)`, and its loss."""
    values, pull_back = jax.vjp(loss, indices)
    return pull_back(jnp.ones_like(values))[0], values


def row_derivatives(
    loss: Callable[[Array], Array], indices: Array, directions: Array | None = None
) -> tuple[Array, Array, Array]:
    """Return each row's loss and its first and second derivatives: `(rows,)`, `(m, rows)` and `(m, m, rows)`.

    Given `(r, m, rows)` directions, the last is the Hessian times each of them.
    """

    def along(direction: Array) -> tuple[Array, Array, Array]:
        tangent = jnp.zeros_like(indices) + direction
        gradients, curvatures, values = jax.jvp(lambda u: row_gradients(loss, u), (indices,), (tangent,), has_aux=True)
        return values, gradients, curvatures

    directions = jnp.eye(len(indices), dtype=indices.dtype)[:, :, None] if directions is None else directions
    return jax.vmap(along, out_axes=(None, None, 0))(directions)
