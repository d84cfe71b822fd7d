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
from jaxecon.runtime.control import is_traced, namespace, on_device
from jaxecon.runtime.precision import real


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
    """Return a NumPy array, a pandas array, or a JAX array that is traced or stays on its device."""
    library = library_of(values)
    if library == "pandas" and getattr(values, "ndim", 0) == 2:
        return values.to_numpy()
    if library == "pandas" and hasattr(values.dtype, "pyarrow_dtype"):
        import pyarrow

        return _from_arrow_like(pyarrow.array(getattr(values, "array", values)), "pyarrow")
    if library == "pandas":
        return np.asarray(values) if isinstance(values.dtype, np.dtype) else getattr(values, "array", values)
    if library:
        return _from_arrow_like(values, library)
    if isinstance(values, jax.core.Tracer) or (isinstance(values, jax.Array) and on_device(values)):
        return values
    if isinstance(values, np.ma.MaskedArray):
        if values.dtype.kind in "iu" and values.ndim == 1:
            return _integers_with_gaps(values.data, np.ma.getmaskarray(values))
        gap: Any = np.nan if values.dtype.kind in "fiub" else None
        return np.where(np.ma.getmaskarray(values), gap, values.data)
    try:
        return np.asarray(values, object if _needs_objects(values) else None)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(values)
    except ValueError as error:
        raise InputError(f"{name} is not a rectangular array: {error}") from error


def _needs_objects(values: Any) -> bool:
    """Say whether NumPy would turn a list's numbers into text, or its long integers into floats."""
    return isinstance(values, (list, tuple)) and any(
        isinstance(value, str) or (isinstance(value, (int, np.integer)) and abs(int(value)) > 2**53) for value in values
    )


def _integers_with_gaps(values: np.ndarray, gaps: np.ndarray) -> Any:
    import pandas as pd

    return pd.arrays.IntegerArray(values, gaps)


def _from_arrow_like(values: Any, library: str) -> Any:
    import narwhals as nw
    import pandas as pd

    if library == "pyarrow" and hasattr(values, "to_pandas") and not hasattr(values, "schema"):
        import pyarrow

        if pyarrow.types.is_integer(values.type) and values.null_count:
            return _integers_with_gaps(np.asarray(values.fill_null(0)), np.asarray(values.is_null()))
        series = values.to_pandas()
        if not getattr(values.type, "ordered", True):  # its dictionary is in no order but that of appearance
            series = series.cat.reorder_categories(series.cat.categories.sort_values())
        return raw_array(series, "")
    wrapped = nw.from_native(values, allow_series=True)
    dtype = getattr(wrapped, "dtype", None)
    if isinstance(dtype, nw.Enum):
        return pd.Categorical(wrapped.to_list(), categories=dtype.categories, ordered=True)
    if dtype is not None and dtype.is_integer() and wrapped.null_count():
        return _integers_with_gaps(wrapped.fill_null(0).to_numpy(), wrapped.is_null().to_numpy())
    if isinstance(dtype, nw.Datetime) and dtype.time_zone:
        return pd.DatetimeIndex(wrapped.to_numpy(), tz="UTC").tz_convert(dtype.time_zone).array
    return wrapped.to_numpy()


def on_host(array: Any) -> Any:
    """Return a raw array for pandas to analyse, or a formula to read."""
    return np.asarray(array) if isinstance(array, jax.Array) and not is_traced(array) else array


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
    array = typed(array, name)
    if isinstance(array, jax.Array):
        return array.astype(real())
    if is_labels(array):
        return array
    if isinstance(array, np.ndarray) and (array.dtype.kind in "fiub" or jnp.issubdtype(array.dtype, jnp.floating)):
        return array.astype(np.float64, copy=False)
    return _normalize_with_pandas(array)


def _normalize_with_pandas(array: Any) -> Any:
    import pandas as pd

    series: Any = pd.Series(array.ravel() if array.ndim > 1 else array, copy=False)
    if series.dtype.kind == "M":
        series = series - pd.Timestamp(0, unit="s", tz=None if series.dt.tz is None else "UTC")
    if series.dtype.kind == "m":
        series = series / pd.Timedelta(seconds=1)
    if isinstance(series.dtype, pd.PeriodDtype):
        # An ordinal counts base units, such as the months of a period of six.
        periods, rest = np.divmod(series.array.asi8, series.dtype.freq.n)
        aligned = series.isna().all() or np.ptp(rest[series.notna()]) == 0
        series = pd.Series(periods if aligned else periods + rest / series.dtype.freq.n).mask(series.isna())
    if series.dtype.kind in "fiub":
        return series.to_numpy(np.float64, na_value=np.nan).reshape(array.shape)
    return pd.Categorical(series)


