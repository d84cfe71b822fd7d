"""Recognize an experiment from another run, perhaps on another machine or after an upgrade."""

import enum
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxecon.runtime.digests import digest, package_hash
from jaxecon.version import __version__

_ROUNDING = 5e-11  # in a sketch, and so about that share of any one constant
_PROJECTIONS = 4
_BLOCK = 2**16


class Match(enum.IntEnum):
    """What a stored fingerprint says of the experiment at hand."""

    DIFFERENT = 0
    UNKNOWN = 1  # only running every stored replication again can tell
    LIKELY = 2  # all that can be inspected is the same
    SAME = 3


class Fingerprint(NamedTuple):
    """An experiment at one grid point. It holds none of the experiment's data."""

    versions: dict[str, Any]
    outline: str  # of the traced steps, without the values of their floats
    exact: str
    sketch: list[float]  # of those values
    has_callback: bool
    source: str  # of the Python code, and of the data that it can reach

    @staticmethod
    def of(parts: list[Any], source: str = "") -> "Fingerprint":
        """Take the fingerprint of programs and their constants."""
        found = digest(parts)
        versions = {"jaxecon": __version__, "code": package_hash("**/*.py")}
        versions |= {"jax": jax.__version__, "backend": jax.default_backend()}
        versions |= {name: jax.config.values[name] for name in ("jax_threefry_partitionable", "jax_random_seed_offset")}
        return Fingerprint(versions, found.outline, found.exact, _sketch(found.floats), bool(found.callbacks), source)

    def is_near(self, sketch: Any) -> bool:
        return bool(np.allclose(sketch, self.sketch, 0, _ROUNDING))

    def match(self, stored: "Fingerprint | None") -> Match:
        if stored is None:
            return Match.UNKNOWN
        if stored.versions == self.versions:
            if stored.outline != self.outline or not self.is_near(stored.sketch):
                return Match.DIFFERENT
            if not self.has_callback:
                return Match.SAME if stored.exact == self.exact else Match.LIKELY
        return Match.LIKELY if stored.source == self.source else Match.UNKNOWN


def _project(values: np.ndarray) -> np.ndarray:
    """Return a few fixed, irregular combinations of the values."""
    total = np.zeros(_PROJECTIONS)
    for first in range(0, len(values), _BLOCK):
        part = values[first : first + _BLOCK]
        words = np.random.PCG64(first).random_raw((len(part), _PROJECTIONS))
        total += part @ ((words >> 11) * 2.0**-52 - 1)
    return total


def _sketch(arrays: Sequence[np.ndarray]) -> list[float]:
    """Sum up arrays in a few numbers, which move by about the share by which any one array does."""
    parts = [np.zeros(1)]
    for array in arrays:
        values = np.nan_to_num(array.astype(float).ravel(), nan=0, posinf=0, neginf=0)
        largest = np.abs(values).max(initial=0) or 1.0
        values /= largest
        direction = values if len(values) < 2 else _project(values) / (np.linalg.norm(values) or 1.0)
        # A narrower float has more rounding, so it counts for less.
        weight = (np.finfo(float).eps / np.finfo(array.dtype).eps) ** 0.75
        parts.append(weight * np.append(direction, math.log(largest)))
    return _project(np.concatenate(parts)).tolist()
