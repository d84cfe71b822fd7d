"""Regressors given as an array or a frame of numbers."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxecon.data import columns
from jaxecon.data.formulas.expression import Influence, Lookup
from jaxecon.data.names import distinct
from jaxecon.data.table import Table, is_table
from jaxecon.data.values import Values
from jaxecon.errors import InputError, listing
from jaxecon.rows.layout import Layout
from jaxecon.rows.rounding import rounding_of
from jaxecon.runtime.compiling import compiled
from jaxecon.runtime.control import is_traced, namespace, on_device

Product = tuple[Any, ...]  # a design column, as the vectors and numbers whose product it is


class Regressors(NamedTuple):
    """A design that is ready to be packed."""

    pack: Callable[[Layout], Any]
    traced: bool
    rounding: np.ndarray  # the relative error of each column, if it arrived in a narrow float


@dataclasses.dataclass(frozen=True)
class MatrixCoding:
    """How an array or frame of regressors becomes a design. Each column is a variable that enters only as itself."""

    inputs: tuple[str, ...]
    labels: tuple[Any, ...] | None  # a frame's own column labels
    intercept: bool
    chosen: tuple[int, ...] | None = None  # the inputs that the design has, if not all

    @functools.cached_property
    def variables(self) -> tuple[str, ...]:
        return self.inputs if self.chosen is None else tuple(self.inputs[j] for j in self.chosen)

    @functools.cached_property
    def names(self) -> tuple[str, ...]:
        return distinct(("Intercept",) * self.intercept + self.variables)

    @property
    def terms(self) -> tuple[str, ...]:
        """The term that each column belongs to."""
        return self.names

    def select(self, positions: Sequence[int]) -> "MatrixCoding":
        return dataclasses.replace(self, chosen=tuple(j - self.intercept for j in positions if j >= self.intercept))

    @functools.cached_property
    def _positions(self) -> dict[str, int]:
        return {name: j for j, name in enumerate(self.variables, self.intercept)}

    def position(self, name: str) -> int | None:
        return self._positions.get(name)

    def is_plain(self, name: str) -> bool:
        return True

    def conform(self, name: str, values: Values) -> Values:
        return Values(columns.numeric(values.data, name))

    def values(self, variable: Lookup, learned: Any, changed: Collection[str] | None = None) -> dict[int, Any]:
        names = self.variables if changed is None else [name for name in changed if name in self._positions]
        constant = {0: 1.0} if self.intercept and changed is None else {}
        return constant | {self._positions[name]: variable(name).data for name in names}

    def slopes(self, name: str, variable: Lookup, learned: Any) -> dict[int, Any]:
        return {self._positions[name]: 1.0} if name in self._positions else {}

    def influence(self, name: str) -> Influence:
        return Influence(name in self._positions)

    def levels(self, name: str) -> None:
        return None

    def design(self, new: Any, learned: Any = ()) -> Any:
        """Return the `(k, n)` design for new regressors."""
        names = self.labels or self.inputs
        if is_table(new) or Table.is_one_row(new, names):
            table = Table.of_new(new, names)
            wanted = self.labels or (self.inputs if set(self.inputs) <= set(table.names) else table.names)
            xp, *found = namespace(*(_numeric_column(table, label).data for label in wanted))
            values = xp.stack(found)
        else:
            array = columns.raw_array(new, "new")
            one_row = array.ndim == 0 or (array.ndim == 1 and len(self.inputs) > 1)
            if one_row and self.labels and columns.library_of(new) == "pandas":
                raise InputError(
                    f"new is matched by its labels, and has none of the regressors: {listing(self.labels)}."
                )
            matrix = _as_matrix(array.reshape(1, -1) if one_row else array, "new")
            xp, values = namespace(matrix.T.astype(float, copy=False))
        if len(values) != len(self.inputs):
            raise InputError(f"new has {len(values)} columns, but the fit has {len(self.inputs)} regressors.")
        values = values if self.chosen is None else values[np.array(self.chosen, int)]
        if not is_traced(values) and xp.isinf(values).any():
            raise InputError(f"{self.variables[xp.isinf(values).any(1).argmax()]} is infinite in new.")
        return xp.concatenate([xp.ones((1, values.shape[1])), values]) if self.intercept else values


def _numeric_column(table: Table, label: Any) -> Values:
    name = f"Column {label!r}"
    column = Values.read(table.column(label), name)
    if column.is_labels:
        raise InputError(f"{name} is not numeric. A formula codes text and categorical columns as factors.")
    return column


def _as_matrix(array: Any, name: str) -> Any:
    if array.ndim not in (1, 2):
        raise InputError(f"{name} must be a dense matrix with a row for each observation, not of shape {array.shape}.")
    if not (isinstance(array, np.ndarray) and array.dtype.kind in "fiub"):
        array = columns.numeric(columns.normalize(array, name), name).reshape(array.shape)
    return array[:, None] if array.ndim == 1 else array


class Matrix(NamedTuple):
    coding: MatrixCoding
    regressors: Regressors
    table: Table  # of its rows
    booleans: Sequence[str]


def read_matrix(X: Any, intercept: bool, table: Table | None = None, prefix: str = "x") -> Matrix:
    """Read an array or a frame of regressors, matching its rows to those of `table`."""
    name = "X"
    X = X if table is None else table.reindexed(X, name)
    if is_table(X):
        own = Table(X)
        read = [_numeric_column(own, label) for label in own.names]
        values: Any = [column.data for column in read]
        variables = [str(label) if isinstance(label, str) else f"{prefix}{i + 1}" for i, label in enumerate(own.names)]
        coding, dtypes = MatrixCoding(distinct(variables), tuple(own.names), intercept), [c.dtype for c in read]
    else:
        own = Table()
        raw = columns.raw_array(own.reindexed(X, name), name)
        values = _as_matrix(raw, name)
        own.n, label = len(values), getattr(X, "name", None)
        named = isinstance(label, str) and label != "" and values.shape[1] == 1
        variables = [str(label)] if named else [f"{prefix}{i + 1}" for i in range(values.shape[1])]
        coding, dtypes = MatrixCoding(tuple(variables), None, intercept), [raw.dtype] * len(variables)
    if table is not None and own.n != table.n:
        raise InputError(f"The second set of regressors has {own.n} rows, but the rest of the data has {table.n}.")
    errors = {dtype: rounding_of(dtype) for dtype in set(dtypes)}
    rounding = np.array([0.0] * intercept + [errors[dtype] for dtype in dtypes])
    regressors = Regressors(functools.partial(_pack_matrix, coding, values), is_traced(values), rounding)
    booleans = [name for name, dtype in zip(coding.inputs, dtypes, strict=True) if dtype.kind == "b"]
    return Matrix(coding, regressors, table or own, booleans)


def _pack_matrix(coding: MatrixCoding, values: Any, layout: Layout) -> Any:
    """Pack an `(n, k)` array or a list of columns, behind an intercept if there is one."""
    first = int(coding.intercept)
    # Values that are not finite go on to the host, to be named.
    if is_traced(values) or (on_device(values) and jnp.isfinite(values).all()):
        return _pack_on_device(values, first, layout)
    values = columns.on_host(values)
    if isinstance(values, list):
        return pack_products(layout, coding.names, [(1.0,)] * first + [(column,) for column in values])

    def write(out: np.ndarray, rows: slice) -> None:
        out[:, :first] = 1
        out[:, first:] = values[rows].reshape(len(out), out.shape[-1], values.shape[1]).swapaxes(1, 2)
        _check_piece(out, rows, coding.names)

    return layout.fill((len(coding.names),), write)


@compiled("intercept", "layout")
def _pack_on_device(values: Any, intercept: int, layout: Layout) -> Any:
    regressors = jnp.stack(values) if isinstance(values, list) else values.T
    return layout.pack(jnp.concatenate([jnp.ones((intercept, layout.n), regressors.dtype), regressors]))


def multiply_into(out: np.ndarray, product: Product, rows: slice) -> None:
    """Write one design column, in floating point whatever its factors are."""
    first, *others = (factor[rows].reshape(out.shape) if np.ndim(factor) else factor for factor in product)
    out[...] = first
    for factor in others:
        out *= factor


def pack_products(layout: Layout, names: tuple[str, ...], products: list[Product]) -> Any:
    """Pack a design column by column, with no other copy of it."""

    def write(out: np.ndarray, rows: slice) -> None:
        with np.errstate(all="ignore"):
            for j, product in enumerate(products):
                multiply_into(out[:, j], product, rows)
        _check_piece(out, rows, names)

    return layout.fill((len(names),), write)


def _check_piece(out: np.ndarray, rows: slice, names: tuple[str, ...]) -> None:
    finite = np.isfinite(out)
    if not finite.all():
        block, column, row = np.unravel_index(finite.argmin(), out.shape)
        what = "missing or undefined (NaN)" if np.isnan(out[block, column, row]) else "infinite"
        raise InputError(f"{names[column]} is {what} at position {rows.start + block * out.shape[-1] + row}.")
