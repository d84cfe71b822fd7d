"""Keep compiled code on disk between runs.

JAX's own cache cannot be confined to our programs, and a user's may have data compiled into them. An entry here is
named by its whole program and by what compiled it, so it is never stale.
"""

import contextlib
import copyreg
import functools
import hashlib
import os
import platform as host
import re
import threading
import uuid
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import platformdirs
from jax.experimental.serialize_executable import deserialize_and_load, serialize

from jaxecon.runtime.digests import hashed
from jaxecon.runtime.platform import cores
from jaxecon.runtime.privacy import is_private

MAX_BYTES = 2**29
_ENTRY = re.compile(r"[0-9a-f]{64}(\.[0-9a-f]{32})?\.code")  # the longer name is that of one being written
_USER = os.getuid() if hasattr(os, "getuid") else None
_unchecked = {"bytes": MAX_BYTES}  # written since the folder's size was last checked


def _default_layout() -> Any:
    return getattr(jax.core.ShapedArray((), np.dtype(bool)), "layout", None)


# jax 0.12 compares this marker by identity, so the results of loaded code would differ in type from all other arrays.
if _default_layout() is not None:
    copyreg.pickle(type(_default_layout()), lambda _: (_default_layout, ()))


def is_in_use() -> bool:
    """Say whether code is kept here, which it is not if the user has set up or turned off JAX's cache."""
    settings: Any = jax.config
    wanted = os.environ.get("JAXECON_CACHE_DIR") != "off"
    return wanted and settings.jax_enable_compilation_cache and not settings.jax_compilation_cache_dir


def _folder() -> Path:
    root = os.environ.get("JAXECON_CACHE_DIR") or platformdirs.user_cache_dir("jaxecon", appauthor=False)
    return Path(root).expanduser() / f"code-{_USER or 0}"


@functools.cache
def _machine() -> str:
    """Describe the processor, for whose own instructions XLA compiles."""
    info = Path("/proc/cpuinfo")
    lines = (
        re.findall(r"^(?:model|flags|Features|CPU part|cpu\t|isa).*", info.read_text(), re.M) if info.exists() else []
    )
    return repr((host.system(), host.machine(), sorted(set(lines)) or host.node()))


def _path(identity: str, options: Any, device: Any) -> Path:
    import jaxlib

    versions = (jax.__version__, jaxlib.__version__, device.client.platform_version, host.python_version())
    hardware = (_machine(), cores(), device.device_kind, device.id, getattr(device, "compute_capability", ""))
    settings = (options, os.environ.get("XLA_FLAGS"), jax.config.values)
    return _folder() / f"{hashed(repr((versions, hardware, settings)), identity)}.code"


def _is_ours(status: os.stat_result) -> bool:
    """Loading an entry runs it, so nobody else may have been able to write it."""
    return _USER is None or (status.st_uid == _USER and not status.st_mode & 0o077)


def _seal(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


def _read(path: Path) -> bytes | None:
    if not _is_ours(path.parent.stat()):
        return None
    with path.open("rb") as file:
        seal, content = file.read(32), file.read()
        sound = _is_ours(os.fstat(file.fileno())) and seal == _seal(path.name, content)
    with contextlib.suppress(OSError):  # a read-only folder still serves
        path.touch()
    return zlib.decompress(content) if sound else None


def _write(path: Path, code: bytes) -> None:
    content, partial = zlib.compress(code, 1), path.with_suffix(f".{uuid.uuid4().hex}.code")
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    if not _is_ours(path.parent.stat()):
        return
    try:
        with open(partial, "xb", opener=functools.partial(os.open, mode=0o600)) as file:
            file.write(_seal(path.name, content) + content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    _unchecked["bytes"] += len(content)
    if _unchecked["bytes"] > MAX_BYTES // 16:
        _unchecked["bytes"] = 0
        _trim(path.parent)


def _trim(folder: Path) -> None:
    """Remove the entries that were used longest ago, leaving room for what is written before the next check."""
    entries = [(path.stat(), path) for path in folder.iterdir() if _ENTRY.fullmatch(path.name)]
    room = MAX_BYTES - MAX_BYTES // 16
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        if (room := room - status.st_size) < 0:
            path.unlink(missing_ok=True)


def load(identity: str, trees: tuple[Any, Any], options: Any, device: Any) -> Any:
    """Return the stored code that takes and returns these pytrees, or None."""
    # Whatever goes wrong with the folder, or with a backend that cannot keep its code, costs only time.
    with contextlib.suppress(Exception):
        if is_in_use() and (code := _read(_path(identity, options, device))) is not None:
            return deserialize_and_load(code, *trees, device.client, [device])
    return None


def compiler(traced: Any, options: Any, device: Any, identity: str | None = None) -> Callable[[], Any]:
    """Lower here, under the caller's JAX settings, and return the slow step that remains, for any thread to run.

    The function must have been jitted with `keep_unused`, or its lowered form would not say which arguments it reads.
    A caller that knows its `identity` without lowering it has tried to `load` it already.
    """
    lowered, lock, path = traced.lower(), threading.Lock(), None
    if is_in_use() and not is_private(traced.jaxpr.jaxpr):
        if identity is None:
            identity = hashed(lowered.as_text(), repr([traced.jaxpr.in_avals, traced.jaxpr.out_avals]))
            if (found := load(identity, (lowered.in_tree, lowered.out_tree), options, device)) is not None:
                return lambda: found
        path = _path(identity, options, device)
    waiting = [lowered]  # let go of once it is compiled

    @functools.cache
    def compile_and_keep() -> Any:
        executable = waiting[0].compile()
        waiting.clear()
        with contextlib.suppress(Exception):
            if path is not None:
                _write(path, serialize(executable)[0])
        return executable

    def once() -> Any:
        with lock:
            return compile_and_keep()

    return once
