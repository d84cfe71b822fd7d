"""Spread independent compiled calls over a CPU's cores, which one XLA call does not keep busy."""

import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core

from jaxecon.numerics.control import is_traced

_SPLIT_FLOPS = 199_999
# Bounds on the operations for an m by n matrix, in units of m n min(m, n).
_FACTORIZATIONS = dict.fromkeys(
    ("cholesky", "triangular_solve", "lu", "qr", "geqrf", "geqp3", "householder_product", "ormqr"), 2
)
_FACTORIZATIONS |= dict.fromkeys(("eigh", "eig", "svd", "schur", "hessenberg", "tridiagonal"), 30)


def cores() -> int:
    """Count the cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _inside_a_trace() -> bool:
    return is_traced(jax.device_put(0))


def lane_by_lane(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep `vmap` from batching a factorization on a CPU; see `concurrent_lanes`. The result has no derivative."""
    return jax.custom_batching.sequential_vmap(function) if jax.default_backend() == "cpu" else function


def concurrent_lanes(jaxpr: Any) -> int:
    """Return how far a program can be batched and still run in several threads at once; zero if it never can.

    jaxlib splits a large batch of factorizations over its thread pool and blocks a pool thread until they
    are done. If every pool thread does so together, the process hangs.
    """
    lanes = 2**30
    for step in jaxpr.eqns:
        if step.primitive.name in _FACTORIZATIONS:
            shapes = [variable.aval.shape for variable in step.invars if variable.aval.ndim > 1]
            cost = _FACTORIZATIONS[step.primitive.name] * max(math.prod(s[-2:]) for s in shapes) * min(shapes[0][-2:])
            lanes = min(lanes, max(_SPLIT_FLOPS // max(cost, 1), 1) // max(math.prod(shapes[0][:-2]), 1))
        elif not step.primitive.name.startswith("custom_vmap"):
            lanes = min([lanes, *map(concurrent_lanes, core.jaxprs_in_params(step.params))])
    return lanes


def map_on_cores(function: Callable[..., Any], batched: Any, shared: tuple[Any, ...], concurrent: bool = True) -> Any:
    """Stack `function(item, *shared)` over the leading axis of `batched`: in threads, or in a loop if traced."""
    if is_traced(batched, shared) or _inside_a_trace():
        return lax.map(lambda item: function(item, *shared), batched)
    batched = jax.tree.map(np.asarray, batched)

    def run(j: int) -> Any:
        return jax.tree.map(np.asarray, function(jax.tree.map(lambda leaf: leaf[j], batched), *shared))

    pool = ThreadPoolExecutor(cores() if concurrent else 1, "jaxecon")
    try:
        results = list(pool.map(run, range(len(jax.tree.leaves(batched)[0]))))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return jax.tree.map(lambda *leaves: np.stack(leaves), *results)
