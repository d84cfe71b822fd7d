"""A penalized path: its grid of lambdas, its cross-validation, and what is asked of it later."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxecon.engine import penalized
from jaxecon.engine.indices import row_derivatives
from jaxecon.engine.penalized import Data, Settings, Training
from jaxecon.errors import Status
from jaxecon.numerics.control import is_traced, kernel, ratio, shadow
from jaxecon.numerics.linalg import gram, inverse
from jaxecon.numerics.parallel import inside_a_trace, map_on_cores
from jaxecon.numerics.precision import tolerance
from jaxecon.numerics.rows import weigh
from jaxecon.solvers.ridge import Pencil

_BATCHED_FOLD_ENTRIES = 2**18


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

    def differentiable(self, positions: Any, lams: Array, coefs: Array) -> Array:
        return penalized.with_derivatives(self.settings, self.data, positions, self.factors, self.l1_ratio, lams, coefs)


@kernel()
def _training(problem: Problem, positions: Array) -> Training:
    problem = lax.stop_gradient(problem)
    return penalized.training(
        problem.settings, problem.data, problem.sums, positions, problem.factors, problem.l1_ratio
    )


def _solve(positions: Any, problem: Problem, lams: Array) -> tuple[Array, Array]:
    """Solve without the rows at `positions`, for lambdas in falling order."""
    fold, traced = _training(problem, positions), is_traced(problem, lams)
    data, fixed = lax.stop_gradient((problem.data, lams)) if traced else (problem.data, lams)
    coefs, status = penalized.solve(problem.settings, data, fold, fixed, problem.known_free())
    return problem.differentiable(positions, lams, coefs) if traced else coefs, status


@kernel("count", "traced")
def automatic_grid(problem: Problem, count: int, smallest: Array, traced: bool) -> Array:
    """Return log-spaced lambdas, from the least at which every penalized coefficient is zero."""
    settings, data = problem.settings, problem.data
    fold = penalized.training(
        settings,
        data,
        None if traced else problem.sums,
        problem.no_rows(),
        problem.factors,
        jnp.ones_like(problem.l1_ratio),
    )
    null = fold.start
    if problem.free is None or len(problem.free) > settings.intercept or not settings.gaussian:
        null = _fit_without_penalized(problem, fold, traced)
    elif settings.intercept:
        null = null.at[0].set(data.y @ fold.weights)
    descent = penalized.smooth_part(settings, data, fold._replace(gram=None), False).evaluate(data.design, null)[1]
    highest = (ratio(jnp.abs(descent), fold.penalty.l1) * fold.penalty.usable).max() / jnp.maximum(
        problem.l1_ratio, 1e-3
    )
    if not settings.gaussian:  # the null fit is iterative, and its error must not let the first term in
        highest *= 1 + tolerance(1e-8)
    return highest * smallest ** jnp.linspace(0, 1, count, dtype=highest.dtype)


def _fit_without_penalized(problem: Problem, fold: Training, traced: bool) -> Array:
    """Fit the free columns alone, or all columns with the others barred if the penalty factors are traced."""
    own = np.arange(len(fold.start)) if problem.free is None else np.array(problem.free, int)
    if not len(own):
        return fold.start
    data = problem.data._replace(center=problem.data.center[own], scale=problem.data.scale[own])
    data = data._replace(design=problem.data.design[own] * (problem.factors[own] == 0)[:, None])
    data = data._replace(rough=penalized.rough_copy(data.design))
    settings = dataclasses.replace(problem.settings, mix="net", wide=problem.settings.wide and problem.free is None)
    small = Problem(data, None, problem.factors[own], jnp.ones_like(problem.l1_ratio), settings, ())
    lams = jnp.ones(1, fold.start.dtype) * tolerance(1e-6) * lax.stop_gradient(fold.size)
    coefs = penalized.solve(settings, lax.stop_gradient(data), _training(small, small.no_rows()), lams, ())[0]
    return fold.start.at[own].set((small.differentiable(small.no_rows(), lams, coefs) if traced else coefs)[0])


def row_errors(settings: Settings, data: Data, coefs: Array) -> Array:
    """Return each row's squared error or deviance, `(lams, rows)`."""
    index = (coefs @ data.design + data.offset)[None]
    return 2 * (settings.model.loss(index, data.y) - settings.model.least_loss(data.y))


@kernel()
def _held_out_error(problem: Problem, positions: Array, coefs: Array) -> tuple[Array, Array]:
    held = penalized.held_out(problem.data, positions)
    weight = held.weights.sum()
    return ratio(weigh(held.weights, row_errors(problem.settings, held, coefs)).sum(1), weight), weight


def _solve_and_score(positions: Any, problem: Problem, lams: Array) -> tuple[Array, Array, Array, Array]:
    coefs, status = _solve(positions, problem, lams)
    return coefs, status, *_held_out_error(problem, positions, coefs)


