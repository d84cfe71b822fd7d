"""Variables that are read from neighboring rows. They are worked out before any row is dropped."""

import ast
import dataclasses
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxecon.data import columns
from jaxecon.data.formulas.column import Column, Recorder
from jaxecon.data.formulas.expression import Expression, Lookup
from jaxecon.data.formulas.grammar import as_written, free_names, name_of, syntax_of
from jaxecon.data.formulas.interpreter import Interpreter, Scope
from jaxecon.data.formulas.transforms import BUILT_IN
from jaxecon.data.table import Table
from jaxecon.data.values import Values
from jaxecon.errors import InputError, whole_number
from jaxecon.runtime.control import is_traced, namespace

_SHIFTS = {"shift", "diff", "pct_change", "ffill", "bfill", "cumsum", "cumprod", "cummax", "cummin", "cumcount"}
_WINDOWS = {"rolling", "expanding", "ewm"}
_LAG = inspect.signature(lambda data, k=None, *, by=None, time=None, offset=None: None)


@dataclasses.dataclass(frozen=True)
class Lag:
    """The value `periods` earlier, within the units of `by`, in the order of `time` or else of the rows."""

    text: str
    value: Expression
    periods: int
    by: tuple[Expression, ...]
    time: Expression | None
    assumes_one_series: bool

    @property
    def variables(self) -> tuple[str, ...]:
        parts = [self.value, *self.by, *filter(None, [self.time])]
        return tuple(dict.fromkeys(name for part in parts for name in part.variables))

    def evaluate(self, variable: Lookup, learned: Sequence[Any], n: int) -> Values:
        def where_known(expression: Expression) -> tuple[Values, np.ndarray]:
            rows = complete_rows(expression.variables, variable, n)
            return expression.evaluate(lambda name: variable(name).take(rows), learned)[0], rows

        return self.shifted(
            where_known(self.value), [*map(where_known, self.by)], self.time and where_known(self.time), n
        )

    def shifted(self, value: tuple[Values, np.ndarray], by: list[Any], time: Any, n: int) -> Values:
        """Shift values. Each part comes with the rows that it is known in."""
        if is_traced([part[0].data for part in (*by, time) if part]):
            raise InputError(f"In {self.text}, by and time must be concrete.")
        keys = pd.DataFrame(
            {j: pd.Series(values.labels().codes, rows) for j, (values, rows) in enumerate(by)}, range(n)
        )
        keys = keys.mask(keys < 0)
        if time is None:
            keys["time"] = keys.groupby(list(keys)).cumcount() if by else np.arange(n)
        else:
            keys["time"] = pd.Series(self._periods(time[0]), time[1])
        keys = keys.dropna()
        present = pd.MultiIndex.from_frame(keys)
        if not present.is_unique:
            within = "within a unit of by" if by else "among the rows. In a panel, pass by= too"
            raise InputError(f"In {self.text}, time repeats {within}.")
        earlier = present.get_indexer(pd.MultiIndex.from_frame(keys.assign(time=keys["time"] - self.periods)))
        values, rows = value
        places, source = np.full(n + 1, -1), np.full(n, -1)
        places[rows], source[keys.index] = np.arange(len(rows)), np.append(keys.index, -1)[earlier]
        return _with_gaps(values, places[source])

    def _periods(self, time: Values) -> np.ndarray:
        if time.kind in "Mm":
            raise InputError(f"In {self.text}, time holds dates, whose period is unknown. Use .dt.to_period().")
        numbers = columns.numeric(time.data, f"In {self.text}, time")
        if (numbers % 1 > 0).any() or (time.kind == "i" and time.exact is not None):
            raise InputError(f"In {self.text}, time must count whole periods.")
        return numbers


def _with_gaps(values: Values, places: np.ndarray) -> Values:
    """Take values by position, -1 giving a missing one."""
    if not len(values):
        return Values(np.full(len(places), np.nan))
    if values.is_labels:
        return Values(values.data.take(places, allow_fill=True), values.dtype)
    xp, data = namespace(values.data)
    exact = None if values.exact is None else pd.array(values.exact).take(places, allow_fill=True)
    return Values(xp.where(places < 0, xp.nan, data[places]), values.dtype, exact, None if xp is np else places < 0)


@dataclasses.dataclass(frozen=True)
class Window:
    """The result of a pandas method that reads other rows, such as `x.diff()`."""

    text: str
    value: Expression
    assumes_one_series: bool

    @property
    def variables(self) -> tuple[str, ...]:
        return self.value.variables

    def evaluate(self, variable: Lookup, learned: Sequence[Any], n: int) -> Values:
        return self.value.evaluate(variable, learned)[0]


def complete_rows(names: Sequence[str], variable: Lookup, n: int) -> np.ndarray:
    """Return the positions of the rows that have all these variables."""
    return np.flatnonzero(~np.any([np.zeros(n, bool), *(variable(name).missing() for name in names)], axis=0))


