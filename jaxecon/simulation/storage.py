"""The files of a checkpoint.

`study.json` claims the folder for one study. Each `.npz` file holds some spans of one grid point, and in format 2
also says what wrote it, so that it can be read alone. No `.npz` file is ever changed, and each appears by an atomic
rename, so a crash loses only unsaved work.
"""

import contextlib
import io
import json
import os
import time
import uuid
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxecon.errors import InputError, warn
from jaxecon.runtime.digests import hashed
from jaxecon.simulation import format_one, schema
from jaxecon.simulation.fingerprint import Fingerprint

FORMAT = 2
_MANIFEST = "study.json"
_PARTIAL = ".partial"
_SECONDS_TO_WRITE = 3  # how long a manifest may be incomplete because another process is writing it


class Origin(NamedTuple):
    """The study, grid point and experiment behind some replications."""

    seed: int
    grid: list[dict[str, Any]]
    point: int
    results: Any  # their structure
    arrays: list[list[Any]]  # each one's type and shape
    experiment: Fingerprint | None  # format 1 has none that is of use

    def decode(self, arrays: Sequence[np.ndarray]) -> Any:
        return schema.decode(self.results, arrays, format_one.migrate if self.experiment is None else None)

    def to_json(self) -> dict[str, Any]:
        assert self.experiment is not None
        return self._asdict() | {"experiment": self.experiment._asdict()}

    @staticmethod
    def from_json(fields: dict[str, Any]) -> "Origin":
        return Origin(**fields)._replace(experiment=Fingerprint(**fields["experiment"]))


class Series(NamedTuple):
    """The files of one origin. Replications of different origins are never combined."""

    origin: Origin
    files: dict[Path, np.ndarray]  # with their spans

    def extent(self) -> int:
        """Return one more than the last replication stored."""
        return max((int(spans.max()) for spans in self.files.values()), default=0)

    def size(self) -> int:
        return sum(int(np.diff(spans).sum()) for spans in self.files.values())

    def read(self, reps: int) -> tuple[list[np.ndarray], np.ndarray]:
        """Return the first `reps` replications' arrays, and mark those that are stored."""
        results = [np.empty((reps, *shape), dtype) for dtype, *shape in self.origin.arrays]
        done = np.zeros(reps, bool)
        for path, spans in self.files.items():
            positions = np.concatenate([np.arange(*span) for span in spans])
            wanted = positions < reps
            with np.load(path, allow_pickle=False) as archive:
                for j, result in enumerate(results):
                    result[positions[wanted]] = archive[f"array{j}"][wanted].view(result.dtype)
            done[positions[wanted]] = True
        return results, done


def _write_atomically(path: Path, content: bytes | memoryview) -> None:
    partial = path.with_name(uuid.uuid4().hex + _PARTIAL)
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def save(folder: Path, origin: Origin, spans: Sequence[range], results: Sequence[np.ndarray]) -> Path:
    """Store some spans of a point's results."""
    bounds = np.array([(span.start, span.stop) for span in spans], np.int64)
    arrays: dict[str, Any] = {
        f"array{j}": np.concatenate([result[a:b] for a, b in bounds]) for j, result in enumerate(results)
    }
    about = json.dumps({"format": FORMAT, "origin": origin.to_json()}).encode()
    path, content = folder / f"{origin.point}-{uuid.uuid4().hex}.npz", io.BytesIO()
    np.savez(content, spans=bounds, about=np.frombuffer(about, np.uint8), **arrays)
    _write_atomically(path, content.getbuffer())
    return path


def _with_checksum(manifest: dict[str, Any]) -> dict[str, Any]:
    rest = {key: value for key, value in manifest.items() if key != "checksum"}
    return rest | {"checksum": hashed(json.dumps(rest))}


def _manifest(origins: Sequence[Origin]) -> bytes:
    shared = {"format": FORMAT, "seed": origins[0].seed, "grid": origins[0].grid}
    own = {key: [origin.to_json()[key] for origin in origins] for key in ("results", "arrays", "experiment")}
    return json.dumps(_with_checksum(shared | own)).encode()


