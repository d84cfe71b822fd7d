"""Run a factor's code on recorded columns, one syntax node at a time, so that what escapes is as little as can be."""

import ast
import builtins
import datetime
import functools
import numbers
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from jaxecon.data.formulas import transforms
from jaxecon.data.formulas.column import Column, Escape, Recorder
from jaxecon.data.formulas.expression import Expression, Step
from jaxecon.data.formulas.grammar import as_written, free_names, name_of
from jaxecon.data.formulas.helpers import Form, Helper, holds_rows, in_row_order, split
from jaxecon.data.formulas.transforms import BUILT_IN, OWN, Basis, Categories
from jaxecon.data.table import Table
from jaxecon.data.values import Values
from jaxecon.errors import InputError, listing
from jaxecon.runtime.control import is_traced

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Pow: operator.pow, ast.MatMult: operator.matmul,
    ast.BitAnd: operator.and_, ast.BitOr: operator.or_, ast.BitXor: operator.xor,
    ast.USub: operator.neg, ast.UAdd: operator.pos, ast.Invert: operator.invert,
    ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le,
    ast.Gt: operator.gt, ast.GtE: operator.ge,
}  # fmt: skip
_DATA = (numbers.Number, str, datetime.date, datetime.timedelta, pd.Period, np.generic, type(None))
_DATA += (np.ndarray, jax.Array, pd.Series, pd.DataFrame, pd.Index, pd.Categorical, list, tuple, dict)  # type: ignore[assignment]


class Scope:
    """What a name means: a column, else the caller's own, else one of the transforms."""

    def __init__(self, table: Table, names: Mapping[str, Any]) -> None:
        self._table, self._columns, self._names = table, set(table.names), names

    def is_column(self, identifier: str) -> bool:
        return name_of(identifier) in self._columns

    def constant(self, identifier: str, called: bool = False) -> Any:
        name = name_of(identifier)
        own = self._names.get(name, self)
        if own is not self and (callable(own) or not called):
            library = str(getattr(own, "__module__", "")).partition(".")[0]
            if library == "math" or (library in ("formulaic", "patsy") and name in BUILT_IN):
                return BUILT_IN.get(name) or getattr(np, name, own)  # the same function, for columns
            # A stray array that happens to share a missing column's name must not stand in for it.
            if not (
                isinstance(own, (np.ndarray, jax.Array, pd.Series, pd.DataFrame))
                and holds_rows(own, self._table.n or 0)
            ):
                return own
        if name in BUILT_IN or hasattr(builtins, name):
            return BUILT_IN[name] if name in BUILT_IN else getattr(builtins, name)
        if called:
            raise InputError(f"there is no function {name!r}")
        raise InputError(f"the data has no column {name!r}. Its columns are {listing(self._table.names)}")


class Recorded(NamedTuple):
    """A factor's expression, with its columns on the rows that it was recorded on."""

    expression: Expression
    values: list[Values]
    result: Column | Basis | Categories


class _Input(NamedTuple):
    position: int


class _Deferred(NamedTuple):
    """A call that is to run in plain Python, and whose arguments may be columns or other such calls."""

    function: Any
    args: tuple[Any, ...]
    options: dict[str, Any]
    value: Any = None  # what it gave, which was neither rows nor a constant


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(_mapped(function, item) for item in value)
    return {key: _mapped(function, item) for key, item in value.items()} if type(value) is dict else function(value)


def _leaves(value: Any) -> Iterator[Any]:
    if type(value) in (tuple, list, dict):
        for item in value.values() if type(value) is dict else value:
            yield from _leaves(item)
    else:
        yield value


def _run_call(function: Any, args: Any, options: Any, form: Form, inputs: list[Any]) -> Any:
    def resolved(leaf: Any) -> Any:
        if isinstance(leaf, _Input):
            return inputs[leaf.position]
        return leaf(form, inputs) if isinstance(leaf, functools.partial) and leaf.func is _run_call else leaf

    function, args, options = _mapped(resolved, (function, args, options))
    if form is Form.JAX and getattr(np, name := getattr(function, "__name__", ""), None) is function:
        function = getattr(jnp, name, function)
    return function(*args, **options)


def _call_method(owner: Any, name: str, /, *args: Any, **options: Any) -> Any:
    return getattr(owner, name)(*args, **options)


def _side_by_side(*columns: Any) -> Any:
    return (jnp if isinstance(columns[0], jax.Array) else np).column_stack(columns)


