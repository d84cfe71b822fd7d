"""Factorizations of dense matrices that are safe to batch.

On a CPU batched LAPACK calls can hang, so LAPACK is only ever given one matrix here. A batch of small ones is
eliminated in plain JAX, which is also faster.
"""

import dataclasses
import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core
from jax.interpreters import batching, mlir

from jaxecon.runtime.compiling import compiled
from jaxecon.runtime.derivatives import Along, frozen, ruled
from jaxecon.runtime.lapack import one_by_one

_SMALL = 14  # rows, up to which eliminating a whole batch beats LAPACK
# From 32 rows LAPACK wakes its own threads, which then spin and take cores from XLA's. Large matrices repay that.
_BY_PANELS = range(32, 640)


@dataclasses.dataclass(frozen=True, repr=False)
class Operation:
    """A function from one matrix to another, with its faster forms for a CPU."""

    general: Callable[[Array], Array]
    on_cpu: Callable[[Array], Array] | None = None
    on_lanes: Callable[[Array], Array] | None = None  # for `(rows, columns, lanes)` small matrices

    def __repr__(self) -> str:
        return self.general.__name__

    def apply(self, matrix: Array, shape: tuple[int, ...]) -> Array:
        """Return the result, which has this shape and no derivative."""
        return _operate.bind(jnp.asarray(frozen(matrix)), operation=self, shape=shape)


def _on_cpu(matrices: Array, operation: Operation, shape: tuple[int, ...]) -> Array:
    batch = matrices.shape[:-2]
    if batch and operation.on_lanes is not None and 0 < matrices.shape[-2] <= _SMALL:
        lanes = jnp.moveaxis(matrices.reshape(math.prod(batch), *matrices.shape[-2:]), 0, -1)
        return jnp.moveaxis(operation.on_lanes(lanes), -1, 0).reshape(*batch, *shape)
    return one_by_one(operation.on_cpu or operation.general, batch, matrices)


def _on_accelerator(matrices: Array, operation: Operation, shape: tuple[int, ...]) -> Array:
    return jnp.vectorize(operation.general, signature="(a,b)->(c,d)")(matrices)


@compiled("operation", "shape")
def _eagerly(matrices: Array, operation: Operation, shape: tuple[int, ...]) -> Array:
    return _operate.bind(matrices, operation=operation, shape=shape)


# A primitive, so that the batch and the device are known when the route is chosen.
_operate = core.Primitive("matrix_operation")
_operate.def_impl(_eagerly)
_operate.def_abstract_eval(lambda a, operation, shape: a.update(shape=(*a.shape[:-2], *shape), weak_type=False))
batching.primitive_batchers[_operate] = lambda operands, axes, **params: (
    _operate.bind(jnp.moveaxis(operands[0], axes[0], 0), **params),
    0,
)
mlir.register_lowering(_operate, mlir.lower_fun(_on_accelerator, multiple_results=False))
mlir.register_lowering(_operate, mlir.lower_fun(_on_cpu, multiple_results=False), platform="cpu")


def _lapack_inverse_root(matrix: Array) -> Array:
    lower = lax.linalg.cholesky(matrix, symmetrize_input=False)
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)
    return lax.linalg.triangular_solve(lower, identity, left_side=True, lower=True, transpose_a=True)