class Solved(NamedTuple):
    coefs: Array  # on the original scale
    status: Array
    working: Array
    validation: tuple[Array, Array] | None  # the cross-validated error and its standard error


def solve_path(problem: Problem, lams: Array, folds: Any) -> Solved:
    """Solve for falling lambdas. `folds` is None, `"loo"`, or each fold's positions as the rows of an array."""
    if folds is None or isinstance(folds, str):
        coefs, status = _solve(problem.no_rows(), problem, lams)
        validation = None if folds is None else _leave_one_out(problem, lams, coefs)
        return _finish(problem, coefs, status, validation)
    # The whole sample is one more fold, with nothing held out.
    positions = np.concatenate([np.full_like(folds[:1], len(problem.data.y)), folds])
    if not is_traced(problem, lams) and not inside_a_trace():
        whole = []  # the folds' own coefficients would take several times the memory of a wide design

        def score(own: np.ndarray) -> tuple[Array, ...]:
            coefs, *scores = _solve_and_score(own, problem, lams)
            if own[0] == len(problem.data.y):
                whole.append(coefs)
            return tuple(scores)

        scores = map_on_cores(score, positions, ())
        return _pool_folds(problem, whole[0], *scores)
    if len(positions) * len(problem.factors) ** 2 <= _BATCHED_FOLD_ENTRIES:
        found = jax.vmap(_solve_and_score, (0, None, None))(positions, problem, lams)
    else:
        found = lax.map(lambda own: _solve_and_score(own, problem, lams), positions)
    return _pool_folds(problem, found[0][0], *found[1:])


@kernel()
def _finish(problem: Problem, coefs: Array, status: Array, validation: Any) -> Solved:
    return Solved(*penalized.to_original(problem.settings, problem.data, coefs, status), coefs, validation)


def _pooled(errors: Array, weights: Array) -> tuple[Array, Array]:
    shares = weights / weights.sum()
    error = shares @ errors
    return error, jnp.sqrt(shares @ jnp.square(errors - error) / ((weights > 0).sum() - 1))


@kernel()
def _pool_folds(problem: Problem, coefs: Array, status: Array, errors: Array, weights: Array) -> Solved:
    worst = jnp.where(status[0] == Status.OK, status.max(0), status[0])
    solved = _finish(problem, coefs, status[0], _pooled(errors[1:], weights[1:]))
    return solved._replace(status=jnp.where(problem.data.valid, worst, solved.status))


@kernel()
def _leave_one_out(problem: Problem, lams: Array, coefs: Array) -> tuple[Array, Array]:
    """Divide each residual of a Gaussian ridge by one less its leverage."""
    data, fold = lax.stop_gradient(problem.data), _training(problem, problem.no_rows())
    if problem.settings.wide:
        data, fold, _ = penalized.in_row_space(problem.settings, data, fold, problem.known_free())
    assert fold.gram is not None
    pencil = Pencil.of(fold.gram, fold.penalty.l2, fold.penalty.usable)
    leverage = pencil.gains(lams) @ jnp.square(pencil.vectors.T @ data.design) * fold.weights
    leverage = shadow(leverage, _leverages(problem, lams))
    return _pooled(
        (row_errors(problem.settings, problem.data, coefs) / jnp.square(1 - leverage)).T, problem.data.weights
    )


def _leverages(problem: Problem, lams: Array) -> Array:
    data = problem.data
    fold = penalized.training(problem.settings, data, None, problem.no_rows(), problem.factors, problem.l1_ratio)
    return lax.map(lambda lam: _hat_diagonal(problem, fold.weights, lam * fold.penalty.l2, fold.penalty.usable), lams)


def _hat_diagonal(problem: Problem, curvatures: Array, ridge: Array, active: Array) -> Array:
    design = problem.data.design
    if not problem.settings.wide:
        metric = inverse(gram(design, curvatures) + jnp.diag(ridge), active)
        return ((metric @ design) * design).sum(0) * curvatures
    # In the rows' own space, a column without penalty is one with almost none.
    products = gram(design.T, active / jnp.maximum(ridge, tolerance(1e-9)))
    return 1 - jnp.diagonal(jnp.linalg.inv(products * curvatures + jnp.eye(len(products), dtype=products.dtype)))


@kernel()
def complexity(problem: Problem, lams: Array, coefs: Array) -> tuple[Array, Array]:
    """Return the effective degrees of freedom, the trace of the hat matrix on the active set, and the summed loss."""
    settings, data = problem.settings, problem.data
    fold = penalized.training(settings, data, None, problem.no_rows(), problem.factors, problem.l1_ratio)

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
        return _hat_diagonal(problem, curvatures, ridge, active).sum(), loss

    return lax.map(one, (lams, coefs))
