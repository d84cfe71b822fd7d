"""The penalized problem on one sample or training fold, and the route that solves it."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.sparse.linalg import cg

from jaxecon.data.sample import is_valid
from jaxecon.errors import Status
from jaxecon.index.chain_rule import row_derivatives, row_gradients
from jaxecon.index.model import Model
from jaxecon.numerics.elementwise import safe_divide, weigh
from jaxecon.numerics.factorizations import eigh
from jaxecon.numerics.linalg import gram
from jaxecon.rows.blocks import Rows, mean, unblock
from jaxecon.rows.reduction import concatenate_rows, map_rows, sum_rows
from jaxecon.runtime import platform
from jaxecon.runtime.compiling import compiled
from jaxecon.runtime.control import is_traced, pvary, rarely
from jaxecon.runtime.derivatives import Along, frozen, with_rule
from jaxecon.runtime.precision import tolerance
from jaxecon.solvers.driver import implicit
from jaxecon.solvers.l1.homotopy import lasso_path
from jaxecon.solvers.l1.proximal import Progress, follow
from jaxecon.solvers.l1.ridge import Pencil
from jaxecon.solvers.l1.working_set import SWAPS, Penalty, Smooth, WorkingSet

MAX_WORKING_SET = 6000
_FIRST_WORKING_SET = 176
_IN_CACHE = 2**15  # entries


@dataclasses.dataclass(frozen=True)
class Settings:
    """What selects the route. `mix` is "lasso", "ridge", or "net" for any other or a traced `l1_ratio`."""

    model: Model
    intercept: bool
    standardize: bool
    mix: str
    wide: bool

    @property
    def gaussian(self) -> bool:
        return self.model.quadratic


class Data(NamedTuple):
    """Rows in one run. The design is centered and scaled by constants, which keeps it well conditioned."""

    design: Array
    y: Array
    weights: Array
    offset: Array
    center: Array
    scale: Array
    level: Array  # what a Gaussian outcome was centered by
    valid: Array
    rough: Any = None  # the design's `rough_copy`, where the solver passes over it often


class Training(NamedTuple):
    """One fold's problem. Its weights sum to one; a narrow Gaussian problem is summed into `gram` and `moments`."""

    weights: Array
    penalty: Penalty
    start: Array
    size: Array  # of a gradient
    gram: Any
    moments: Any
    lost_digits: Any = False  # the rows held out made up nearly all of some column's squares


def rough_copy(design: Array) -> Array:
    """Return the design for passes that need few digits: in float32, unless it stays in cache anyway."""
    design = lax.stop_gradient(design)
    return design.astype(jnp.float32) if design.size > _IN_CACHE and platform.current().has_cache else design


@compiled("settings", "length")
def prepare(settings: Settings, rows: Rows, length: int) -> tuple[Data, Any]:
    """Return the data and the sums that each fold subtracts its own from."""
    fixed, total = frozen((rows, rows.weights.sum()))
    center = sum_rows(lambda block: block.X[0] @ block.weights, fixed) / total * settings.intercept
    center = center.at[0].set(0)
    squares = (
        sum_rows(lambda block: weigh(block.weights, jnp.square(block.X[0] - center[:, None])).sum(1), fixed) / total
    )
    varies = squares > tolerance(1e-28) * center**2
    scale = jnp.where(varies, jnp.sqrt(squares), 1)
    design = concatenate_rows(lambda block: (block.X[0] - center[:, None]) * (varies / scale)[:, None], rows, length)

    supported = map_rows(lambda block: settings.model.supports(block.y) | (block.weights == 0), rows).all()
    if settings.gaussian:
        rows = rows.less_offset()
        level = lax.stop_gradient(mean(rows, rows.y)) * settings.intercept
    else:
        level = lax.stop_gradient(settings.model.start(rows)[0]).reshape(())
    y, weights = unblock(rows.y - level * settings.gaussian, length), unblock(rows.weights, length)
    offset = jnp.zeros_like(y) if rows.offset is None else unblock(rows.offset, length)
    data = Data(design, y, weights, offset, center, scale, level, is_valid(rows) & supported & jnp.isfinite(level))
    if settings.mix != "ridge" if settings.wide else not settings.gaussian:
        data = data._replace(rough=rough_copy(design))
    return data, _sums(settings, lax.stop_gradient(data))


