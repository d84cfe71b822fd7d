"""A penalized path: its grid of lambdas, its solutions and their complexity."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxecon.index.chain_rule import row_derivatives
from jaxecon.numerics.elementwise import safe_divide, weigh
from jaxecon.numerics.factorizations import square_inverse
from jaxecon.numerics.linalg import gram, inverse
from jaxecon.penalized.problem import (
    Data,
    Settings,
    Training,
    rough_copy,
    smooth_part,
    solve,
    to_original,
    training,
    with_derivatives,
)
from jaxecon.runtime.compiling import compiled
from jaxecon.runtime.control import is_traced
from jaxecon.runtime.derivatives import frozen
from jaxecon.runtime.precision import tolerance


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Problem:
    """A penalized regression, apart from its lambdas."""

    data: Data
    sums: Any
    factors: Array
    l1_ratio: Array
    settings: Settings = dataclasses.field(metadata={"static": True})
    free: tuple[int, ...] | None = dataclasses.field(metadata={"static": True})  # the columns without penalty, if known

    def known_free(self) -> tuple[int, ...]:
        return (0,) * self.settings.intercept if self.free is None else self.free

    def checked(self, lams: Array) -> "Problem":
        """Make, on traced settings, the checks that raise an error on concrete ones."""
        if not is_traced(lams, self.factors, self.l1_ratio):
            return self
        values = jnp.concatenate([lams, self.factors, jnp.stack([self.l1_ratio, 1 - self.l1_ratio])])
        valid = self.data.valid & jnp.all((values >= 0) & jnp.isfinite(values))
        if self.settings.wide and self.settings.mix == "ridge":
            valid &= (self.factors == 0).sum() == len(self.known_free())
        return dataclasses.replace(self, data=self.data._replace(valid=valid))

    def no_rows(self) -> Any:
        return np.full(1, len(self.data.y), np.int32)

    def whole_sample(self) -> Training:
        """Set up the problem on all rows, differentiably and without its normal equations."""
        return training(self.settings, self.data, None, self.no_rows(), self.factors, self.l1_ratio)

    def differentiable(self, positions: Any, lams: Array, coefs: Array) -> Array:
        return with_derivatives(self.settings, self.data, positions, self.factors, self.l1_ratio, lams, coefs)


@compiled()
def training_fold(problem: Problem, positions: Array) -> Training:
    """Set up the problem without the rows at `positions`, from the whole sample's sums. It has no derivatives."""
    problem = frozen(problem)
    return training(problem.settings, problem.data, problem.sums, positions, problem.factors, problem.l1_ratio)


def solve_fold(problem: Problem, positions: Any, lams: Array, fold: Training | None = None) -> tuple[Array, Array]:
    """Solve without the rows at `positions`, for lambdas in falling order."""
    fold = training_fold(problem, positions) if fold is None else fold
    coefs, status = solve(problem.settings, frozen(problem.data), fold, frozen(lams), problem.known_free())
    return problem.differentiable(positions, lams, coefs), status


@compiled("count")
def automatic_grid(problem: Problem, count: int, smallest: Array) -> Array:
    """Return log-spaced lambdas, from the least at which every penalized coefficient is zero."""
    settings, data = problem.settings, problem.data
    fold = dataclasses.replace(problem, l1_ratio=jnp.ones_like(problem.l1_ratio)).whole_sample()
    null = fold.start
    if problem.free is None or len(problem.free) > settings.intercept or not settings.gaussian:
        null = _fit_without_penalized(problem, fold)
    elif settings.intercept:
        null = null.at[0].set(data.y @ fold.weights)
    descent = smooth_part(settings, data, fold, False).evaluate(data.design, null)[1]
    highest = (safe_divide(jnp.abs(descent), fold.penalty.l1) * fold.penalty.usable).max() / jnp.maximum(
        problem.l1_ratio, 1e-3
    )
    if not settings.gaussian:  # the null fit is iterative, and its error must not let the first term in
        highest *= 1 + tolerance(1e-8)
    return highest * smallest ** jnp.linspace(0, 1, count, dtype=highest.dtype)


def _fit_without_penalized(problem: Problem, fold: Training) -> Array:
    """Fit the free columns alone, or all columns with the others barred if the penalty factors are traced."""
    own = np.arange(len(fold.start)) if problem.free is None else np.array(problem.free, int)
    if not len(own):
        return fold.start
    data = problem.data._replace(center=problem.data.center[own], scale=problem.data.scale[own])
    data = data._replace(design=problem.data.design[own] * (problem.factors[own] == 0)[:, None])
    data = data._replace(rough=rough_copy(data.design))
    settings = dataclasses.replace(problem.settings, mix="net", wide=problem.settings.wide and problem.free is None)
    small = Problem(data, None, problem.factors[own], jnp.ones_like(problem.l1_ratio), settings, ())
    lams = jnp.ones(1, fold.start.dtype) * tolerance(1e-6) * lax.stop_gradient(fold.size)
    return fold.start.at[own].set(solve_fold(small, small.no_rows(), lams)[0][0])


class Solved(NamedTuple):
    coefs: Array  # on the original scale
    status: Array
    working: Array
    validation: tuple[Array, Array] | None  # the cross-validated error and its standard error


@compiled()
def finish_path(problem: Problem, coefs: Array, status: Array, validation: Any) -> Solved:
    return Solved(*to_original(problem.settings, problem.data, coefs, status), coefs, validation)


def hat_diagonal(problem: Problem, curvatures: Array, ridge: Array, active: Array) -> Array:
    design = problem.data.design
    if not problem.settings.wide:
        metric = inverse(gram(design, curvatures) + jnp.diag(ridge), active)
        return ((metric @ design) * design).sum(0) * curvatures
    # In the rows' own space, a column without penalty is one with almost none.
    products = gram(design.T, active / jnp.maximum(ridge, tolerance(1e-9)))
    return 1 - jnp.diagonal(square_inverse(products * curvatures + jnp.eye(len(products), dtype=products.dtype)))


@compiled()
def complexity(problem: Problem, lams: Array, coefs: Array) -> tuple[Array, Array]:
    """Return the effective degrees of freedom, the trace of the hat matrix on the active set, and the summed loss."""
    settings, data = problem.settings, problem.data
    fold = problem.whole_sample()

    def one(pair: tuple[Array, Array]) -> tuple[Array, Array]:
        lam, coef = pair
        index = (coef @ data.design + data.offset)[None]
        values, _, curvatures = row_derivatives(lambda index: settings.model.loss(index, data.y), index)
        active, ridge = fold.penalty.usable & ((coef != 0) | (fold.penalty.l1 == 0)), lam * fold.penalty.l2
        constant = settings.model.constant(data.y)
        values = values if constant is None else values + constant
        loss, curvatures = weigh(data.weights, values).sum(), weigh(fold.weights, curvatures[0, 0])
        if settings.mix == "lasso":
            return active.sum().astype(loss.dtype), loss
        return hat_diagonal(problem, curvatures, ridge, active).sum(), loss

    return lax.map(one, (lams, coefs))