def typed(array: Any, name: str) -> Any:
    """Give a raw array of Python objects the one type that its values share."""
    if array.dtype.kind == "c":
        raise InputError(f"{name} holds complex numbers.")
    if array.dtype != object:
        return array
    import pandas as pd

    series = pd.Series(np.ravel(array), dtype=object, copy=False)
    present = series.dropna()
    types = set(map(type, present))

    def all_are(*kinds: Any) -> bool:
        return all(issubclass(own, kinds) for own in types)

    if array.ndim == 1 and types and all_are(bool, np.bool_):
        return series.astype("boolean").array
    whole = all_are(numbers.Integral) or (all_are(decimal.Decimal) and all(v == v.to_integral_value() for v in present))
    if array.ndim == 1 and types and whole and present.abs().max() < 2**63:
        return _integers_with_gaps(series.where(series.notna(), 0).to_numpy(np.int64), series.isna().to_numpy())
    if all_are(numbers.Real, decimal.Decimal, np.bool_):
        return series.where(series.notna(), np.nan).to_numpy(np.float64).reshape(array.shape)
    if all_are(datetime.date, np.datetime64):
        zones = {getattr(value, "tzinfo", None) for value in present}
        return pd.to_datetime(series, utc=len(zones) > 1).array
    if all_are(datetime.timedelta, np.timedelta64):
        return pd.to_timedelta(series).array
    if types == {pd.Period}:
        return pd.PeriodIndex(series).array
    if all_are(str) or (len(types) == 1 and next(iter(types)).__hash__ is not None):
        return pd.Categorical(series)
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


def labels(array: Any, name: str) -> Any:
    """Return a raw vector as labels: a Categorical, or the array itself if it is traced."""
    if is_traced(array) or is_labels(array):
        return array
    import pandas as pd

    # Not through floats, which would merge identifiers above 2**53.
    codes, distinct = pd.factorize(on_host(array))
    if isinstance(distinct, np.ndarray) and distinct.dtype.kind == "f":
        largest = np.abs(distinct[np.isfinite(distinct)]).max(initial=0)
        if largest > 2.0 ** (np.finfo(distinct.dtype).nmant + 1):
            raise InputError(
                f"{name} holds floats as large as {largest:.3g}, whose last digits are lost, so that different labels "
                "may have merged. Read it as integers or text."
            )
    return pd.Categorical.from_codes(codes, categories=pd.Index(distinct, tupleize_cols=False), validate=False)


def missing(column: Any) -> np.ndarray:
    """Mark the missing values of a concrete normalized column."""
    return column.codes < 0 if is_labels(column) else column != column


def in_use(column: Any) -> Any:
    """Drop the levels that no row has."""
    if is_labels(column) and not np.bincount(column.codes + 1, minlength=len(column.categories) + 1)[1:].all():
        return column.remove_unused_categories()
    return column


def require_finite(column: Any, name: str, *, infinity: bool = False) -> None:
    """Refuse missing values in a concrete column, and infinite ones unless they are allowed."""
    if is_traced(column):
        return
    bad = missing(column) if is_labels(column) or infinity else ~namespace(column)[0].isfinite(column)
    if bad.any():
        first = int(bad.argmax())
        what = "missing (NaN)" if is_labels(column) or np.isnan(column[first]) else "infinite"
        raise InputError(f"{name} is {what} at position {first}; {int(bad.sum())} of its values cannot be used.")


def setting(value: Any, name: str, max_ndim: int, rule: str, holds: Any) -> Any:
    """Read an option that is a number or a vector of them, refusing concrete ones for which the rule fails."""
    array = on_host(raw_array(value, name))
    if array.ndim > max_ndim or array.size == 0:
        raise InputError(f"{name} must be a number{' or a vector' * max_ndim}, not of shape {array.shape}.")
    values = numeric(normalize(array.reshape(-1), name), name).astype(real())
    if not is_traced(values) and not holds(values).all():
        raise InputError(f"{name} must be {rule}, not {values[holds(values).argmin()]:g}.")
    return values.reshape(array.shape)
