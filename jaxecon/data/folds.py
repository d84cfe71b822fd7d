"""Split a sample's rows into folds."""

from typing import Any

import numpy as np

from jaxecon.data.sample import Sample
from jaxecon.errors import InputError, whole_number
from jaxecon.rows.groups import members_of
from jaxecon.runtime.control import is_traced


def assign_folds(sample: Sample, cv: Any, seed: int, filler: int, *classes: Any) -> np.ndarray:
    """Return each fold's row positions as a row of an array, short folds ending in `filler`.

    Each of the `classes` marks rows of which every training sample needs one.
    """
    rows = sample.observed(np.arange(sample.n))
    if "cv" in sample.vectors:
        if is_traced(sample.vectors["cv"]):
            raise InputError("The fold labels in cv must be concrete. Build them with NumPy.")
        codes = np.unique(sample.vectors["cv"].codes[rows], return_inverse=True)[1]
        if codes.max() == 0:
            raise InputError("cv has a single label, and cross-validation needs at least two folds.")
    else:
        count = whole_number("cv", cv, 2)
        if count > len(rows):
            raise InputError(f"cv={count} asks for more folds than the {len(rows)} rows.")
        codes = np.random.default_rng(seed).permutation(len(rows)) % count
    if not is_traced(classes) and any(
        np.count_nonzero(np.bincount(codes, np.asarray(own)[rows])) < 2 for own in classes
    ):
        raise InputError(
            "Leaving out one of the folds leaves an outcome with one class only. Use other or fewer folds."
        )
    members = members_of(codes, rows).T
    return np.where(members < 0, filler, members)
