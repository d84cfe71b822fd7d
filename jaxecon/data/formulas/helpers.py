"""Code in a term that cannot be recorded, and so runs as plain Python: on pandas Series or, failing that, in JAX."""

import dataclasses
import enum
import functools
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from formulaic.utils.cast import as_columns

from jaxecon.data import columns
from jaxecon.data.values import Values
from jaxecon.errors import InputError
from jaxecon.runtime.closures import source_hash
from jaxecon.runtime.control import is_traced, namespace
from jaxecon.runtime.kept import Kept

_PROBES = 48
_WINDOW = 2000
_SHRINKINGS = 40


class Form(enum.Enum):
    """How columns are handed to the code. Each is tried in turn."""

    USUAL = "numbers as floats, so that they cannot overflow, and all else as stored"
    OTHER = "integers as such, text as objects, and times in seconds"
    JAX = "JAX arrays"

    def of(self, values: Values) -> Any:
        if self is Form.JAX:
            return jnp.asarray(values.data)
        if values.is_labels:
            return pd.Series(values.data if self is Form.USUAL else np.asarray(values.data), copy=True)
        as_stored = values.kind == "b" or (values.exact is not None and values.kind == "i")
        as_stored |= values.kind in ("MmO" if self is Form.USUAL else "i")
        return pd.Series(values.stored() if as_stored else values.data, copy=True)

    def run(self, code: Callable[..., Any], inputs: Sequence[Values]) -> Any:
        with np.errstate(all="ignore"), jax.ensure_compile_time_eval():
            return code(self, [self.of(values) for values in inputs])


def holds_rows(result: Any, n: int) -> bool:
    """Say whether a result has a value, or several, for each row."""
    result = getattr(result, "__wrapped__", result)
    if isinstance(result, Mapping):
        return bool(result) and all(
            holds_rows(part, n) for name, part in result.items() if not str(name).startswith("__")
        )
    return (
        (isinstance(result, list) or getattr(result, "ndim", 0) in (1, 2))
        and hasattr(result, "__len__")
        and len(result) == n
    )


def in_row_order(result: Any) -> bool:
    """Say whether a result's rows need no reordering, as those of a grouped pandas operation may."""
    return not isinstance(result, (pd.Series, pd.DataFrame)) or result.index.equals(pd.RangeIndex(len(result)))


def split(result: Any, n: int) -> dict[Any, Values]:
    """Return a result's columns by name. A single one has the name None."""
    if not holds_rows(result, n):
        raise InputError("it does not give one value for each row")
    if not in_row_order(result):
        result = result.set_axis(result.index.get_level_values(-1)).sort_index()
        if not in_row_order(result):
            raise InputError("its index does not match the rows")
    if isinstance(result, jax.Array):
        parts = {None: result} if result.ndim == 1 else dict(enumerate(result.T))
    else:
        found = as_columns(result)
        parts = found if isinstance(found, dict) else {None: found}
    return {
        name: Values.read(columns.vector(getattr(part, "__wrapped__", part), "Its result"), "Its result")
        for name, part in parts.items()
        if not str(name).startswith("__")
    }


def _agree(first: Values, second: Values, where: Any = slice(None)) -> bool:
    if first.is_labels or second.is_labels:
        return pd.Series(np.asarray(first.data, object)[where]).equals(
            pd.Series(np.asarray(second.data, object)[where])
        )
    scale = np.abs(second.data[np.isfinite(second.data)]).mean() if np.isfinite(second.data).any() else 0
    return bool(np.allclose(first.data[where], second.data[where], 1e-10, 1e-13 * scale, equal_nan=True))


def _joined(first: Values, second: Values) -> Values:
    if first.is_labels:
        levels = second.data.categories.append(first.data.categories).unique()
        codes = [np.append(levels.get_indexer(part.data.categories), -1)[part.data.codes] for part in (first, second)]
        return Values(pd.Categorical.from_codes(np.concatenate(codes), levels, first.data.ordered), first.dtype)
    exact = None
    if first.exact is not None or second.exact is not None:
        exact = pd.concat(
            [pd.Series(dataclasses.replace(part, dtype=first.dtype).stored()) for part in (first, second)]
        )
        exact = exact.array if exact.dtype != object else None
    return Values(namespace(second.data)[0].concatenate([first.data, second.data]), first.dtype, exact)


