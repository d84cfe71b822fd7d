"""Run replications of a staged function in batches, on every core or device."""

import contextlib
import functools
import itertools
import math
import threading
import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxecon.runtime import platform
from jaxecon.runtime.collector import without_collecting
from jaxecon.runtime.compiling import jax_settings, make_room_to_compile, program_cache
from jaxecon.runtime.digests import hashed, package_hash
from jaxecon.runtime.lapack import calls_lapack, load_lapack, one_factorization_at_a_time
from jaxecon.runtime.routes import routes
from jaxecon.runtime.staging import Program, Staged
from jaxecon.runtime.steps import every_step, variables
from jaxecon.runtime.store import compiler, load
from jaxecon.runtime.threads import ONE_CORE_EACH, one_blas_thread

_CHUNK_BYTES = 2**22
_CHUNK_SECONDS = 0.05  # long enough to hide dispatch, short enough to stop promptly

# What turns a traced program into code, as it is when this process loads it.
_LOWERING_CODE = package_hash("version.py", "runtime/*.py", "numerics/*.py")
_ahead = ThreadPoolExecutor(1, "jaxecon-compiler")
Deliver = Callable[[range, list[np.ndarray]], None]


def replication_key(seed_key: Array, index: Any) -> Array:
    """Return the key of one replication."""
    return jax.random.fold_in(seed_key, index)


