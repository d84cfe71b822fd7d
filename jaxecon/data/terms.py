"""Parse a formula and find the columns that it uses."""

import ast
import dataclasses
import functools
import importlib
import re
import types
from collections import ChainMap
from typing import Any

import numpy as np
import pandas as pd
from formulaic import Formula, SimpleFormula
from formulaic.transforms import TRANSFORMS
from formulaic.utils.stateful_transforms import stateful_eval

from jaxecon.data import columns
from jaxecon.data.table import Table
from jaxecon.errors import InputError, caller

# Such an expression reads neighboring rows, so it has to be worked out before any row is dropped.
_ACROSS_ROWS = re.compile(r"\blag\(|\.(shift|diff|pct_change|rolling|expanding|ewm|cum[a-z]+|[fb]fill)\(")
_QUOTED = re.compile(r"`([^`]*)`")
_ROW_DATA = (np.ndarray, pd.Series, pd.DataFrame)


@dataclasses.dataclass(frozen=True)
class Terms:
    """One side of a formula."""

    formula: Any
    inputs: dict[str, tuple[str, ...]]  # the columns of each factor
    context: dict[str, Any]  # the functions and constants that it takes from the caller

    @property
    def variables(self) -> tuple[str, ...]:
        """The columns in order of first use. An expression that reads across rows counts as a column."""
        used = [(expr,) if self.spans_rows(expr) else names for expr, names in self.inputs.items()]
        return tuple(dict.fromkeys(name for names in used for name in names))

    def spans_rows(self, expr: str) -> bool:
        return self.inputs.get(expr) != (expr,) and bool(_ACROSS_ROWS.search(expr))

    def gather(self, table: Table) -> dict[str, Any]:
        """Return every variable, normalized, on all rows of the table."""
        return {
            name: self._across_rows(name, table)
            if self.spans_rows(name) and name in self.inputs
            else _read(table, name)
            for name in self.variables
        }

    def _across_rows(self, expr: str, table: Table) -> Any:
        series = {name: pd.Series(_read(table, name)) for name in self.inputs[expr]}
        try:
            value = stateful_eval(expr, ChainMap(series, self.context, TRANSFORMS), None, None, None)
        except Exception as error:
            raise InputError(f"The term {expr} cannot be evaluated: {error}") from error
        value = getattr(value, "__wrapped__", value)
        return columns.normalize(columns.vector(value, expr), expr)

    def __getstate__(self) -> dict[str, Any]:
        modules = {name: value.__name__ for name, value in self.context.items() if isinstance(value, types.ModuleType)}
        return {**self.__dict__, "context": {**self.context, **modules}, "modules": list(modules)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state["context"].update(
            {name: importlib.import_module(state["context"][name]) for name in state.pop("modules")}
        )
        self.__dict__.update(state)


def _read(table: Table, name: str) -> Any:
    label = f"Column {name!r}"
    column = columns.normalize(table.column(name), label)
    if columns.is_traced(column):
        raise InputError(f"{label} is traced, and a formula needs concrete columns. Pass arrays (X, y) instead.")
    return column


def parse(text: str, table: Table, *, outcome: bool = True, intercept: bool = True) -> tuple[Any, Terms]:
    """Return the left side, or None if `outcome` is false, and the right side."""
    available = tuple(name for name in table.names if isinstance(name, str)) if "." in text else ()
    formula = _parse(text if intercept else f"{text} - 1", available)
    if not outcome:
        if not isinstance(formula, SimpleFormula):
            raise InputError(f"{text!r} must be a right-hand side only, such as 'x + z'.")
        return None, _bind(formula, table)
    left, right = getattr(formula, "lhs", None), getattr(formula, "rhs", None)
    if not isinstance(left, SimpleFormula) or len(left) != 1 or len(left[0].factors) != 1:
        raise InputError(f"The formula {text!r} needs one outcome to the left of '~'. Wrap arithmetic in I().")
    if not isinstance(right, SimpleFormula):
        raise InputError(f"The formula {text!r} has parts split by '|'. Write fixed effects as + C(name).")
    return _bind(left, table), _bind(right, table)


@functools.lru_cache(maxsize=256)
def _parse(text: str, available: tuple[str, ...]) -> Any:
    try:
        return Formula(text, _context={"__formulaic_variables_available__": available})
    except Exception as error:
        reason = str(error).splitlines()[0].rstrip(".")
        raise InputError(f"The formula {text!r} cannot be read: {reason}. Python code goes inside I().") from error


def _bind(formula: Any, table: Table) -> Terms:
    frame = caller()[0]
    scope = ChainMap(frame.f_locals, frame.f_globals)
    inputs: dict[str, tuple[str, ...]] = {}
    context = {}
    for factor in (factor for term in formula for factor in term.factors):
        if factor.eval_method.value == "lookup":
            inputs[factor.expr] = (factor.expr,)
        elif factor.eval_method.value == "python":
            values, functions = _names_in(factor.expr)
            inputs[factor.expr] = tuple(name for name in values if name in table.names)
            for name in {*functions, *values} - set(inputs[factor.expr]) - set(TRANSFORMS):
                # A stray array that happens to share a missing column's name must not stand in for it.
                if name in scope and not (isinstance(scope[name], _ROW_DATA) and len(scope[name]) == table.n):
                    context[name] = scope[name]
    return Terms(formula, inputs, context)


@functools.lru_cache(maxsize=4096)
def _names_in(expr: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the names that an expression uses as values, in order, and those that it calls."""
    nodes = list(ast.walk(ast.parse(_QUOTED.sub(lambda match: f"Q({match[1]!r})", expr).strip(), mode="eval")))
    calls = {node.func: node for node in nodes if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)}
    values = [(node.col_offset, node.id) for node in nodes if isinstance(node, ast.Name) and node not in calls]
    for function, call in calls.items():
        if function.id == "Q" and call.args and isinstance(call.args[0], ast.Constant):
            values.append((call.col_offset, str(call.args[0].value)))
    return tuple(dict.fromkeys(name for _, name in sorted(values))), tuple(function.id for function in calls)
