"""Every choice that depends on whether the data is on a CPU or on an accelerator.

None of them changes a result but by rounding. Factorizations choose theirs when they are lowered, by the same device.
"""

import dataclasses
import functools
import os
from typing import Any

import jax


@dataclasses.dataclass(frozen=True)
class Platform:
    """How work is best arranged on one kind of device."""

    has_cache: bool  # work is cut into pieces that fit it, and each core needs a thread to feed it
    matmul_precision: str | None
    block_entries: int  # of a design, above which its rows are cut into blocks
    least_chunk: int  # entries to work on at once, below which the device would idle
    host_entries: float  # of an array, up to which NumPy does its arithmetic
    thin_products: bool  # a matrix product with few columns is as fast as several matrix-vector products
    vector_logarithm: bool  # XLA's own float64 logarithm vectorizes
    most_lanes: int  # replications in one batch

    def chunk(self, for_a_cache: int) -> int:
        """Return the entries to work on at once, given how many suit a CPU."""
        return max(for_a_cache, self.least_chunk)

    def batch_bytes(self, device: Any) -> int:
        """Return the size for the largest array of a batch of replications, leaving room for the other temporaries."""
        if self.has_cache:
            return 2**21
        return (device.memory_stats() or {}).get("bytes_limit", 2**33) // 64

    def threads(self, devices: int) -> int:
        """Count the threads that keep the devices busy. One XLA call does not fill a CPU's cores."""
        return max(cores(), devices) if self.has_cache else 2 * devices


# Asking a CPU for exact products turns off its fast matrix-vector products, and they are exact anyway.
CPU = Platform(True, None, 2**18, 0, float("inf"), False, False, 256)
ACCELERATOR = Platform(False, "highest", 2**26, 2**24, 4096, True, True, 2**16)

# Overrides the device's platform. It is part of the key of JAX's caches.
chosen = jax.make_user_context(None)


def cores() -> int:
    """Count the cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def has_accelerator() -> bool:
    return jax.default_backend() != "cpu"


def of_device(device: Any) -> Platform:
    return chosen.value or (CPU if device.platform == "cpu" else ACCELERATOR)


def _is_concrete(value: Any) -> bool:
    return isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)


def device_of(*data: Any) -> Any:
    """Return the device that some of the data is committed to, or else the one on which JAX puts new arrays."""
    for leaf in jax.tree.leaves(data):
        if _is_concrete(leaf) and leaf.committed:
            return next(iter(leaf.devices()))
    wanted = jax.config.values["jax_default_device"]
    return jax.local_devices(backend=wanted)[0] if wanted is None or isinstance(wanted, str) else wanted


def current(*data: Any) -> Platform:
    """Return the platform of the data's device."""
    return of_device(device_of(*data)) if has_accelerator() and chosen.value is None else chosen.value or CPU


def stays_on_device(value: Any) -> bool:
    """Say whether a value is a concrete array that is too large to bring to the host."""
    return _is_concrete(value) and value.size > current(value).host_entries