@program_cache
def _fitting_batch_size(program: Program, budget: int) -> int:
    """Batch as many replications as keep the largest array within so many bytes."""
    return 2 ** max((budget // _largest_array(program.jaxpr)).bit_length() - 1, 0)


def default_batch_size(program: Program, device: Any, reps: int) -> int:
    """Return a power of two, so that studies of similar length share compiled code."""
    own = platform.of_device(device)
    # A CPU's batches are narrow anyway, so one size serves any `reps`.
    needed = own.most_lanes if own.has_cache else 2 ** (max(reps, 1).bit_length() - 1)
    return min(_fitting_batch_size(program, own.batch_bytes(device)), own.most_lanes, needed)


def _largest_array(jaxpr: Any) -> int:
    """Return the bytes of the largest array that depends on a key. The others are shared by a whole batch."""
    random = {variable for variable in jaxpr.invars if jax.dtypes.issubdtype(variable.aval.dtype, jax.dtypes.prng_key)}
    made = []
    for outer in jaxpr.eqns:
        if random.intersection(variables(outer.invars)):
            random.update(outer.outvars)
            made += [variable for step in every_step(outer) for variable in step.outvars]
    return 8 * max([1, *(math.prod(getattr(variable.aval, "shape", ())) for variable in made)])


def _chunk(function: Staged, seed_key: Array, arguments: Any, indices: Array, batches: Array) -> list[Array]:
    """Run the first `batches` rows of `indices`. The count is dynamic, so one program serves any `reps`."""

    def store(number: Array, buffers: list[Array]) -> list[Array]:
        values = jax.vmap(lambda index: function(replication_key(seed_key, index), arguments))(indices[number])
        return [buffer.at[number].set(value) for buffer, value in zip(buffers, values, strict=True)]

    shapes = [variable.aval for variable in function.program.jaxpr.outvars]
    return lax.fori_loop(0, batches, store, [jnp.zeros(indices.shape + s.shape, s.dtype) for s in shapes])


@program_cache
def _compiler(structure: Any, shapes: tuple[Any, ...], device: Any, settings: str) -> Callable[[], Any]:
    sharding = jax.device_put(0, device).sharding
    inputs = structure.unflatten([jax.ShapeDtypeStruct(shape, dtype, sharding=sharding) for shape, dtype in shapes])
    program, on_cpu, identity = inputs[0].program, device.platform == "cpu", None
    options = ONE_CORE_EACH if on_cpu else {}
    make_room_to_compile()
    if on_cpu and not program.callbacks:  # its digest spares lowering it
        identity = hashed(program.digest, repr(shapes), _LOWERING_CODE, settings)
        trees = jax.tree.structure((inputs, {})), jax.tree.structure([0] * len(program.jaxpr.outvars))
        if (found := load(identity, trees, options, device)) is not None:
            load_lapack()
            return lambda: found
    # A fresh function, so that JAX keeps no trace of it once this cache lets it go.
    chunk: Callable[..., Any] = functools.partial(_chunk)
    if on_cpu and calls_lapack(program.jaxpr):
        chunk = one_factorization_at_a_time(chunk)
    with without_collecting():
        traced = jax.jit(chunk, keep_unused=True, compiler_options=options).trace(*inputs)
        return compiler(traced, options, device, identity)


class _Runner(NamedTuple):
    """One route on one device."""

    compile: Callable[[], Any]
    inputs: tuple[Any, ...]
    size: int  # of a batch
    capacity: int  # the batches in one call

    @staticmethod
    def of(function: Staged, seed_key: Array, arguments: Any, size: int, device: Any) -> "_Runner":
        batch_bytes = size * sum(8 * math.prod(out.aval.shape) for out in function.program.jaxpr.outvars)
        capacity = max(min(_CHUNK_BYTES // max(batch_bytes, 1), 2**13 // size), 1)
        inputs = jax.device_put((function, seed_key, arguments), device)
        leaves, structure = jax.tree.flatten((*inputs, np.empty((capacity, size), np.uint32), np.int32(0)))
        compile = _compiler(structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves), device, jax_settings())
        return _Runner(compile, inputs, size, capacity)

    def __call__(self, indices: np.ndarray) -> list[np.ndarray]:
        parts, room = [], self.size * self.capacity
        for some in np.split(indices.astype(np.uint32), range(room, len(indices), room)):
            padded = np.pad(some, (0, room - len(some)), "edge").reshape(self.capacity, self.size)
            buffers = self.compile()(*self.inputs, padded, np.int32(-(-len(some) // self.size)))
            parts.append([np.asarray(b).reshape(room, *b.shape[2:])[: len(some)] for b in buffers])
        return [np.concatenate(pieces) for pieces in zip(*parts, strict=True)]


class _Queue:
    """Hands out spans of replications to threads."""

    def __init__(self, spans: Sequence[range], threads: int) -> None:
        self._spans = [span for span in reversed(spans) if span]
        self._left, self._threads = sum(map(len, spans)), threads
        self._lock = threading.Lock()
        self._closed = False
        self.compiling: list[None] = []  # an entry for each thread that waits for code

    def wait_for(self, runner: _Runner) -> None:
        self.compiling.append(None)
        runner.compile()
        self.compiling.pop()

    def take(self, batches: int, size: int) -> range:
        """Return up to so many batches, but no more than a thread's share of what is left."""
        with self._lock:
            if self._closed or not self._spans:
                return range(0)
            span, count = self._spans.pop(), size * min(batches, -(-self._left // (size * self._threads)))
            if len(span) > count:
                self._spans.append(span[count:])
            self._left -= len(span[:count])
            return span[:count]

    def put_back(self, span: range) -> None:
        with self._lock:
            self._spans.append(span)
            self._left += len(span)

    def close(self) -> None:
        self._closed = True


def _work(queue: _Queue, usual: _Runner, complete: _Runner | None, deliver: Deliver) -> bool:
    """Run spans until none is left. Stop early, and say so, if one needs the `complete` route and there is none."""
    queue.wait_for(usual)
    batches = 1
    while span := queue.take(batches, usual.size):
        began, indices = time.perf_counter(), np.arange(span.start, span.stop)
        *values, unusual = usual(indices)
        if unusual.any():
            if complete is None:
                queue.put_back(span)
                return True
            queue.wait_for(complete)
            for value, exact in zip(values, complete(indices[unusual]), strict=True):
                value[unusual] = exact
        pace = _CHUNK_SECONDS / (time.perf_counter() - began)
        deliver(span, values)
        batches = int(max(min(batches * min(pace, 8), usual.capacity), 1))
    return False


class Job:
    """Replications of `function(key, arguments)`, so many in all."""

    def __init__(self, function: Staged, seed_key: Array, arguments: Any, reps: int, batch_size: int | None) -> None:
        self._function, self._inputs, self._reps, self._batch_size = function, (seed_key, arguments), reps, batch_size
        self._devices = jax.local_devices(backend=platform.device_of(function, arguments).platform)

    def _runner(self, route: Staged, device: Any) -> _Runner:
        share = -(-self._reps // len(self._devices))
        size = min(self._batch_size or 0, self._reps) or default_batch_size(route.program, device, share)
        return _Runner.of(route, *self._inputs, size, device)

    def compile_ahead(self) -> None:
        """Start compiling the usual route in the background. If that fails, it fails again when it is needed."""
        _ahead.submit(self._runner(routes(self._function).usual, self._devices[0]).compile)

    def run(self, spans: Sequence[range], deliver: Deliver) -> Generator[bool, None, None]:
        """Run the replications in `spans`, calling `deliver` from worker threads.

        Several times a second it yields whether it is compiling, which keeps the caller free for progress and Ctrl-C.
        """
        both, threads = routes(self._function), platform.of_device(self._devices[0]).threads(len(self._devices))
        queue, pool = _Queue(spans, threads), ThreadPoolExecutor(threads, "jaxecon")
        runner = functools.cache(lambda route, device: self._runner(both[route], device))

        def start(device: Any, complete: bool) -> Any:
            return pool.submit(_work, queue, runner(0, device), runner(1, device) if complete else None, deliver)

        try:
            with one_blas_thread() if threads > 1 else contextlib.nullcontext():
                devices = itertools.islice(itertools.cycle(self._devices), threads)
                running = {start(device, False): device for device in devices}
                while running:
                    for future in wait(running, 0.1, FIRST_COMPLETED)[0]:
                        device = running.pop(future)
                        if future.result():
                            running[start(device, True)] = device
                    yield bool(queue.compiling)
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


def collect(function: Staged, seed_key: Array, arguments: Any, reps: int) -> list[np.ndarray]:
    """Return the outputs of the first `reps` replications."""
    results = allocate(function, reps)
    for _ in Job(function, seed_key, arguments, reps, None).run([range(reps)], functools.partial(store, results)):
        pass
    return results
