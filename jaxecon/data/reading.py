"""The one entry for data: a formula with a frame, or arrays, and everything else that has a value for each row."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxecon.data import columns
from jaxecon.data.matrix import Regressors, read_matrix
from jaxecon.data.sample import PerRow, Sample, check_vectors, read_vectors
from jaxecon.errors import InputError
from jaxecon.rows.layout import Layout, check_size
from jaxecon.runtime.collector import without_collecting
from jaxecon.runtime.control import is_traced


def read_sample(
    first: Any,
    second: Any,
    per_row: Mapping[str, PerRow],
    *,
    intercept: bool = True,
    also: Any = None,
    wide: bool = False,
    unbounded: bool = False,
    settings: Any = None,
) -> Sample:
    """Read `(formula, data)` or `(X, y)`.

    `also` is a second set of regressors, `wide` allows more columns than rows and `unbounded` an infinite
    outcome. If any data or any of `settings` is traced, rows are not padded, since the shape is compiled anyway.
    """
    if not isinstance(intercept, (bool, np.bool_)):
        raise InputError(f"intercept must be True or False, not {intercept!r}.")
    if second is None:
        raise InputError("An estimator takes (formula, data) or (X, y), and the second argument is missing.")
    if isinstance(second, str):
        raise InputError(
            f"An estimator takes (formula, data) or (X, y), but the second argument is the text {second!r}."
        )
    given = {name: argument for name, argument in per_row.items() if argument.value is not None}
    if isinstance(first, str):
        with without_collecting():
            from jaxecon.data.formulas.reading import read_formula

        sample, regressors = read_formula(first, second, given, bool(intercept), also, wide, unbounded)
    else:
        sample, regressors = _read_arrays(first, second, given, bool(intercept), also, unbounded)
    width = sum(len(coding.names) for coding in sample.codings)
    if width == 0:
        raise InputError("The model has no regressors and no intercept.")
    counts = sample.vectors.get("freq_weights", np.ones(sample.n))
    check_size(sample.n, width, wide, observations=None if is_traced(counts) else int(sample.observed(counts).sum()))
    traced = any(own.traced for own in regressors) or is_traced(sample.y, sample.vectors, settings)
    layout = Layout.choose(sample.n, width, not traced, first if isinstance(first, jax.Array) else None)
    designs, rounding = tuple(own.pack(layout) for own in regressors), tuple(own.rounding for own in regressors)
    return dataclasses.replace(sample, layout=layout, designs=designs, rounding=rounding).without_arguments()


def _read_arrays(
    X: Any, y: Any, given: dict[str, PerRow], intercept: bool, also: Any, unbounded: bool
) -> tuple[Sample, list[Regressors]]:
    matrices = [read_matrix(X, intercept)]
    table = matrices[0].table
    if isinstance(also, str):
        raise InputError(f"The formula {also!r} needs a formula for the main model too. With arrays, pass a matrix.")
    if also is not None:
        matrices.append(read_matrix(also, True, table, "z"))
    if len(matrices[0].coding.variables) == 1 and getattr(y, "ndim", 1) == 2 and y.shape[1] > 1:
        raise InputError(f"y has {y.shape[1]} columns and X has one. The order is (X, y), with the regressors first.")
    name = getattr(y, "name", None)
    name = name if isinstance(name, str) and name else "y"
    outcome = columns.normalize(table.aligned(y, name), name)
    columns.require_finite(outcome, name, infinity=unbounded)
    sample = Sample(
        Layout(table.n or 0, 1, 0),
        (),
        tuple(matrix.coding for matrix in matrices),
        outcome if is_traced(outcome) else outcome.copy(),
        name,
        read_vectors(given, table),
        table,
        given,
        dtypes={name: np.dtype(bool) for matrix in matrices for name in matrix.booleans},
    )
    check_vectors(sample)
    return sample, [matrix.regressors for matrix in matrices]
