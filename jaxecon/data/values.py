"""One variable's values, with the meaning that they were stored with."""

import dataclasses
from typing import Any

import numpy as np

from jaxecon.data import columns
from jaxecon.errors import InputError
from jaxecon.runtime.control import is_traced

BOOLEAN = np.dtype(bool)
_EXACT_FLOATS = 2.0**53


@dataclasses.dataclass(frozen=True, eq=False)
class Values:
    """Floats, in which times count in seconds and NaN is missing, or a pandas Categorical of labels."""

    data: Any
    dtype: Any = None  # as stored
    exact: Any = None  # the stored values where floats lose something: times, and integers above 2**53
    absent: np.ndarray | None = None  # marks missing values among traced ones

    @staticmethod
    def read(raw: Any, name: str) -> "Values":
        stored = columns.typed(columns.on_host(raw), name)
        data = columns.normalize(stored, name)
        if is_traced(data) or columns.is_labels(data):
            return Values(data, None if columns.is_labels(data) else stored.dtype)
        long = stored.dtype.kind in "iu" and stored.dtype.itemsize == 8 and (np.abs(data) >= _EXACT_FLOATS).any()
        return Values(data, stored.dtype, stored if long or stored.dtype.kind in "MmO" else None)

    @property
    def kind(self) -> str:
        """NumPy's letter for the stored type: `b`oolean, `i`nteger, `f`loat, date `M`, duration `m` or `O`ther."""
        return "f" if self.dtype is None else self.dtype.kind.replace("u", "i")

    @property
    def is_labels(self) -> bool:
        return columns.is_labels(self.data)

    def __len__(self) -> int:
        return len(self.data)

    def take(self, rows: Any) -> "Values":
        """Return a copy of some rows."""
        exact, absent = (None if part is None else part[rows] for part in (self.exact, self.absent))
        return Values(self.data[rows], self.dtype, exact, absent)

    def owned(self) -> "Values":
        """Return values that no later change to the user's arrays can reach."""
        data, exact = (part if part is None or is_traced(part) else part.copy() for part in (self.data, self.exact))
        return Values(data, self.dtype, exact, self.absent)

    def missing(self) -> np.ndarray:
        if self.absent is not None:
            return self.absent
        return np.zeros(len(self), bool) if is_traced(self.data) else columns.missing(self.data)

    def stored(self) -> Any:
        """Return concrete values in their own type, as far as that can hold them."""
        import pandas as pd

        if self.exact is not None or self.is_labels:
            return self.data if self.exact is None else self.exact
        if self.kind in "Mm":
            spans = pd.to_timedelta(np.round(self.data * 1e6), "us")
            zone = getattr(self.dtype, "tz", None)
            return (spans + pd.Timestamp(0, unit="us", tz=zone) if self.kind == "M" else spans).array
        if self.kind == "b" and np.all((self.data == 0) | (self.data == 1)):
            return self.data != 0
        return self.data.astype(np.int64) if self.kind == "i" and _all_whole(self.data) else self.data

    def labels(self) -> Any:
        """Return a Categorical with sorted levels, in which whole numbers are integers."""
        import pandas as pd

        if self.is_labels:
            return self.data
        if self.exact is not None or self.kind in "Mm":
            return pd.Categorical(self.stored())
        labels = pd.Categorical(self.data)
        levels = labels.categories.to_numpy()
        return labels.rename_categories(levels.astype(np.int64)) if _all_whole(levels) else labels


def _all_whole(numbers: np.ndarray) -> bool:
    return bool(np.all((numbers == np.rint(numbers)) & (np.abs(numbers) < 2.0**63)))


@dataclasses.dataclass(frozen=True)
class Meaning:
    """What a variable was at the fit, which new values of it are read as."""

    dtype: Any
    levels: tuple[Any, ...] | None
    ordered: bool = False

    @staticmethod
    def of(values: Values) -> "Meaning":
        if values.is_labels:
            return Meaning(None, tuple(values.data.categories.tolist()), bool(values.data.ordered))
        return Meaning(None if values.kind in "fV" else values.dtype, None)

    def conform(self, new: Values, name: str) -> Values:
        """Read new values as the fit's were. Labels keep the fit's order, with any others after them."""
        if self.levels is not None:
            return self._as_labels(new, name)
        if new.is_labels and self.dtype is not None and self.dtype.kind in "MmO":
            import pandas as pd

            try:
                return Values.read(pd.array(np.asarray(new.data, object), self.dtype), name)
            except (ValueError, TypeError) as error:
                raise InputError(f"{name} cannot be read as {self.dtype}, which it was at the fit: {error}") from error
        if new.exact is not None:
            return new
        return Values(columns.numeric(new.data, name), self.dtype or new.dtype, None, new.absent)

    def _as_labels(self, new: Values, name: str) -> Values:
        import pandas as pd

        if is_traced(new.data):
            raise InputError(f"{name} is a factor, so it must be concrete.")
        given, known = new.labels(), pd.Index(self.levels, tupleize_cols=False)
        places = known.get_indexer(given.categories)
        levels = known.append(given.categories[places < 0]) if (places < 0).any() else known
        places[places < 0] = np.arange(len(known), len(levels))
        codes = np.append(places, -1)[given.codes]
        return Values(pd.Categorical.from_codes(codes, levels, self.ordered, validate=False), new.dtype)