def _sums(settings: Settings, data: Data) -> dict[str, Array]:
    """Return the columns' first and second moments and, for a narrow Gaussian problem, the normal equations."""
    sums = {"first": data.design @ data.weights}
    if not settings.gaussian or settings.wide:
        return sums | {"second": (jnp.square(data.design) * data.weights).sum(1)}
    products = gram(data.design, data.weights)
    return sums | {"second": jnp.diagonal(products), "gram": products, "moments": data.design @ (data.weights * data.y)}


def held_out(data: Data, positions: Array) -> Data:
    """Return a fold's rows. A position past the end fills a fold that is short, and has no weight."""
    inside = jnp.minimum(positions, len(data.y) - 1)
    weights = data.weights[inside] * (positions < len(data.y))
    return data._replace(design=data.design[:, inside], y=data.y[inside], weights=weights, offset=data.offset[inside])


def _penalty(settings: Settings, data: Data, first: Array, second: Array, factors: Array, l1_ratio: Array) -> Penalty:
    """Return the penalty, given the columns' first and second moments in the fold."""
    variance = second - first**2
    varies = variance > tolerance(1e-13) * second
    usable = varies | (jnp.arange(len(first)) == 0) if settings.intercept else second > 0
    spread = (
        jnp.sqrt(jnp.where(varies, variance, jnp.where(usable, second, 1))) if settings.standardize else 1 / data.scale
    )
    return Penalty(l1_ratio * factors * spread, (1 - l1_ratio) * factors * spread**2, spread, usable)


def training(settings: Settings, data: Data, sums: Any, positions: Array, factors: Array, l1_ratio: Array) -> Training:
    """Set up the problem without the rows at `positions`."""
    weights = data.weights.at[positions].set(0, mode="drop")
    total = weights.sum()
    weights = weights / total
    lost_digits: Any = False
    if sums is None:  # the differentiable route
        own = _sums(dataclasses.replace(settings, wide=True), data._replace(weights=weights))
    else:
        held = held_out(data, positions)
        own = jax.tree.map(lambda whole, part: (whole - part) / total, sums, _sums(settings, held))
        # The outcome is one more column, if it is summed.
        y = data.y * settings.gaussian
        means = jnp.append(own["first"].at[0].set(0), y @ weights) * settings.intercept
        left = jnp.append(own["second"], jnp.square(y) @ weights) - means**2
        whole = jnp.append(sums["second"], jnp.square(y) @ data.weights)
        lost_digits = held.weights.any() & ~jnp.all(total * left >= tolerance(1e-4) * whole)
    first, second, products, moments = own["first"], own["second"], own.get("gram"), own.get("moments")
    penalty = _penalty(settings, data, first, second, factors, l1_ratio)
    start = jnp.zeros_like(first).at[0].set(data.level * (settings.intercept and not settings.gaussian))
    return Training(weights, penalty, start, jnp.sqrt(jnp.square(data.y) @ weights), products, moments, lost_digits)


class _ByRow(NamedTuple):
    """The weighted loss's derivatives in each row's index."""

    gradients: Array
    curvatures: Array
    fitted: Array  # the index


def smooth_part(settings: Settings, data: Data, fold: Training, screened: bool) -> Smooth:
    """Return the mean loss in the solver's terms."""
    if fold.gram is not None:

        def from_sums(products: Array, coef: Array) -> tuple[Array, Array, Any]:
            descent = fold.moments - products @ coef
            return -coef @ (fold.moments + descent) / 2, descent, ()

        def moved_sums(by_row: Any, step: Array) -> tuple[Array, Any]:
            return -(fold.gram @ step), by_row

        return Smooth(fold.gram, from_sums, lambda products, *_: products, moved_sums, None, None, fold.size, True)

    def from_rows(design: Array, coef: Array) -> tuple[Array, Array, Any]:
        index = (coef @ design + data.offset)[None]
        parts = row_derivatives(lambda index: settings.model.loss(index, data.y), index)
        values, gradients, curvatures = (weigh(fold.weights, part.reshape(-1)) for part in parts)
        return values.sum(), -(design @ gradients), _ByRow(gradients, curvatures, index)

    def hessian(some: Array, others: Array | None, by_row: _ByRow) -> Array:
        return gram(some, by_row.curvatures) if others is None else (some * by_row.curvatures) @ others.T

    def moved(by_row: _ByRow, step: Array) -> tuple[Array, _ByRow]:
        index = by_row.fitted + step.astype(data.rough.dtype) @ data.rough
        gradients = weigh(fold.weights, row_gradients(lambda index: settings.model.loss(index, data.y), index)[0][0])
        change = descent(data.rough, by_row._replace(gradients=gradients - by_row.gradients))
        return change, _ByRow(gradients, by_row.curvatures, index)

    def descent(columns: Array, by_row: _ByRow) -> Array:
        return -(columns @ by_row.gradients.astype(columns.dtype))

    return Smooth(
        data.design, from_rows, hessian, moved, descent if screened else None, data.rough, fold.size, settings.gaussian
    )


