"""Nonlinear least squares. The rows are one unpadded block, so the user's function sees exactly its data."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxecon.core.optimum import Optimum
from jaxecon.data.sample import is_valid
from jaxecon.errors import Status
from jaxecon.linear.least_squares import gaussian_stats, linear_scorer
from jaxecon.numerics.linalg import crossprod, gram, inverse
from jaxecon.rows.basis import orthogonalize, triangular_factor
from jaxecon.rows.blocks import Rows, first_block
from jaxecon.runtime.compiling import compiled
from jaxecon.runtime.control import pvary
from jaxecon.runtime.precision import epsilon
from jaxecon.runtime.staging import Staged
from jaxecon.solvers.driver import implicit
from jaxecon.solvers.smooth.levenberg import levenberg_marquardt
from jaxecon.solvers.smooth.minimize import Options, minimize
from jaxecon.solvers.smooth.newton import Local


@compiled()
def curve(function: Staged, theta: Array, X: Any) -> Array:
    """Evaluate the user's function, which takes rows on the first axis, on packed regressors."""
    return function(theta, jax.tree.map(lambda leaf: jnp.moveaxis(leaf[0], -1, 0), X))[0]


@compiled()
def curve_jacobian(function: Staged, theta: Array, X: Any) -> tuple[Array, Array]:
    """Return the function's values and its Jacobian, `(p, rows)`."""

    def along(direction: Array) -> tuple[Array, Array]:
        return jax.jvp(lambda theta: curve(function, theta, X), (theta,), (direction + 0 * theta,))

    return jax.vmap(along, out_axes=(None, 0))(jnp.eye(len(theta), dtype=theta.dtype))


@compiled()
def linearized(function: Staged, theta: Array, rows: Rows) -> Rows:
    """Return the regression of the residuals on the Jacobian."""
    values, jacobian = curve_jacobian(function, theta, rows.X)
    live = rows.weights > 0
    return rows._replace(X=(jnp.where(live, jacobian, 0)[None],), y=jnp.where(live, rows.y - values, 0))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Squares:
    """Half the weighted sum of squares."""

    function: Staged
    rows: Rows

    def value(self, theta: Array) -> Array:
        weights, residual = self.rows.weights[0], self.rows.y[0] - curve(self.function, theta, self.rows.X)
        return jnp.square(jnp.where(weights > 0, residual, 0)) @ weights / 2

    def first_order(self, theta: Array) -> tuple[Array, Array]:
        return jax.value_and_grad(self.value)(theta)

    def outer_product(self, theta: Array) -> Local:
        linear = first_block(linearized(self.function, theta, self.rows))
        jacobian, weights, squares = linear.X[0], linear.weights, jnp.square(linear.y) @ linear.weights
        return Local(squares / 2, -crossprod(jacobian, weights * linear.y), gram(jacobian, weights), squares)

    def newton(self, theta: Array) -> Local:
        return self.outer_product(theta)._replace(hessian=jax.jacfwd(jax.jacfwd(self.value))(theta))


def _gradient_along(step: Array, function: Staged, rows: Rows, estimate: Array, rotation: Array) -> Array:
    return jax.grad(_Squares(function, rows).value)(estimate + rotation @ step) @ rotation


@compiled()
def fit_curve(function: Staged, rows: Rows, start: Array, options: Options) -> tuple[Rows, Optimum]:
    """Minimize the weighted squares of `y - function(theta, X)`. Inference is on the linearized rows returned."""
    rows = pvary(rows, (function, rows, start))
    size, everything = len(start), jnp.ones(len(start), bool)
    held, fixed, start = lax.stop_gradient((function, rows, pvary(start, rows)))

    def factorize(theta: Array) -> Array:
        def columns(block: Rows) -> Array:
            return jnp.concatenate([block.X[0], -block.y[None]]) * jnp.sqrt(block.weights)

        return triangular_factor(columns, size + 1, linearized(held, theta, fixed))

    valid = is_valid(fixed._replace(X=()))
    found: Any
    if options.method == "lm":
        found = levenberg_marquardt(factorize, start, options.tol, options.max_iter, valid)
        coef, factor = found.state
    else:
        found = minimize(_Squares(held, fixed), start, everything, options, convex=False, guarded=False, active=valid)
        coef, factor = found.theta, factorize(found.theta)
    basis = orthogonalize(factor[:size, :size], jnp.eye(size, dtype=start.dtype), everything)
    coef += basis.rotation @ implicit(_gradient_along, 0 * coef, basis.keep, function, rows, coef, basis.rotation)
    linear = linearized(function, coef, rows)
    linear = linear._replace(X=((basis.rotation.T @ linear.X[0][0])[None],))
    rss = jnp.vdot(rows.weights * linear.y, linear.y)
    sizes = jnp.sqrt(jnp.vdot(rows.weights * rows.y, rows.y)) + jnp.abs(coef) @ jnp.linalg.norm(
        factor[:, :size], axis=0
    )
    rounding = lax.stop_gradient(8 * epsilon() * sizes)
    noise = (rss <= rounding**2) * rounding * jnp.linalg.norm(basis.rotation, axis=1)
    unidentified = ~basis.keep.all() & (found.status != Status.BAD_INPUT)
    return linear, Optimum(
        scorer=linear_scorer(size),
        theta=basis.root @ coef,
        bread=inverse(gram(linear.X[0][0], rows.weights[0]), basis.keep),
        keep=basis.keep,
        coef=coef,
        to_coef=basis.rotation,
        collinear=~everything,
        unbounded=(basis.null != 0).any(1),
        rank=basis.keep.sum(),
        objective=rss,
        status=jnp.where(unidentified, int(Status.SINGULAR), found.status),
        n_iter=found.n_iter,
        stats=gaussian_stats(rows, rss, None, basis.keep.sum(), False) | {"noise": noise},
        least_squares=True,
    )
