"""Copy data into blocks of rows on the device."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import psutil

from jaxecon.errors import InputError
from jaxecon.rows.blocks import unblock
from jaxecon.runtime import platform
from jaxecon.runtime.compiling import compiled
from jaxecon.runtime.control import is_traced, on_device, to_device
from jaxecon.runtime.precision import real

MAX_COLUMNS = 10_000
_BLOCK = 2048
_SMALL = 2**15  # entries, which take less time to copy than `device_put` takes to start
_ALIGNMENT = 64  # bytes; JAX takes a host buffer without copying only at this alignment


def check_size(n: int, columns: int, wide: bool, culprit: str = "", observations: int | None = None) -> None:
    """Refuse a design that cannot be fitted, before it is built. A `wide` model forms nothing k by k."""
    needed = 8 * columns * (2 * n + (0 if wide else 12 * columns))
    if needed > 2**28 and needed > (memory := psutil.virtual_memory().total):
        problem = f"it would need {needed / 2**30:,.0f} GiB of memory, and this machine has {memory / 2**30:,.0f}"
    elif not wide and columns > (n if observations is None else observations):
        problem = "a model without a penalty needs at least as many rows as columns"
    elif not wide and columns > MAX_COLUMNS:
        problem = f"the limit without a penalty is {MAX_COLUMNS:,} columns"
    else:
        return
    raise InputError(f"The design has {columns:,} columns and {n:,} rows: {problem}.{culprit}")


def bucket(n: int, steps: int = 1) -> int:
    """Round up to one of `steps` sizes in each doubling, so that few shapes are ever compiled."""
    stride = max(2 ** (max(n - 1, 1).bit_length() - 1) // steps, 1)
    return stride * -(-n // stride)


class Layout(NamedTuple):
    """How `n` rows are spread over blocks. The rest is padding, all zero."""

    n: int
    blocks: int
    size: int

    @staticmethod
    def choose(n: int, columns: int, padded: bool, *data: Any) -> "Layout":
        """Suit the device of `data`. If they are `padded`, similar lengths give the same shapes."""
        own = platform.current(*data)
        if n > 2 * _BLOCK and n * columns > own.block_entries:
            size = _BLOCK * min(4, bucket(-(-16 // columns))) if own.has_cache else bucket(own.least_chunk // columns)
            blocks = -(-n // size)
            return Layout(n, bucket(blocks, 2) if padded else blocks, size)
        if not padded:
            return Layout(n, 1, n)
        return Layout(n, 1, bucket(max(n, 1024)) if n * columns <= 2**18 and columns <= 48 else bucket(n, 8))

    @property
    def padded(self) -> bool:
        return self.blocks * self.size > self.n

    def within(self, entries: int) -> "Layout":
        """Cut the blocks finer, if need be, for a model whose temporaries have so many entries for each row."""
        size = max(2 ** (platform.current().chunk(2**22) // entries).bit_length() // 2, 8)
        return self if size >= self.size else Layout(self.n, bucket(-(-self.n // size), 8), size)

    def run_length(self, least: int) -> int:
        """Return a length for the rows laid end to end: less padded than the blocks, and still one of few."""
        length = bucket(max(self.n, least), 8)
        return min(length if self.blocks == 1 else -(-length // self.size) * self.size, self.blocks * self.size)

    def pack(self, values: Any, dtype: Any = None) -> Any:
        """Turn `(..., n)` values into `(blocks, ..., size)`."""
        dtype = dtype or real()
        if is_traced(values) or on_device(values):
            return _packed(values, self.blocks, self.size, np.dtype(dtype))
        values = np.asarray(values)

        def write(out: np.ndarray, rows: slice) -> None:
            part = values[..., rows]
            np.copyto(out, _spread(part, len(out)) if len(out) > 1 else part, "unsafe")

        return self.fill(values.shape[:-1], write, dtype)

    def fill(self, shape: tuple[int, ...], write: Callable[[np.ndarray, slice], Any], dtype: Any = None) -> Any:
        """Build a packed array through `write(out, rows)`, where `out` is `(blocks, *shape, size)` for those rows."""
        buffer = _aligned_zeros((self.blocks, *shape, self.size), np.dtype(dtype or real()))
        whole, rest = divmod(self.n, self.size)
        stride = max(2**17 // max(buffer[0].size, 1), 1)  # about a megabyte, which stays in cache
        spans = [(first, min(first + stride, whole)) for first in range(0, whole, stride)]
        pieces = [(buffer[first:last], slice(first * self.size, last * self.size)) for first, last in spans]
        if rest:
            pieces.append((buffer[whole : whole + 1, ..., :rest], slice(self.n - rest, self.n)))
        _in_parallel(write, pieces)
        with jax.ensure_compile_time_eval():
            return to_device(buffer, self.blocks == 1 and buffer.size <= _SMALL)

    def unpack(self, blocked: Any) -> Any:
        """Turn `(blocks, ..., size)` back into `(..., n)`."""
        return unblock(blocked, self.n)


@compiled("blocks", "size", "dtype")
def _packed(values: Any, blocks: int, size: int, dtype: np.dtype) -> Any:
    padding = [(0, 0)] * (values.ndim - 1) + [(0, blocks * size - values.shape[-1])]
    padded = jnp.pad(values.astype(dtype), padding) if padding[-1][1] else values.astype(dtype)
    return jnp.moveaxis(padded.reshape(*values.shape[:-1], blocks, size), -2, 0)


def _spread(values: np.ndarray, blocks: int) -> np.ndarray:
    return np.moveaxis(values.reshape(*values.shape[:-1], blocks, values.shape[-1] // blocks), -2, 0)


def _aligned_zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    raw = np.zeros(size + _ALIGNMENT, np.uint8)
    skip = -raw.ctypes.data % _ALIGNMENT
    return raw[skip : skip + size].view(dtype).reshape(shape)


def _in_parallel(write: Callable[[np.ndarray, slice], Any], pieces: Sequence[tuple[np.ndarray, slice]]) -> None:
    def run(share: Sequence[tuple[np.ndarray, slice]]) -> None:
        for out, rows in share:
            write(out, rows)

    workers = min(platform.cores(), len(pieces) // 4)
    if workers < 2:
        return run(pieces)
    each = -(-len(pieces) // workers)
    with ThreadPoolExecutor(workers) as pool:
        list(pool.map(run, [pieces[first : first + each] for first in range(0, len(pieces), each)]))