@dataclasses.dataclass(frozen=True, eq=False)
class Helper:
    """Code that was found to read only each row's own values, or if it is `neighborly` only those of rows nearby.

    It keeps a few rows of the fit with their results. They go through the code along with any new rows, so a change
    in the code, or a dependence on other rows that the tests missed, is noticed.
    """

    code: Kept
    form: Form
    probes: tuple[Values, ...]
    answers: tuple[Values, ...]
    neighborly: bool

    @staticmethod
    def tested(
        code: Callable[..., Any], form: Form, inputs: Sequence[Values], results: Sequence[Values], neighborly: bool
    ) -> "Helper | None":
        """Return None if some rows alone get other results than they did among all."""

        def run(inputs: Sequence[Values]) -> list[Values]:
            with warnings.catch_warnings(action="ignore"):
                return list(split(form.run(code, inputs), len(inputs[0])).values())

        def repeats(rows: np.ndarray) -> bool:
            pairs = zip(run([values.take(rows) for values in inputs]), results, strict=True)
            return all(_agree(new, old.take(rows), ~new.missing() | (not neighborly)) for new, old in pairs)

        try:
            if is_traced([values.data for values in inputs]):  # so it is tested on made-up rows
                inputs = [_made_up(values, seed) for seed, values in enumerate(inputs)]
                results = run(inputs)
            if is_traced([values.data for values in results]):
                return None
            subsets = _subsets(inputs, neighborly)
            if not all(map(repeats, subsets)):
                return None
            probes = tuple(values.take(subsets[0][:_PROBES]) for values in inputs)
            return Helper(Kept(code), form, probes, tuple(run(probes)), neighborly)
        except Exception:  # code that fails on some rows alone needs the others
            return None

    @functools.cached_property
    def _identity(self) -> str:
        return source_hash(self.code, self.form, self.probes, self.answers)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Helper) and self._identity == other._identity)

    def __hash__(self) -> int:
        return hash(self.form)

    @property
    def has_slope(self) -> bool:
        whole = self.form is Form.OTHER and any(probe.kind == "i" for probe in self.probes)
        return not whole and all(not answer.is_labels and answer.kind in "fMm" for answer in self.answers)

    def _run(self, inputs: Sequence[Values]) -> list[Values]:
        if self.form is not Form.JAX and is_traced([values.data for values in inputs]):
            raise InputError("it runs outside JAX, so it needs concrete values")
        code = self.code.function("its code")
        try:
            return list(split(self.form.run(code, inputs), len(inputs[0])).values())
        except Exception as error:
            raise InputError(str(error).rstrip(".")) from error

    def _typed(self, inputs: Sequence[Any]) -> list[Values]:
        """Give the results of earlier steps the types that they had at the fit, and one length."""
        typed = [v if isinstance(v, Values) else Values(v, p.dtype) for v, p in zip(inputs, self.probes, strict=True)]
        n = max(map(len, typed))
        return [values if len(values) == n else values.take(np.zeros(n, int)) for values in typed]

    def __call__(self, inputs: Sequence[Any]) -> list[Values]:
        typed, count = self._typed(inputs), len(self.probes[0])
        if self.neighborly or is_traced([values.data for values in typed]):
            again, results = self._run(self.probes), self._run(typed)
        else:
            both = self._run(list(map(_joined, self.probes, typed)))
            again, results = ([part.take(rows) for part in both] for rows in (slice(count), slice(count, None)))
        if len(again) != len(self.answers) or not all(map(_agree, again, self.answers)):
            raise InputError("it no longer gives, for rows of the fit, what it gave then")
        return results

    def slopes(self, inputs: Sequence[Any], which: int, term: str) -> Any:
        """Return the `(results, rows)` derivatives in one input."""
        typed = self._typed(inputs)

        def at(moved: Any, rows: Any = slice(None)) -> Any:
            others = [values.take(rows) for values in typed]
            others[which] = Values(moved, typed[which].dtype if typed[which].kind in "Mm" else None)
            xp, results = namespace([values.data for values in self._run(others)])
            return xp.stack(results)

        x = typed[which].data
        if self.form is Form.JAX:
            with jax.ensure_compile_time_eval():
                return namespace(jax.jvp(at, (jnp.asarray(x),), (jnp.ones(len(x)),))[1])[1]
        spread = np.ptp(self.probes[which].data) or 1.0
        typical = np.array([[np.ptp(answer.data)] for answer in self.answers]) / spread
        try:
            return _differences(at, x, 2e-4 * spread, typical)
        except InputError as error:
            raise InputError(f"The term {term} has no derivative that can be trusted: {error}.") from error


def _differences(function: Callable[..., np.ndarray], x: np.ndarray, step: float, typical: np.ndarray) -> np.ndarray:
    """Shrink each row's step until two central differences agree. No periodic function shares the steps' ratio."""
    slopes, rows, previous = np.empty((len(typical), len(x))), np.arange(len(x)), np.nan
    for _ in range(_SHRINKINGS):
        up, down = x[rows] + step, x[rows] - step
        with np.errstate(all="ignore"):
            high, low = function(up, rows), function(down, rows)
            latest, rounding = (high - low) / (up - down), 1e-16 * np.abs(high) * (high != low) / step
            allowed = 1e-6 * np.maximum(np.abs(latest), 1e-3 * np.nan_to_num(typical, posinf=0))
            settled = (np.maximum(np.abs(latest - previous), rounding) <= allowed).all(0)
            slopes[:, rows] = latest + (latest - previous) / (math.e**2 - 1)
        rows, previous, step = rows[~settled], latest[:, ~settled], step / math.e
        if not len(rows):
            return slopes
    raise InputError(f"differences of two sizes disagree at {x[rows[0]]:g}")


def _made_up(values: Values, seed: int) -> Values:
    draws = np.random.default_rng(seed).uniform(0.05, 0.95, _PROBES)
    return Values(np.round(draws) if values.kind == "b" else draws, values.dtype)


def _subsets(inputs: Sequence[Values], neighborly: bool) -> list[np.ndarray]:
    """Return rows to try alone: a shuffle, and each input's extremes, where any statistic is far from the whole's."""
    n = len(inputs[0])
    if neighborly:
        return [np.arange(first, min(first + _WINDOW, n)) for first in (n // 2, n // 3 + 1, 1)]
    keys = [values.data.codes if values.is_labels else np.nan_to_num(values.data) for values in inputs]
    extremes = list(dict.fromkeys(int(pick(key)) for key in keys for pick in (np.argmax, np.argmin)))
    shuffle = np.random.default_rng(0).integers(n, size=4 * _PROBES)
    return [np.r_[extremes, shuffle], *(np.array([row, row]) for row in [*extremes, shuffle[0]])]
