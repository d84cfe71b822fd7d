"""Columns by name from any kind of frame, and per-row arguments matched to its rows."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxecon.data.columns import library_of, vector
from jaxecon.errors import InputError, listing


def is_table(data: Any) -> bool:
    """Say whether `data` has named columns."""
    if isinstance(data, Mapping):
        return True
    return bool(library_of(data)) and (hasattr(data, "collect_schema") or hasattr(data, "columns"))


class Table:
    """A pandas, polars or pyarrow frame, a dict of columns, or no columns at all."""

    def __init__(self, data: Any = None, n: int | None = None) -> None:
        self.index: Any = None
        self.n = n
        self._hashed = False  # the index holds hashes of the labels
        if data is None or isinstance(data, Mapping):
            self._data: Any = dict(data or {})
            self.names = list(self._data)
        elif library_of(data) == "pandas" and is_table(data):
            self._data = data.copy(deep=False)
            self.names, self.index, self.n = data.columns.tolist(), data.index, len(data)
        elif is_table(data):
            import narwhals as nw

            frame = nw.from_native(data)
            frame = frame.collect() if isinstance(frame, nw.LazyFrame) else frame
            self._data, self.names, self.n = frame.to_native(), list(frame.columns), len(frame)
        else:
            raise InputError(
                f"The data must be a pandas, polars or pyarrow frame or a dict of columns, not {type(data).__name__}."
            )

    @staticmethod
    def is_one_row(new: Any, names: Sequence[Any]) -> bool:
        """Say whether `new` is a pandas Series whose index names variables."""
        if library_of(new) != "pandas" or not hasattr(new, "iloc") or new.ndim != 1:
            return False
        # A lone regressor's label, if it is a number, is no sign that the index is one of variables.
        return any(name in new.index for name in names if len(names) > 1 or isinstance(name, str))

    @staticmethod
    def of_new(new: Any, names: Sequence[Any]) -> "Table":
        """Read rows to predict at. A Series is one row, or the only variable; a dict's lone value fills its column."""
        if Table.is_one_row(new, names):
            return Table({name: [value] for name, value in new.items()})
        if library_of(new) == "pandas" and np.ndim(new) == 1 and list(names) == [getattr(new, "name", None)]:
            return Table(new.to_frame())
        if not isinstance(new, Mapping):
            return Table(new)
        return Table(new, next((len(new[name]) for name in (*names, *new) if _is_vector(new.get(name))), None))

    @staticmethod
    def beside(new: Any, n: int) -> "Table":
        """Return the table that arguments for `n` new rows are read from."""
        if is_table(new):
            return Table(new, n)
        if library_of(new) == "pandas" and hasattr(new, "iloc"):
            return Table(new.to_frame()) if len(new) == n else Table({name: [v] for name, v in new.items()}, n)
        return Table(n=n)

    def subset(self, rows: np.ndarray) -> "Table":
        """Return a table of some rows, with their index and no columns."""
        table = Table(n=int(rows.sum()))
        table.index, table._hashed = None if self.index is None else self.index[rows], self._hashed
        return table

    def labels(self) -> Any:
        """Return the index of the rows, if they have one."""
        if self._hashed:
            raise InputError("A fit that was pickled has no labels for its rows. Use fit.used to place its values.")
        return self.index

    def __deepcopy__(self, _: Any) -> "Table":
        return self

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the columns, and the index's labels, which may be as confidential."""
        state = {**self.__dict__, "_data": {}, "names": []}
        if self.index is not None and not self._hashed and not hasattr(self.index, "step"):
            state |= {"index": _hashes(self.index), "_hashed": True}
        return state

    def column(self, name: Any) -> Any:
        """Return the raw column of this name."""
        copies = self.names.count(name)
        if copies > 1:
            raise InputError(f"The data has {copies} columns named {name!r}.")
        if not copies:
            known = (
                f"Its columns are {listing(self.names)}."
                if self.names
                else "Column names need a frame, and a pickled fit keeps only what it used."
            )
            raise InputError(f"The data has no column {name!r}. {known}")
        values = self._data[name]
        if isinstance(self._data, dict):
            return self.aligned(values if _is_vector(values) else [values] * (self.n or 1), f"Column {name!r}")
        return vector(values, f"Column {name!r}")

    def argument(self, value: Any, name: str) -> Any:
        """Return the raw vector for an option that is a vector or a column name."""
        return self.column(value) if isinstance(value, str) else self.aligned(value, name)

    def aligned(self, values: Any, name: str) -> Any:
        """Return a raw vector in the order of the rows. A pandas object is matched by its index."""
        array = vector(self.reindexed(values, name), name)
        if self.n is None:
            self.n = len(array)
        if len(array) != self.n:
            raise InputError(f"{name} has {len(array)} rows, but the rest of the data has {self.n}.")
        return array

    def reindexed(self, values: Any, name: str) -> Any:
        """Put a pandas object's rows in the order of the first index seen."""
        if library_of(values) != "pandas" or not hasattr(values, "iloc"):
            return values
        if self.index is None:
            self.index = values.index
        index = _hashes(values.index) if self._hashed else values.index
        if index.equals(self.index):
            return values
        if index.is_unique and self.index.is_unique:
            positions = index.get_indexer(self.index)
            if (positions >= 0).all():
                return values.iloc[positions]
        raise InputError(
            f"The index of {name} does not match the data's: labels are absent or repeated. "
            "Align them, or pass .to_numpy() to match by position."
        )


def _is_vector(values: Any) -> bool:
    return hasattr(values, "__len__") and not isinstance(values, str) and getattr(values, "ndim", 1) > 0


def _hashes(index: Any) -> Any:
    import pandas as pd

    return pd.Index(pd.util.hash_pandas_object(index).to_numpy())


def by_name(values: Any, names: Sequence[str], argument: str) -> Any:
    """Put a pandas Series, or a frame's columns, in the order of coefficients, if it is labelled with text."""
    labels = getattr(values, "columns", getattr(values, "index", None)) if library_of(values) == "pandas" else None
    if labels is None or not any(isinstance(label, str) for label in labels):
        return values
    if set(labels) != set(names):
        raise InputError(f"{argument} is matched by its labels, which differ by {listing(set(labels) ^ set(names))}.")
    return values[list(names)]
