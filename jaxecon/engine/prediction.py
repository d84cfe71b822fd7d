"""Predictions of an index model, in the sample and on new data."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxecon.data import columns
from jaxecon.data.layout import Layout
from jaxecon.data.matrix import MatrixCoding
from jaxecon.data.records import pack_records
from jaxecon.data.sample import PerRow, Sample
from jaxecon.data.table import Table, is_table
from jaxecon.engine.derived import estimates, over_batch, usable_coef
from jaxecon.engine.index_loss import LIMIT
from jaxecon.engine.indices import Indices
from jaxecon.engine.model import Model
from jaxecon.engine.scenarios import Scenarios
from jaxecon.errors import InputError, choose
from jaxecon.numerics.basis import departure
from jaxecon.numerics.compiling import kernel
from jaxecon.numerics.control import is_traced, namespace
from jaxecon.numerics.precision import real
from jaxecon.numerics.rows import Rows, map_rows
from jaxecon.results.display import derived
from jaxecon.results.estimates import Estimates
from jaxecon.results.fit import Fit


def regression_indices(model: Model, designs: tuple[Array, ...]) -> Indices:
    """Return the map from reported coefficients to the indices that have regressors."""
    designs = (designs[0][1:], *designs[1:]) if model.absorbs_intercept else designs
    return Indices(designs, model.widths()[: len(designs)])


def indices_at(model: Model, coef: Array, block: Rows) -> Array:
    """Return a block's indices. Those of separated rows are at their limits."""
    indices = regression_indices(model, block.X).at(coef)
    if block.offset is not None:
        indices += model.offset_loading()[: len(indices), None] * block.offset
    if block.limits is None:
        return indices
    limits = block.limits[: len(indices)]
    return jnp.where(limits == 0, indices, LIMIT * limits)


def response(model: Model, kind: str, coef: Array, indices: Array, setting: Any) -> Array:
    """Return a prediction as `(outcomes, rows)`."""
    return indices if kind == "index" else jnp.atleast_2d(model.predict(kind, indices, coef, setting))


def unidentified(model: Model, null: Array | None, designs: tuple[Array, ...]) -> Array:
    """Mark the indices, `(m, rows)`, that differ among the equivalent solutions of a separated fit."""
    if null is None:
        return jnp.zeros((1, designs[0].shape[-1]), bool)
    dense = Indices(designs, model.widths()[: len(designs)]).dense()
    return jnp.stack([departure(null[: dense.shape[1]], design) != 0 for design in dense]).any(1)


def separating_directions(fit: Fit) -> Array | None:
    """Return the raw directions that a separated fit cannot determine, or None if there can be none."""
    if fit._source is None or fit._source.rows.limits is None:
        return None
    xp, null, unbounded = namespace(fit._source.optimum.scorer.loss.basis.null, fit._source.optimum.unbounded)
    return xp.where(unbounded.any(), null, 0)


def predict_block(model: Model, kind: str, coef: Array, null: Array | None, block: Rows) -> Array:
    indices, lost = indices_at(model, coef, block), unidentified(model, null, block.X)
    if kind != "index":
        values = response(model, kind, coef, indices, block.extra)
        return values if block.limits is not None else jnp.where(lost.any(0), jnp.nan, values)
    if block.limits is None:
        return jnp.where(lost, jnp.nan, indices)
    limits = block.limits[: len(indices)]
    indices = jnp.where(lost & (limits != 0).any(0), jnp.nan, indices)
    return jnp.where(limits == 0, indices, jnp.where(limits > 0, jnp.inf, -jnp.inf))


@kernel("model", "kind")
def predict_rows(model: Model, kind: str, coef: Array, null: Array | None, rows: Rows) -> Array:
    return map_rows(lambda block: predict_block(model, kind, coef, null, block), rows)


@kernel("model", "kind")
def _predict_gradient(model: Model, kind: str, coef: Array, rows: Rows) -> Array:
    def one_row(row: Rows) -> Array:
        block = jax.tree.map(lambda leaf: leaf[..., None], row)
        return jax.jacrev(lambda coef: predict_block(model, kind, coef, None, block)[:, 0])(coef)

    return map_rows(jax.vmap(one_row, -1, -1), rows)


