"""A penalized problem, and the columns of it that a solver is working on."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxecon.numerics.elementwise import safe_divide
from jaxecon.numerics.selection import compress
from jaxecon.runtime.control import when
from jaxecon.runtime.precision import epsilon, tolerance
from jaxecon.solvers.l1.homotopy import Tableau

SWAPS = 48
_SHORTLIST = 512


class Smooth(NamedTuple):
    """A loss of well-scaled columns, which are the rows of `matrix`: a design, or else a Gram matrix."""

    matrix: Array
    evaluate: Callable[[Array, Array], tuple[Array, Array, Any]]  # (matrix, coef): value, negative gradient, by row
    hessian: Callable[[Array, Array | None, Any], Array]  # of some columns, with others or themselves, by row
    moved: Callable[[Any, Array], tuple[Array, Any]]  # (by row, step): the gradient's fall to six digits, new by row
    descent: Callable[[Array, Any], Array] | None  # the negative gradient in any columns; None for no working set
    rough: Any  # the design to six digits or more, for screening
    scale: Array  # of a gradient
    quadratic: bool


class Penalty(NamedTuple):
    """`lam (l1 |b| + l2 b² / 2)` for each column. One that is not `usable` stays zero."""

    l1: Array
    l2: Array
    spread: Array  # of each column: a gradient of `lam * spread` is comparable to lambda
    usable: Array

    def of(self, columns: Array) -> "Penalty":
        """Return the penalty on some columns. A position past the end is an empty slot."""
        return Penalty(*(part.at[columns].get(mode="fill", fill_value=0) for part in self))

    def value(self, lam: Array, coef: Array) -> Array:
        return lam * (self.l1 @ jnp.abs(coef) + self.l2 @ jnp.square(coef) / 2)

    def allowance(self, lam: Array, coef: Array, scale: Array) -> Array:
        """Return by how much each optimality condition may miss."""
        rounding = 32 * epsilon() * (scale + jnp.abs(coef).sum(-1, keepdims=True))
        return tolerance(4e-9) * jnp.minimum(lam * self.spread, scale) + rounding

    def violation(self, lam: Array, coef: Array, descent: Array, scale: Array) -> Array:
        """Return the worst miss of the optimality conditions, as a multiple of its allowance."""
        descent = descent - lam * self.l2 * coef
        miss = jnp.where(coef == 0, jnp.abs(descent) - lam * self.l1, jnp.abs(descent - lam * self.l1 * jnp.sign(coef)))
        return jnp.where(self.usable, safe_divide(miss, self.allowance(lam, coef, scale)), 0).max(-1)


class WorkingSet(NamedTuple):
    """Some columns, with the tableau of a quadratic model of the loss in them."""

    columns: Array
    coef: Array
    matrix: Array
    tableau: Tableau
    frozen: Any  # the by-row values that the tableau was built from
    ridge: Array  # and its lambda
    descent: Array

    @staticmethod
    def first(smooth: Smooth, penalty: Penalty, coef: Array, lam: Array, capacity: int) -> "WorkingSet":
        _, descent, by_row = smooth.evaluate(smooth.matrix, coef)
        columns, matrix = jnp.arange(len(coef), dtype=jnp.int32), smooth.matrix
        if smooth.descent is not None:
            columns = lax.top_k(jnp.where(coef != 0, jnp.inf, _urgency(penalty, descent)), capacity)[1]
            matrix = matrix[columns]
        blank = Tableau.unswept(jnp.zeros((capacity, capacity), coef.dtype))
        return WorkingSet(columns, coef[columns], matrix, blank, by_row, lam, descent[columns]).rebuilt(
            smooth, penalty, by_row, lam
        )

    def rebuilt(self, smooth: Smooth, penalty: Penalty, by_row: Any, lam: Array) -> "WorkingSet":
        """Take the Hessian at the current point."""
        own = penalty.of(self.columns)
        hessian = smooth.hessian(self.matrix, None, by_row) + jnp.diag(lam * own.l2)
        free = (lam * own.l1 == 0) & (smooth.descent is None)
        return self._replace(
            tableau=Tableau.swept(hessian, own.usable & ((self.coef != 0) | free)), frozen=by_row, ridge=lam
        )

    def grown(self, capacity: int, total: int) -> "WorkingSet":
        """Add empty slots."""
        extra, tableau = (0, capacity - len(self.columns)), self.tableau
        shift, active, coef, descent = jax.tree.map(
            lambda v: jnp.pad(v, extra), (tableau.shift, tableau.active, self.coef, self.descent)
        )
        tableau = tableau._replace(
            matrix=jnp.pad(tableau.matrix, extra),
            pending=jnp.pad(tableau.pending, ((0, 0), extra)),
            shift=shift,
            active=active,
        )
        columns, matrix = jnp.pad(self.columns, extra, constant_values=total), jnp.pad(self.matrix, (extra, (0, 0)))
        return WorkingSet(columns, coef, matrix, tableau, self.frozen, self.ridge, descent)

    def screened(
        self, smooth: Smooth, penalty: Penalty, by_row: Any, lam: Array, solved: Array
    ) -> tuple["WorkingSet", Array, Array]:
        """Check all other columns, and if any violates bring in the most urgent.

        Also say whether none violates, and whether room is short.
        The check reads the design in float32, and repeats itself exactly if that leaves any doubt.
        """
        assert smooth.descent is not None
        descent, outside = smooth.descent, penalty.usable.at[self.columns].set(False, mode="drop")
        bound = lam * penalty.l1 + penalty.allowance(lam, self.coef, smooth.scale)
        everywhere = when(solved, lambda _: descent(smooth.rough, by_row).astype(lam.dtype), jnp.zeros_like(bound))
        near = outside & (jnp.abs(jnp.abs(everywhere) - bound) < 1e-5 * smooth.scale)
        clear = outside & ~near & (jnp.abs(everywhere) > bound)
        everywhere = when(solved & near.any() & ~clear.any(), lambda _: descent(smooth.matrix, by_row), everywhere)
        complete = ~jnp.any(outside & (jnp.abs(everywhere) > bound))

        urgency = jnp.where(outside, _urgency(penalty, everywhere), -1)
        wanted = solved & ~complete
        full = wanted & ((~self.tableau.active).sum() < SWAPS + 16)

        def swap(working: WorkingSet) -> WorkingSet:
            # Ranking all columns is slow, so those within a few margins of the top are counted and shortlisted.
            bars = jnp.minimum(urgency.max(), 1e30) * jnp.array([0.3, 0.5, 0.65, 0.8, 0.9, 0.97, 1])
            bar = bars[((urgency >= bars[:, None]).sum(1) <= _SHORTLIST).at[-1].set(True).argmax()]
            listed, filled = compress(outside & (urgency >= bar), _SHORTLIST)
            merit, ranks = lax.top_k(jnp.where(filled, urgency[listed], -2), SWAPS)
            busy = working.tableau.active | (working.coef != 0)
            idleness, slots = lax.top_k(
                jnp.where(busy, -jnp.inf, -_urgency(penalty.of(working.columns), working.descent)), SWAPS
            )
            new = jnp.where(wanted & ~full & (merit > -idleness), listed[ranks], working.columns[slots])
            entering = smooth.matrix.at[new].get(mode="fill", fill_value=0)
            matrix = working.matrix.at[slots].set(entering)
            rows = (
                smooth.hessian(entering, matrix, working.frozen)
                .at[jnp.arange(SWAPS), slots]
                .add(working.ridge * penalty.of(new).l2)
            )
            return working._replace(
                columns=working.columns.at[slots].set(new),
                matrix=matrix,
                tableau=working.tableau.replaced(slots, rows),
                descent=working.descent.at[slots].set(descent(entering, by_row)),
            )

        return when(wanted & ~full, swap, self), complete, full


def _urgency(penalty: Penalty, descent: Array) -> Array:
    """Return for each column the lambda at which it would enter."""
    return jnp.where(penalty.usable, jnp.where(penalty.l1 > 0, safe_divide(jnp.abs(descent), penalty.l1), 1e37), -1)
