"""Spread independent compiled calls over a CPU's cores, which one XLA call does not keep busy."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxecon.numerics.control import is_traced


def cores() -> int:
    """Count the cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _inside_a_trace() -> bool:
    return is_traced(jax.device_put(0))


def map_on_cores(function: Callable[..., Any], batched: Any, shared: tuple[Any, ...]) -> Any:
    """Stack `function(item, *shared)` over the leading axis of `batched`: in threads, or in a loop if traced."""
    if is_traced(batched, shared) or _inside_a_trace():
        return lax.map(lambda item: function(item, *shared), batched)
    batched = jax.tree.map(np.asarray, batched)

    def run(j: int) -> Any:
        return jax.tree.map(np.asarray, function(jax.tree.map(lambda leaf: leaf[j], batched), *shared))

    pool = ThreadPoolExecutor(cores(), "jaxecon")
    try:
        results = list(pool.map(run, range(len(jax.tree.leaves(batched)[0]))))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return jax.tree.map(lambda *leaves: np.stack(leaves), *results)
