"""Run an experiment many times, over a grid."""

import collections
import contextlib
import functools
import inspect
import itertools
import math
import numbers
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import psutil

from jaxecon.engine.batching import Deliver, allocate, replicate, store
from jaxecon.errors import InputError, listing, whole_number
from jaxecon.numerics.precision import real
from jaxecon.numerics.staging import Staged, stage
from jaxecon.simulation import processes
from jaxecon.simulation.checkpoint import Checkpoint, refusal
from jaxecon.simulation.study import Study

MAX_REPS = 2**32 - 2**20  # a replication's number is folded into its key as 32 bits
_REPLAYED = 1000


def simulate(
    experiment: Callable[..., Any],
    reps: int,
    *,
    grid: Mapping[str, Iterable[Any]] | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    checkpoint: Any = None,
    progress: bool | None = None,
) -> Study:
    """Call `experiment(key, **point)` `reps` times at each point of the grid.

    The experiment is a pure JAX function that returns any pytree: a `Fit`, a `Test`, an array or a dict of them.
    Replication `i` gets `fold_in(key(seed), i)` at every point, so results do not depend on how work is split.
    A grid variable with a real value is traced, and so compiles once; integers and all else are static, and
    can set shapes. `checkpoint` is a folder that work is saved to and resumed from.

    >>> def experiment(key, n):
    ...     x, noise = je.random.normal(key, (2, n))
    ...     return je.ols(x, 1 + 2 * x + noise)
    >>> je.simulate(experiment, 1000, grid={"n": [20, 80]}).at(n=80).draws.coef.shape
    (1000, 2)
    """
    reps, seed = whole_number("reps", reps, 1), whole_number("seed", seed, 0)
    if reps > MAX_REPS or seed >= 2**63:
        raise InputError(f"reps must be at most {MAX_REPS:,}, and seed below 2**63.")
    size = None if batch_size is None else whole_number("batch_size", batch_size, 1)
    points, traced = _points(grid)
    seed_key = jax.random.key(seed)
    staged = _stage_points(experiment, seed_key, points, traced)
    _check_room([function for function, _ in staged], reps)

    programs = [function.program.digest * function.program.portable for function, _ in staged]
    processes.require_agreement(repr((reps, seed, programs, [_reals(point, sorted(traced)) for point in points])))
    folder = None if checkpoint is None else Checkpoint.open(checkpoint, seed, points, staged)
    runs = [
        _Run(number, function, seed_key, _reals(point, traced), size, allocate(function, reps), folder)
        for number, (point, (function, _)) in enumerate(zip(points, staged, strict=True))
    ]
    missing = [run.restore() & processes.own_share(reps) for run in runs]
    with _progress_bar(sum(map(np.count_nonzero, missing)), progress) as advance:
        for run, wanted in zip(runs, missing, strict=True):
            run.complete(wanted, advance)
    for run in runs:
        processes.exchange(run.results)
    draws = (structure.unflatten(run.results) for run, (_, structure) in zip(runs, staged, strict=True))
    return Study(tuple(points), tuple(draws), reps, seed)


class _Run(NamedTuple):
    """The work at one grid point."""

    number: int
    function: Staged
    seed_key: Any
    arguments: dict[str, Any]
    batch_size: int | None
    results: list[np.ndarray]
    folder: Checkpoint | None

    def _replicate(self, wanted: np.ndarray, deliver: Deliver) -> Any:
        edges = np.flatnonzero(np.diff(wanted, prepend=False, append=False)).tolist()
        spans = [range(start, stop) for start, stop in zip(edges[::2], edges[1::2], strict=True)]
        return contextlib.closing(
            replicate(self.function, self.seed_key, self.arguments, spans, self.batch_size, deliver)
        )

    def restore(self) -> np.ndarray:
        """Load what is saved, and mark what is left to do."""
        if self.folder is None:
            return np.ones(len(self.results[0]), bool)
        done = self.folder.restore(self.number, self.results)
        if not self.folder.proven and done.any():
            self._replay(done & (np.cumsum(done) <= _REPLAYED), self.folder)
        return ~done

    def _replay(self, wanted: np.ndarray, folder: Checkpoint) -> None:
        """Recognize the experiment by its results, where another version or a callback hides its fingerprint."""

        def compare(span: range, values: list[np.ndarray]) -> None:
            for result, value in zip(self.results, values, strict=True):
                saved = result[span.start : span.stop]
                scale = np.abs(saved[np.isfinite(saved)].astype(float)).max(initial=0)
                # Iteration counts may differ with rounding.
                if saved.dtype != np.int32 and not np.allclose(value, saved, 1e-6, 1e-9 * scale, equal_nan=True):
                    raise refusal(folder.folder, "experiment")

        with self._replicate(wanted, compare) as running:
            collections.deque(running, 0)

    def complete(self, wanted: np.ndarray, advance: Callable[[int], Any]) -> None:
        """Run the wanted replications, saving them every few seconds and however the run ends."""
        arrived: collections.deque[range] = collections.deque()
        unsaved: list[range] = []

        def deliver(span: range, values: list[np.ndarray]) -> None:
            store(self.results, span, values)
            arrived.append(span)

        def save() -> None:
            spans, unsaved[:] = unsaved[:], []
            if self.folder is not None and spans:
                self.folder.save(self.number, spans, self.results)

        if not wanted.any():
            return
        began = saved_at = time.monotonic()
        try:
            with self._replicate(wanted, deliver) as running:
                for _ in running:
                    while arrived:
                        unsaved.append(arrived.popleft())
                        advance(len(unsaved[-1]))
                    # The interval grows with the run, which keeps a night's work to some hundreds of files.
                    if (now := time.monotonic()) - saved_at > min(max(1, (now - began) / 20), 120):
                        save()
                        saved_at = now
        finally:
            save()


