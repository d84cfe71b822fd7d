"""Arbitrary arrays with a row for each observation, for a user's own objective."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxecon.data import columns
from jaxecon.data.sample import PerRow, Sample, check_vectors, read_vectors
from jaxecon.data.table import Table, is_table
from jaxecon.errors import InputError
from jaxecon.rows.layout import Layout
from jaxecon.runtime.control import is_traced, namespace


def read_array(values: Any, name: str, table: Table, finite: bool = True, labels: Sequence[Any] | None = None) -> Any:
    """Return numbers with rows on the first axis; a dict of such arrays stays a dict. Integers stay integers.

    A frame gives the columns of these `labels`, or all of its own.
    """
    if isinstance(values, Mapping):
        return {key: read_array(value, f"{name}[{key!r}]", table, finite) for key, value in values.items()}
    one_row = labels is not None and Table.is_one_row(values, labels)
    values = values if one_row else table.reindexed(values, name)
    if one_row or is_table(values):
        frame = Table.of_new(values, labels) if labels else Table(values)
        array = np.stack(
            [read_array(frame.column(c), f"Column {c!r}", Table(), finite) for c in labels or frame.names], 1
        )
    else:
        array = columns.raw_array(values, name)
        if array.ndim == 0:
            raise InputError(f"{name} must have a row for each observation. Constants belong in the function itself.")
        if array.dtype.kind not in "iu" or not hasattr(array, "itemsize"):
            array = columns.numeric(columns.normalize(array, name), name)
    table.n = len(array) if table.n is None else table.n
    if len(array) != table.n:
        raise InputError(f"{name} has {len(array)} rows, but the rest of the data has {table.n}.")
    if finite and not is_traced(array) and not namespace(array)[0].isfinite(array).all():
        row = int(np.isfinite(array).reshape(len(array), -1).all(1).argmin())
        raise InputError(
            f"{name} is {'missing (NaN)' if np.isnan(array[row]).any() else 'infinite'} at position {row}."
        )
    return array


def read_records(
    data: Sequence[Any], names: Sequence[str], per_row: Mapping[str, PerRow], settings: Any
) -> tuple[Sample, tuple[Any, ...]]:
    """Return a sample without designs, and the checked arrays."""
    if not data:
        raise InputError("There is no data: pass at least one array after start.")
    table = Table(data[0]) if is_table(data[0]) else Table()
    arrays = tuple(read_array(values, name, table) for values, name in zip(data, names, strict=True))
    given = {name: argument for name, argument in per_row.items() if argument.value is not None}
    vectors = read_vectors(given, table)
    sample = Sample(Layout(table.n or 0, 1, 0), (), (), None, "", vectors, table, given)
    check_vectors(sample)
    width = sum(leaf[0].size for leaf in jax.tree.leaves(arrays))
    layout = Layout.choose(sample.n, max(width, 1), not is_traced(arrays, vectors, settings), arrays)
    return dataclasses.replace(sample, layout=layout).without_arguments(), arrays


def pack_records(layout: Layout, arrays: Any, integers: bool, live: Any = None) -> Any:
    """Pack arrays, filling the padding and the rows that are not `live` with a live row, so that they stay finite."""
    full = layout._replace(n=layout.blocks * layout.size)

    def pack(array: Any) -> Any:
        xp, array, usable = namespace(array, np.ones(layout.n, bool) if live is None else live)
        array = xp.moveaxis(array, 0, -1)
        stand_in = array[..., usable.argmax(), None]
        if live is not None and not is_traced(live):
            array = xp.where(usable, array, stand_in)
        if full.n > layout.n:
            array = xp.concatenate([array, xp.broadcast_to(stand_in, (*array.shape[:-1], full.n - layout.n))], -1)
        return full.pack(array, jax.dtypes.canonicalize_dtype(int) if integers and array.dtype.kind in "iu" else None)

    return jax.tree.map(pack, arrays)
