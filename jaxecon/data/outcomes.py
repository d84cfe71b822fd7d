"""Code an outcome for a model, refusing values outside its support."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxecon.data import columns
from jaxecon.data.names import show, show_all
from jaxecon.data.sample import Sample
from jaxecon.errors import InputError, listing, whole_number
from jaxecon.runtime.control import is_traced, on_device

MAX_LEVELS = 200


def continuous(sample: Sample) -> Any:
    """Return the outcome as numbers."""
    return columns.numeric(sample.y, f"The outcome {sample.outcome}")


def require(sample: Sample, y: Any, holds: Any, rule: str) -> None:
    """Refuse a concrete outcome unless `holds` on every row that has weight."""
    if not is_traced(y, holds) and not (fine := sample.observed(holds)).all():
        example = sample.observed(y)[fine.argmin()]
        raise InputError(f"The outcome {sample.outcome} must be {rule}, but one value is {example:g}.")


def binary(sample: Sample) -> tuple[Any, str]:
    """Return the outcome as 0 and 1, the later of two labels being 1, and a name that says which that is."""
    y, name = sample.y, sample.outcome
    if is_traced(y):
        return y, name
    if columns.is_labels(y):
        levels = columns.in_use(sample.observed(y)).categories
        if len(levels) > 2:
            raise InputError(
                f"The outcome {name} must have two values, but has {len(levels)}: {listing(map(repr, levels))}."
            )
        y, name = np.asarray(y == levels[-1], np.float64), f"{name} = {levels[-1]}"
    require(sample, y, (y == 0) | (y == 1), "0 or 1")
    if (seen := sample.observed(y)).min() == seen.max():
        raise InputError(f"The outcome {sample.outcome} is constant, so there is nothing to explain.")
    return y, name


def count(sample: Sample, whole: bool = True) -> Any:
    """Return an outcome that is not negative, nor always zero, and is `whole` if asked."""
    y = continuous(sample)
    if not is_traced(y):
        require(sample, y, (y >= 0) & ((y == y.round()) | (not whole)), "a count" if whole else "at least zero")
        if not sample.observed(y).any():
            raise InputError(f"The outcome {sample.outcome} is always zero, so there is nothing to explain.")
    return y


def levelled(sample: Sample, levels: Any, ordered: bool) -> tuple[Any, tuple[str, ...]]:
    """Return the outcome as codes from zero, and the levels' names. `levels` is their count, their values, or None."""
    y, name = sample.y, sample.outcome
    if levels is not None:
        levels = list(range(whole_number("levels", levels, 2))) if np.ndim(levels) == 0 else list(levels)
    if is_traced(y):
        if levels is None:
            raise InputError(
                f"The outcome {name} is traced, so it must be codes from 0 and needs levels=, their count."
            )
        return y, show_all(levels, 15)
    import pandas as pd

    if columns.is_labels(y):
        present = list(columns.in_use(sample.observed(y)).categories)
        declared = y.ordered or not isinstance(present[0], str) or not y.categories.is_monotonic_increasing
        if ordered and levels is None and not declared:
            raise InputError(
                f"The outcome {name} is text, which has no order. List its values from lowest to highest in levels=, "
                "or make it a pandas Categorical with ordered=True."
            )
    else:
        present = sorted(_distinct(sample.observed(y)))
    levels = present if levels is None else levels
    if not 2 <= len(levels) <= MAX_LEVELS:
        raise InputError(f"The outcome {name} has {len(levels):,} levels, and must have from 2 to {MAX_LEVELS}.")
    if len(set(levels)) < len(levels) or set(levels) != set(present):
        odd = listing(map(show, set(levels) ^ set(present))) or "a repeated level"
        raise InputError(f"levels must list each value of {name} once, and no other, but they differ by {odd}.")
    if on_device(y):
        codes = jnp.asarray([levels.index(value) for value in present], float)[jnp.searchsorted(jnp.array(present), y)]
    else:
        codes = np.maximum(pd.Index(levels).get_indexer(y), 0).astype(np.float64)
    return codes, show_all(levels, 15)


def _distinct(values: Any) -> set[float]:
    import pandas as pd

    if on_device(values) and len(found := set(jnp.unique(values, size=MAX_LEVELS + 1).tolist())) <= MAX_LEVELS:
        return found
    return set(pd.unique(np.asarray(values)).tolist())
