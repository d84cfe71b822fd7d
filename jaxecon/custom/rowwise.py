"""Minimize a sum of any row loss: the general case, with derivatives taken in the parameters themselves."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxecon.core.optimum import Optimum
from jaxecon.data.sample import is_valid
from jaxecon.errors import Status
from jaxecon.numerics.elementwise import safe_divide
from jaxecon.numerics.linalg import crossprod, gram, inflation
from jaxecon.rows.blocks import Rows
from jaxecon.rows.reduction import stepwise, sum_rows
from jaxecon.runtime import platform
from jaxecon.runtime.compiling import compiled
from jaxecon.runtime.control import pvary
from jaxecon.runtime.derivatives import frozen
from jaxecon.runtime.lapack import calls_lapack
from jaxecon.runtime.precision import tolerance
from jaxecon.runtime.staging import Staged
from jaxecon.solvers.smooth.minimize import Options, attach_derivatives, minimize
from jaxecon.solvers.smooth.newton import Local, Minimum


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RowwiseScorer:
    """A user's loss of `(theta, one row)` at its minimum."""

    loss: Staged
    theta: Array

    def _row(self, theta: Array, row: tuple[Array, ...]) -> Array:
        return self.loss(theta, row)[0]

    def _each_row(self, function: Callable[..., Array], block: Rows) -> Array:
        if platform.current().has_cache and calls_lapack(self.loss.program.jaxpr):  # which may hang if it is batched
            by_row = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, -1, 0), block.X)
            return jnp.moveaxis(lax.map(functools.partial(function, self.theta), by_row), 0, -1)
        return jax.vmap(function, (None, -1), -1)(self.theta, block.X)

    def values(self, block: Rows) -> Array:
        return self._each_row(self._row, block)

    def gradients(self, block: Rows) -> Array:
        return self._each_row(jax.grad(self._row), block)

    def scores(self, block: Rows) -> Array:
        return self.gradients(block) * block.weights

    def outer_product(self, block: Rows, multiplier: Array) -> Array:
        return gram(self.gradients(block), block.weights**2 * multiplier)

    def information(self, block: Rows) -> tuple[Array, Array]:
        hessians = self._each_row(jax.hessian(self._row), block) * block.weights
        return jnp.broadcast_to(jnp.eye(len(self.theta), dtype=hessians.dtype)[:, :, None], hessians.shape), hessians

    def as_regression(self, block: Rows) -> None:
        return None


def _value(block: Rows, loss: Staged, theta: Array) -> Array:
    return RowwiseScorer(loss, theta).values(block) @ block.weights


def _with_hessian(block: Rows, loss: Staged, theta: Array, observed: bool = True) -> tuple[Array, Array, Array, Array]:
    """Return the value, the gradient, the curvature, and the scores' squares."""
    gradients = RowwiseScorer(loss, theta).gradients(block)
    hessian = jax.hessian(_value, 2)(block, loss, theta) if observed else gram(gradients, block.weights)
    return (
        _value(block, loss, theta),
        crossprod(gradients, block.weights),
        hessian,
        crossprod(gradients**2, block.weights),
    )


_first_order, _with_outer_product = jax.value_and_grad(_value, 2), functools.partial(_with_hessian, observed=False)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RowwiseObjective:
    """The weighted sum of a row loss. Unless it is a likelihood, its scale is read off the scores."""

    loss: Staged
    rows: Rows
    total_weight: Array
    likelihood: bool = dataclasses.field(metadata={"static": True})

    @staticmethod
    def of(loss: Staged, rows: Rows, likelihood: bool) -> "RowwiseObjective":
        return RowwiseObjective(loss, rows, rows.weights.sum(), likelihood)

    def value(self, theta: Array) -> Array:
        return sum_rows(_value, self.rows, self.loss, theta)

    def first_order(self, theta: Array) -> tuple[Array, Array]:
        return sum_rows(_first_order, self.rows, self.loss, theta)

    def newton(self, theta: Array) -> Local:
        return _local(*sum_rows(_with_hessian, self.rows, self.loss, theta), self.total_weight, self.likelihood)

    def outer_product(self, theta: Array) -> Local:
        return _local(*sum_rows(_with_outer_product, self.rows, self.loss, theta), self.total_weight, self.likelihood)


@compiled("likelihood")
def _local(value: Array, gradient: Array, hessian: Array, squares: Array, weight: Array, likelihood: bool) -> Local:
    dispersion = 1 if likelihood else safe_divide(squares, jnp.abs(jnp.diagonal(hessian))).min()
    return Local(value, gradient, hessian, weight * dispersion)


_is_valid = compiled()(is_valid)


@stepwise("likelihood")
def minimize_rowwise(loss: Staged, rows: Rows, start: Array, options: Options, likelihood: bool) -> Optimum:
    """Minimize, and report as unidentified whatever the Hessian cannot tell apart."""
    rows = pvary(rows, (loss, rows, start))
    objective, free = RowwiseObjective.of(frozen(loss), frozen(rows), likelihood), np.ones(len(start), bool)
    start, valid = pvary(frozen(start), rows), _is_valid(rows._replace(X=()))
    found = minimize(objective, start, free, options, convex=False, guarded=False, active=valid)
    return _optimum(loss, rows, found, options, likelihood)


@compiled("likelihood")
def _optimum(loss: Staged, rows: Rows, found: Minimum, options: Options, likelihood: bool) -> Optimum:
    keep, identity = jnp.ones(len(found.theta), bool), jnp.eye(len(found.theta), dtype=found.theta.dtype)
    objective = functools.partial(RowwiseObjective.of, likelihood=likelihood)
    theta, value, bread = attach_derivatives(objective, found.theta, found.value, found.hessian, keep, loss, rows)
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
