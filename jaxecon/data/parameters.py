"""A user's parameters, an array or a dict of arrays, as one named vector."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxecon.data import columns
from jaxecon.data.table import by_name
from jaxecon.errors import InputError
from jaxecon.runtime.control import namespace
from jaxecon.runtime.precision import real


@dataclasses.dataclass(frozen=True)
class Structure:
    """The shapes of the parameters, in the order that the user gave them."""

    shape: tuple[int, ...] = ()
    children: tuple[tuple[Any, "Structure"], ...] | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape) if self.children is None else sum(child.size for _, child in self.children)

    def names(self, prefix: str = "") -> tuple[str, ...]:
        if self.children is not None:
            return tuple(
                n for key, child in self.children for n in child.names(f"{prefix}.{key}" if prefix else str(key))
            )
        stem = prefix or "b"
        return tuple(f"{stem}[{', '.join(map(str, index))}]" if index else stem for index in np.ndindex(*self.shape))

    def unflatten(self, vector: Any) -> Any:
        if self.children is None:
            return vector.reshape(vector.shape[:-1] + self.shape)
        ends = np.cumsum([child.size for _, child in self.children])
        return {
            key: c.unflatten(vector[..., end - c.size : end]) for (key, c), end in zip(self.children, ends, strict=True)
        }


def flatten(start: Any) -> tuple[Any, Structure]:
    """Return starting values as a vector, and their structure."""
    if isinstance(start, Mapping):
        if not start:
            raise InputError("start has no parameters.")
        parts = {key: flatten(value) for key, value in start.items()}
        xp, vectors = namespace([vector for vector, _ in parts.values()])
        return xp.concatenate(vectors), Structure(children=tuple((key, part[1]) for key, part in parts.items()))
    array = columns.raw_array(start, "start")
    vector = columns.numeric(columns.normalize(array.reshape(-1), "start"), "start")
    if not len(vector):
        raise InputError("start has no parameters.")
    columns.require_finite(vector, "start")
    return vector.astype(real()), Structure(tuple(array.shape))


def read_start(start: Any, names: tuple[str, ...]) -> Any:
    """Return starting coefficients as numbers."""
    start, size = by_name(start, names, "start"), len(names)
    values = columns.numeric(columns.normalize(columns.vector(start, "start"), "start"), "start")
    if len(values) != size:
        raise InputError(f"start has {len(values)} values, but the model has {size} coefficients.")
    columns.require_finite(values, "start")
    return values.astype(real())
