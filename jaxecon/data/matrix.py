"""Regressors given as an array or a frame of numbers."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxecon.data import columns
from jaxecon.data.layout import Layout
from jaxecon.data.table import Table, is_table
from jaxecon.errors import InputError
from jaxecon.numerics.control import is_traced, namespace

Product = tuple[Any, ...]  # a design column, as the vectors and numbers whose product it is


@dataclasses.dataclass(frozen=True)
class MatrixCoding:
    """How an array or frame of regressors becomes a design."""

    variables: tuple[str, ...]
    labels: tuple[Any, ...] | None  # a frame's own column labels
    intercept: bool

    @property
    def names(self) -> tuple[str, ...]:
        return ("Intercept",) * self.intercept + self.variables

    @property
    def terms(self) -> tuple[str, ...]:
        """The term that each column belongs to."""
        return self.names

    def design(self, new: Any) -> Any:
        """Return the `(k, n)` design for new regressors."""
        if is_table(new):
            table = Table(new)
            wanted = self.labels or (self.variables if set(self.variables) <= set(table.names) else table.names)
            xp, *found = namespace(*(_numeric_column(table, label) for label in wanted))
            values = xp.stack(found)
        else:
            array = columns.raw_array(new, "new")
            one_row = array.ndim == 0 or (array.ndim == 1 and len(self.variables) > 1)
            xp, values = namespace(
                _as_matrix(array.reshape(1, -1) if one_row else array, "new").T.astype(float, copy=False)
            )
        if len(values) != len(self.variables):
            raise InputError(f"new has {len(values)} columns, but the fit has {len(self.variables)} regressors.")
        if xp is np and np.isinf(values).any():
            raise InputError(f"{self.variables[np.isinf(values).any(1).argmax()]} is infinite in new.")
        return xp.concatenate([xp.ones((1, values.shape[1])), values]) if self.intercept else values


def _numeric_column(table: Table, label: Any) -> Any:
    name = f"Column {label!r}"
    column = columns.normalize(table.column(label), name)
    if columns.is_labels(column):
        raise InputError(f"{name} is not numeric. A formula codes text and categorical columns as factors.")
    return column


def _as_matrix(array: Any, name: str) -> Any:
    if array.ndim not in (1, 2):
        raise InputError(f"{name} must be a dense matrix with a row for each observation, not of shape {array.shape}.")
    if not (isinstance(array, np.ndarray) and array.dtype.kind in "fiub"):
        array = columns.numeric(columns.normalize(array, name), name).reshape(array.shape)
    return array[:, None] if array.ndim == 1 else array


def read_matrix(
    X: Any, intercept: bool, table: Table | None = None, prefix: str = "x"
) -> tuple[MatrixCoding, Any, Table]:
    """Return the coding, the regressors as an `(n, k)` array or a list of columns, and a table of the rows."""
    name = "X"
    X = X if table is None else table.reindexed(X, name)
    if is_table(X):
        own = Table(X)
        values: Any = [_numeric_column(own, label) for label in own.names]
        variables = [str(label) if isinstance(label, str) else f"{prefix}{i + 1}" for i, label in enumerate(own.names)]
        coding = MatrixCoding(tuple(variables), tuple(own.names), intercept)
    else:
        own = Table()
        values = _as_matrix(columns.raw_array(own.reindexed(X, name), name), name)
        own.n, label = len(values), getattr(X, "name", None)
        named = isinstance(label, str) and label != "" and values.shape[1] == 1
        variables = [str(label)] if named else [f"{prefix}{i + 1}" for i in range(values.shape[1])]
        coding = MatrixCoding(tuple(variables), None, intercept)
    if table is not None and own.n != table.n:
        raise InputError(f"The second set of regressors has {own.n} rows, but the rest of the data has {table.n}.")
    return coding, values, table or own


def pack_matrix(layout: Layout, coding: MatrixCoding, values: Any) -> Any:
    """Pack what `read_matrix` returned, behind an intercept if there is one."""
    first = int(coding.intercept)
    if is_traced(values):
        regressors = jnp.stack(values) if isinstance(values, list) else values.T
        return layout.pack(jnp.concatenate([jnp.ones((first, layout.n), regressors.dtype), regressors]))
    if isinstance(values, list):
        return pack_products(layout, coding, [(1.0,)] * first + [(column,) for column in values])

    def write(out: np.ndarray, rows: slice) -> None:
        out[:, :first] = 1
        out[:, first:] = values[rows].reshape(len(out), out.shape[-1], values.shape[1]).swapaxes(1, 2)
        _check_piece(out, rows, coding.names)

    return layout.fill((len(coding.names),), write)


def multiply_into(out: np.ndarray, product: Product, rows: slice) -> None:
    """Write one design column, in floating point whatever its factors are."""
    first, *others = (factor[rows].reshape(out.shape) if np.ndim(factor) else factor for factor in product)
    out[...] = first
    for factor in others:
        out *= factor


def pack_products(layout: Layout, coding: Any, products: list[Product]) -> Any:
    """Pack a design column by column, with no other copy of it."""
    names = coding.names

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
