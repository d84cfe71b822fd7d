"""Decide what a study may take from a checkpoint, and read one without its study."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxecon.errors import InputError, warn
from jaxecon.runtime.staging import Staged
from jaxecon.simulation import format_one, schema, storage
from jaxecon.simulation.fingerprint import Fingerprint, Match
from jaxecon.simulation.storage import Origin, Series
from jaxecon.simulation.study import Study


class Refusal(InputError):
    """The folder belongs to another study."""

    @staticmethod
    def of(folder: Path, what: str, note: str = "") -> "Refusal":
        return Refusal(
            f"{folder} holds a study with a different {what}, and was left untouched.{note} Use another folder."
        )


def _plain(value: Any) -> Any:
    """Return a grid value as JSON. Anything else is stored by name."""
    if value is None or isinstance(value, (str, int, float)):
        return value
    if isinstance(value, (tuple, list)) or hasattr(value, "tolist"):
        items = value.tolist() if hasattr(value, "tolist") else value
        return [_plain(item) for item in items] if isinstance(items, (tuple, list)) else _plain(items)
    return getattr(value, "__name__", None) or re.sub(" at 0x[0-9a-fA-F]+", "", repr(value))


def _same_value(value: Any, stored: Any) -> bool:
    """Compare a grid value with its JSON. An object's name proves nothing; the fingerprint covers its content."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, (tuple, list)):
        return isinstance(stored, list) and len(value) == len(stored) and all(map(_same_value, value, stored))
    if isinstance(value, (int, float)) and isinstance(stored, (int, float)) and float in (type(value), type(stored)):
        return bool(np.isclose(value, stored, 1e-12, 0, equal_nan=True))
    return value == stored if value is None or isinstance(value, (str, int, float)) else isinstance(stored, str)


def _same_grid(points: Sequence[dict[str, Any]], stored: list[dict[str, Any]]) -> bool:
    return len(points) == len(stored) and all(
        point.keys() == other.keys() and all(_same_value(point[name], other[name]) for name in point)
        for point, other in zip(points, stored, strict=True)
    )


def origins_of(
    seed: int, points: Sequence[dict[str, Any]], staged: Sequence[tuple[Staged, Any]], sources: Sequence[str]
) -> list[Origin]:
    """Describe a study at each of its points."""
    grid = [{name: _plain(value) for name, value in point.items()} for point in points]
    functions = {id(function): function for function, _ in staged}
    prints = {key: Fingerprint.of([own.program.jaxpr, own.constants]) for key, own in functions.items()}
    return [
        Origin(
            seed,
            grid,
            j,
            schema.encode(structure),
            [[str(out.aval.dtype), *out.aval.shape] for out in function.program.jaxpr.outvars],
            prints[id(function)]._replace(source=source),
        )
        for j, ((function, structure), source) in enumerate(zip(staged, sources, strict=True))
    ]


def _match(own: Origin, stored: Origin) -> Match:
    assert own.experiment is not None
    match = own.experiment.match(stored.experiment)
    if json.dumps([own.results, own.arrays]) == json.dumps([stored.results, stored.arrays]):
        return match
    # A new version may store more of a fit than an old one did.
    upgraded = stored.experiment is None or stored.experiment.versions != own.experiment.versions
    return Match.UNKNOWN if upgraded else Match.DIFFERENT


class Resumption(NamedTuple):
    """What a folder holds for one grid point, and how sure it is to be this study's."""

    folder: Path
    own: Origin
    stored: Series
    match: Match

    def save(self, spans: Sequence[range], results: Sequence[np.ndarray]) -> Path:
        """Continue the stored series if it is this study's, and else begin another."""
        return storage.save(
            self.folder, self.own if self.match == Match.UNKNOWN else self.stored.origin, spans, results
        )

    def compare(self, stored: Sequence[np.ndarray], span: range, values: Sequence[np.ndarray]) -> None:
        """Refuse the folder unless what was just computed is what it holds, to rounding."""
        old = _by_name(self.stored.origin, [array[span.start : span.stop] for array in stored])
        new = _by_name(self.own, values)
        revised = format_one.revised(old, new) if self.stored.origin.experiment is None else set()
        if not all(name in new and _agree(new[name], saved) for name, saved in old.items() if name not in revised):
            theirs, ours = (getattr(origin.experiment, "versions", None) for origin in (self.stored.origin, self.own))
            note = " It was written under other versions or settings, which may be the cause." * (theirs != ours)
            raise Refusal.of(self.folder, "experiment", note)


