"""Confidence limits for a quantile coefficient by inverting the rank-score test."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxecon.errors import Status
from jaxecon.numerics.elementwise import safe_divide
from jaxecon.numerics.linalg import inverse
from jaxecon.quantiles.solution import Problem, Solved
from jaxecon.runtime.compiling import compiled
from jaxecon.runtime.control import select, while_loop
from jaxecon.runtime.derivatives import without_derivative
from jaxecon.runtime.precision import tolerance
from jaxecon.solvers.lp.simplex import simplex, visit

_MAX_PROBES = 200


class _Flat(NamedTuple):
    """One step of the test statistic, in distances outward from the estimate."""

    begins: Array
    ends: Array
    height: Array


class _Walk(NamedTuple):
    inner: _Flat  # the farthest step known to be accepted
    outer: _Flat  # the nearest known to be rejected
    basis: Array
    probes: Array
    certified: Array


@compiled()
@without_derivative("A rank interval")
def rank_limits(solved: Solved, problem: Problem, critical: Array) -> Array:
    """Return `(k, 2)` limits.

    Fixing a coefficient is one more equation of the vertex, and the statistic is that equation's multiplier.
    It is a monotone step function, so bisection finds the two steps between which the limit is interpolated.
    """
    program, tau = problem.program, solved.tau
    optimum = visit(program, tau, solved.basis)
    variances = ((problem.to_coef @ inverse(problem.meat, ~program.pinned)) * problem.to_coef).sum(1)
    spread = safe_divide(jnp.abs(optimum.resid) @ program.weights, problem.counts.sum())

    def limit(j: Array, outward: Array) -> Array:
        norm = jnp.linalg.norm(problem.to_coef[j])
        row = safe_divide(problem.to_coef[j], norm)
        slot = jnp.where(program.pinned, -1, jnp.abs(row @ optimum.inverse)).argmax()
        estimate, unit = row @ optimum.theta, jnp.sqrt(variances[j]) / norm
        held = program._replace(
            pinned=program.pinned.at[slot].set(True), constraints=program.constraints.at[slot].set(row)
        )
        stride = unit * jnp.where(spread > 0, spread, 1)

        def unfinished(walk: _Walk) -> Array:
            apart = walk.outer.begins - walk.inner.ends > tolerance(1e-9) * stride
            return apart & ~program.pinned[j] & walk.certified & (walk.probes < _MAX_PROBES)

        def probe(walk: _Walk) -> _Walk:
            bracketed = jnp.isfinite(walk.outer.begins)
            distance = jnp.where(
                bracketed, 0.53 * walk.inner.ends + 0.47 * walk.outer.begins, 2 * walk.inner.ends + stride
            )
            vertex = simplex(
                held._replace(targets=held.targets.at[slot].set(estimate + outward * distance)),
                tau,
                walk.basis,
            )
            direction = outward * vertex.inverse[:, slot]
            rates = direction @ program.design
            moves = (program.weights > 0) & (
                jnp.abs(rates) > tolerance(1e-11) * jnp.linalg.norm(direction) * program.lengths
            )
            crossing = jnp.where(moves, safe_divide(vertex.resid, rates), jnp.nan)
            begins = jnp.maximum(distance + jnp.where(crossing <= 0, crossing, -jnp.inf).max(), 0)
            ends = distance + jnp.where(crossing >= 0, crossing, jnp.inf).min()
            flat = _Flat(begins, ends, jnp.abs(vertex.multipliers[slot]) * unit / jnp.sqrt(tau * (1 - tau)))
            inner, outer = select(flat.height > critical, (walk.inner, flat), (flat, walk.outer))
            return _Walk(inner, outer, vertex.basis, walk.probes + 1, vertex.violations.max() == 0)

        zero = jnp.zeros_like(tau)
        first = _Walk(
            _Flat(zero, zero, zero),
            _Flat(*[zero + jnp.inf] * 3),
            solved.basis,
            jnp.int32(0),
            solved.status == Status.OK,
        )
        inner, outer, _, _, certified = while_loop(unfinished, probe, first, program)
        share = (critical - inner.height) / (outer.height - inner.height)
        distance = jnp.where(jnp.isinf(outer.begins), jnp.inf, inner.begins + share * (outer.begins - inner.begins))
        return jnp.where(certified & ~program.pinned[j], (estimate + outward * distance) * norm, jnp.nan)

    size = len(variances)
    sides = jnp.repeat(jnp.arange(size), 2), jnp.tile(jnp.array([-1, 1], tau.dtype), size)
    return lax.map(lambda side: limit(*side), sides).reshape(size, 2)
