"""Fit any index model by maximum likelihood."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxecon.core.optimum import Optimum
from jaxecon.data.sample import is_valid
from jaxecon.errors import Status
from jaxecon.index.loss import LIMIT, IndexLoss
from jaxecon.index.model import Model
from jaxecon.index.objective import IndexObjective, IndexScorer
from jaxecon.index.search import Search, search
from jaxecon.index.starts import Null, fit_null, slope_mask
from jaxecon.numerics.elementwise import weigh
from jaxecon.rows.blocks import Rows
from jaxecon.rows.reduction import map_rows, stepwise, sum_rows
from jaxecon.runtime.compiling import compiled
from jaxecon.runtime.control import is_traced, pvary
from jaxecon.runtime.derivatives import frozen
from jaxecon.solvers.smooth.minimize import Options, attach_derivatives


def maximize(
    model: Model, rows: Rows, intercepts: tuple[bool, ...], start: Array | None, options: Options, scale: Any
) -> tuple[Rows, Optimum]:
    """Return the rows with their limits, and the optimum. `scale` is passed to the model's `constrain`."""
    rows = rows._replace(weights=pvary(rows.weights, (rows, start)))
    valid = _is_valid(model, rows) if is_traced(rows, start) else np.True_
    null = None if model.convex else fit_null(model, rows, intercepts)
    found = search(model, frozen(rows), intercepts, frozen(start), options, valid, null=frozen(null))
    rows = rows._replace(limits=found.limits)
    return rows, summarize_search(rows, found._replace(limits=None), intercepts, scale, null)


@compiled("model")
def _is_valid(model: Model, rows: Rows) -> Array:
    possible = jnp.stack([jnp.isfinite(start).all() for start in model.start(rows)]).all()
    supported = map_rows(lambda block: model.supports(block.y) | (block.weights == 0), rows)
    return is_valid(rows) & supported.all() & possible


@stepwise("intercepts")
def summarize_search(rows: Rows, found: Search, intercepts: tuple[bool, ...], scale: Any, null: Null | None) -> Optimum:
    """Attach derivatives and the fit statistics to the end of a search."""
    loss, minimum = found.loss, found.minimum
    keep = np.ones(len(minimum.theta), bool) if loss.basis is None else loss.basis.keep
    theta, value, bread = attach_derivatives(
        IndexObjective.of, minimum.theta, minimum.value, minimum.hessian, keep, loss, rows
    )
    null = null or fit_null(loss.model, rows._replace(limits=None), intercepts)
    sums = sum_rows(_statistics, rows, loss, theta)
    return _optimum(rows, found, theta, value, bread, null.value, sums, intercepts, scale)


def _statistics(block: Rows, loss: IndexLoss, theta: Array) -> tuple[dict[str, Array], Array]:
    by_row = loss.model.statistics(loss.margins(loss.view(block).at(theta), block), block.y)
    sums = {name: weigh(block.weights, values).sum() for name, values in by_row.items()}
    return sums | {"total_weight": block.weights.sum()}, jnp.asarray(loss.model.summed_constant(block))


@compiled("intercepts")
def _optimum(
    rows: Rows,
    found: Search,
    theta: Array,
    value: Array,
    bread: Array,
    null_value: Array,
    sums: tuple[dict[str, Array], Array],
    intercepts: tuple[bool, ...],
    scale: Any,
) -> Optimum:
    loss, minimum, (stats, constant) = found.loss, found.minimum, sums
    model, keep, to_raw = loss.model, loss.keep(rows), loss.to_raw(rows)
    raw, status = to_raw @ theta, minimum.status
    unbounded = ((loss.null(rows) != 0) & found.independent).any(1) & found.independent
    at_boundary = jnp.zeros_like(keep)
    if rows.limits is not None:
        limited = (rows.limits != 0).any((0, 2))
        if model.boundary_margin is not None:
            at_boundary = at_boundary.at[-1].set(limited[model.boundary_margin])
            raw, limited = jnp.where(at_boundary, -LIMIT, raw), limited.at[model.boundary_margin].set(False)
        status = jnp.where(limited.any() & (status == Status.OK), int(Status.SEPARATED), status)
        unbounded = unbounded & ~at_boundary & limited.any()

    stats |= {"loglik": -value - constant, "loglik_null": -null_value - constant, "n_params": found.independent.sum()}
    if model.boundary_margin is not None:
        stats["at_boundary"] = at_boundary.any()
    return Optimum.mapped(
        lambda raw: model.constrain(raw, scale),
        raw,
        to_raw,
        collinear=~found.independent,
        unbounded=unbounded,
        scorer=IndexScorer(loss, theta),
        theta=theta,
        bread=bread,
        keep=keep,
        rank=found.independent.sum(),
        objective=value + constant,
        status=status,
        n_iter=minimum.n_iter,
        stats=stats,
        independent=found.independent,
        null=loss.null(rows),
        tested=slope_mask(model, rows, intercepts) & found.independent,
        # A triangular rotation keeps one design's slopes apart from its intercept, but not several designs'.
        to_tested=None if loss.basis is None or model.widths() == (1,) else loss.basis.rotation,
    )
