"""Share a study among the processes that `jax.distributed.initialize()` has joined."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxecon.errors import InputError
from jaxecon.runtime.staging import Staged
from jaxecon.simulation.fingerprint import Fingerprint

_MAX_STRIPE = 2**16


def _stripe(reps: int) -> int:
    return min(-(-reps // (4 * jax.process_count())), _MAX_STRIPE)


def own_share(reps: int) -> np.ndarray:
    """Mark this process's replications. Fixed stripes need no agreement, and stay balanced on a resume."""
    pattern = np.repeat(np.arange(jax.process_count()) == jax.process_index(), _stripe(reps))
    return np.resize(pattern, reps)


def _gather(own: np.ndarray) -> np.ndarray:
    from jax.experimental import multihost_utils

    return np.asarray(multihost_utils.process_allgather(own))


def require_agreement(reps: int, seed: int, points: Sequence[tuple[Staged, dict[str, Any]]]) -> None:
    """Refuse to combine processes that were asked for different studies. Their constants may differ by rounding."""
    if jax.process_count() > 1:
        own = Fingerprint.of([reps, seed, *([f.program.jaxpr, f.constants, [*reals.values()]] for f, reals in points)])
        outlines = _gather(np.frombuffer(own.outline.encode(), np.uint8))
        sketches = _gather(np.array(own.sketch).view(np.uint8)).view(float)
        if (outlines != outlines[0]).any() or not all(map(own.is_near, sketches)):
            raise InputError("Every process must call simulate with the same experiment, reps, grid and seed.")


def exchange(results: Sequence[np.ndarray]) -> None:
    """Give every process the others' shares, one round of stripes at a time."""
    reps, count = len(results[0]), jax.process_count()
    if count == 1:
        return
    stripe, rows = _stripe(reps), [result.reshape(reps, -1).view(np.uint8) for result in results]
    edges = np.cumsum([0, *(row.shape[1] for row in rows)])
    for first in range(0, reps, stripe * count):
        start = first + stripe * jax.process_index()
        own = np.hstack([row[start : start + stripe] for row in rows])
        gathered = _gather(np.pad(own, ((0, stripe - len(own)), (0, 0)))).reshape(stripe * count, -1)[: reps - first]
        for row, low, high in zip(rows, edges[:-1], edges[1:], strict=True):
            row[first : first + len(gathered)] = gathered[:, low:high]