@compiled("settings", "capacity")
def _follow(
    settings: Settings, data: Data, fold: Training, lams: Array, progress: Any, capacity: int | None, active: Array
) -> Progress:
    total = len(fold.start)
    smooth = smooth_part(settings, data, fold, capacity is not None)
    if progress is None or capacity is None:
        progress = Progress.at_start(
            WorkingSet.first(smooth, fold.penalty, fold.start, lams[0], capacity or total), len(lams), total
        )
    else:
        progress = progress._replace(working=progress.working.grown(capacity, total))
    return follow(smooth, fold.penalty, lams, pvary(progress, (data, fold, lams)), active)


def _iterated(settings: Settings, data: Data, fold: Training, lams: Array, active: Array) -> tuple[Array, Array]:
    """Take the general route. On concrete wide data the working set starts small and grows."""
    size, n = data.design.shape
    usual = n + 3 * SWAPS if settings.mix == "lasso" else min(4 * n + 3 * SWAPS, MAX_WORKING_SET)
    capacity = usual if is_traced(data, fold, lams) else min(_FIRST_WORKING_SET, usual)
    if not settings.wide or size < capacity + 2 * SWAPS:
        return _follow(settings, data, fold, lams, None, None, active)[:2]
    progress, most = _follow(settings, data, fold, lams, None, capacity, active), min(size + 2 * SWAPS, MAX_WORKING_SET)
    while not is_traced(progress) and int(progress.done) < len(lams) and capacity < most:
        capacity = min(int(2.2 * capacity), usual if capacity < usual else most, most)
        progress = _follow(settings, data, fold, lams, progress, capacity, active)
    return progress[:2]


@compiled("settings")
def _directly(settings: Settings, fold: Training, lams: Array, valid: Array) -> tuple[tuple[Array, Array], Array]:
    """Solve a narrow Gaussian lasso or ridge for all lambdas at once, and say if that needs repair."""
    assert fold.gram is not None and fold.moments is not None
    penalty = fold.penalty
    if settings.mix == "lasso":
        coefs = lasso_path(fold.gram, fold.moments, penalty.l1, penalty.usable, lams)
    else:
        coefs = Pencil.of(fold.gram, penalty.l2, penalty.usable).path(fold.gram, fold.moments, penalty.l2, lams)
    optimal = penalty.violation(lams[:, None], coefs, fold.moments - coefs @ fold.gram, fold.size) <= 1
    return (coefs, jnp.zeros(len(lams), jnp.int32)), valid & ~optimal.all()


@compiled("settings", "free")
def in_row_space(settings: Settings, data: Data, fold: Training, free: tuple[int, ...]) -> tuple[Data, Training, Array]:
    """Restate a wide ridge problem on its free columns and n others. Also return the map back from those n."""
    reach = jnp.where(fold.penalty.usable, safe_divide(1, fold.penalty.l2), 0)
    values, vectors = eigh(gram(data.design.T, reach))
    keep = values > tolerance(1e-14) * values[-1]
    norms = jnp.linalg.norm(vectors * jnp.sqrt(fold.weights.max()), axis=0)
    own = jnp.array(free, int)
    design = jnp.concatenate([data.design[own], vectors.T * (keep / norms)[:, None]])
    l2 = jnp.concatenate([jnp.zeros(len(free), values.dtype), safe_divide(1.0 * keep, values * norms**2)])
    penalty = Penalty(
        0 * l2,
        l2,
        jnp.concatenate([fold.penalty.spread[own], l2[len(free) :]]),
        jnp.concatenate([fold.penalty.usable[own], keep]),
    )
    narrow = data._replace(design=design, weights=fold.weights, rough=rough_copy(design))
    sums = _sums(dataclasses.replace(settings, wide=False), narrow)
    start = jnp.concatenate([fold.start[own], jnp.zeros_like(values)])
    return (
        narrow,
        Training(fold.weights, penalty, start, fold.size, sums.get("gram"), sums.get("moments")),
        vectors.T * safe_divide(1.0 * keep, values * norms)[:, None],
    )


