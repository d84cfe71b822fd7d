"""Spread independent compiled calls over a CPU's cores, which one XLA call does not keep busy."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from operator import itemgetter
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxecon.runtime import platform
from jaxecon.runtime.compiling import compiled
from jaxecon.runtime.control import is_traced
from jaxecon.runtime.dispatch import inside_a_trace

# Compiler options for calls whose threads already fill the cores, so that no operation is split among them.
ONE_CORE_EACH = {"xla_cpu_prefer_vector_width": 512, "xla_disable_hlo_passes": "cpu-parallel-task-assigner"}


@functools.cache
def _blas() -> Any:
    import scipy.linalg  # noqa: F401  (jaxlib factorizes with SciPy's BLAS, which has to be loaded to be found)
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


_blas_lock = threading.Lock()
_blas_limits: list[Any] = []


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """Keep BLAS from waking its own threads, which spin after each factorization and take cores from XLA's."""
    with _blas_lock:
        _blas_limits.append(_blas().limit(limits=1))
    try:
        yield
    finally:
        with _blas_lock:  # in reverse order whichever thread leaves first, so the last restores the user's setting
            _blas_limits.pop().restore_original_limits()


class Threads(contextlib.AbstractContextManager["Threads"]):
    """Threads for compiled calls, at the caller's precision."""

    def __init__(self, count: int) -> None:
        self.count, self._x64 = count, jax.enable_x64.value
        self._pool = ThreadPoolExecutor(count, "jaxecon")

    def map(self, function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
        """Return each item's results as NumPy arrays."""

        def run(item: Any) -> Any:
            with jax.enable_x64(self._x64):
                return jax.tree.map(np.asarray, function(item))

        return list(self._pool.map(run, items))

    def __exit__(self, *_: Any) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)


def map_on_cores(function: Callable[..., Any], batched: Any, shared: tuple[Any, ...]) -> Any:
    """Stack `function(item, *shared)` over the leading axis of `batched`.

    A CPU runs the items in threads, or in a loop if they are traced. An accelerator runs many in one batch.
    """
    if not (device := platform.current(shared)).has_cache:
        each = max([1, *(np.size(leaf) for leaf in jax.tree.leaves(shared))])
        return _in_batches(function, batched, shared, max(8 * device.least_chunk // each, 1))
    if is_traced(batched, shared) or inside_a_trace():
        return lax.map(lambda item: function(item, *shared), batched)
    batched = jax.tree.map(np.asarray, batched)
    items = [jax.tree.map(itemgetter(j), batched) for j in range(len(jax.tree.leaves(batched)[0]))]
    with one_blas_thread(), Threads(platform.cores()) as pool:
        results = pool.map(lambda item: function(item, *shared), items)
    return jax.tree.map(lambda *leaves: np.stack(leaves), *results)


@compiled("function", "size")
def _in_batches(function: Callable[..., Any], batched: Any, shared: tuple[Any, ...], size: int) -> Any:
    return lax.map(lambda item: function(item, *shared), batched, batch_size=size)