class Interpreter:
    """Records one factor. `variable` gives a column's values, and those of the nodes in `derived` by their text."""

    def __init__(
        self,
        recorder: Recorder,
        scope: Scope,
        variable: Callable[[str], Values],
        derived: Callable[[ast.expr], bool],
        neighborly: bool = False,
    ) -> None:
        self.recorder, self.scope, self.variable, self.derived = recorder, scope, variable, derived
        self.neighborly = neighborly
        self._columns: dict[str, Column] = {}

    def record(self, node: ast.expr, text: str) -> Recorded:
        try:
            result = self._rows(self.visit(node))
        except InputError as error:
            raise InputError(f"The term {text} cannot be evaluated: {str(error).rstrip('.')}.") from error
        except Exception as error:
            hint = " Powers are written **, not ^." * ("^" in text)
            raise InputError(f"The term {text} cannot be evaluated: {str(error).rstrip('.')}.{hint}") from error
        parts: Any = (
            result.columns.values()
            if isinstance(result, Basis)
            else [result.column if isinstance(result, Categories) else result]
        )
        expression = Expression.of(text, self.recorder.steps, [column.place for column in parts])
        return Recorded(expression, [column.held for column in parts], result)

    def _rows(self, value: Any) -> Any:
        """Return a result that has to have a value for each row."""
        if isinstance(value, _Deferred):
            return self._in_python(value, must_give_rows=True)
        if type(value) is dict and all(isinstance(part, Column) for part in value.values()):
            return Basis(value)
        if not isinstance(value, (Column, Basis, Categories)):
            raise InputError("it does not give one value for each row")
        return value

    def _column(self, name: str) -> Column:
        if name not in self._columns:
            self._columns[name] = self.recorder.add(Step("variable", (), name), self.variable(name))
        return self._columns[name]

    def visit(self, node: ast.expr, called: bool = False) -> Any:
        if self.derived(node):
            return self._column(as_written(ast.unparse(node)))
        match node:
            case ast.Name(id=name):
                is_column = not called and self.scope.is_column(name)
                return self._column(name_of(name)) if is_column else self.scope.constant(name, called)
            case ast.Constant(value=value):
                return value
            case ast.List(elts=items) | ast.Tuple(elts=items) if not any(isinstance(i, ast.Starred) for i in items):
                return (list if isinstance(node, ast.List) else tuple)(map(self.visit, items))
            case ast.Slice(lower=lower, upper=upper, step=step):
                return slice(*(part and self.visit(part) for part in (lower, upper, step)))
            case ast.BinOp(left=left, op=op, right=right) | ast.Compare(left=left, ops=[op], comparators=[right]) if (
                type(op) in _OPERATORS
            ):
                return self._operate(_OPERATORS[type(op)], self.visit(left), self.visit(right))
            case ast.UnaryOp(op=op, operand=operand) if type(op) in _OPERATORS:
                return self.invoke(_OPERATORS[type(op)], (self.visit(operand),), {})
            case ast.Attribute(value=owner, attr=name):
                return self.invoke(getattr, (self.visit(owner), name), {})
            case ast.Subscript(value=owner, slice=key):
                return self.invoke(operator.getitem, (self.visit(owner), self.visit(key)), {})
            case ast.Call(func=function, args=args, keywords=keywords) if all(k.arg for k in keywords) and not any(
                isinstance(argument, ast.Starred) for argument in args
            ):
                return self._call(function, args, keywords)
        return self._as_plain_code(node)

    def _operate(self, function: Callable[..., Any], left: Any, right: Any) -> Any:
        if function is operator.xor and not all(isinstance(v, Column) and v.held.kind == "b" for v in (left, right)):
            raise InputError("^ is exclusive or. Powers are written **")
        return self.invoke(function, (left, right), {})

    def _call(self, callee: ast.expr, arguments: list[ast.expr], keywords: list[ast.keyword]) -> Any:
        if isinstance(callee, ast.Attribute):
            owner = self.visit(callee.value)
            on_rows = isinstance(owner, (Column, Basis, _Deferred))
            function, first = (_call_method, (owner, callee.attr)) if on_rows else (getattr(owner, callee.attr), ())
        else:
            function, first = self.visit(callee, called=True), ()
        args, options = (*first, *map(self.visit, arguments)), {str(k.arg): self.visit(k.value) for k in keywords}
        if function is transforms.hashed:
            return function(self.invoke, *args, **options)
        if any(function is own for own in OWN.values()):
            return function(*map(self._rows, args[:1]), *args[1:], **options)
        if getattr(function, "__is_stateful_transform__", False) is True:
            self.recorder.ignored_counts = True
            name = next((name for name, known in BUILT_IN.items() if known is function), None)
            learner = (
                functools.partial(transforms.stateful, name, {}) if name else functools.partial(function, _state={})
            )
            return self._in_python(_Deferred(learner, args, options))
        return self.invoke(function, args, options)

    def _as_plain_code(self, node: ast.expr) -> Any:
        """Evaluate a lambda, a comprehension or the like as a whole."""
        if any(self.derived(part) for part in ast.walk(node) if isinstance(part, ast.expr)):
            raise InputError("a lag cannot stand inside this kind of code")
        own = [name for name in free_names(node) if self.scope.is_column(name)]
        names = {name: self.scope.constant(name) for name in free_names(node) if name not in own}
        function = eval(f"lambda {', '.join(own)}: ({ast.unparse(node)})", names)
        return self.invoke(function, tuple(self._column(name_of(name)) for name in own), {})

    def invoke(self, function: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """Record a call if that can be done, and else run it in Python."""
        kinds = set(map(type, _leaves((function, args, options))))
        if not kinds & {Column, Basis, _Deferred}:
            result = function(*args, **options)
            own_rows = isinstance(result, (np.ndarray, jax.Array, pd.Series)) and holds_rows(result, self.recorder.n)
            return self._columns_of(result, Step("unfrozen")) if own_rows else result
        if _Deferred not in kinds:
            try:
                result = function(*args, **options)
                if _is_recorded(result) or (self._is_constant(result) and Column not in map(type, _leaves(result))):
                    return result
            except (Escape, Exception):  # plain Python will either do it, or say what is wrong
                pass
        return self._in_python(_Deferred(function, args, options))

    def _is_constant(self, value: Any) -> bool:
        return isinstance(value, _DATA) and not holds_rows(value, self.recorder.n)

    def _in_python(self, call: _Deferred, must_give_rows: bool = False) -> Any:
        inputs: dict[int, Column] = {}

        def bound(leaf: Any) -> Any:
            if isinstance(leaf, Basis):
                leaf = _Deferred(_side_by_side, tuple(leaf.columns.values()), {})
            if isinstance(leaf, _Deferred):
                return functools.partial(_run_call, *_mapped(bound, leaf[:3]))
            if isinstance(leaf, Column):
                inputs.setdefault(leaf.place, leaf)
                return _Input(list(inputs).index(leaf.place))
            return leaf

        code = bound(call)
        given = [column.held for column in inputs.values()]
        form, result = _first_that_runs(code, given)
        if not must_give_rows and not (holds_rows(result, self.recorder.n) and in_row_order(result)):
            self.recorder.ignored_counts |= self._is_constant(result)
            return result if self._is_constant(result) else call
        parts = split(result, self.recorder.n)
        helper = Helper.tested(code, form, given, list(parts.values()), self.neighborly)
        return self._columns_of(result, Step("unfrozen" if helper is None else "helper", tuple(inputs), helper), parts)

    def _columns_of(self, result: Any, step: Step, parts: dict[Any, Values] | None = None) -> Column | Basis:
        self.recorder.ignored_counts |= step.operation == "unfrozen"
        whole = self.recorder.add(step, Values(None))
        like_numpy = not isinstance(result, (pd.Series, pd.DataFrame))
        columns = {
            name: self.recorder.add(Step("item", (whole.place,), j), values, like_numpy)
            for j, (name, values) in enumerate((parts or split(result, self.recorder.n)).items())
        }
        spans_intercept = getattr(getattr(result, "__formulaic_metadata__", None), "spans_intercept", False)
        return columns[None] if None in columns else Basis(columns, spans_intercept)


def _is_recorded(value: Any) -> bool:
    parts = list(value.values()) if type(value) is dict else [value]
    return bool(parts) and all(isinstance(part, (Column, Basis, Categories)) for part in parts)


def _first_that_runs(code: Callable[..., Any], inputs: list[Values]) -> tuple[Form, Any]:
    if is_traced([values.data for values in inputs]):
        try:
            return Form.JAX, Form.JAX.run(code, inputs)
        except Exception as error:
            raise InputError("it has a traced column, and code that runs outside JAX") from error
    errors = []
    for form in Form:
        try:
            return form, form.run(code, inputs)
        except Exception as error:
            errors.append(error)
    raise errors[0]