def _methods(node: ast.expr) -> Iterator[str]:
    """Yield the names in a chain of methods, from the last."""
    while isinstance(node, (ast.Call, ast.Attribute, ast.Subscript)):
        if isinstance(node, ast.Attribute):
            yield node.attr
        node = node.func if isinstance(node, ast.Call) else node.value


class Variables:
    """Reads a formula's variables on all rows: the data's columns, and what is derived from neighboring rows."""

    def __init__(self, table: Table, scope: Scope, learned: list[Any]) -> None:
        self.table, self.scope, self.learned = table, scope, learned
        self.values: dict[str, Values] = {}
        self.derived: dict[str, Lag | Window] = {}

    def is_derived(self, node: ast.expr) -> bool:
        if not isinstance(node, ast.Call):
            return False
        if isinstance(node.func, ast.Name):
            return node.func.id == "lag" and self.scope.constant("lag", called=True) is BUILT_IN["lag"]
        methods = list(_methods(node))
        chained = bool(methods) and (methods[0] in _SHIFTS or bool(_WINDOWS.intersection(methods[1:2])))
        return chained and any(map(self.scope.is_column, free_names(node.func)))

    def used_by(self, node: ast.expr, inside: bool = False) -> list[str]:
        """Read the variables of some code, and return their names. `inside` looks within a derived variable."""
        if not inside and self.is_derived(node):
            name = as_written(ast.unparse(node))
            if name not in self.values:
                self.values[name] = self._derive(node, name)  # type: ignore[arg-type]
            return [name]
        if isinstance(node, (ast.Name, ast.Lambda, ast.ListComp, ast.GeneratorExp, ast.DictComp, ast.SetComp)):
            return [self.read(name_of(name)) for name in free_names(node) if self.scope.is_column(name)]
        children = [
            getattr(child, "value", None) if isinstance(child, ast.keyword) else child
            for child in ast.iter_child_nodes(node)
        ]
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
            children.remove(node.func)
        return list(
            dict.fromkeys(name for child in children if isinstance(child, ast.expr) for name in self.used_by(child))
        )

    def read(self, name: str) -> str:
        if name not in self.values:
            self.values[name] = Values.read(self.table.column(name), f"Column {name!r}")
        return name

    def _derive(self, node: ast.Call, text: str) -> Values:
        names = self.used_by(node, inside=True)
        n = self.table.n or 0
        if not isinstance(node.func, ast.Name):
            counts = np.bincount(complete_rows(names, self.values.__getitem__, n), minlength=n)
            recorder = Recorder(n, counts, self.learned)
            interpreter = Interpreter(
                recorder,
                self.scope,
                self.values.__getitem__,
                lambda part: part is not node and self.is_derived(part),
                True,
            )
            found = interpreter.record(node, text)
            self.derived[text] = Window(text, found.expression, "groupby" not in _methods(node))
            return found.values[0]
        try:
            given = _LAG.bind(*node.args, **{str(k.arg): k.value for k in node.keywords}).arguments
        except TypeError as error:
            raise InputError(f"{text} cannot be read: it takes (x, k=1, by=unit, time=t), but {error}.") from error
        by, time = (self._arguments(given.get(name)) for name in ("by", "time"))
        value, *keys = (self._record(part, text, n) for part in (given["data"], *by, *time[:1]))
        distance = given.get("k", given.get("offset"))
        periods = (
            1
            if distance is None
            else Interpreter(Recorder(-1, None, []), self.scope, self.values.__getitem__, self.is_derived).visit(
                distance
            )
        )
        lag = self.derived[text] = Lag(
            text,
            value[0],
            whole_number(f"In {text}, k", None if isinstance(periods, Column) else periods, -(2**31)),
            tuple(key[0] for key in keys[: len(by)]),
            keys[-1][0] if time else None,
            "by" not in given and not time,
        )
        return lag.shifted(value[1], [key[1] for key in keys[: len(by)]], keys[-1][1] if time else None, n)

    def _arguments(self, node: ast.expr | None) -> list[ast.expr]:
        """Return the columns that an argument names: one or a list, bare or in quotes."""
        match node:
            case None | ast.Constant(value=None):
                return []
            case ast.List(elts=items) | ast.Tuple(elts=items):
                return [part for item in items for part in self._arguments(item)]
            case ast.Constant(value=str() as name):
                return [syntax_of(self.read(name), True)]
        return [node]

    def _record(self, node: ast.expr, text: str, n: int) -> tuple[Expression, tuple[Values, np.ndarray]]:
        rows = complete_rows(self.used_by(node), self.values.__getitem__, n)
        recorder = Recorder(len(rows), None, self.learned)
        found = Interpreter(recorder, self.scope, lambda name: self.values[name].take(rows), self.is_derived).record(
            node, text
        )
        if not isinstance(found.result, Column):
            raise InputError(f"{text} takes single columns. Put C(), a spline or a polynomial outside the lag.")
        return found.expression, (found.values[0], rows)
