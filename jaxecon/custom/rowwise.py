"""Minimize a sum of any row loss: the general case, with derivatives taken in the parameters themselves."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxecon.core.optimum import Optimum
from jaxecon.data.sample import is_valid
from jaxecon.errors import Status
from jaxecon.numerics.elementwise import safe_divide
from jaxecon.numerics.linalg import crossprod, gram, inflation
from jaxecon.rows.blocks import Rows, sum_rows
from jaxecon.rows.passes import row_compiled
from jaxecon.runtime.control import pvary
from jaxecon.runtime.precision import tolerance
from jaxecon.runtime.staging import Staged
from jaxecon.solvers.smooth.minimize import Objective, Options, attach_derivatives, minimize
from jaxecon.solvers.smooth.newton import Local


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RowwiseScorer:
    """A user's loss of `(theta, one row)` at its minimum."""

    loss: Staged
    theta: Array

    def _row(self, theta: Array, row: tuple[Array, ...]) -> Array:
        return self.loss(theta, row)[0]

    def values(self, block: Rows) -> Array:
        return jax.vmap(self._row, (None, -1))(self.theta, block.X)

    def gradients(self, block: Rows) -> Array:
        return jax.vmap(jax.grad(self._row), (None, -1), -1)(self.theta, block.X)

    def scores(self, block: Rows) -> Array:
        return self.gradients(block) * block.weights

    def outer_product(self, block: Rows, multiplier: Array) -> Array:
        return gram(self.gradients(block), block.weights**2 * multiplier)

    def information(self, block: Rows) -> tuple[Array, Array]:
        hessians = jax.vmap(jax.hessian(self._row), (None, -1), -1)(self.theta, block.X) * block.weights
        return jnp.broadcast_to(jnp.eye(len(self.theta), dtype=hessians.dtype)[:, :, None], hessians.shape), hessians


def rowwise_objective(loss: Staged, rows: Rows, likelihood: bool) -> Objective:
    """Return the weighted sum of a row loss. Unless it is a likelihood, its unit is read off the scores."""
    total_weight = rows.weights.sum()

    def block_value(theta: Array, block: Rows) -> Array:
        return RowwiseScorer(loss, theta).values(block) @ block.weights

    def first_order(theta: Array) -> tuple[Array, Array]:
        return sum_rows(lambda block: jax.value_and_grad(block_value)(theta, block), rows)

    def local(theta: Array, observed: bool) -> Local:
        def term(block: Rows) -> tuple[Array, Array, Array, Array]:
            gradients = RowwiseScorer(loss, theta).gradients(block)
            hessian = jax.hessian(block_value)(theta, block) if observed else gram(gradients, block.weights)
            spread = crossprod(gradients**2, block.weights)
            return block_value(theta, block), crossprod(gradients, block.weights), hessian, spread

        value, gradient, hessian, spread = sum_rows(term, rows)
        dispersion = 1 if likelihood else safe_divide(spread, jnp.abs(jnp.diagonal(hessian))).min()
        return Local(value, gradient, hessian, total_weight * dispersion)

    def value(theta: Array) -> Array:
        return sum_rows(lambda block: block_value(theta, block), rows)

    return Objective(value, first_order, lambda theta: local(theta, True), lambda theta: local(theta, False))


@row_compiled("likelihood")
def minimize_rowwise(loss: Staged, rows: Rows, start: Array, options: Options, likelihood: bool) -> Optimum:
    """Minimize, and report as unidentified whatever the Hessian cannot tell apart."""
    rows = pvary(rows, (loss, rows, start))
    keep, identity = jnp.ones(len(start), bool), jnp.eye(len(start), dtype=start.dtype)
    objective = rowwise_objective(*lax.stop_gradient((loss, rows)), likelihood)
    start = pvary(lax.stop_gradient(start), rows)
    found = minimize(objective, start, keep, options, convex=False, guarded=False, active=is_valid(rows._replace(X=())))
    theta, value, bread = attach_derivatives(
        functools.partial(rowwise_objective, likelihood=likelihood),
        found.theta,
        found.value,
        found.hessian,
        keep,
        loss,
        rows,
    )
    regular = inflation(found.hessian, bread) < 1 / tolerance(1e-12)
    status = jnp.where(~regular & (found.status != Status.BAD_INPUT), int(Status.SINGULAR), found.status)
    # A loss that only levels off, as under separation, stops on a Newton step that is still long.
    drifting = jnp.any(jnp.abs(found.step) > 1e-4 * jnp.abs(found.theta) + tolerance(1e-6) * found.reach)
    status = jnp.where(
        (status == Status.OK) & drifting & (options.tol <= tolerance(1e-8)), int(Status.SEPARATED), status
    )
    return Optimum(
        scorer=RowwiseScorer(loss, theta),
        theta=theta,
        bread=jnp.where(regular, bread, jnp.nan),
        keep=keep,
        coef=theta,
        to_coef=identity,
        collinear=~keep,
        unbounded=keep & (status == Status.SEPARATED),
        rank=keep.sum(),
        objective=value,
        status=status,
        n_iter=found.n_iter,
        stats={"loglik": -value, "n_params": keep.sum()} if likelihood else {},
    )
