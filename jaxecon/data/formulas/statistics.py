"""Statistics of a column, as on rows that are each repeated `counts` times. None means once."""

from typing import Any

import numpy as np

from jaxecon.runtime.control import namespace


def _present(values: Any, counts: Any, filler: float) -> tuple[Any, Any, Any]:
    xp, values, counts = namespace(values, counts)
    return xp, values if counts is None else xp.where(counts > 0, values, filler), counts


def size(values: Any, counts: Any) -> Any:
    return len(values) if counts is None else namespace(counts)[1].sum()


def total(values: Any, counts: Any) -> Any:
    _, values, counts = _present(values, counts, 0)
    return values.sum() if counts is None else values @ counts


def mean(values: Any, counts: Any) -> Any:
    return total(values, counts) / size(values, counts)


def variance(values: Any, counts: Any, ddof: float) -> Any:
    deviations = _present(values - mean(values, counts), counts, 0)[1]
    return total(deviations**2, counts) / (size(values, counts) - ddof)


def least(values: Any, counts: Any) -> Any:
    return _present(values, counts, np.inf)[1].min()


def greatest(values: Any, counts: Any) -> Any:
    return _present(values, counts, -np.inf)[1].max()


def quantile(values: Any, counts: Any, share: Any) -> Any:
    """Return NumPy's default, interpolated quantiles."""
    xp, values, counts = _present(values, counts, np.inf)
    if counts is None:
        return xp.quantile(values, xp.asarray(share))
    order = xp.argsort(values)
    ranks, position = xp.cumsum(counts[order]), (counts.sum() - 1) * xp.asarray(share)
    below, above = (values[order[xp.searchsorted(ranks, rank + 1)]] for rank in (xp.floor(position), xp.ceil(position)))
    return below + (position - xp.floor(position)) * (above - below)
