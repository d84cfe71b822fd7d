"""Compile this package's functions, and keep a long session under Linux's limit on memory maps.

Compiled code takes maps, and XLA crashes when it can get no more.
"""

import contextlib
import functools
import gc
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import jax

from jaxecon.errors import warn
from jaxecon.runtime import platform
from jaxecon.runtime.dispatch import StoredJit

T = TypeVar("T")
_LIMIT = Path("/proc/sys/vm/max_map_count")
_SECONDS_BETWEEN_CHECKS = 2

# Part of the key of JAX's caches. Users' code is traced under a new value each time, and ours always under None.
trace_epoch = jax.make_user_context(None)
_programs: list[Callable[[], Any]] = []  # each clears one of our caches of whole programs, which are the largest
_functions: list[Callable[[], Any]] = []


def full_precision() -> contextlib.AbstractContextManager[None]:
    """Make matrix products exact."""
    return jax.default_matmul_precision(platform.current().matmul_precision)


def compiled(*static: str, options: dict[str, Any] | None = None) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """Compile a function for its arguments' platform, with exact matrix products and the named arguments static."""

    def decorate(function: Callable[..., T]) -> Callable[..., T]:
        @functools.wraps(function)
        def precise(*args: Any, **kwargs: Any) -> T:
            make_room_to_compile()
            with full_precision():
                return function(*args, **kwargs)

        jitted = StoredJit(precise, static, options)
        _functions.append(jitted.clear_cache)

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> T:
            if trace_epoch.value is None and not platform.has_accelerator():
                return jitted(args, kwargs)
            chosen = platform.current(args, kwargs) if platform.has_accelerator() else platform.chosen.value
            with trace_epoch(None), platform.chosen(chosen):
                return jitted(args, kwargs)

        return call

    return decorate


def jax_settings() -> str:
    """Describe JAX's configuration, some of which changes what a traced program compiles to."""
    return repr((jax.config.values, platform.chosen.value))


def program_cache(function: Callable[..., T]) -> Callable[..., T]:
    """Keep a function's latest results, which hold traced or compiled programs, until their room is needed."""
    cached = functools.lru_cache(maxsize=64)(function)
    _programs.append(cached.cache_clear)
    return cached


def _share_in_use() -> float:
    return Path("/proc/self/maps").read_bytes().count(b"\n") / int(_LIMIT.read_text()) if _LIMIT.exists() else 0


def release_above(share: float) -> bool:
    """Drop compiled code, ours first, if over this share of the maps is in use. Say whether the user's went too."""
    if _share_in_use() <= share:
        return False
    for clearers in (_programs, _functions):
        for clear in clearers:
            clear()
        gc.collect()
        if _share_in_use() <= 0.75 * share:
            return False
    jax.clear_caches()
    gc.collect()
    return True


@functools.lru_cache(maxsize=1)
def _once_in(_period: int) -> None:
    if release_above(0.8):
        warn([
            "Compiled code has nearly filled vm.max_map_count, so JAX's caches were cleared. "
            "Your own jitted functions will compile again."
        ])  # fmt: skip


def make_room_to_compile() -> None:
    """Check now and then, because listing the maps takes milliseconds."""
    _once_in(int(time.monotonic() // _SECONDS_BETWEEN_CHECKS))