@dataclasses.dataclass(frozen=True)
class Predictor:
    """All that is needed to predict from coefficients. It holds no data."""

    model: Model
    codings: tuple[Any, ...]
    # The per-row arguments that prediction reads: each with its column name, its constant, or None for a vector.
    arguments: tuple[tuple[str, Any], ...] = ()

    @classmethod
    def of(cls, model: Model, sample: Sample, **constants: Any) -> Self:
        given = {name: sample.given[name].value for name in ("offset", *constants) if name in sample.given}
        named = {name: value if isinstance(value, str) else None for name, value in given.items()}
        return cls(model, sample.codings, tuple((constants | named).items()))

    def outcomes(self) -> tuple[str, ...]:
        return self.model.outcomes()

    def model_for(self, kind: str, options: dict[str, Any]) -> Model:
        """Return the model to predict with, removing from `options` any that configure it."""
        choose("kind", kind, self.model.kinds)
        return self.model

    def rows_at_means(self, layout: Layout, designs: tuple[Any, ...], values: dict[str, Any]) -> Rows:
        """Pack made-up rows, given their `(k, n)` designs."""
        return self.rows_of(layout, tuple(map(layout.pack, designs)), values)

    def rows_of(self, layout: Layout, designs: tuple[Any, ...], values: dict[str, Any]) -> Rows:
        """Pack what a prediction reads, given its designs and its per-row arguments."""
        packed = {
            name: pack_records(layout, namespace(v)[0].broadcast_to(v, (layout.n,)), False)
            for name, v in values.items()
        }
        ones = np.broadcast_to(np.ones((), real()), (layout.blocks, layout.size))
        return Rows(designs, None, ones, ones, packed.pop("offset", None), extra=packed)

    def sample_rows(self, fit: Fit, options: dict[str, Any]) -> tuple[Layout, Rows]:
        source = fit.source("Predicting on the fitted sample")
        sample = source.sample
        values = {name: sample.vectors.get(name, default) for name, default in self.arguments}
        for name, value in self._known(options).items():
            values[name] = value if _is_scalar(value) else sample.vector(PerRow(value, "bound"), name)
        # A gap's limit gives the prediction only where the gaps are the indices.
        limits = source.rows.limits if type(self.model).gaps is Model.gaps else None
        return sample.layout, self.rows_of(sample.layout, sample.designs, values)._replace(limits=limits)

    def new_rows(self, fit: Fit, new: Any, options: dict[str, Any]) -> tuple[Layout, Rows]:
        separate = len(self.codings) > 1 and self.codings[0] is not self.codings[1]
        if separate and isinstance(self.codings[0], MatrixCoding) and not (isinstance(new, tuple) or is_table(new)):
            raise InputError("The fit has two sets of regressors, so new must be the pair (X, zero).")
        inputs = new if isinstance(new, tuple) and len(self.codings) > 1 else (new,) * len(self.codings)
        designs = [coding.design(values) for coding, values in zip(self.codings, inputs, strict=True)]
        n = designs[0].shape[1]
        table = Table(inputs[0], n) if is_table(inputs[0]) else Table(n=n)
        values = {}
        for name, value in (dict(self.arguments) | self._known(options)).items():
            if value is None:
                raise InputError(f"The fit's {name} was a vector, so predicting on new data needs {name}= too.")
            values[name] = value if _is_scalar(value) else PerRow(value, "bound").read(table, name)
        layout = Layout.choose(n, len(designs[0]), padded=not is_traced(designs, values))
        return layout, self.rows_of(layout, tuple(map(layout.pack, designs)), values)

    def _known(self, options: dict[str, Any]) -> dict[str, Any]:
        for name in options:
            if name != "offset" and name not in dict(self.arguments):
                raise InputError(f"{name}= does not apply to predictions from this model.")
        return options

    def predict(self, fit: Fit, new: Any, kind: str, **options: Any) -> Any:
        model = self.model_for(kind, options)
        layout, rows = self.sample_rows(fit, options) if new is None else self.new_rows(fit, new, options)

        @over_batch
        @derived
        def predict(fit: Fit) -> Any:
            values = layout.unpack(predict_rows(model, kind, usable_coef(fit), separating_directions(fit), rows))
            return values[0] if len(values) == 1 else values.T

        return predict(fit)

    def predictions(self, fit: Fit, new: Any, kind: str, **options: Any) -> Estimates:
        interval, weights, at = (
            options.pop("interval", "confidence"),
            options.pop("weights", None),
            options.pop("at", None),
        )
        model = self.model_for(kind, options)
        if at is not None and new is not None:
            raise InputError("Give either new or at=, not both.")
        labels: Any = None
        if at is None:
            layout, rows = self.sample_rows(fit, options) if new is None else self.new_rows(fit, new, options)
        else:
            labels, layout, rows = Scenarios(fit, self._known(options)).grid_at_means(at)

        def on_scale(fit: Fit, kind: str) -> Estimates:
            coef = usable_coef(fit)
            values = layout.unpack(predict_rows(model, kind, coef, separating_directions(fit), rows))
            gradient = layout.unpack(_predict_gradient(model, kind, coef, rows))
            xp, values, gradient = namespace(values, gradient)
            gradient = xp.where(xp.isfinite(values)[:, None], gradient, xp.nan)
            names = _row_names(labels or range(layout.n), model.outcomes(), len(values))
            jacobian = xp.moveaxis(gradient, -1, 0).reshape(-1, len(coef))
            return estimates(fit, values.T.ravel(), jacobian, names, "Predictions", estimable=True, tested=False)

        @over_batch
        def predictions(fit: Fit) -> Estimates:
            found = on_scale(fit, kind)
            if kind == "response" and model.link:
                index = on_scale(fit, "index")
                found = dataclasses.replace(found, latent=(index.coef, index.se), link=model.link)
            return with_new_outcome(found, fit, interval, weights, new, in_sample=new is None and at is None)

        return predictions(fit)


