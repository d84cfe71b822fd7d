"""Keep a long session under Linux's limit on memory maps, at which XLA crashes while loading compiled code."""

import functools
import gc
import time
from pathlib import Path

import jax

_LIMIT = Path("/proc/sys/vm/max_map_count")
_SECONDS_BETWEEN_CHECKS = 2


def release_above(share: float) -> None:
    """Drop JAX's compiled functions if over this share of the maps is in use. They recompile when next called."""
    if _LIMIT.exists() and Path("/proc/self/maps").read_bytes().count(b"\n") > share * int(_LIMIT.read_text()):
        jax.clear_caches()
        gc.collect()


@functools.lru_cache(maxsize=1)
def _once_in(_period: int) -> None:
    release_above(0.8)


def make_room_to_compile() -> None:
    """Check now and then, because listing the maps takes milliseconds."""
    _once_in(int(time.monotonic() // _SECONDS_BETWEEN_CHECKS))
