"""Order statistics and compaction by counting, because XLA's CPU sort and cumulative sum are slow."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxecon.numerics.elementwise import safe_divide
from jaxecon.runtime.control import pvary, select, while_loop
from jaxecon.runtime.derivatives import with_tangents_of

_ROUGH_PASSES = 4


class _Bracket(NamedTuple):
    low: Array
    high: Array
    pivot: Array  # the last point counted at
    excess: Array  # the weight up to it, less the target
    density: Array
    passes: Array


def weighted_quantile(values: Array, weights: Array, target: Array) -> Array:
    """Return the least value with at least `target` of weight at or below it. It has no derivative."""
    values, weights, target = lax.stop_gradient((values, weights, target))
    live, total = weights > 0, weights.sum()

    def count(state: _Bracket, snap: bool) -> _Bracket:
        # The secant's point, unless that leaves the bracket. Halving now and then bounds the worst case.
        pivot = state.pivot - safe_divide(state.excess, state.density)
        inside = (pivot >= state.low) & (pivot < state.high) & (state.passes % 8 != 7)
        pivot = jnp.where(inside, pivot, _between(state.low, state.high, state.passes >= 15))
        below = values <= pivot
        excess = below.astype(weights.dtype) @ weights - target
        low = jnp.where(live & ~below, values, jnp.inf).min() if snap else pivot
        high = jnp.where(live & below, values, -jnp.inf).max() if snap else pivot
        density = safe_divide(excess - state.excess, pivot - state.pivot)
        density = jnp.where((density > 0) & (state.passes > 0), density, state.density / (1 + (state.passes > 0)))
        bracket = select(excess >= 0, (state.low, high), (jnp.minimum(low, state.high), state.high))
        return _Bracket(*bracket, pivot, excess, density, state.passes + 1)

    low, high = jnp.where(live, values, jnp.inf).min(), jnp.where(live, values, -jnp.inf).max()
    present = jnp.where(live, values, 0)
    mean = present @ weights / total
    density = safe_divide(0.3 * total**2, jnp.abs(present - mean) @ weights)
    state = pvary(_Bracket(low, high, mean, total / 2 - target, density, jnp.int32(0)), (values, weights, target))
    state = lax.fori_loop(0, _ROUGH_PASSES, lambda _, state: count(state, snap=False), state)
    end = while_loop(lambda state: (state.low < state.high) & (state.passes < 1000), lambda s: count(s, True), state)
    return jnp.minimum(end.low, end.high)


def _between(low: Array, high: Array, by_bits: Array) -> Array:
    """Return a point in `[low, high)`: the middle, or the middle of the floats, whatever their range."""
    integer = jnp.dtype(f"int{jnp.finfo(low.dtype).bits}")
    ends = [lax.bitcast_convert_type(jnp.abs(end), integer) // 2 for end in (low, high)]
    middle = jnp.sign(low + high) * lax.bitcast_convert_type(ends[0] + ends[1], low.dtype)
    point = jnp.where(by_bits, jnp.where((low < 0) & (high > 0), 0, middle), low / 2 + high / 2)
    return jnp.where((point >= low) & (point < high), point, low)


def sample_quantile(values: Array, counts: Array, share: Array) -> Array:
    """Return R's default, interpolated quantile of values that each occur `counts` times."""
    position = (counts.sum() - 1) * share
    rank = jnp.floor(position) + 1
    lower = weighted_quantile(values, counts, rank)
    following = jnp.where((counts > 0) & (values > lower), values, jnp.inf).min()
    upper = jnp.where((values <= lower).astype(counts.dtype) @ counts > rank, lower, lax.stop_gradient(following))

    def differentiable(value: Array) -> Array:
        holders = (values == value) * lax.stop_gradient(counts)
        return with_tangents_of(
            value, lambda holders, values: safe_divide(holders @ values, holders.sum()), holders, values
        )

    return differentiable(lower) + (position + 1 - rank) * (differentiable(upper) - differentiable(lower))


def first_true(mask: Array) -> Array:
    """Return `argmax(mask)`, by a reduction that vectorizes."""
    return jnp.where(mask, jnp.arange(len(mask), dtype=jnp.int32), len(mask) - 1).min()


def compress(mask: Array, size: int) -> tuple[Array, Array]:
    """Return the positions of the first `size` true entries, and which of those slots are filled."""
    tiles = jnp.pad(mask, (0, -len(mask) % 32)).reshape(-1, 32)
    words = (tiles.astype(jnp.uint32) << jnp.arange(32, dtype=jnp.uint32)).sum(1, dtype=jnp.uint32)
    counts = lax.population_count(words).astype(jnp.int32)
    ends, slots = lax.associative_scan(jnp.add, counts), jnp.arange(size, dtype=jnp.int32)
    tile = jnp.minimum(jnp.searchsorted(ends, slots, side="right", method="scan"), len(words) - 1)
    word, rank, bit = words[tile], slots - ends[tile] + counts[tile], jnp.zeros(size, jnp.uint32)
    for step in (16, 8, 4, 2, 1):
        before = lax.population_count(word & (jnp.uint32(1) << bit + step) - 1).astype(jnp.int32)
        bit = jnp.where(before <= rank, bit + step, bit)
    filled = slots < ends[-1]
    return jnp.where(filled, 32 * tile + bit.astype(jnp.int32), 0), filled