def _check_format(version: int, folder: Path) -> None:
    if version > FORMAT:
        raise InputError(
            f"{folder} is in checkpoint format {version}, and this jaxecon reads up to format {FORMAT}. Upgrade it."
        )


def read_manifest(folder: Path) -> list[Origin] | None:
    """Return the origin that the folder was claimed for at each point, or None if that record is lost."""
    try:
        manifest = json.loads((folder / _MANIFEST).read_bytes())
        if (manifest["format"] == FORMAT or "checksum" in manifest) and manifest != _with_checksum(manifest):
            return None
        _check_format(manifest["format"], folder)
        points = zip(manifest["results"], manifest["arrays"], manifest["experiment"], strict=True)
        return [
            Origin(
                manifest["seed"],
                manifest["grid"],
                j,
                results,
                arrays,
                Fingerprint(**mark) if manifest["format"] > 1 else None,
            )
            for j, (results, arrays, mark) in enumerate(points)
        ]
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError):
        return None


def claim(folder: Path, origins: Sequence[Origin]) -> list[Origin] | None:
    """Take an empty folder for a study. Of several that try at once one succeeds; return that one's origins."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"checkpoint must be a folder, but {folder} is a file.")
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / _MANIFEST
    if all(other.suffix == _PARTIAL for other in folder.iterdir()):
        with contextlib.suppress(FileExistsError), path.open("xb") as file:
            file.write(_manifest(origins))
    deadline = time.monotonic() + _SECONDS_TO_WRITE
    while (found := read_manifest(folder)) is None and _holds_only_an_unfinished_manifest(folder):
        if time.monotonic() > deadline:
            repair_manifest(folder, origins)
        time.sleep(0.05)
    return found


def _holds_only_an_unfinished_manifest(folder: Path) -> bool:
    names = [path.name for path in folder.iterdir() if path.suffix != _PARTIAL]
    opening = json.dumps({"format": FORMAT})[:-1].encode()
    return names == [_MANIFEST] and opening.startswith((folder / _MANIFEST).read_bytes()[: len(opening)])


def repair_manifest(folder: Path, origins: Sequence[Origin]) -> None:
    _write_atomically(folder / _MANIFEST, _manifest(origins))


def _intact_files(folder: Path, claimed: list[Origin] | None) -> Iterator[tuple[Origin, Path, np.ndarray]]:
    for path in sorted(folder.glob("[0-9]*-*.npz")):
        try:
            with zipfile.ZipFile(path) as archive:
                # NumPy stops reading a member where its header says, and so may never reach the checksum.
                members = {name.removesuffix(".npy"): io.BytesIO(archive.read(name)) for name in archive.namelist()}
            if "about" in members:
                about = json.loads(np.load(members["about"]).tobytes())
                _check_format(about["format"], folder)
                origin = Origin.from_json(about["origin"])
            else:
                origin = (claimed or [])[int(path.name.split("-")[0])]
            intact = all(f"array{j}" in members for j in range(len(origin.arrays)))
            intact &= ("about" in members) == (origin.experiment is not None)
            spans = np.load(members["spans"])
        except InputError:
            raise
        except Exception:  # a flipped bit in an archive's directory raises errors of many kinds
            intact = False
        if intact:
            yield origin, path, spans
        else:
            warn([f"{path} is damaged, so its replications count as not done."])


def read_series(folder: Path, claimed: list[Origin] | None) -> list[Series]:
    """Return what a folder holds, the largest series first and, among equals, the newest format."""
    found: dict[str, Series] = {}
    for origin, path, spans in _intact_files(folder, claimed):
        found.setdefault(json.dumps(origin), Series(origin, {})).files[path] = spans
    if claimed is None and not found:
        raise InputError(f"{folder} is not a study's checkpoint: it has no readable {_MANIFEST}.")
    return sorted(found.values(), key=lambda series: (-series.size(), series.origin.experiment is None))
