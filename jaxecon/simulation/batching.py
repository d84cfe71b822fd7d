"""Run replications of a staged function in batches, on every core or device."""

import functools
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core

from jaxecon.numerics.parallel import concurrent_lanes, cores
from jaxecon.numerics.staging import Program, Staged

_CPU_BATCH_BYTES = 2**21  # the largest array of a batch, so that its working set stays in cache
_ACCELERATOR_SHARE = 64  # of the device's memory, leaving room for the other temporaries
# The threads already fill the cores, so no operation is split among them.
_CPU_OPTIONS = {"xla_cpu_prefer_vector_width": 512, "xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
_CHUNK_BYTES = 2**22
_CHUNK_SECONDS = 0.05  # long enough to hide dispatch, short enough to stop promptly


def replication_key(seed_key: Array, index: Any) -> Array:
    """Return the key of one replication."""
    return jax.random.fold_in(seed_key, index)


@functools.lru_cache(maxsize=64)
def default_batch_size(program: Program, device: Any) -> int:
    """Batch as many replications as keep the largest array in a CPU's cache, or well within a GPU's memory."""
    if device.platform == "cpu":
        budget, most = _CPU_BATCH_BYTES, min(_concurrent_lanes(program) or 256, 256)
    else:
        budget, most = device.memory_stats()["bytes_limit"] // _ACCELERATOR_SHARE, 2**16
    return min(2 ** max((budget // _largest_array(program.jaxpr)).bit_length() - 1, 0), most)


@functools.lru_cache(maxsize=64)
def _concurrent_lanes(program: Program) -> int:
    return concurrent_lanes(program.jaxpr)


def _largest_array(jaxpr: Any) -> int:
    sizes = [8 * math.prod(getattr(variable.aval, "shape", ())) for step in jaxpr.eqns for variable in step.outvars]
    inner = (_largest_array(part) for step in jaxpr.eqns for part in core.jaxprs_in_params(step.params))
    return max(8, *sizes, *inner, 0)


def _chunk(function: Staged, seed_key: Array, arguments: Any, first: Array, batches: Array, size: int) -> list[Array]:
    """Run `batches` batches from replication `first`. The count is dynamic, so one program serves any `reps`."""

    def batch(number: Array) -> list[Array]:
        indices = first + (number * size + jnp.arange(size)).astype(first.dtype)
        return jax.vmap(lambda index: function(replication_key(seed_key, index), arguments))(indices)

    def store(number: Array, buffers: list[Array]) -> list[Array]:
        return [buffer.at[number].set(value) for buffer, value in zip(buffers, batch(number), strict=True)]

    shapes = [variable.aval for variable in function.program.jaxpr.outvars]
    batch_bytes = size * sum(8 * math.prod(shape.shape) for shape in shapes)
    capacity = max(min(_CHUNK_BYTES // max(batch_bytes, 1), 2**15 // size), 1)
    buffers = [jnp.zeros((capacity, size, *shape.shape), shape.dtype) for shape in shapes]
    return lax.fori_loop(0, jnp.minimum(batches, capacity), store, buffers)


@functools.lru_cache(maxsize=64)
def _compiler(structure: Any, shapes: tuple[Any, ...], size: int, device: Any) -> Callable[[], Any]:
    """Lower here, under the caller's JAX settings; return the slow step that remains, for any thread to run."""
    sharding = jax.sharding.SingleDeviceSharding(device)
    inputs = structure.unflatten([jax.ShapeDtypeStruct(shape, dtype, sharding=sharding) for shape, dtype in shapes])
    options = _CPU_OPTIONS if device.platform == "cpu" else {}
    lowered = jax.jit(functools.partial(_chunk, size=size), compiler_options=options).lower(*inputs)
    return functools.cache(lowered.compile)


class _Queue:
    """Hands out spans of replications to threads."""

    def __init__(self, spans: Sequence[range]) -> None:
        self._spans = [span for span in reversed(spans) if span]
        self._lock = threading.Lock()

    def take(self, count: int) -> range:
        with self._lock:
            if not self._spans:
                return range(0)
            span = self._spans.pop()
            if len(span) > count:
                self._spans.append(span[count:])
            return span[:count]

    def close(self) -> None:
        with self._lock:
            self._spans.clear()


def replicate(
    function: Staged,
    seed_key: Array,
    arguments: Any,
    spans: Sequence[range],
    batch_size: int | None,
    deliver: Callable[[range, list[np.ndarray]], None],
) -> Iterator[None]:
    """Run the replications in `spans`, calling `deliver` from worker threads.

    It yields several times a second, so that the caller's thread stays free for progress and for Ctrl-C.
    """
    devices = jax.local_devices()
    size = batch_size or default_batch_size(function.program, devices[0])
    # One XLA call does not keep a CPU's cores busy, so each core gets a thread.
    threads = max(cores(), len(devices)) if devices[0].platform == "cpu" else 2 * len(devices)
    if devices[0].platform == "cpu" and size > _concurrent_lanes(function.program):
        threads = 1  # its factorizations spread over the cores by themselves
    queue, compiling = _Queue(spans), threading.Lock()

    def work(compile_chunk: Callable[[], Any], inputs: tuple[Any, ...]) -> None:
        with compiling:
            run = compile_chunk()
        batches = 1
        while span := queue.take(batches * size):
            began = time.perf_counter()
            buffers = [np.asarray(b) for b in run(*inputs, np.uint32(span.start), np.int32(-(-len(span) // size)))]
            pace = _CHUNK_SECONDS / (time.perf_counter() - began)
            deliver(
                span,
                [buffer.reshape(len(buffer) * size, *buffer.shape[2:])[: len(span)] for buffer in buffers],
            )
            batches = int(max(min(batches * min(pace, 8), len(buffers[0])), 1))

    jobs = []
    for device in devices:
        inputs = jax.device_put((function, seed_key, arguments), device)
        leaves, structure = jax.tree.flatten((*inputs, np.uint32(0), np.int32(0)))
        jobs.append((_compiler(structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves), size, device), inputs))

    pool = ThreadPoolExecutor(threads, "jaxecon")
    try:
        pending = {pool.submit(work, *jobs[thread % len(jobs)]) for thread in range(threads)}
        while pending:
            finished, pending = wait(pending, 0.1, FIRST_EXCEPTION)
            for future in finished:
                future.result()
            yield
    finally:
        queue.close()
        pool.shutdown(wait=False)


def allocate(function: Staged, reps: int) -> list[np.ndarray]:
    """Return room for the outputs."""
    return [np.empty((reps, *out.aval.shape), out.aval.dtype) for out in function.program.jaxpr.outvars]


def store(results: list[np.ndarray], span: range, values: list[np.ndarray]) -> None:
    """Copy one span's outputs into place."""
    for result, value in zip(results, values, strict=True):
        result[span.start : span.stop] = value