def _by_name(origin: Origin, arrays: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
    leaves = jax.tree_util.tree_flatten_with_path(origin.decode(arrays))[0]
    # Rounding can change a fit's count of iterations.
    counts = jax.tree_util.GetAttrKey("n_iter")
    return {jax.tree_util.keystr(path): leaf for path, leaf in leaves if counts not in path}


def _agree(new: np.ndarray, saved: np.ndarray) -> bool:
    if new.shape != saved.shape or saved.dtype.kind != "f":
        return np.array_equal(new, saved)
    precision = max(1e-6, 1e3 * np.finfo(saved.dtype).eps)
    sizes = np.where(np.isfinite(saved), np.abs(saved), 0)
    # A value that is zero but for rounding is judged by the others in its replication, and by the usual size.
    scale = np.maximum(sizes.max(tuple(range(1, sizes.ndim)), keepdims=True, initial=0), np.median(sizes, 0))
    return bool(np.isclose(new, saved, precision, 1e-3 * precision * scale, equal_nan=True).all())


def resume(folder: Path, points: Sequence[dict[str, Any]], origins: Sequence[Origin]) -> list[Resumption]:
    """Start a folder, or check that it can be this study's. A refused folder is left as it is."""
    claimed = storage.claim(folder, origins)
    held = storage.read_series(folder, claimed)
    first = held[0].origin if claimed is None else claimed[0]
    if first.seed != origins[0].seed or not _same_grid(points, first.grid):
        raise Refusal.of(folder, "seed" if first.seed != origins[0].seed else "grid")
    found = []
    for own in origins:
        candidates = [series for series in held if series.origin.point == own.point]
        candidates = candidates or [Series(own if claimed is None else claimed[own.point], {})]
        stored = max(candidates, key=lambda series: _match(own, series.origin))
        found.append(Resumption(folder, own, stored, _match(own, stored.origin)))
    for one in found:
        # With nothing stored yet, the claim may be that of a rival that has only just started.
        rival = not held and one.match == Match.UNKNOWN and one.stored.origin.experiment is not None
        if one.match == Match.DIFFERENT or rival:
            raise Refusal.of(folder, "experiment")
    if claimed is None and all(one.match == Match.SAME for one in found):
        storage.repair_manifest(folder, origins)
    return found


def load_study(folder: Any) -> Study:
    """Read a checkpoint without its experiment. Of an unfinished study, it reads each point up to its first gap."""
    held = storage.read_series(Path(folder), storage.read_manifest(Path(folder)))
    if not held:
        raise InputError(f"{folder} holds no finished replications yet.")
    points, results, lengths, unfinished = [], [], [], False
    for j, point in enumerate(held[0].origin.grid):
        series = next((series for series in held if series.origin.point == j), Series(held[0].origin, {}))
        arrays, done = series.read(series.extent())
        length = int(np.append(done, False).argmin())
        unfinished |= length < len(done)
        lengths.append(length)
        if length:
            points.append(point)
            results.append(series.origin.decode([array[:length] for array in arrays]))
    if not points:
        raise InputError(f"{folder} holds no finished replications yet.")
    if unfinished or min(lengths) < max(lengths):
        warn([f"The study is unfinished: its grid points have from {min(lengths):,} to {max(lengths):,} replications."])
    return Study(tuple(points), tuple(results), max(lengths), held[0].origin.seed)
