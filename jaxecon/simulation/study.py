"""The result of a simulation."""

import dataclasses
import math
from typing import Any

import numpy as np

from jaxecon.errors import InputError, listing
from jaxecon.random import read_key
from jaxecon.results.display import report
from jaxecon.runtime.replication import replication_key
from jaxecon.simulation import performance


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Study:
    """Every replication's result, at each point of a grid."""

    points: tuple[dict[str, Any], ...]
    results: tuple[Any, ...]
    reps: int
    seed: int

    @property
    def draws(self) -> Any:
        """What the experiment returned, with a leading replication axis."""
        if len(self.points) > 1:
            example = ", ".join(f"{name}={value!r}" for name, value in self.points[0].items())
            raise InputError(
                f"The study has {len(self.points)} grid points. Pick one, as in study.at({example}).draws."
            )
        return self.results[0]

    def at(self, **values: Any) -> "Study":
        """Return the part of the study where grid variables have these values."""
        for name, value in values.items():
            if name not in self.points[0]:
                raise InputError(f"The grid has no variable {name!r}. It has: {listing(self.points[0]) or 'none'}.")
            if not any(_matches(point[name], value) for point in self.points):
                known = dict.fromkeys(repr(point[name]) for point in self.points)
                raise InputError(f"The grid has no {name}={value!r}. Its values are {listing(known)}.")
        exact = [i for i, point in enumerate(self.points) if all(_matches(point[k], v) for k, v in values.items())]
        return Study(tuple(self.points[i] for i in exact), tuple(self.results[i] for i in exact), self.reps, self.seed)

    def key(self, index: Any) -> Any:
        """Return the key that replication `index` got, with which it can be replayed."""
        return replication_key(read_key(self.seed), index)

    def performance(self, truth: Any = None, level: float = 0.95) -> Any:
        """Return a pandas frame of bias, spread, coverage and rejection rates, with Monte Carlo standard errors.

        `truth` is a vector, a dict by estimator or by term, or a function of the grid's variables that returns one.
        Intervals are at `level` and tests at `1 - level`. Every finite estimate of a fit that is `OK` or `SEPARATED`
        counts, and the rest are `failed`.
        """
        return performance.table(self.points, self.results, truth, level)

    def tidy(self) -> Any:
        """Return the draws as a long pandas frame: a row for each point, estimator, term and replication."""
        return performance.long_frame(self.points, self.results)

    def plot(self, kind: str = "distribution", ax: Any = None, **options: Any) -> Any:
        """Plot the `"distribution"` of one term's estimates, or its `"coverage"` or `"power"` along the grid."""
        return report().plot(self, ax=ax, kind=kind, **options)

    def __repr__(self) -> str:
        grid = f" at {len(self.points)} values of {listing(self.points[0])}" if self.points[0] else ""
        return f"<Study of {self.reps:,} replications{grid}, seed {self.seed}>"


def _matches(value: Any, wanted: Any) -> bool:
    if isinstance(value, float) and isinstance(wanted, (int, float)):
        return math.isclose(value, wanted, rel_tol=1e-12)  # as np.linspace gives 0.30000000000000004
    return value is wanted or bool(np.array_equal(value, wanted))
