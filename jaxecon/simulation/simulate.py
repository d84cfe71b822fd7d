"""Run an experiment many times, over a grid."""

import collections
import contextlib
import functools
import itertools
import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from jaxecon.errors import InputError, whole_number
from jaxecon.random import read_key
from jaxecon.runtime.closures import source_hash
from jaxecon.runtime.replication import Deliver, Job, allocate, store
from jaxecon.runtime.staging import Program, Staged
from jaxecon.simulation import processes
from jaxecon.simulation.checkpoint import Refusal, Resumption, origins_of, resume
from jaxecon.simulation.experiment import Grid, stage_points
from jaxecon.simulation.fingerprint import Match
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
    axes, seed_key = Grid.read(grid), read_key(seed)
    sources = [] if checkpoint is None else axes.for_each_shape(functools.partial(source_hash, experiment))
    staged = stage_points(experiment, seed_key, axes)
    _check_room([function for function, _ in staged], reps)
    processes.require_agreement(reps, seed, [(f, axes.reals(p)) for p, (f, _) in zip(axes.points, staged, strict=True)])
    held: Sequence[Resumption | None] = [None] * len(staged)
    if checkpoint is not None:
        held = resume(Path(checkpoint), axes.points, origins_of(seed, axes.points, staged, sources))
    runs = [
        _Run(function, seed_key, axes.reals(point), size, reps, own)
        for point, (function, _), own in zip(axes.points, staged, held, strict=True)
    ]
    _finish(runs, progress)
    draws = (structure.unflatten(run.results) for run, (_, structure) in zip(runs, staged, strict=True))
    return Study(tuple(axes.points), tuple(draws), reps, seed)


def _finish(runs: list["_Run"], progress: bool | None) -> None:
    """Make sure of all that is stored, and only then add to it."""
    for run in runs:
        run.replay_some()
    share = processes.own_share(len(runs[0].done))
    with _progress_bar(sum(int(np.count_nonzero(share & ~run.done)) for run in runs), progress) as advance:
        try:
            for run in runs:
                run.complete(share & run.unproven, advance, run.compare)
        except Refusal:
            for path in (path for run in runs for path in run.written):
                path.unlink()
            raise
        for run, following in _with_the_next_program([run for run in runs if (share & run.missing()).any()]):
            for ahead in (run, following) if following else ():
                advance(0, True)
                ahead.job.compile_ahead()
            run.complete(share & run.missing(), advance)
    for run in runs:
        processes.exchange(run.results)


def _with_the_next_program(runs: list["_Run"]) -> Iterator[tuple["_Run", "_Run | None"]]:
    """Pair the first run of each program with that of the next, which can compile meanwhile."""
    firsts: dict[Program, _Run] = {}
    for run in runs:
        firsts.setdefault(run.program, run)
    following = dict(itertools.pairwise(firsts.values()))
    return ((run, following.get(run)) for run in runs)


class _Run:
    """The work at one grid point."""

    def __init__(
        self,
        function: Staged,
        seed_key: Any,
        arguments: dict[str, Any],
        batch_size: int | None,
        reps: int,
        held: Resumption | None,
    ) -> None:
        self.job, self.program = Job(function, seed_key, arguments, reps, batch_size), function.program
        self.held, self.written = held, list[Path]()
        self.done = self.unproven = np.zeros(reps, bool)
        self.stored, found = ([], self.done) if held is None else held.stored.read(reps)
        if held is None or held.match == Match.UNKNOWN:
            self.results, self.unproven = allocate(function, reps), found
        else:
            self.results, self.done = self.stored, found

    def missing(self) -> np.ndarray:
        return ~self.done & ~self.unproven

    def _replicate(self, wanted: np.ndarray, deliver: Deliver) -> Any:
        edges = np.flatnonzero(np.diff(wanted, prepend=False, append=False)).tolist()
        spans = [range(start, stop) for start, stop in zip(edges[::2], edges[1::2], strict=True)]
        return contextlib.closing(self.job.run(spans, deliver))

    def compare(self, span: range, values: list[np.ndarray]) -> None:
        assert self.held is not None
        self.held.compare(self.stored, span, values)

    def replay_some(self) -> None:
        """Check the first stored replications, unless the fingerprint leaves no doubt."""
        stored = self.done | self.unproven
        if self.held is not None and self.held.match != Match.SAME and stored.any():
            with self._replicate(stored & (np.cumsum(stored) <= _REPLAYED), self.compare) as running:
                collections.deque(running, 0)

    def complete(self, wanted: np.ndarray, advance: Callable[[int, bool], Any], check: Deliver | None = None) -> None:
        """Run the wanted replications, saving them every few seconds and however the run ends."""
        arrived: collections.deque[range] = collections.deque()
        unsaved: list[range] = []

        def deliver(span: range, values: list[np.ndarray]) -> None:
            if check is not None:
                check(span, values)
            store(self.results, span, values)
            arrived.append(span)

        def save() -> None:
            spans, unsaved[:] = unsaved[:], []
            if self.held is not None and spans:
                self.written.append(self.held.save(spans, self.results))

        if not wanted.any():
            return
        began = saved_at = time.monotonic()
        try:
            with self._replicate(wanted, deliver) as running:
                for compiling in running:
                    spans = [arrived.popleft() for _ in range(len(arrived))]
                    unsaved.extend(spans)
                    advance(sum(map(len, spans)), compiling)
                    # The interval grows with the run, which keeps a night's work to some hundreds of files.
                    if (now := time.monotonic()) - saved_at > min(max(1, (now - began) / 20), 120):
                        save()
                        saved_at = now
        finally:
            save()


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
    """Yield a function of the replications done and of whether code is compiling.

    By default there is a bar only on a long run that someone is watching.
    """
    if wanted is False or (wanted is None and not (sys.stderr.isatty() or "ipykernel" in sys.modules)):
        yield lambda count, compiling: None
        return
    from tqdm.auto import tqdm

    with tqdm(total=total, unit=" reps", unit_scale=True, delay=0 if wanted else 2, miniters=0) as bar:

        def advance(count: int, compiling: bool) -> None:
            bar.set_postfix_str("compiling" * compiling, refresh=False)
            bar.update(count)

        yield advance
