"""The functions that a formula may call without defining them. Their arguments are those of formulaic's."""

import dataclasses
import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from formulaic.transforms import TRANSFORMS

from jaxecon.data.formulas import statistics
from jaxecon.data.formulas.column import Column
from jaxecon.data.formulas.expression import Step
from jaxecon.data.values import Values
from jaxecon.errors import InputError, choose, whole_number
from jaxecon.runtime.control import is_traced


@dataclasses.dataclass(frozen=True)
class Basis:
    """Several columns, by their names. If they sum to one, the first is left out beside an intercept."""

    columns: dict[Any, Column]
    spans_intercept: bool = False

    def __getitem__(self, key: Any) -> Any:
        match key:
            case (slice(start=None, stop=None), int() as position):
                return list(self.columns.values())[position]
            case (slice(start=None, stop=None), slice() as positions):
                return Basis(dict(enumerate(list(self.columns.values())[positions])))
        return self.columns[key]


@dataclasses.dataclass(frozen=True)
class Categories:
    """A column that is to be coded as a factor."""

    column: Column
    contrasts: Any = None
    levels: Any = None
    spans_intercept: bool = True


def _numbers(data: Any) -> Column:
    if not isinstance(data, Column) or data.held.is_labels:
        raise InputError("it needs a column of numbers")
    return data.recorder.apply("positive", data).as_numpy()  # which makes times plain numbers


def scale(data: Any, center: Any = True, scale: Any = True, ddof: float = 1) -> Any:
    """Subtract the mean and divide by the standard deviation, or by the numbers given in their place."""
    if isinstance(data, Basis):
        return Basis({name: _SCALE(column, center, scale, ddof) for name, column in data.columns.items()})
    data = _numbers(data)
    if center is not False:
        data = data - (data.mean() if center is True else center)
    if scale is True:
        return data / ((data * data).sum() / (statistics.size(data.held.data, data.recorder.counts) - ddof)) ** 0.5
    return data if scale is False else data / scale


_SCALE = scale


def center(data: Any) -> Any:
    return scale(data, scale=False)


def standardize(x: Any, center: Any = True, rescale: Any = True, ddof: float = 0) -> Any:
    return scale(x, center, rescale, ddof)


def poly(x: Any, degree: int = 1, raw: bool = False) -> Basis:
    """Return polynomials that are orthonormal in the sample, by their three-term recurrence, or `raw` powers."""
    x, degree = _numbers(x), whole_number("degree", degree, 1)
    if raw:
        return Basis({power - 1: x**power for power in range(1, degree + 1)})
    polynomials, squares = [x**0], [(x**0).sum()]
    for _ in range(degree):
        last = polynomials[-1]
        following = (x - (x * last * last).sum() / squares[-1]) * last
        if len(polynomials) > 1:
            following -= squares[-1] / squares[-2] * polynomials[-2]
        polynomials.append(following)
        squares.append((following * following).sum())
    return Basis({str(power): polynomials[power] / squares[power] ** 0.5 for power in range(1, degree + 1)})


def bs(
    x: Any,
    df: int | None = None,
    knots: Any = None,
    degree: int = 3,
    include_intercept: bool = False,
    lower_bound: Any = None,
    upper_bound: Any = None,
    extrapolation: str = "raise",
) -> Basis:
    """Return B-splines. With `df`, the knots are at evenly spaced quantiles."""
    x, degree = _numbers(x), whole_number("degree", degree, 0)
    extrapolation = choose("extrapolation", getattr(extrapolation, "value", extrapolation), _EXTRAPOLATIONS)
    low, high = x.min() if lower_bound is None else lower_bound, x.max() if upper_bound is None else upper_bound
    if df is not None and knots is not None:
        raise InputError("it takes df or knots, not both")
    if df is not None:
        shares = np.linspace(0, 1, whole_number("df", df, degree + include_intercept) - degree - include_intercept + 2)
        counts = x.recorder.counts
        if extrapolation != "extend" and not (lower_bound is None and upper_bound is None):
            counts = x.between(low, high).held.data * (1 if counts is None else counts)
        knots = statistics.quantile(x.held.data, counts, shares[1:-1])
    knots = [] if knots is None else list(knots) if is_traced(knots) else sorted(knots)
    if not is_traced(knots, low, high) and not (low < high and all(low <= knot <= high for knot in knots)):
        raise InputError(f"its knots must lie between its bounds, {low:g} and {high:g}, and those must differ")
    whole = x.recorder.apply("bspline", x, low, *knots, high, detail=(degree, extrapolation))
    functions = range(not include_intercept, len(knots) + degree + 1)
    return Basis(
        {j: x.recorder.add(Step("item", (whole.place,), j), Values(whole.held.data[j]), True) for j in functions},
        include_intercept,
    )


_EXTRAPOLATIONS = ("raise", "clip", "na", "zero", "extend")


def as_factor(data: Any, contrasts: Any = None, *, levels: Any = None, spans_intercept: bool = True) -> Categories:
    column = data.column if isinstance(data, Categories) else data
    if not isinstance(column, Column):
        raise InputError("C() needs one column")
    return Categories(column, contrasts, levels, spans_intercept)


def hash_of(data: Any, levels: int) -> np.ndarray:
    """Return each value's bucket, as formulaic's `hashed` does."""
    codes, texts = pd.factorize(np.asarray(data).astype(str))
    return np.array([int(hashlib.md5(t.encode(), usedforsecurity=False).hexdigest(), 16) % levels for t in texts])[
        codes
    ]


def hashed(
    invoke: Callable[..., Any], data: Any, levels: int, contrasts: Any = None, *, spans_intercept: bool = False
) -> Categories:
    return Categories(invoke(hash_of, (data, levels), {}), contrasts, range(levels), spans_intercept)


def stateful(name: str, state: dict[str, Any], *args: Any, **options: Any) -> Any:
    """Call one of formulaic's transforms that learn. A pickle can hold this, but not the transform itself."""
    return TRANSFORMS[name](*args, _state=state, **options)


def _power_of_ten(x: Any) -> Any:
    return 10.0**x


# These take recorded columns and nothing else.
OWN = {"C": as_factor, "bs": bs, "center": center, "poly": poly, "scale": scale, "standardize": standardize}
BUILT_IN: dict[str, Any] = {**TRANSFORMS, **OWN, "exp10": _power_of_ten, "hashed": hashed}
