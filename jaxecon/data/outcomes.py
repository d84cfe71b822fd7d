"""Code an outcome for a model, refusing values outside its support."""

from typing import Any

import numpy as np

from jaxecon.data import columns
from jaxecon.data.sample import Sample
from jaxecon.errors import InputError, listing
from jaxecon.numerics.control import is_traced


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
    if np.ptp(sample.observed(y)) == 0:
        raise InputError(f"The outcome {sample.outcome} is constant, so there is nothing to explain.")
    return y, name