def _inverse_root_by_panels(matrix: Array) -> Array:
    """Eliminate a few rows at a time from `[matrix | I]`, which leaves `[L' | inv(L)]`."""
    size = len(matrix)
    if size not in _BY_PANELS:
        return _lapack_inverse_root(matrix)
    panels = -(-size // (_BY_PANELS.start - 1))
    width = -(-size // panels)
    full = panels * width
    identity = jnp.eye(full, dtype=matrix.dtype)

    def eliminate(both: Array, first: Array) -> tuple[Array, Array]:
        rows = lax.dynamic_slice_in_dim(both, first, width)
        rows = _lapack_inverse_root(lax.dynamic_slice_in_dim(rows, first, width, 1)).T @ rows
        return both - rows[:, :full].T @ rows, rows[:, full:]

    both = jnp.concatenate([identity.at[:size, :size].set(matrix), identity], 1)
    root = lax.scan(eliminate, both, width * jnp.arange(panels))[1].reshape(full, full)[:size, :size].T
    return jnp.where(jnp.isfinite(root[-1, -1]), root, jnp.nan)


def _half_upper(matrix: Array) -> Array:
    return matrix * (jnp.triu(jnp.ones(matrix.shape, matrix.dtype)) - jnp.eye(len(matrix), dtype=matrix.dtype) / 2)


def _symmetric_part(matrix: Array) -> Array:
    return (matrix + matrix.T) / 2


@ruled(lambda root, along, _: -root @ _half_upper(root.T @ along(_symmetric_part) @ root))
def inverse_root(matrix: Array) -> Array:
    """Return the upper triangular `T` with `T T' = inv(matrix)`; NaN unless it is positive definite."""
    return Operation(_lapack_inverse_root, _inverse_root_by_panels).apply(matrix, matrix.shape)


def _lapack_inverse(matrix: Array) -> Array:
    return (root := _lapack_inverse_root(matrix)) @ root.T


def _inverse_by_panels(matrix: Array) -> Array:
    return (root := _inverse_root_by_panels(matrix)) @ root.T


def _inverse_by_sweeps(matrices: Array) -> Array:
    places = jnp.arange(len(matrices), dtype=jnp.int32)

    def sweep(j: Array, swept: Array) -> Array:
        row, own = swept[j], (places == j)[:, None]
        pivot = jnp.where(row[j] > 0, row[j], jnp.nan)
        row = jnp.where(own, -1, row)
        return jnp.where(own | own[:, None], 0, swept) - row[:, None] * (row / pivot)

    return -lax.fori_loop(jnp.int32(0), jnp.int32(len(matrices)), sweep, matrices)


@ruled(lambda inverse, along, _: -inverse @ along(_symmetric_part) @ inverse)
def definite_inverse(matrix: Array) -> Array:
    """Invert a symmetric matrix; NaN unless it is positive definite."""
    return Operation(_lapack_inverse, _inverse_by_panels, _inverse_by_sweeps).apply(matrix, matrix.shape)


def _lapack_cholesky(matrix: Array) -> Array:
    return lax.linalg.cholesky(matrix).T


def _cholesky_rule(root: Array, along: Along, matrix: Array) -> Array:
    inverse = inverse_root(matrix)
    return _half_upper(inverse.T @ along(_symmetric_part) @ inverse) @ root


@ruled(_cholesky_rule)
def cholesky(matrix: Array) -> Array:
    """Return the upper triangular `R` with `R'R = matrix`; NaN unless it is positive definite."""
    return Operation(_lapack_cholesky).apply(matrix, matrix.shape)


def _lapack_solve(augmented: Array) -> Array:
    return jnp.linalg.solve(*jnp.split(augmented, [len(augmented)], 1))


def _lapack_back_substitute(augmented: Array) -> Array:
    return lax.linalg.triangular_solve(*jnp.split(augmented, [len(augmented)], 1), left_side=True)


def _gauss_jordan(augmented: Array) -> Array:
    """Reduce `[A | B]` to `[I | inv(A) B]`, with partial pivoting."""
    size = len(augmented)
    places = jnp.arange(size, dtype=jnp.int32)[:, None]

    def eliminate(j: Array, both: Array) -> Array:
        sizes = jnp.where(places >= j, jnp.abs(both[:, j]), -1)
        largest = (places == jnp.where(sizes == sizes.max(0), places, size - 1).min(0))[:, None]
        row = jnp.where(largest, both, 0).sum(0)
        row, both = row / row[j], jnp.where(largest, both[j], both)
        return jnp.where((places == j)[:, None], row, both - both[:, j, None] * row)

    return lax.fori_loop(jnp.int32(0), jnp.int32(size), eliminate, augmented)[:, size:]


def _solver(operation: Operation) -> Callable[[Array, Array], Array]:
    def rule(solution: Array, along: Along, matrix: Array, _: Array) -> Array:
        inverse = solver(matrix, jnp.eye(len(matrix), dtype=matrix.dtype))
        return inverse @ along(lambda matrix, sides: sides - matrix @ solution)

    @ruled(rule)
    def solver(matrix: Array, sides: Array) -> Array:
        columns = sides[:, None] if sides.ndim == 1 else sides
        return operation.apply(jnp.concatenate([matrix, columns], 1), columns.shape).reshape(sides.shape)

    return solver


# Each returns `inv(matrix) @ sides`, for a vector or a matrix of sides.
solve_square = _solver(Operation(_lapack_solve, on_lanes=_gauss_jordan))
solve_upper = _solver(Operation(_lapack_back_substitute))


def square_inverse(matrix: Array) -> Array:
    """Invert a matrix that need not be symmetric."""
    return solve_square(matrix, jnp.eye(len(matrix), dtype=matrix.dtype))


def _lapack_r(matrix: Array) -> Array:
    return jnp.linalg.qr(matrix, mode="r")


def qr_factor(matrix: Array) -> Array:
    """Return `R` of the Householder QR of a tall matrix. It has no derivative."""
    return Operation(_lapack_r).apply(matrix, (matrix.shape[1],) * 2)


def _lapack_qr(matrix: Array) -> Array:
    return jnp.concatenate(jnp.linalg.qr(matrix))


def qr(matrix: Array) -> tuple[Array, Array]:
    """Return the thin `Q` and `R` of a tall matrix. They have no derivatives."""
    both = Operation(_lapack_qr).apply(matrix, (sum(matrix.shape), matrix.shape[1]))
    return both[: len(matrix)], both[len(matrix) :]


def _lapack_eigh(matrix: Array) -> Array:
    values, vectors = jnp.linalg.eigh(matrix)
    return jnp.concatenate([values[None], vectors])


def eigh(matrix: Array) -> tuple[Array, Array]:
    """Return a symmetric matrix's eigenvalues, rising, and its eigenvectors. They have no derivatives."""
    both = Operation(_lapack_eigh).apply(matrix, (len(matrix) + 1, len(matrix)))
    return both[0], both[1:]
