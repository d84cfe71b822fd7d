"""The column that a term's code is run on at the fit. It records each step, and keeps each statistic as a constant."""

import datetime
import numbers
from collections.abc import Callable
from typing import Any, NoReturn

import jax.numpy as jnp
import numpy as np
import pandas as pd

from jaxecon.data.formulas import statistics
from jaxecon.data.formulas.expression import Step
from jaxecon.data.formulas.operations import COMPARISONS, LOGICAL, SPECIAL, operate
from jaxecon.data.values import BOOLEAN, Values
from jaxecon.runtime.control import is_traced

_DURATION = np.dtype("m8[us]")
_BITWISE = {
    "bitwise_and": "logical_and",
    "bitwise_or": "logical_or",
    "bitwise_xor": "logical_xor",
    "invert": "logical_not",
}
_NEED_EXACT_INTEGERS = COMPARISONS | {"subtract", "floor_divide", "remainder", "fmod"}
_TIMES = (datetime.date, datetime.timedelta, np.datetime64, np.timedelta64)


class Escape(BaseException):
    """The code does something that cannot be recorded. It is no `Exception`, so that the code cannot swallow it."""


class Recorder:
    """The steps of one factor. Its statistics count each row `counts` times."""

    def __init__(self, n: int, counts: Any, learned: list[Any]) -> None:
        self.n, self.counts, self.learned = n, counts, learned
        self.steps: list[Step] = []
        self.ignored_counts = False  # something was learned from the rows by code that knows nothing of counts

    def add(self, step: Step, values: Values, like_numpy: bool = False) -> "Column":
        self.steps.append(step)
        return Column(self, len(self.steps) - 1, values, like_numpy)

    def operand(self, value: Any) -> "Column":
        """Return a column of numbers as it is, and a single number or time as a step."""
        if isinstance(value, Column):
            if value.held.is_labels:
                raise Escape
            return value
        if isinstance(value, _TIMES):
            seconds = Values.read(np.array([value], object), "A time")
            return self.add(Step("constant", (), seconds.data[0]), Values(seconds.data[0], seconds.dtype), True)
        if is_traced(value) and np.ndim(value) == 0:
            self.learned.append(value.astype(float))
            return self.add(Step("traced", (), len(self.learned) - 1), Values(self.learned[-1]), True)
        if type(value) in (bool, int, float):
            number = float(value) if abs(value) >= 2**31 or isinstance(value, bool) else value
            return self.add(Step("literal", (), number), Values(number, BOOLEAN if type(value) is bool else None), True)
        if isinstance(value, numbers.Real) or (getattr(value, "ndim", 1) == 0 and value.dtype.kind in "fiub"):
            return self.add(Step("constant", (), np.float64(value)), Values(np.float64(value)), True)
        raise Escape

    def apply(self, operation: str, *arguments: Any, detail: Any = None) -> "Column":
        operands = [self.operand(argument) for argument in arguments]
        held = [operand.held for operand in operands]
        if operation in _NEED_EXACT_INTEGERS and any(v.exact is not None and v.kind == "i" for v in held):
            raise Escape
        if operation in _BITWISE:
            if any(values.kind != "b" for values in held):
                raise Escape
            operation = _BITWISE[operation]
        data = operate(operation, [values.data for values in held], detail)
        like_numpy = operation == "where" or all(operand.like_numpy for operand in operands)
        step = Step(operation, tuple(operand.place for operand in operands), detail)
        return self.add(step, Values(data, _type_of(operation, held)), like_numpy)


def _type_of(operation: str, inputs: list[Values]) -> Any:
    """Follow truth values, dates and durations through an operation. Anything else is a plain number."""
    kinds = "".join(values.kind if values.kind in "bMm" else "f" for values in inputs)
    if operation in LOGICAL or (operation, kinds[1:]) == ("where", "bb"):
        return BOOLEAN
    if operation in ("minimum", "maximum", "where") and kinds[-2:] in ("MM", "mm"):
        return inputs[-1].dtype
    if operation in ("add", "subtract") and kinds in ("Mm", "mM"):
        return inputs[kinds.index("M")].dtype
    spans = {"add": ("mm",), "subtract": ("MM", "mm"), "multiply": ("mf", "fm"), "divide": ("mf",)}
    return _DURATION if kinds in (spans | dict.fromkeys(("absolute", "negative"), ("m",))).get(operation, ()) else None