@compiled("free")
def _from_row_space(coefs: Array, back: Array, data: Data, fold: Training, free: tuple[int, ...]) -> Array:
    reach = jnp.where(fold.penalty.usable, safe_divide(1, fold.penalty.l2), 0)
    return (coefs[:, len(free) :] @ back @ data.design.T * reach).at[:, jnp.array(free, int)].set(coefs[:, : len(free)])


def solve(settings: Settings, data: Data, fold: Training, lams: Array, free: tuple[int, ...]) -> tuple[Array, Array]:
    """Return the working coefficients and a status for each lambda, largest first. They have no derivatives."""
    if settings.wide and settings.mix == "ridge":
        narrow, reduced, back = in_row_space(settings, data, fold, free)
        coefs, status = solve(dataclasses.replace(settings, wide=False), narrow, reduced, lams, ())
        return _from_row_space(coefs, back, data, fold, free), status
    if fold.gram is None or settings.mix == "net":
        return _iterated(settings, data, fold, lams, data.valid)
    found, doubtful = _directly(settings, fold, lams, data.valid)
    return rarely(doubtful, lambda held: _iterated(settings, *held), (data, fold, lams, doubtful), found)


def with_derivatives(
    settings: Settings,
    data: Data,
    positions: Array,
    factors: Array,
    l1_ratio: Array,
    lams: Array,
    coefs: Array,
) -> Array:
    """Differentiate solutions through their optimality conditions on the active set."""

    def rule(coefs: Array, along: Along, *_: Any) -> Array:
        def by_conditions(data: Data, positions: Array, factors: Array, l1_ratio: Array, lams: Array) -> Array:
            fold = training(settings, data, None, positions, factors, l1_ratio)

            def one(pair: tuple[Array, Array]) -> Array:
                lam, known = pair
                active = fold.penalty.usable & ((known != 0) | (fold.penalty.l1 == 0))
                solve = _conjugate_gradients if settings.wide else None
                return implicit(condition, known, active, active, jnp.sign(known), lam, data, fold, solve=solve)

            return lax.map(one, (lams, pvary(frozen(coefs), (data, lams))))

        return along(by_conditions)

    def condition(coef: Array, active: Array, signs: Array, lam: Array, data: Data, fold: Training) -> Array:
        coef = jnp.where(active, coef, 0)
        descent = smooth_part(settings, data, fold, False).evaluate(data.design, coef)[1]
        return active * (lam * (fold.penalty.l1 * signs + fold.penalty.l2 * coef) - descent)

    return with_rule(coefs, rule, data, positions, factors, l1_ratio, lams)


def _conjugate_gradients(hessian_times: Callable[[Array], Array], vector: Array, free: Array) -> Array:
    def solve(operator: Callable[[Array], Array], vector: Array) -> Array:
        return cg(operator, vector, tol=tolerance(1e-13), maxiter=20 * len(free))[0]

    return lax.custom_linear_solve(lambda v: hessian_times(v) + v * ~free, vector, solve, symmetric=True)


def to_original(settings: Settings, data: Data, coefs: Array, status: Array) -> tuple[Array, Array]:
    """Return the coefficients on the data's own scale, with NaN where no estimate exists."""
    coefs = coefs / data.scale
    if settings.intercept:
        coefs = coefs.at[..., 0].add(data.level * settings.gaussian - coefs @ data.center)
    status = jnp.where(data.valid, status, int(Status.BAD_INPUT))
    return jnp.where(((status == Status.BAD_INPUT) | (status == Status.SEPARATED))[..., None], jnp.nan, coefs), status
