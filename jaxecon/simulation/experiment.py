"""Read a study's grid, and trace its experiment at each point."""

import collections
import functools
import inspect
import itertools
import numbers
import pickle
import random
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxecon.errors import InputError, listing
from jaxecon.runtime.closures import reachable
from jaxecon.runtime.digests import digest
from jaxecon.runtime.precision import real
from jaxecon.runtime.staging import Staged, afresh, stage

_GENERATORS = (np.random.Generator, np.random.RandomState, np.random.BitGenerator, random.Random)

_repeatable = collections.deque[str](maxlen=1024)  # the programs that came out the same twice


class Grid(NamedTuple):
    """Every combination of a grid's values, and the names of the real-valued variables, which are traced."""

    points: list[dict[str, Any]]
    traced: frozenset[str]

    @staticmethod
    def read(grid: Any) -> "Grid":
        if grid is not None and not isinstance(grid, Mapping):
            raise InputError("grid must be a dict from argument names to lists of values.")
        axes = {}
        for name, values in (grid or {}).items():
            if (
                isinstance(values, (str, Mapping))
                or not isinstance(values, Iterable)
                or getattr(values, "ndim", 1) == 0
            ):
                raise InputError(f"grid[{name!r}] must be a list of values.")
            axes[name] = [v.item() if getattr(v, "ndim", 1) == 0 else v for v in values]
            if not axes[name]:
                raise InputError(f"grid[{name!r}] is empty.")

        def is_real(values: list[Any]) -> bool:
            numeric = all(isinstance(v, numbers.Real) and not isinstance(v, bool) for v in values)
            return numeric and any(isinstance(v, float) for v in values)

        points = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
        return Grid(points, frozenset(name for name, values in axes.items() if is_real(values)))

    def reals(self, point: dict[str, Any]) -> dict[str, Any]:
        return {name: np.asarray(point[name], real()) for name in sorted(self.traced)}

    def for_each_shape(self, compute: Callable[[dict[str, Any]], Any]) -> list[Any]:
        """Return `compute(static values)` for each point, calling it once for each combination of those."""
        known: dict[tuple[int, ...], Any] = {}
        found = []
        for point in self.points:
            fixed = {name: value for name, value in point.items() if name not in self.traced}
            identity = tuple(map(id, fixed.values()))
            if identity not in known:
                known[identity] = compute(fixed)
            found.append(known[identity])
        return found


def stage_points(experiment: Callable[..., Any], key: Any, grid: Grid) -> list[tuple[Staged, Any]]:
    """Return each point's program and the structure of its result. Tracing anew is what notices a changed global."""
    try:
        inspect.signature(experiment).bind(key, **grid.points[0])
    except TypeError as error:
        raise InputError(f"The experiment must take a key and then the grid's variables: {error}.") from error
    generators = [value for value in reachable((experiment, grid.points)) if isinstance(value, _GENERATORS)]
    before, reals = _random_states(generators), grid.reals(grid.points[0])

    def trace(fixed: dict[str, Any]) -> tuple[Staged, Any]:
        traced = set()
        for _ in range(2):
            function, structure = _stage(functools.partial(experiment, **fixed), key, reals)
            if _random_states(generators) != before:
                raise InputError(
                    "The experiment draws from numpy.random or random, which would give every replication the same "
                    "draw. Use its key, and draw what should stay fixed beforehand."
                )
            if (identity := digest([function.program.jaxpr, function.constants]).exact) in _repeatable:
                return function, structure
            if identity in traced:
                _repeatable.append(identity)
                return function, structure
            traced.add(identity)
        raise InputError(
            "The experiment computes something else each time that it is called, as when it draws from a NumPy "
            "generator, and every replication would get the same draw. All its randomness must come from its key."
        )

    with afresh():
        return grid.for_each_shape(trace)


def _random_states(generators: list[Any]) -> bytes:
    # The system's generator has no state.
    own = [generator for generator in generators if not isinstance(generator, random.SystemRandom)]
    return pickle.dumps((np.random.get_state(), random.getstate(), own))


def _stage(experiment: Callable[..., Any], key: Any, reals: dict[str, Any]) -> tuple[Staged, Any]:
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
    return function, jax.tree.structure(shapes)
