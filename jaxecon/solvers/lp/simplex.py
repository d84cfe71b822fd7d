"""Minimize the check loss exactly by exchanging the rows that the fit passes through.

Ties are broken by perturbing the outcome symbolically: an infinitesimal multiple of a fixed pseudo-random
vector. No vertex of the perturbed problem is degenerate, so the walk cannot cycle, and its optimal vertex
is optimal for the outcome itself.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxecon.numerics.elementwise import safe_divide
from jaxecon.numerics.factorizations import square_inverse
from jaxecon.numerics.selection import first_true, weighted_quantile
from jaxecon.runtime.control import pvary, when, while_loop
from jaxecon.runtime.precision import epsilon, tolerance


class LinearProgram(NamedTuple):
    """`min sum w check(y - theta'z)` on a well-scaled `(k, n)` design.

    Of the k equations that define a vertex, the `pinned` ones are `constraints @ theta = targets`.
    """

    design: Array
    y: Array
    weights: Array
    lengths: Array  # of the rows
    pinned: Array
    constraints: Array
    targets: Array


class Vertex(NamedTuple):
    """A fit through the `basis` rows. It is optimal if each multiplier is in `[tau - 1, tau]` times its weight."""

    basis: Array
    inverse: Array  # column j is the direction that moves only equation j
    theta: Array
    resid: Array  # exactly zero for ties
    lean: Array  # the perturbation's residual, which gives a tie its side
    multipliers: Array
    violations: Array
    pivots: Array


def _perturbation(positions: Array, dtype: jnp.dtype) -> Array:
    bits = positions.astype(jnp.uint32) + 1
    for multiplier in (0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35):
        bits = (bits ^ bits >> 15) * jnp.uint32(multiplier)
    return (bits >> 1).astype(jnp.int32).astype(dtype) * 2.0**-30 - 1


def visit(program: LinearProgram, tau: Array, basis: Array) -> Vertex:
    """Solve the vertex and test its optimality condition."""
    design, y, weights, lengths, pinned, constraints, targets = program
    equations = jnp.where(pinned[:, None], constraints, design[:, basis].T)
    sides = jnp.where(pinned, targets, y[basis])
    inverse = square_inverse(equations)
    theta = inverse @ sides
    theta += inverse @ (sides - equations @ theta)

    error = jnp.linalg.norm(jnp.abs(inverse) @ (jnp.abs(sides) + jnp.abs(equations) @ jnp.abs(theta)))
    resid = y - theta @ design
    resid = jnp.where(jnp.abs(resid) <= 8 * epsilon() * (jnp.abs(y) + error * lengths), 0, resid)
    nudge = inverse @ jnp.where(pinned, 0, _perturbation(basis, y.dtype))
    lean = _perturbation(jnp.arange(len(y)), y.dtype) - nudge @ design
    interpolated = jnp.where(pinned, len(y), basis)
    resid, lean = (part.at[interpolated].set(0, mode="drop") for part in (resid, lean))

    side = jnp.where(resid == 0, lean, resid)
    slopes = weights * jnp.where(side > 0, tau, jnp.where(side < 0, tau - 1, 0))
    multipliers = -(design @ slopes) @ inverse
    rounding = 16 * epsilon() * (jnp.abs(slopes) @ lengths) * jnp.linalg.norm(inverse, axis=0)
    excess = jnp.maximum(multipliers - tau * weights[basis], (tau - 1) * weights[basis] - multipliers)
    violations = jnp.where(pinned | (excess <= rounding), 0, excess)
    return Vertex(basis, inverse, theta, resid, lean, multipliers, violations, jnp.int32(0))


def _exchange(program: LinearProgram, tau: Array, vertex: Vertex) -> Array:
    """Free the worst row, and follow that edge past as many rows as keep the loss falling."""
    slot = (vertex.violations / jnp.linalg.norm(vertex.inverse, axis=0)).argmax()
    direction = vertex.inverse[:, slot] * -jnp.sign(vertex.multipliers[slot])
    rates = direction @ program.design
    rates = jnp.where(jnp.abs(rates) <= tolerance(1e-11) * jnp.linalg.norm(direction) * program.lengths, 0, rates)

    tied = vertex.resid == 0
    distance = safe_divide(jnp.where(tied, vertex.lean, vertex.resid), rates)
    gain = jnp.where(distance > 0, program.weights * jnp.abs(rates), 0)
    needed, among_ties = vertex.violations[slot], tied.astype(gain.dtype) @ gain
    stays = among_ties >= needed
    gain, needed = jnp.where(tied == stays, gain, 0), jnp.where(stays, needed, needed - among_ties)
    # Counted on reciprocals, which are bounded where the distances have a long tail.
    nearness = -safe_divide(
        1, distance + safe_divide(needed, gain.sum()) * safe_divide(gain.sum(), gain @ safe_divide(1, distance))
    )
    stop = weighted_quantile(nearness, gain, needed)
    return vertex.basis.at[slot].set(first_true((gain > 0) & (nearness == stop)).astype(vertex.basis.dtype))


def simplex(program: LinearProgram, tau: Array, basis: Array, active: Array | bool = True) -> Vertex:
    """Walk from a basis to the optimum. The result is certified if it has no `violations`."""
    limit = 1000 + 100 * len(basis)

    def unfinished(vertex: Vertex) -> Array:
        return active & (vertex.violations.max() > 0) & (vertex.pivots < limit)

    def pivot(vertex: Vertex) -> Vertex:
        # The first round only visits the start, so that `visit` is compiled once.
        basis = when(vertex.pivots >= 0, lambda _: _exchange(program, tau, vertex), vertex.basis)
        return visit(program, tau, basis)._replace(pivots=vertex.pivots + 1)

    blank = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), jax.eval_shape(visit, program, tau, basis))
    unvisited = blank._replace(basis=basis, pivots=jnp.int32(-1))
    return while_loop(lambda vertex: (vertex.pivots < 0) | unfinished(vertex), pivot, unvisited, (program, tau))


def choose_basis(design: Array, priority: Array, pinned: Array) -> Array:
    """Pick independent rows, the most wanted first. Pinned slots stand for columns that are all zero."""
    squares = jnp.square(design).sum(0)

    def pick(slot: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        basis, chosen, remainder = state
        merit = jnp.where(remainder > tolerance(1e-13) * squares, remainder * priority, 0)
        row = first_true(merit == merit.max())
        direction = design[:, row] - (chosen @ design[:, row]) @ chosen
        direction -= (chosen @ direction) @ chosen
        direction = jnp.where(pinned[slot], 0, safe_divide(direction, jnp.linalg.norm(direction)))
        return (
            basis.at[slot].set(row),
            chosen.at[slot].set(direction),
            remainder - jnp.square(direction @ design),
        )

    size = len(design)
    empty = (jnp.zeros(size, jnp.int32), jnp.zeros((size, size), design.dtype), squares)
    return lax.fori_loop(0, size, pick, pvary(empty, (design, priority)))[0]
