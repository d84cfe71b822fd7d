"""Columns by name from any kind of frame, and per-row arguments matched to its rows."""

from collections.abc import Mapping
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
        self.borrowed = isinstance(data, Mapping)  # its arrays may be changed in place later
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

    def column(self, name: Any) -> Any:
        """Return the raw column of this name."""
        copies = self.names.count(name)
        if copies > 1:
            raise InputError(f"The data has {copies} columns named {name!r}.")
        if not copies:
            known = f"Its columns are {listing(self.names)}." if self.names else "Column names need a frame."
            raise InputError(f"The data has no column {name!r}. {known}")
        values = self._data[name]
        if self.borrowed:
            return self.aligned(values if np.ndim(values) else [values], f"Column {name!r}").copy()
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
        if values.index.equals(self.index):
            return values
        if values.index.is_unique and self.index.is_unique:
            positions = values.index.get_indexer(self.index)
            if (positions >= 0).all():
                return values.iloc[positions]
        raise InputError(
            f"The index of {name} does not match the data's: labels are absent or repeated. "
            "Align them, or pass .to_numpy() to match by position."
        )