def _points(grid: Any) -> tuple[list[dict[str, Any]], frozenset[str]]:
    """Return every combination of the grid's values, and the names of the real-valued variables."""
    if grid is not None and not isinstance(grid, Mapping):
        raise InputError("grid must be a dict from argument names to lists of values.")
    axes = {}
    for name, values in (grid or {}).items():
        if isinstance(values, (str, Mapping)) or not isinstance(values, Iterable) or getattr(values, "ndim", 1) == 0:
            raise InputError(f"grid[{name!r}] must be a list of values.")
        axes[name] = [v.item() if getattr(v, "ndim", 1) == 0 else v for v in values]
        if not axes[name]:
            raise InputError(f"grid[{name!r}] is empty.")

    def is_real(values: list[Any]) -> bool:
        numeric = all(isinstance(v, numbers.Real) and not isinstance(v, bool) for v in values)
        return numeric and any(isinstance(v, float) for v in values)

    points = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    return points, frozenset(name for name, values in axes.items() if is_real(values))


def _reals(point: dict[str, Any], traced: Iterable[str]) -> dict[str, Any]:
    return {name: np.asarray(point[name], real()) for name in traced}


def _stage_points(
    experiment: Callable[..., Any], key: Any, points: list[dict[str, Any]], traced: frozenset[str]
) -> list[tuple[Staged, Any]]:
    """Trace once for each combination of static values. Tracing on every call is what notices a changed global."""
    try:
        inspect.signature(experiment).bind(key, **points[0])
    except TypeError as error:
        raise InputError(f"The experiment must take a key and then the grid's variables: {error}.") from error
    known: dict[tuple[int, ...], tuple[Staged, Any]] = {}
    staged = []
    for point in points:
        fixed = {name: value for name, value in point.items() if name not in traced}
        identity = tuple(map(id, fixed.values()))
        if identity not in known:
            known[identity] = _stage(functools.partial(experiment, **fixed), key, _reals(point, traced))
        staged.append(known[identity])
    return staged


def _stage(experiment: Callable[..., Any], key: Any, reals: dict[str, Any]) -> tuple[Staged, Any]:
    legacy_state = np.random.get_state()[1:3]  # type: ignore[index]
    try:
        function, shapes = stage(lambda key, reals: experiment(key, **reals), key, reals)
    except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError) as error:
        also = f", and so are the real-valued grid variables ({listing(reals)})" if reals else ""
        raise InputError(
            f"The experiment needs the value of a traced array. Its random draws are traced{also}: "
            "use jax.numpy and jnp.where on them, not NumPy or `if`."
        ) from error
    if not jax.tree.leaves(shapes):
        raise InputError("The experiment returns no arrays.")
    if not all(map(np.array_equal, legacy_state, np.random.get_state()[1:3])):  # type: ignore[index]
        raise InputError(
            "The experiment draws from numpy.random, which would give every replication the same draw. Use its key."
        )
    return function, jax.tree.structure(shapes)


def _check_room(functions: list[Staged], reps: int) -> None:
    outputs = [out.aval for function in functions for out in function.program.jaxpr.outvars]
    needed = reps * sum(math.prod(out.shape) * out.dtype.itemsize for out in outputs)
    if needed > (memory := psutil.virtual_memory().total):
        raise InputError(
            f"The results would take {needed / 2**30:,.0f} GiB, and this machine has {memory / 2**30:,.0f}. "
            "Return less from the experiment, or lower reps."
        )


@contextlib.contextmanager
def _progress_bar(total: int, wanted: bool | None) -> Any:
    """Yield a function that adds to the count shown: by default only on a long run that someone is watching."""
    if wanted is False or (wanted is None and not (sys.stderr.isatty() or "ipykernel" in sys.modules)):
        yield lambda count: None
        return
    from tqdm.auto import tqdm

    with tqdm(total=total, unit=" reps", unit_scale=True, delay=0 if wanted else 2) as bar:
        yield bar.update
