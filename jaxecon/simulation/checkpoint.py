"""A study's finished replications on disk.

The folder holds `study.json`, written once, and any number of `.npz` files, each with some spans of one grid
point. Every file appears by an atomic rename and none is ever changed, so a crash loses only unsaved work.
"""

import json
import os
import re
import uuid
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any

import jax
import numpy as np

from jaxecon.errors import InputError, warn
from jaxecon.numerics.staging import Staged, describe
from jaxecon.simulation import schema
from jaxecon.simulation.study import Study
from jaxecon.version import __version__

FORMAT = 1
_MANIFEST = "study.json"
_PARTIAL = ".partial"


def _write_atomically(path: Path, write: Callable[[IO[bytes]], Any]) -> None:
    partial = path.with_name(uuid.uuid4().hex + _PARTIAL)
    try:
        with partial.open("wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _plain(value: Any) -> Any:
    """Return a grid value as JSON. Anything else is stored by name; the experiment's fingerprint covers its content."""
    if value is None or isinstance(value, (str, int, float)):
        return value
    if isinstance(value, (tuple, list)) or hasattr(value, "tolist"):
        return [_plain(item) for item in (value.tolist() if hasattr(value, "tolist") else value)]
    return getattr(value, "__name__", None) or re.sub(" at 0x[0-9a-f]+", "", repr(value))


def _read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / _MANIFEST).read_bytes())
        version = manifest["format"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{folder} is not a study's checkpoint: it has no readable {_MANIFEST}.") from error
    if version != FORMAT:
        raise InputError(
            f"{folder} is in checkpoint format {version}, and this jaxecon reads format {FORMAT}. Upgrade it."
        )
    return manifest


class Checkpoint:
    """One study's folder."""

    def __init__(self, folder: Path, manifest: dict[str, Any], proven: bool = True) -> None:
        self.folder, self.manifest = folder, manifest
        self.proven = proven  # the fingerprints show that the experiment is the one that wrote the folder

    @staticmethod
    def open(
        location: Any, seed: int, points: Sequence[dict[str, Any]], staged: Sequence[tuple[Staged, Any]]
    ) -> "Checkpoint":
        """Start a folder, or check that it belongs to this study. A refused folder is left as it is."""
        folder = Path(location)
        wanted = {
            "format": FORMAT,
            "seed": seed,
            "grid": [{name: _plain(value) for name, value in point.items()} for point in points],
            "results": [schema.encode(structure) for _, structure in staged],
            "arrays": [[[str(out.aval.dtype), *out.aval.shape] for out in f.program.jaxpr.outvars] for f, _ in staged],
            "experiment": [f.program.digest + describe(describe(f.constants).encode()) for f, _ in staged],
            "versions": {"jaxecon": __version__, "jax": jax.__version__, "backend": jax.default_backend()},
        }
        if folder.exists() and not folder.is_dir():
            raise InputError(f"checkpoint must be a folder, but {folder} is a file.")
        folder.mkdir(parents=True, exist_ok=True)
        if all(path.suffix == _PARTIAL for path in folder.iterdir()):
            _write_atomically(folder / _MANIFEST, lambda file: file.write(json.dumps(wanted).encode()))
        found = _read_manifest(folder)
        comparable = found["versions"] == wanted["versions"] and all(f.program.portable for f, _ in staged)
        for key in ("seed", "grid", "arrays", *["experiment", "results"] * comparable):
            if json.dumps(found[key], sort_keys=True) != json.dumps(wanted[key], sort_keys=True):
                raise refusal(folder, key if key in ("seed", "grid") else "experiment")
        return Checkpoint(folder, found, comparable)

    def save(self, point: int, spans: Sequence[range], results: Sequence[np.ndarray]) -> None:
        """Store some spans of a point's results."""
        bounds = np.array([(span.start, span.stop) for span in spans], np.int64)
        arrays: dict[str, Any] = {
            f"array{j}": np.concatenate([result[a:b] for a, b in bounds]) for j, result in enumerate(results)
        }
        _write_atomically(
            self.folder / f"{point}-{uuid.uuid4().hex}.npz",
            lambda file: np.savez(file, spans=bounds, **arrays),
        )

    def _files(self, point: int) -> list[Path]:
        return sorted(self.folder.glob(f"{point}-*.npz"))

    def extent(self, point: int) -> int:
        """Return one more than the last replication stored."""
        return max((int(parts["spans"].max()) for parts in self._read(point, ["spans"])), default=0)

    def _read(self, point: int, names: list[str]) -> Any:
        for path in self._files(point):
            try:
                with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
                    parts = {name: archive[name] for name in names}
            except (zipfile.BadZipFile, EOFError, ValueError, KeyError):
                warn([f"{path} is damaged, so its replications count as not done."])
            else:
                yield parts

    def restore(self, point: int, results: Sequence[np.ndarray]) -> np.ndarray:
        """Fill `results` with what is stored, and mark the replications found."""
        done, names = np.zeros(len(results[0]), bool), [f"array{j}" for j in range(len(results))]
        for parts in self._read(point, ["spans", *names]):
            positions = np.concatenate([np.arange(*span) for span in parts["spans"]])
            wanted = positions < len(done)
            for result, name in zip(results, names, strict=True):
                result[positions[wanted]] = parts[name][wanted]
            done[positions[wanted]] = True
        return done


def refusal(folder: Path, what: str) -> InputError:
    return InputError(f"{folder} holds a study with a different {what}, and was left untouched. Use another folder.")


def load_study(folder: Any) -> Study:
    """Read a checkpoint without its experiment. Of an unfinished study, it reads each point up to its first gap."""
    manifest = _read_manifest(Path(folder))
    checkpoint, points, results, lengths, unfinished = Checkpoint(Path(folder), manifest), [], [], [], False
    for j, point in enumerate(manifest["grid"]):
        extent = checkpoint.extent(j)
        arrays = [np.empty((extent, *shape), dtype) for dtype, *shape in manifest["arrays"][j]]
        length = int(np.append(checkpoint.restore(j, arrays), False).argmin())
        unfinished |= length < extent
        lengths.append(length)
        if length:
            points.append(point)
            results.append(schema.decode(manifest["results"][j], [array[:length] for array in arrays]))
    if not points:
        raise InputError(f"{folder} holds no finished replications yet.")
    if unfinished or min(lengths) < max(lengths):
        warn([f"The study is unfinished: its grid points have from {min(lengths):,} to {max(lengths):,} replications."])
    return Study(tuple(points), tuple(results), max(lengths), manifest["seed"])
