"""Nonlinear least squares."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxecon.engine.least_squares import gaussian_facts
from jaxecon.engine.optimum import Optimum
from jaxecon.engine.rowwise import has_valid_weights
from jaxecon.errors import Status
from jaxecon.numerics.basis import orthogonalize, triangular_factor
from jaxecon.numerics.control import kernel, ratio, tie
from jaxecon.numerics.linalg import against, gram, inverse
from jaxecon.numerics.precision import epsilon
from jaxecon.numerics.rows import Rows, sum_rows
from jaxecon.numerics.staging import Staged
from jaxecon.solvers.driver import implicit
from jaxecon.solvers.levenberg import levenberg_marquardt
from jaxecon.solvers.minimize import Objective, Options, minimize
from jaxecon.solvers.newton import Local


def curve(function: Staged, theta: Array, block: Rows) -> Array:
    """Evaluate the user's function, which takes rows on the first axis, on one block."""
    return function(theta, jax.tree.map(lambda leaf: jnp.moveaxis(leaf, -1, 0), block.X))[0]


def linearize(function: Staged, theta: Array, block: Rows) -> tuple[Array, Array]:
    """Return the function's Jacobian, `(p, rows)`, and its values."""
    identity = jnp.eye(len(theta), dtype=theta.dtype)
    values, jacobian = jax.vmap(
        lambda v: jax.jvp(lambda t: curve(function, t, block), (theta,), (v,)), out_axes=(None, 0)
    )(identity)
    return jacobian, values


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class CurveScorer:
    """The regression linearized at the estimate, in coordinates that make its Jacobian orthonormal."""

    function: Staged
    coef: Array
    rotation: Array

    def _regression(self, block: Rows) -> tuple[Array, Array]:
        jacobian, values = linearize(self.function, self.coef, block)
        return self.rotation.T @ jacobian, (values - block.y) * block.weights

    def scores(self, block: Rows) -> Array:
        design, residual = self._regression(block)
        return design * residual

    def outer_product(self, block: Rows, multiplier: Array) -> Array:
        design, residual = self._regression(block)
        return gram(design, residual**2 * multiplier)

    def gauss_newton(self, block: Rows) -> tuple[Array, Array, Array]:
        """Return half the squares, their gradient and `J'WJ`."""
        design, residual = self._regression(block)
        return ratio(residual, block.weights) @ residual / 2, design @ residual, gram(design, block.weights)

    def information(self, block: Rows) -> tuple[Array, Array]:
        design = self._regression(block)[0][None]
        return design, design * block.weights


def _objective(function: Staged, rows: Rows) -> Objective:
    def value(theta: Array) -> Array:
        return sum_rows(
            lambda block: jnp.square(curve(function, theta, block) - block.y) @ block.weights / 2, rows
        )

    def local(theta: Array, observed: bool) -> Local:
        def term(block: Rows) -> tuple[Array, Array]:
            jacobian, values = linearize(function, theta, block)
            return against(jacobian, (values - block.y) * block.weights), gram(jacobian, block.weights)

        gradient, gauss_newton = sum_rows(term, rows)
        return Local(
            value(theta), gradient, jax.hessian(value)(theta) if observed else gauss_newton, 2 * value(theta)
        )

    return Objective(value, jax.value_and_grad(value), lambda t: local(t, True), lambda t: local(t, False))


@kernel("traced")
def fit_curve(function: Staged, rows: Rows, start: Array, options: Options, traced: bool) -> Optimum:
    """Minimize the weighted squares of `y - function(theta, X)`."""
    rows = rows._replace(weights=tie(rows.weights, (function, rows, start)))
    size, everything = len(start), jnp.ones(len(start), bool)
    held, fixed, start = lax.stop_gradient((function, rows, tie(start, rows)))

    def factorize(theta: Array) -> Array:
        def columns(block: Rows) -> Array:
            jacobian, values = linearize(held, theta, block)
            return jnp.concatenate([jacobian, (values - block.y)[None]]) * jnp.sqrt(block.weights)

        return triangular_factor(columns, size + 1, fixed)

    valid = has_valid_weights(fixed)
    found: Any
    if options.method == "lm":
        found = levenberg_marquardt(factorize, start, options.tol, options.max_iter, valid)
        coef, factor = found.state
    else:
        found = minimize(
            _objective(held, fixed), start, everything, options, convex=False, guarded=False, active=valid
        )
        coef, factor = found.theta, factorize(found.theta)
    identity = jnp.eye(size, dtype=start.dtype)
    basis = orthogonalize(factor[:size, :size], identity, everything)

    objective = _objective(function, rows)
    if traced:
        shift = implicit(
            jax.grad(lambda step: objective.value(coef + basis.rotation @ step)), 0 * coef, basis.keep
        )
        coef = coef + basis.rotation @ shift
    scorer, rss = CurveScorer(function, coef, basis.rotation), 2 * objective.value(coef)
    bread = inverse(sum_rows(scorer.gauss_newton, rows)[2], basis.keep)

    lengths = jnp.linalg.norm(factor[:, :size], axis=0)
    rounding = (
        8 * epsilon() * (jnp.sqrt(jnp.vdot(fixed.weights * fixed.y, fixed.y)) + jnp.abs(coef) @ lengths)
    )
    noise = (rss <= rounding**2) * rounding * jnp.linalg.norm(basis.rotation, axis=1)
    status = jnp.where(
        ~basis.keep.all() & (found.status != Status.BAD_INPUT), int(Status.SINGULAR), found.status
    )
    return Optimum(
        scorer=scorer,
        theta=basis.root @ coef,
        bread=bread,
        keep=basis.keep,
        coef=coef,
        to_coef=basis.rotation,
        collinear=~everything,
        unbounded=(basis.null != 0).any(1),
        rank=basis.keep.sum(),
        objective=rss,
        status=status,
        n_iter=found.n_iter,
        facts=gaussian_facts(rows, rss, None, basis.keep.sum(), False) | {"noise": lax.stop_gradient(noise)},
    )
