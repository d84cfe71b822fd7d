"""Predictions of an index model, in the sample and on new data."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxecon.core.delta import estimates, open_solutions, over_batch, usable_coef, warn_if_undetermined
from jaxecon.data import columns
from jaxecon.data.coding import Coding
from jaxecon.data.matrix import MatrixCoding
from jaxecon.data.names import describe_settings
from jaxecon.data.records import pack_records
from jaxecon.data.sample import PerRow, Sample
from jaxecon.data.table import Table, is_table
from jaxecon.errors import InputError, choose
from jaxecon.index.effects import Effect, Target, average
from jaxecon.index.model import Model
from jaxecon.index.responses import Points, predict_gradient, predict_rows
from jaxecon.index.scenarios import AtMeans, Scenarios, Strata
from jaxecon.results.display import derived
from jaxecon.results.estimates import Estimates
from jaxecon.results.fit import Fit
from jaxecon.results.info import Capability, Solutions
from jaxecon.rows.blocks import Rows, mean
from jaxecon.rows.layout import Layout
from jaxecon.runtime.compiling import compiled
from jaxecon.runtime.control import is_traced, namespace, rarely
from jaxecon.runtime.derivatives import frozen
from jaxecon.runtime.precision import real, tolerance


@compiled()
def _noise(designs: tuple[Array, ...], weights: Array, rounding: tuple[Any, ...]) -> tuple[Array, ...]:
    """Return for each column the departure from a dependence that the test of collinearity or rounding allows."""

    def of(design: Array, rounding: Array) -> Array:
        rows = Rows((), None, weights, weights)
        center = mean(rows, design)
        variance = mean(rows, jnp.square(design - center[:, None]))
        return tolerance(1e-9) * jnp.sqrt(variance) + (tolerance(1e-13) + 4 * rounding) * jnp.sqrt(variance + center**2)

    return tuple(map(of, designs, rounding))


@dataclasses.dataclass(frozen=True)
class Predictor:
    """All that is needed to predict from coefficients. It holds no data."""

    model: Model
    codings: tuple[Coding, ...]
    # The per-row arguments that prediction reads: each with its column name, formula or constant, or None for a vector.
    arguments: tuple[tuple[str, Any], ...] = ()

    @classmethod
    def of(cls, model: Model, sample: Sample, **constants: Any) -> Self:
        given = {name: sample.given[name].value for name in ("offset", *constants) if name in sample.given}
        return cls(model, sample.codings, tuple((constants | given | sample.computed).items()))

    def outcomes(self) -> tuple[str, ...]:
        return self.model.outcomes()

    def regression(self) -> Self:
        return self

    def coefficient_terms(self) -> tuple[str, ...]:
        """Return the term of each reported coefficient, with its equation's prefix."""
        return self.model.names(tuple(coding.terms for coding in self.codings))

    def terms(self) -> tuple[str, ...]:
        """Return the term of each coefficient that has a column, an absorbed intercept's included."""
        widths = zip(self.codings, self.model.widths(), strict=False)
        return tuple(term for coding, width in widths for term in coding.terms * width)

    def solutions(self, coef: Any, null: Any, sample: Sample) -> Solutions:
        """Describe the coefficients that fit the sample as well as the optimum's do."""
        size = sum(len(coding.names) * width for coding, width in zip(self.codings, self.model.widths(), strict=False))
        null = null if null.shape[-2] == size else _first_rows(null, size)
        null = null if sample.selected is None else null * sample.selected
        noise: Any = tuple(np.zeros(len(coding.names), real()) for coding in self.codings)
        if is_traced(null) or np.asarray(null).any():
            weights = sample.layout.pack(sample.total_weights())
            held = frozen((sample.designs, weights, sample.rounding))
            noise = rarely(namespace(null)[1].any(), lambda held: _noise(*held), held, noise)
        xp, noise = namespace(noise)
        return Solutions(coef, null, tuple(xp.broadcast_to(own, (*null.shape[:-2], len(own))) for own in noise))

    def model_for(self, kind: str, options: dict[str, Any]) -> Model:
        """Return the model to predict with, removing from `options` any that configure it."""
        choose("kind", kind, self.model.kinds)
        return self.model

    def points(self, layout: Layout, designs: tuple[Any, ...], values: dict[str, Any]) -> Points:
        """Pack what a prediction reads, given its packed designs and its per-row arguments."""
        packed = {
            name: pack_records(layout, namespace(v)[0].broadcast_to(v, (layout.n,)), False)
            for name, v in values.items()
        }
        ones = np.broadcast_to(np.ones((), real()), (layout.blocks, layout.size))
        return Points(designs, ones, packed.pop("offset", None), packed)

    def points_at_means(
        self, scenarios: Scenarios, made_up: AtMeans, weights: Any, options: dict[str, Any], padded: bool = False
    ) -> tuple[Layout, Points]:
        """Pack a row for each setting, with all else at its mean."""
        found = made_up.averaged(scenarios.values(made_up.variable))
        values = scenarios.fixed_arguments(weights, options) | found.arguments
        values |= {
            name: own if _is_scalar(own) else scenarios.mean(own, weights, name) for name, own in options.items()
        }
        xp, designs = namespace([list(own.values()) for own in found.columns])
        layout = Layout.choose(made_up.settings, len(designs[0]), padded and not is_traced(designs, values))
        return layout, self.points(layout, tuple(layout.pack(xp.stack(design)) for design in designs), values)

    def sample_points(self, fit: Any, options: dict[str, Any]) -> tuple[Layout, Points]:
        state = fit.state("Predicting on the fitted sample")
        sample = state.sample
        values = {name: sample.vectors.get(name, default) for name, default in self.arguments}
        values |= self._in_sample(sample, options)
        limits = state.rows.limits if self.model.margins_are_indices else None
        return sample.layout, self.points(sample.layout, sample.designs, values)._replace(limits=limits)

    def _in_sample(self, sample: Sample, options: dict[str, Any]) -> dict[str, Any]:
        return {
            name: value if _is_scalar(value) else sample.vector(PerRow(value, "bound"), name)
            for name, value in self._known(options).items()
        }

    def new_points(self, fit: Any, new: Any, options: dict[str, Any]) -> tuple[Layout, Points]:
        separate = len(self.codings) > 1 and self.codings[0] is not self.codings[1]
        if separate and isinstance(self.codings[0], MatrixCoding) and not (isinstance(new, tuple) or is_table(new)):
            raise InputError("The fit has two sets of regressors, so new must be the pair (X, zero).")
        inputs = new if isinstance(new, tuple) and len(self.codings) > 1 else (new,) * len(self.codings)
        designs = [coding.design(own, fit.learned) for coding, own in zip(self.codings, inputs, strict=True)]
        n = designs[0].shape[1]
        table, values = Table.beside(inputs[0], n), {}
        for name, value in (dict(self.arguments) | self._known(options)).items():
            if value is None:
                raise InputError(f"The fit's {name} was a vector, so predicting on new data needs {name}= too.")
            if hasattr(value, "design"):
                values[name] = value.design(inputs[0], fit.learned)[0]
            else:
                values[name] = value if _is_scalar(value) else PerRow(value, "bound").read(table, name)
        layout = Layout.choose(n, len(designs[0]), not is_traced(designs, values), designs)
        return layout, self.points(layout, tuple(map(layout.pack, designs)), values)

    def _known(self, options: dict[str, Any]) -> dict[str, Any]:
        for name in options:
            if name != "offset" and name not in dict(self.arguments):
                raise InputError(f"{name}= does not apply to predictions from this model.")
        return options

    def _reader(self, fit: Fit, new: Any, options: dict[str, Any]) -> Callable[[Fit], tuple[Layout, Points]]:
        """Return a function from one fit of a batch to its rows. They are read once, if they are the same for all."""

        def read(fit: Fit) -> tuple[Layout, Points]:
            return self.sample_points(fit, dict(options)) if new is None else self.new_points(fit, new, dict(options))

        if self.rows_depend_on(fit):
            return read
        shared = read(fit)
        return lambda _: shared

    def rows_depend_on(self, fit: Any) -> bool:
        """Say whether the fits of a batch turn the same new data into different rows."""
        return bool(fit.learned)

    def predict(self, fit: Fit, new: Any, kind: str, **options: Any) -> Any:
        model = self.model_for(kind, options)
        read = self._reader(fit, new, options)

        @over_batch
        @derived
        def predict(fit: Fit) -> Any:
            layout, points = read(fit)
            values, lost = predict_rows(model, kind, usable_coef(fit), open_solutions(fit, new is None), points)
            warn_if_undetermined(fit, lost, "Some predictions")
            values = layout.unpack(values)
            return values[0] if len(values) == 1 else values.T

        return predict(fit)

    def predictions(
        self,
        fit: Fit,
        new: Any,
        kind: str,
        *,
        at: Any = None,
        average: bool = False,
        by: Any = None,
        interval: str = "confidence",
        weights: Any = None,
        **options: Any,
    ) -> Estimates:
        model = self.model_for(kind, options)
        if at is not None and new is not None:
            raise InputError("Give either new or at=, not both.")
        if average or by is not None:
            if interval != "confidence" or weights is not None:
                raise InputError("An average has a confidence interval only, and takes the fit's weights.")
            return over_batch(self._averages)(fit, new, Target(model, kind), at, by, options)
        labels: Sequence[Any] = ()
        if at is None:
            read, title = self._reader(fit, new, options), "Predictions"
        else:
            scenarios = Scenarios(fit)
            settings = [{}] if isinstance(at, str) and at == "mean" else scenarios.grid(at)
            made_up = scenarios.at_means(settings, scenarios.weights, options)
            given = self._in_sample(scenarios.sample, options)
            found = self.points_at_means(scenarios, made_up, scenarios.weights, given, padded=True)
            labels = tuple(label or "at means" for label in describe_settings(settings))
            read, title = lambda _: found, "Predictions with all else at its mean"

        @over_batch
        def predictions(fit: Fit) -> Estimates:
            layout, points = read(fit)
            coef, solutions = usable_coef(fit), open_solutions(fit, new is None and at is None)

            def on_scale(kind: str) -> tuple[Estimates, Any]:
                values, lost = predict_rows(model, kind, coef, solutions, points)
                xp, values, gradient = namespace(
                    *map(layout.unpack, (values, predict_gradient(model, kind, coef, points)))
                )
                gradient = xp.where(xp.isfinite(values)[:, None], gradient, xp.nan)
                names = row_names(labels or range(layout.n), model.outcomes(), len(values))
                jacobian = xp.moveaxis(gradient, -1, 0).reshape(-1, len(coef))
                return estimates(fit, values.T.ravel(), jacobian, names, title, estimable=True, tested=False), lost

            found, lost = on_scale(kind)
            warn_if_undetermined(fit, lost, "Some predictions")
            if kind == "response" and model.link:
                index = on_scale(model.link_kind)[0]
                found = dataclasses.replace(found, latent=(index.coef, index.se), link=model.link)
            return with_new_outcome(found, fit, interval, weights, new, in_sample=new is None and at is None)

        return predictions(fit)

    def _averages(self, fit: Fit, new: Any, target: Target, at: Any, by: Any, options: dict[str, Any]) -> Estimates:
        """Average predictions over the sample, with the values in `at` imposed on every row, or over new rows."""
        layout, points = self._reader(fit, new, options)(fit)
        settings, shifts = [dict[str, Any]()], list[Any]([None])
        if new is None:
            scenarios = Scenarios(fit)
            weights, groups = scenarios.weights, scenarios.groups(by)
            if at is not None:
                settings = self.imposable(scenarios.grid(at))
                shifts = (scenarios.values(scenarios.under(own), own).packed(layout) for own in settings)  # type: ignore[assignment]
        else:
            weights, groups = np.ones(layout.n), Strata([""], None)
            if by is not None:
                labels = PerRow(by, "level").read(Table.beside(new, layout.n), "by")
                groups = Strata.of(labels, None, by if isinstance(by, str) else "group")
        codes = None if groups.codes is None else layout.pack(groups.codes, np.int32)
        points = points._replace(weights=layout.pack(weights), groups=codes)
        fixed = (target, usable_coef(fit), open_solutions(fit))
        xp, found = namespace(
            [average(*fixed, points._replace(effect=Effect(own)), len(groups.labels)) for own in shifts]
        )
        values, jacobian, lost = map(xp.stack, zip(*found, strict=True))
        warn_if_undetermined(fit, lost, "Some average predictions")
        labels = [
            " | ".join(filter(None, (own, group))) or "average"
            for own in describe_settings(settings)
            for group in groups.labels
        ]
        names = row_names(tuple(labels), target.model.outcomes(), values.shape[-1])
        jacobian = jacobian.reshape(len(names), -1)
        return estimates(fit, values.ravel(), jacobian, names, "Average predictions", estimable=True, tested=False)

    def imposable(self, settings: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Return settings that are to be imposed on every row at once, if that means anything in this model."""
        return settings


@compiled("count")
def _first_rows(matrix: Array, count: int) -> Array:
    return matrix[..., :count, :]


def _is_scalar(value: Any) -> bool:
    return not isinstance(value, str) and np.ndim(value) == 0


def row_names(rows: Any, outcomes: tuple[str, ...], count: int) -> Any:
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
    fit.require(Capability.NEW_OUTCOMES, "A prediction interval")
    _, sigma, precision = namespace(fit.sigma, _new_precision(fit, new, weights, len(mean.coef), in_sample))
    title = "Predictions of a new outcome"
    return dataclasses.replace(mean, extra_variance=sigma**2 / precision, title=title, _freedom=None)


def _new_precision(fit: Fit, new: Any, weights: Any, n: int, in_sample: bool) -> Any:
    if weights is None:
        if "weights" not in fit.info.weights:
            return np.ones(n)
        if in_sample:
            return fit.state("predictions").sample.vectors["weights"]
        raise InputError("The fit is weighted, so a prediction interval needs weights= for the new rows.")
    table = Table.beside(new, n)
    precision = PerRow([weights] * n if _is_scalar(weights) else weights).read(table, "weights")
    columns.require_finite(precision, "weights")
    if not is_traced(precision) and (precision <= 0).any():
        raise InputError("weights must be positive in a prediction interval.")
    return precision
