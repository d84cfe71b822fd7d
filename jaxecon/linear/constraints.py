"""Least squares under linear equality constraints, by substituting them into the design."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxecon.core.optimum import Optimum
from jaxecon.errors import InputError
from jaxecon.linear.least_squares import Spread, gaussian_stats, least_squares
from jaxecon.rows.blocks import Rows
from jaxecon.runtime.compiling import compiled
from jaxecon.runtime.control import is_traced


def constrained_least_squares(rows: Rows, intercept: bool, R: Any, r: Any) -> tuple[Rows, Optimum]:
    """Return the reduced problem's rows, and its optimum in terms of all the coefficients."""
    if is_traced(R):
        raise InputError("The matrix R of constraints=(R, r) must be concrete; r may be traced.")
    if len(R) == R.shape[1]:
        raise InputError("The constraints fix every coefficient, which leaves nothing to estimate.")
    free, from_r = _solve_for_last(R)
    shift = from_r @ r
    reduced = _substitute(rows, free, shift)
    nested = not (intercept and R[:, 0].any())
    optimum = least_squares(reduced, intercept and nested)
    return reduced, _restore(rows, optimum, free, shift, intercept, nested)


def _solve_for_last(R: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `N` and `M` such that the solutions are `N g + M r`, with `g` the earliest coefficients possible."""
    count, size = R.shape
    table = np.hstack([R, np.eye(count)])
    pivots: list[int] = []
    for row in range(count):
        weight = np.abs(table[row, :size])
        pivot = int(np.flatnonzero(weight >= 0.01 * weight.max())[-1])
        table[row] /= table[row, pivot]
        update = np.outer(table[:, pivot] * (np.arange(count) != row), table[row])
        # An entry that cancels to rounding is a true zero, and a coefficient that is fixed must be so exactly.
        table = np.where(np.abs(table - update) <= 1e-14 * np.abs(update), 0, table - update)
        pivots.append(pivot)
    free, from_r = np.eye(size), np.zeros((size, count))
    free[pivots], from_r[pivots] = -table[:, :size], table[:, size:]
    return np.delete(free, pivots, axis=1), from_r


@compiled()
def _substitute(rows: Rows, free: Array, shift: Array) -> Rows:
    offset = shift @ rows.X[0] + (0 if rows.offset is None else rows.offset)
    return rows._replace(X=(free.T @ rows.X[0],), offset=offset)


@compiled("intercept", "nested")
def _restore(rows: Rows, reduced: Optimum, free: Array, shift: Array, intercept: bool, nested: bool) -> Optimum:
    stats = gaussian_stats(rows, reduced.stats["rss"], Spread.of(rows).tss(intercept), reduced.rank, intercept)
    # That all slopes are zero can be tested only if the constraints allow it.
    assert reduced.tested is not None
    return dataclasses.replace(
        reduced,
        coef=free @ reduced.coef + shift,
        to_coef=free @ reduced.to_coef,
        null=free @ reduced.null,
        collinear=((free != 0) & reduced.collinear).any(1),
        unbounded=jnp.zeros(len(free), bool),
        stats=stats | {"noise": jnp.abs(free) @ reduced.stats["noise"]},
        tested=reduced.tested & nested & ~shift.any(),
    )
