"""Where the search for a maximum begins: the model without slopes, other peaks, and the fit to a subsample."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxecon.errors import Status
from jaxecon.index.loss import IndexLoss
from jaxecon.index.model import Model
from jaxecon.index.objective import IndexObjective
from jaxecon.index.separation import is_long
from jaxecon.rows.blocks import Rows, unblock
from jaxecon.rows.reduction import stepwise
from jaxecon.runtime.compiling import compiled
from jaxecon.runtime.control import namespace, pvary
from jaxecon.runtime.derivatives import frozen
from jaxecon.runtime.precision import tolerance
from jaxecon.solvers.smooth.minimize import attach_derivatives
from jaxecon.solvers.smooth.newton import Local, Minimum, newton

_THINNING = 16
_WORTH_A_BORROWED_HESSIAN = 16  # coefficients; with fewer, a Hessian costs little more than a gradient


@compiled("model", "intercepts")
def default_start(model: Model, rows: Rows, intercepts: tuple[bool, ...]) -> Array:
    """Return raw coefficients with all slopes zero."""
    return _with_zero_slopes(model, rows, intercepts, model.start(rows))


def _with_zero_slopes(model: Model, rows: Rows, intercepts: tuple[bool, ...], starts: tuple[Array, ...]) -> Array:
    parts = []
    for X, width, intercept, start in zip(rows.X, model.widths(), intercepts, starts, strict=False):
        zeros = jnp.zeros((width if X.ndim == 3 else 1, X.shape[-2]), X.dtype)
        parts.append((zeros.at[:, 0].set(start) if intercept else zeros).ravel())
    return pvary(jnp.concatenate([*parts, *starts[len(rows.X) :]]), rows)


@compiled("model", "intercepts")
def all_starts(model: Model, rows: Rows, intercepts: tuple[bool, ...]) -> Array:
    starts = (model.start(rows), *model.other_starts(rows))
    return jnp.stack([_with_zero_slopes(model, rows, intercepts, start) for start in starts])


class Null(NamedTuple):
    """The best fit with all slopes zero."""

    raw: Array  # in the full model's coefficients
    value: Array


def slope_mask(model: Model, rows: Rows, intercepts: tuple[bool, ...]) -> np.ndarray:
    """Mark the raw coefficients that are neither intercepts nor ancillary."""
    masks = [
        np.tile(np.arange(X.shape[-2]) >= intercept, width if X.ndim == 3 else 1)
        for X, width, intercept in zip(rows.X, model.widths(), intercepts, strict=False)
    ]
    return np.pad(np.concatenate(masks), (0, len(model.ancillary_names()) - model.absorbs_intercept))


@stepwise("model", "intercepts")
def fit_null(model: Model, rows: Rows, intercepts: tuple[bool, ...]) -> Null:
    slopes, rows = slope_mask(model, rows, intercepts), rows._replace(X=_first_columns(rows.X, intercepts))
    loss, theta = IndexLoss(model, (None,) * len(rows.X)), default_start(model, rows, intercepts)
    if len(theta) == 0 or (model.null_is_start and rows.offset is None and all(intercepts)):
        value = IndexObjective.of(loss, rows).value(theta)
    else:
        free, rough = np.ones(len(theta), bool), tolerance(1e-5)  # the value is then off by its cube
        objective = IndexObjective.of(loss, frozen(rows)).newton
        least = newton(objective, frozen(theta), free, rough, 100, convex=model.convex, guarded=False)
        theta, value, _ = attach_derivatives(
            IndexObjective.of, least.theta, least.value, least.hessian, free, loss, rows
        )
    return Null(np.eye(len(slopes), dtype=theta.dtype)[:, ~slopes] @ namespace(theta)[1], value)


@compiled("intercepts")
def _first_columns(designs: tuple[Array, ...], intercepts: tuple[bool, ...]) -> tuple[Array, ...]:
    return tuple(X[..., : int(has), :] for X, has in zip(designs, intercepts, strict=True))


def has_rows_to_spare(size: int, rows: Rows) -> bool:
    """Say whether the early iterations for so many coefficients are better made on a subsample."""
    return rows.weights.size > 64 * _THINNING * max(size, 32)


def subsample_start(loss: IndexLoss, theta: Array, rows: Rows, valid: Array) -> Array:
    """Make the early iterations on a few rows from every block, then use their Hessian on all rows."""
    rough, settled, shear = _on_subsample(loss, theta, rows, valid)
    if len(theta) < _WORTH_A_BORROWED_HESSIAN:
        return rough.theta
    uncentered, to_raw = IndexObjective.of(loss.uncentered(), rows), namespace(shear)[1]

    def borrowed(theta: Array) -> Local:
        value, gradient = uncentered.first_order(to_raw @ namespace(theta)[1])
        return Local(value, gradient @ to_raw, rough.hessian, uncentered.scale)

    free = np.ones(len(theta), bool)
    near = newton(borrowed, rough.theta, free, tolerance(1e-9), 7, convex=True, guarded=False, active=settled)
    return near.theta


@compiled()
def _on_subsample(loss: IndexLoss, theta: Array, rows: Rows, valid: Array) -> tuple[Minimum, Array, Array]:
    """Return the fit, with its Hessian scaled up to all rows, or else the start; which it is; and the loss's shear."""
    thinned = jax.tree.map(lambda leaf: unblock(leaf[..., : max(leaf.shape[-1] // _THINNING, 1)])[None], rows)
    objective, free = IndexObjective.of(loss, thinned), loss.keep(rows)
    rough = newton(objective.newton, theta, free, 1e-3, 12, convex=loss.model.convex, guarded=True, active=valid)
    settled = (rough.status == Status.OK) & ~is_long(loss, rough.theta, rough.step, thinned, 0.05)
    hessian = rough.hessian * (loss.model.curvature_scale(rows) / objective.scale)
    return rough._replace(theta=jnp.where(settled, rough.theta, theta), hessian=hessian), settled, loss.shear(rows)
