"""Fit any index model by maximum likelihood."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxecon.core.optimum import Optimum
from jaxecon.core.state import FitState, finish
from jaxecon.covariance.requests import Request
from jaxecon.data import columns
from jaxecon.data.names import distinct
from jaxecon.data.sample import Sample, is_valid
from jaxecon.data.table import by_name
from jaxecon.errors import InputError, Status
from jaxecon.index.loss import LIMIT, IndexLoss, IndexScorer
from jaxecon.index.model import Model
from jaxecon.index.prediction import Predictor
from jaxecon.index.search import Null, Search, fit_null, search, slope_mask
from jaxecon.numerics.elementwise import weigh
from jaxecon.results.fit import Fit, Info
from jaxecon.rows.blocks import Rows, map_rows, sum_rows
from jaxecon.rows.passes import row_compiled
from jaxecon.runtime.compiling import compiled
from jaxecon.runtime.control import is_traced, pvary
from jaxecon.runtime.derivatives import frozen
from jaxecon.runtime.precision import real
from jaxecon.solvers.smooth.minimize import Options, attach_derivatives


def fit_likelihood(
    model: Model,
    sample: Sample,
    rows: Rows,
    request: Request,
    options: Options,
    start: Any = None,
    *,
    scale: Any = None,
    predictor: Any = None,
    response: Any = None,
) -> Fit:
    """Maximize the likelihood of `rows`, the packed sample. `scale` is passed to the model's `constrain`."""
    names = distinct(model.names(tuple(coding.names for coding in sample.codings)))
    intercepts = sample.intercepts(rows)
    estimator, vcov_name = request.resolve(sample)
    raw_start = None if start is None else model.unconstrain(jnp.asarray(read_start(start, names)), scale)
    rows = rows._replace(weights=pvary(rows.weights, (rows, raw_start)))

    valid = _is_valid(model, rows) if is_traced(rows, raw_start) else np.True_
    null = None if model.convex else fit_null(model, rows, intercepts)
    found = search(model, frozen(rows), intercepts, frozen(raw_start), options, valid, null=frozen(null))
    if start is not None and not is_traced(found) and int(found.minimum.status) == Status.BAD_INPUT:
        raise InputError("The likelihood is not finite at start.")
    rows = rows._replace(limits=found.limits)
    optimum = summarize_search(rows, found._replace(limits=None), intercepts, scale, null)

    response = None if response is None else sample.layout.pack(response)
    predictor = predictor or Predictor.of(model, sample)
    info = Info(
        model.title,
        sample.outcome,
        names,
        "likelihood",
        predictor,
        vcov_name,
        sample.weighting(),
        None,
        model.remarks(),
    )
    return finish(info, FitState(sample, rows, optimum, request, response, problem=scale), estimator)


def read_start(start: Any, names: tuple[str, ...]) -> Any:
    """Return starting coefficients as numbers."""
    start, size = by_name(start, names, "start"), len(names)
    values = columns.numeric(columns.normalize(columns.vector(start, "start"), "start"), "start")
    if len(values) != size:
        raise InputError(f"start has {len(values)} values, but the model has {size} coefficients.")
    columns.require_finite(values, "start")
    return values.astype(real())


@compiled("model")
def _is_valid(model: Model, rows: Rows) -> Array:
    possible = jnp.stack([jnp.isfinite(start).all() for start in model.start(rows)]).all()
    supported = map_rows(lambda block: model.supports(block.y) | (block.weights == 0), rows)
    return is_valid(rows) & supported.all() & possible


@row_compiled("intercepts")
def summarize_search(rows: Rows, found: Search, intercepts: tuple[bool, ...], scale: Any, null: Null | None) -> Optimum:
    loss, minimum = found.loss, found.minimum
    model, keep, to_raw = loss.model, loss.keep(rows), loss.to_raw(rows)
    theta, value, bread = attach_derivatives(
        IndexLoss.objective, minimum.theta, minimum.value, minimum.hessian, keep, loss, rows
    )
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

    constant = model.summed_constant(rows)
    slopes = slope_mask(model, rows, intercepts)
    stats = {
        "loglik": -value - constant,
        "loglik_null": -(null or fit_null(model, rows._replace(limits=None), intercepts)).value - constant,
        "n_params": found.independent.sum(),
        "total_weight": rows.weights.sum(),
    }

    def statistics(block: Rows) -> dict[str, Array]:
        by_row = model.statistics(loss.margins(loss.view(block).at(theta), block), block.y)
        return {name: weigh(block.weights, values).sum() for name, values in by_row.items()}

    stats |= sum_rows(statistics, rows)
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
        slopes=slopes & found.independent,
        # A triangular rotation keeps one design's slopes apart from its intercept, but not several designs'.
        to_slopes=None if loss.basis is None or model.widths() == (1,) else loss.basis.rotation,
    )
