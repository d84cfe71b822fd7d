"""Turn one vector, however it is stored, into float64 with NaN for missing or into a pandas Categorical."""

import datetime
import decimal
import numbers
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxecon.errors import InputError, listing
from jaxecon.numerics.control import is_traced
from jaxecon.numerics.precision import real


def library_of(value: Any) -> str:
    """Name the frame library that a value comes from, without importing any."""
    for library in ("pandas", "polars", "pyarrow"):
        if library in sys.modules and any(kind.__module__.startswith(library) for kind in type(value).__mro__):
            return library
    return ""


def is_labels(column: Any) -> bool:
    """Say whether a normalized column is categorical."""
    return hasattr(column, "categories")


def raw_array(values: Any, name: str) -> Any:
    """Return a NumPy array, a pandas array or a traced array, converting as little as possible."""
    library = library_of(values)
    if library == "pandas" and getattr(values, "ndim", 0) == 2:
        return values.to_numpy()
    if library == "pandas":
        return np.asarray(values) if isinstance(values.dtype, np.dtype) else getattr(values, "array", values)
    if library:
        return _from_arrow_like(values, library)
    if isinstance(values, jax.core.Tracer):
        return values
    if isinstance(values, np.ma.MaskedArray):
        gap: Any = np.nan if values.dtype.kind in "fiub" else None
        return np.where(np.ma.getmaskarray(values), gap, values.data)
    try:
        return np.asarray(values) if not _holds_text(values) else np.asarray(values, dtype=object)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(values)
    except ValueError as error:
        raise InputError(f"{name} is not a rectangular array: {error}") from error


def _holds_text(values: Any) -> bool:
    # NumPy would turn the numbers and NaNs of such a list into text as well.
    return isinstance(values, (list, tuple)) and any(isinstance(value, str) for value in values)


def _from_arrow_like(values: Any, library: str) -> Any:
    import narwhals as nw
    import pandas as pd

    if library == "pyarrow" and hasattr(values, "to_pandas") and not hasattr(values, "schema"):
        series = values.to_pandas()
        declared = getattr(values.type, "ordered", True)
        return raw_array(series if declared else series.astype(object), "")
    wrapped = nw.from_native(values, allow_series=True)
    if isinstance(getattr(wrapped, "dtype", None), nw.Enum):
        return pd.Categorical(wrapped.to_list(), categories=wrapped.dtype.categories, ordered=True)
    return wrapped.to_numpy()


def vector(values: Any, name: str) -> Any:
    """Return a raw one-dimensional array; a single column counts as one."""
    array = raw_array(values, name)
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim != 1:
        raise InputError(f"{name} must be a vector with a value for each row, but has shape {array.shape}.")
    return array


def normalize(array: Any, name: str) -> Any:
    """Return a raw array as numbers, times counting in seconds, or else as labels."""
    kind = array.dtype.kind
    if kind == "c":
        raise InputError(f"{name} holds complex numbers.")
    if is_traced(array):
        return array.astype(real())
    if is_labels(array):
        return array
    if isinstance(array, np.ndarray) and kind in "fiub":
        return array.astype(np.float64, copy=False)
    return _normalize_with_pandas(array, name)


def _normalize_with_pandas(array: Any, name: str) -> Any:
    import pandas as pd

    series: Any = pd.Series(array.ravel() if array.ndim > 1 else array, copy=False)
    if series.dtype == object or isinstance(series.dtype, pd.ArrowDtype):
        series = _typed(series.astype(object), name)
    if series.dtype.kind == "M":
        series = series - pd.Timestamp(0, unit="s", tz=None if series.dt.tz is None else "UTC")
    if series.dtype.kind == "m":
        series = series / pd.Timedelta(seconds=1)
    if isinstance(series.dtype, pd.PeriodDtype):
        series = pd.Series(series.array.asi8).mask(series.isna())
    if series.dtype.kind in "fiub":
        return series.to_numpy(np.float64, na_value=np.nan).reshape(array.shape)
    return pd.Categorical(series)


def _typed(series: Any, name: str) -> Any:
    """Give a column of Python objects the one type that its values share."""
    import pandas as pd

    present = series.dropna()
    types = set(map(type, present))
    if all(issubclass(t, (numbers.Real, decimal.Decimal, np.bool_)) for t in types):
        return series.where(series.notna(), np.nan).astype(np.float64)
    if all(issubclass(t, (datetime.date, np.datetime64)) for t in types):
        return pd.to_datetime(series, utc=True)
    if all(issubclass(t, (datetime.timedelta, np.timedelta64)) for t in types):
        return pd.to_timedelta(series)
    if all(issubclass(t, str) for t in types) or (len(types) == 1 and next(iter(types)).__hash__ is not None):
        return series
    examples = {type(value): value for value in present}
    raise InputError(f"{name} mixes kinds of value, such as {listing(map(repr, examples.values()))}.")


def holds_times(array: Any) -> bool:
    """Say whether a raw vector holds dates or durations."""
    moments = (datetime.date, datetime.timedelta)
    return array.dtype.kind in "Mm" or (array.dtype == object and any(isinstance(v, moments) for v in array[:100]))


def numeric(column: Any, name: str) -> Any:
    """Return a normalized column that has to be numeric."""
    if not is_labels(column):
        return column
    if column.categories.dtype.kind in "fiub":
        return np.asarray(column.astype(np.float64))
    raise InputError(f"{name} must be numeric, but holds {listing(map(repr, column.categories), 3)}.")


def labels(array: Any) -> Any:
    """Return a raw vector as labels: a Categorical, or the array itself if it is traced."""
    if is_traced(array) or is_labels(array):
        return array
    import pandas as pd

    # Not through floats, which would merge identifiers above 2**53.
    codes, distinct = pd.factorize(array)
    return pd.Categorical.from_codes(codes, categories=pd.Index(distinct, tupleize_cols=False), validate=False)


def missing(column: Any) -> np.ndarray:
    """Mark the missing values of a concrete normalized column."""
    return column.codes < 0 if is_labels(column) else np.isnan(column)


def in_use(column: Any) -> Any:
    """Drop the levels that no row has."""
    if is_labels(column) and not np.bincount(column.codes + 1, minlength=len(column.categories) + 1)[1:].all():
        return column.remove_unused_categories()
    return column


def require_finite(column: Any, name: str, *, infinity: bool = False) -> None:
    """Refuse missing values in a concrete column, and infinite ones unless they are allowed."""
    if is_traced(column):
        return
    bad = missing(column) if is_labels(column) or infinity else ~np.isfinite(column)
    if bad.any():
        first = int(bad.argmax())
        what = "missing (NaN)" if is_labels(column) or np.isnan(column[first]) else "infinite"
        raise InputError(f"{name} is {what} at position {first}; {int(bad.sum())} of its values cannot be used.")


def setting(value: Any, name: str, max_ndim: int, rule: str, holds: Any) -> Any:
    """Read an option that is a number or a vector of them, refusing concrete ones for which the rule fails."""
    array = raw_array(value, name)
    if array.ndim > max_ndim or array.size == 0:
        raise InputError(f"{name} must be a number{' or a vector' * max_ndim}, not of shape {array.shape}.")
    values = numeric(normalize(array.reshape(-1), name), name).astype(real())
    if not is_traced(values) and not holds(values).all():
        raise InputError(f"{name} must be {rule}, not {values[holds(values).argmin()]:g}.")
    return values.reshape(array.shape)
