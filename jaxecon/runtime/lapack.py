"""Give LAPACK one matrix at a time.

On a CPU, jaxlib spreads a batch of LAPACK calls over XLA's thread pool and blocks one of the pool's threads until they
are done. A few such calls at once leave no thread to do the work, and the process hangs.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from jaxecon.runtime import steps

_LAPACK = {"cholesky", "triangular_solve", "tridiagonal_solve", "lu", "qr", "geqrf", "geqp3", "householder_product"}
_LAPACK |= {"ormqr", "eigh", "eig", "svd", "schur", "hessenberg", "tridiagonal"}


def one_by_one(function: Callable[..., Any], batch: tuple[int, ...], *operands: Array) -> Any:
    """Map a function over the leading axes of shape `batch`, in a loop."""
    if not batch:
        return function(*operands)
    flat = [operand.reshape(math.prod(batch), *operand.shape[len(batch) :]) for operand in operands]
    return jax.tree.map(lambda out: out.reshape(*batch, *out.shape[1:]), lax.map(lambda one: function(*one), flat))


@functools.cache
def load_lapack() -> None:
    """Have jaxlib find LAPACK's routines, as it does only when it lowers one. Stored code would crash without them."""
    jax.jit(lax.linalg.cholesky).trace(np.eye(1, dtype=np.float32)).lower(lowering_platforms=("cpu",))


def calls_lapack(jaxpr: Any) -> bool:
    """Say whether a program factorizes through JAX's own functions, as a user's may."""
    return any(step.primitive.name in _LAPACK for outer in jaxpr.eqns for step in steps.every_step(outer))


def one_factorization_at_a_time(function: Callable[..., Any]) -> Callable[..., Any]:
    """Turn the batched LAPACK calls that a function makes into loops."""

    def looped(step: Any) -> Callable[..., Any] | None:
        if step.primitive.name not in _LAPACK:
            return None
        batch = max((atom.aval.shape for atom in step.invars), key=len)[:-2]
        return functools.partial(one_by_one, functools.partial(step.primitive.bind, **step.params), batch)

    def rewritten(*args: Any) -> Any:
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        values = jax.core.eval_jaxpr(steps.substituted(traced.jaxpr, looped), traced.consts, *jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), values)

    return rewritten