class Column(np.lib.mixins.NDArrayOperatorsMixin):
    """Stands in for a pandas Series, or if `like_numpy` for an array, and raises `Escape` where it cannot."""

    ndim = 1

    def __init__(self, recorder: Recorder, place: int, held: Values, like_numpy: bool) -> None:
        self.recorder, self.place, self.held, self.like_numpy = recorder, place, held, like_numpy

    def _escape(self, *_: Any, **__: Any) -> NoReturn:
        raise Escape

    __array__ = __iter__ = __getitem__ = __setitem__ = __bool__ = __float__ = __int__ = __contains__ = _escape

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name) if name.startswith("_") else Escape

    def __len__(self) -> int:
        self.recorder.ignored_counts = True
        return self.recorder.n

    def __array_ufunc__(self, function: np.ufunc, method: str, *inputs: Any, out: Any = (), **options: Any) -> Any:
        name = function.__name__
        known = getattr(np, name, None) is function and hasattr(jnp, name) if name not in SPECIAL else True
        # The only `out` that can be a column is that of `x -= 1`, which binds the result to the same name.
        in_place = all(target is inputs[0] for target in out)
        if not known or method != "__call__" or function.nout > 1 or function.signature or options or not in_place:
            raise Escape
        return self.recorder.apply(name, *inputs)

    def __array_function__(self, function: Any, _: Any, args: Any, options: Any) -> Any:
        if function not in _FUNCTIONS:
            raise Escape
        return _FUNCTIONS[function](*args, **options)

    def _learn(
        self, statistic: Callable[..., Any], *settings: Any, axis: int | None = None, typed: bool = False
    ) -> Any:
        data = self.recorder.operand(self).held.data
        # pandas would skip an undefined value and NumPy would not, and each knows best what it does.
        undefined = self.recorder.counts is None and not is_traced(data) and np.isnan(data).any()
        if axis not in (None, 0, -1) or undefined or (typed and self.held.kind == "i" and self.held.exact is not None):
            raise Escape
        value = statistic(data, self.recorder.counts, *settings)
        if typed and self.held.kind in "Mm" and np.ndim(value) == 0 and not is_traced(value):
            return Values(np.array([value]), self.held.dtype).stored()[0]
        return value

    def sum(self, axis: int | None = None) -> Any:
        return self._learn(statistics.total, axis=axis)

    def mean(self, axis: int | None = None) -> Any:
        return self._learn(statistics.mean, axis=axis, typed=True)

    def var(self, axis: int | None = None, *, ddof: float | None = None) -> Any:
        return self._learn(statistics.variance, int(not self.like_numpy) if ddof is None else ddof, axis=axis)

    def std(self, axis: int | None = None, *, ddof: float | None = None) -> Any:
        return self.var(axis, ddof=ddof) ** 0.5

    def min(self, axis: int | None = None) -> Any:
        return self._learn(statistics.least, axis=axis, typed=True)

    def max(self, axis: int | None = None) -> Any:
        return self._learn(statistics.greatest, axis=axis, typed=True)

    def quantile(self, q: Any = 0.5) -> Any:
        if np.ndim(q):  # pandas returns a Series indexed by q
            raise Escape
        return self._learn(statistics.quantile, q, typed=True)

    def median(self) -> Any:
        return self.quantile()

    def abs(self) -> "Column":
        return self.recorder.apply("absolute", self)

    def pow(self, other: Any) -> "Column":
        return self.recorder.apply("power", self, other)

    def round(self, decimals: int = 0) -> "Column":
        return self.recorder.apply("round", self, detail=int(decimals))

    __round__ = round

    def clip(self, lower: Any = None, upper: Any = None) -> "Column":
        floored = self if lower is None else self.recorder.apply("maximum", self, lower)
        return floored if upper is None else self.recorder.apply("minimum", floored, upper)

    def where(self, cond: Any, other: Any = np.nan) -> "Column":
        return self.recorder.apply("where", cond, self, other).as_numpy(self.like_numpy)

    def mask(self, cond: Any, other: Any = np.nan) -> "Column":
        return self.recorder.apply("where", cond, other, self).as_numpy(self.like_numpy)

    def between(self, left: Any, right: Any) -> "Column":
        return (self >= left) & (self <= right)

    def astype(self, dtype: Any) -> "Column":
        kind = getattr(pd.api.types.pandas_dtype(dtype), "kind", "O")
        if self.held.kind in "MmO" or self.held.exact is not None or kind not in "fib":
            raise Escape
        return self != 0 if kind == "b" else self.recorder.apply("trunc" if kind == "i" else "positive", self)

    def as_numpy(self, like_numpy: bool = True) -> "Column":
        return Column(self.recorder, self.place, self.held, like_numpy)

    def to_numpy(self) -> "Column":
        return self.recorder.operand(self).as_numpy()

    values = property(to_numpy)

    def copy(self) -> "Column":
        return self


def _first_column(*values: Any) -> Column:
    return next(value for value in values if isinstance(value, Column))


def _quantile(a: Column, q: Any) -> Any:
    return a._learn(statistics.quantile, q, typed=True)


def _average(a: Column, *, weights: Any = None) -> Any:
    return a.mean() if weights is None else (a * weights).sum() / weights.sum()


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.where: lambda cond, x, y: _first_column(cond, x, y).recorder.apply("where", cond, x, y),
    np.clip: lambda a, a_min=None, a_max=None: np.minimum(
        a if a_min is None else np.maximum(a, a_min), np.inf if a_max is None else a_max
    ),
    np.std: lambda a, axis=None, *, ddof=0: a.std(axis, ddof=ddof),
    np.var: lambda a, axis=None, *, ddof=0: a.var(axis, ddof=ddof),
    np.ptp: lambda a: a.max() - a.min(),
    np.median: Column.median,
    np.quantile: _quantile,
    np.percentile: lambda a, q: _quantile(a, np.divide(q, 100)),
    np.average: _average,
    np.sum: Column.sum,
    np.mean: Column.mean,
    np.column_stack: lambda columns: dict(enumerate(columns)),
    **dict.fromkeys((np.round, np.around), Column.round),
    **dict.fromkeys((np.min, np.amin), Column.min),
    **dict.fromkeys((np.max, np.amax), Column.max),
}