def _is_scalar(value: Any) -> bool:
    return not isinstance(value, str) and np.ndim(value) == 0


def _row_names(rows: Any, outcomes: tuple[str, ...], count: int) -> Any:
    if count == 1:
        return rows
    return tuple(
        f"{row}: {outcome}" for row in rows for outcome in (outcomes if len(outcomes) == count else range(count))
    )


def with_new_outcome(mean: Estimates, fit: Fit, interval: str, weights: Any, new: Any, in_sample: bool) -> Estimates:
    """Widen predictions of the mean to cover a new outcome, if that `interval` is asked for."""
    if choose("interval", interval, ("confidence", "prediction")) == "confidence":
        if weights is not None:
            raise InputError("weights= applies only with interval='prediction'.")
        return mean
    if not fit.info.title.lower().endswith("least squares") or fit.info.title.startswith("Generalized"):
        raise InputError(f"A prediction interval is defined for ols and nls, not for this model ({fit.info.title}).")
    _, sigma, precision = namespace(fit.sigma, _new_precision(fit, new, weights, len(mean.coef), in_sample))
    return dataclasses.replace(mean, extra_variance=sigma**2 / precision, title="Predictions of a new outcome")


def _new_precision(fit: Fit, new: Any, weights: Any, n: int, in_sample: bool) -> Any:
    if weights is None:
        if "weights" not in fit.info.weighting.split():
            return np.ones(n)
        if in_sample:
            return fit._source.sample.vectors["weights"]
        raise InputError("The fit is weighted, so a prediction interval needs weights= for the new rows.")
    table = Table(new, n) if is_table(new) else Table(n=n)
    precision = PerRow([weights] * n if _is_scalar(weights) else weights).read(table, "weights")
    columns.require_finite(precision, "weights")
    if not is_traced(precision) and (precision <= 0).any():
        raise InputError("weights must be positive in a prediction interval.")
    return precision
