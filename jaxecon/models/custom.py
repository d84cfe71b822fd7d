"""Estimators defined by the user's own function."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypedDict, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxecon.core.delta import estimates, over_batch
from jaxecon.core.state import FitState, finish
from jaxecon.covariance.independent import ROBUST
from jaxecon.covariance.requests import LEAST_SQUARES, LIKELIHOOD, Request
from jaxecon.custom.nonlinear import curve, curve_jacobian, fit_curve
from jaxecon.custom.rowwise import RowwiseScorer, minimize_rowwise
from jaxecon.data.parameters import Structure, flatten
from jaxecon.data.records import pack_records, read_array, read_records
from jaxecon.data.sample import PerRow, Sample
from jaxecon.data.table import Table, is_table
from jaxecon.errors import InputError, Status, choose
from jaxecon.index.prediction import with_new_outcome
from jaxecon.models.common import check_options
from jaxecon.results.estimates import Estimates
from jaxecon.results.fit import Fit, Info
from jaxecon.rows.blocks import map_rows
from jaxecon.rows.layout import Layout
from jaxecon.runtime.control import is_traced, namespace
from jaxecon.runtime.digests import digest
from jaxecon.runtime.kept import Kept
from jaxecon.runtime.precision import real
from jaxecon.runtime.staging import Staged, stage_loss
from jaxecon.solvers.smooth.minimize import Options


class CustomOptions(TypedDict, total=False):
    weights: Any
    freq_weights: Any
    vcov: Any
    method: str
    tol: float | None
    max_iter: int | None


def mestimate(loss: Callable[..., Any], start: Any, *data: Any, **options: Unpack[CustomOptions]) -> Fit:
    """Minimize the sum of `loss(params, *row)`, a smooth JAX function of one row of each array in `data`.

    `start` is an array or a dict of arrays, whose keys name the coefficients. The covariance is the sandwich,
    `"HC0"` by default: the inverse Hessian alone is right only for a likelihood.

    >>> y = je.datasets.engel().foodexp
    >>> je.mestimate(lambda p, y: (y - p["mean"]) ** 2, {"mean": 0.0}, y).names
    ('mean',)
    """
    return _fit_rowwise(loss, start, data, options, likelihood=False)


def mle(loglik: Callable[..., Any], start: Any, *data: Any, **options: Unpack[CustomOptions]) -> Fit:
    """Maximize the sum of `loglik(params, *row)`, a smooth JAX function of one row of each array in `data`.

    `start` is an array or a dict of arrays, whose keys name the coefficients.

    >>> y = je.datasets.engel().foodexp
    >>> fit = je.mle(lambda p, y: jnp.log(p["rate"]) - p["rate"] * y, {"rate": 1.0}, y)
    >>> round(1 / float(fit.params["rate"]), 2)
    624.15
    """
    return _fit_rowwise(loglik, start, data, options, likelihood=True)


def nls(f: Callable[..., Any], start: Any, X: Any, y: Any, **options: Unpack[CustomOptions]) -> Fit:
    """Minimize `sum w (y - f(params, X))²`. The function gets all of `X`: an array, or a dict of arrays.

    `start` is an array or a dict of arrays. The default method is `"lm"`, Levenberg-Marquardt, and the classical
    covariance is `s² inv(J'J)`.

    >>> engel = je.datasets.engel()
    >>> fit = je.nls(lambda p, x: p["a"] * x ** p["b"], {"a": 1, "b": 1}, engel.income, engel.foodexp)
    """
    request, solver = _settings(options, LEAST_SQUARES, "classical", ("lm", "newton", "bhhh", "bfgs"))
    theta, structure = flatten(start)
    sample, (regressors, outcome) = _read((X, y), ("X", "y"), options, request, theta)
    if np.shape(outcome) not in ((sample.n,), (sample.n, 1)):
        raise InputError(f"y must be a vector, but has shape {np.shape(outcome)}.")
    layout, name = Layout(sample.n, 1, sample.n), getattr(y, "name", None)
    function, integers = _stage_curve(f, structure, regressors, (theta, outcome, sample.vectors))
    packed = (pack_records(layout, regressors, integers),)
    sample = dataclasses.replace(sample, layout=layout, designs=packed, outcome=name if isinstance(name, str) else "y")
    rows = sample.rows(outcome.reshape(-1))
    linear, optimum = fit_curve(function, rows, theta, solver)
    _refuse_bad_start(optimum, "f", lambda: curve(function, theta, packed))
    estimator, vcov_name = request.resolve(sample)
    predictor = CurvePredictor.of(f, structure, function, regressors, X)
    info = Info(
        "Nonlinear least squares",
        sample.outcome,
        structure.names(),
        "least squares",
        predictor,
        vcov_name,
        sample.weighting(),
        structure,
    )
    return finish(info, FitState(sample, linear, optimum, request, response=rows.y, problem=function), estimator)


def _settings(options: Any, words: tuple[str, ...], default: str, methods: tuple[str, ...]) -> tuple[Request, Options]:
    check_options(options, CustomOptions)
    request = Request(default if options.get("vcov") is None else options["vcov"], words)
    return request, Options.checked(
        options.get("method", methods[0]), options.get("tol"), options.get("max_iter"), methods
    )


def _read(data: Any, names: Any, options: Any, request: Request, theta: Any) -> tuple[Sample, tuple[Any, ...]]:
    weights = {name: PerRow(options.get(name)) for name in ("weights", "freq_weights")}
    sample, arrays = read_records(data, names, weights | request.per_row(), theta)
    if len(theta) > sample.n and "freq_weights" not in sample.vectors:
        raise InputError(f"There are {len(theta)} parameters and only {sample.n} rows.")
    return sample, arrays


def _stage_on(
    function: Callable[..., Any], theta: Any, arrays: Any, leading: tuple[int, ...], like: Any
) -> tuple[Staged, bool]:
    """Stage on floats, which cannot overflow; on integers only if the function needs them, as it does to index."""

    def attempt(integers: bool) -> tuple[Staged, bool]:
        def example(array: Any) -> Any:
            dtype = jax.dtypes.canonicalize_dtype(int) if integers and array.dtype.kind in "iu" else real()
            return np.broadcast_to(np.zeros((), dtype), (*leading, *array.shape[1:]))

        examples = (np.zeros(len(theta), real()), jax.tree.map(example, arrays))
        return stage_loss(function, examples, (theta, arrays, like)), integers

    try:
        return attempt(False)
    except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError) as error:
        raise InputError(
            "The function must be written with jax.numpy and jnp.where, not NumPy, math or `if`."
        ) from error
    except (TypeError, IndexError):
        if not any(leaf.dtype.kind in "iu" for leaf in jax.tree.leaves(arrays)):
            raise
        return attempt(True)


def _stage_curve(f: Callable[..., Any], structure: Structure, X: Any, like: Any = ()) -> tuple[Staged, bool]:
    n = jax.tree.leaves(X)[0].shape[0]

    def function(theta: Array, X: tuple[Any]) -> Array:
        values = jnp.asarray(f(structure.unflatten(theta), X[0]), real())
        if values.shape not in ((), (n,), (n, 1)):
            raise InputError("f(params, X) must return one value for each row of X.")
        return jnp.broadcast_to(values.reshape(-1), (n,))

    return _stage_on(function, np.zeros(structure.size), (X,), (n,), like)


def _identity(staged: Staged) -> str:
    """Hash what a function computes, but for the values that it closes over while they are traced."""
    return digest([staged.program.jaxpr, [None if is_traced(value) else value for value in staged.constants]]).exact


def _fit_rowwise(
    function: Callable[..., Any], start: Any, data: tuple[Any, ...], options: Any, likelihood: bool
) -> Fit:
    default = "HC0" if not likelihood else "classical" if options.get("weights") is None else "HC1"
    request, solver = _settings(options, LIKELIHOOD if likelihood else ROBUST, default, ("newton", "bhhh", "bfgs"))
    theta, structure = flatten(start)
    sample, arrays = _read(data, [f"data[{i}]" for i in range(len(data))], options, request, theta)

    def loss(theta: Array, row: tuple[Any, ...]) -> Array:
        value = jnp.asarray(function(structure.unflatten(theta), *row), real())
        if value.size != 1:
            raise InputError(f"The function must return one number for one row, but returned shape {value.shape}.")
        return -value.reshape(()) if likelihood else value.reshape(())

    staged, integers = _stage_on(loss, theta, arrays, (), sample.vectors)
    sample = dataclasses.replace(sample, designs=pack_records(sample.layout, arrays, integers, sample.live()))
    rows = sample.rows(())
    optimum = minimize_rowwise(staged, rows, theta, solver, likelihood)
    what = "The log-likelihood" if likelihood else "The loss"
    _refuse_bad_start(optimum, what, lambda: sample.layout.unpack(map_rows(RowwiseScorer(staged, theta).values, rows)))
    estimator, vcov_name = request.resolve(sample)
    title, family = ("Maximum likelihood", "likelihood") if likelihood else ("M-estimate", "objective")
    info = Info(title, "", structure.names(), family, None, vcov_name, sample.weighting(), structure)
    return finish(info, FitState(sample, rows, optimum, request), estimator)


def _refuse_bad_start(optimum: Any, what: str, values: Callable[[], Any]) -> None:
    if not is_traced(optimum) and int(optimum.status) == Status.BAD_INPUT:
        bad = ~np.isfinite(values())
        if bad.any():
            raise InputError(
                f"{what} is not finite at start, in {bad.sum()} rows, the first at position {bad.argmax()}."
            )
        raise InputError(f"{what} has derivatives that are not finite at start.")


@dataclasses.dataclass(frozen=True)
class CurvePredictor:
    """Predictions of a nonlinear regression."""

    f: Kept = dataclasses.field(compare=False)
    examples: Any = dataclasses.field(compare=False)  # the shapes and types that it was fitted on
    structure: Structure
    identity: str  # of what it computed on those
    labels: tuple[Any, ...] | None  # the columns of X, if that was a frame

    @staticmethod
    def of(f: Callable[..., Any], structure: Structure, staged: Staged, arrays: Any, X: Any) -> "CurvePredictor":
        examples = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), arrays)
        labels = tuple(Table(X).names) if is_table(X) and not isinstance(X, Mapping) else None
        return CurvePredictor(Kept(f), examples, structure, _identity(staged), labels)

    def outcomes(self) -> tuple[str, ...]:
        return ()

    def coefficient_terms(self) -> tuple[str, ...]:
        return self.structure.names()

    def doubts(self, stats: dict[str, Any], df_resid: Any) -> list[str]:
        return []

    def _inputs(self, fit: Fit, new: Any, kind: str, options: dict[str, Any]) -> tuple[Staged, Any]:
        choose("kind", kind, ("response",))
        if options:
            raise InputError(f"{next(iter(options))}= does not apply to predictions from this model.")
        if new is None:
            state = fit.state("Predicting on the fitted sample")
            return state.problem, state.sample.designs
        f, table = self.f.function("f"), Table()
        if self.identity != _identity(_stage_curve(f, self.structure, self.examples)[0]):
            raise InputError("f no longer computes what it did at the fit, so it cannot predict. Fit it again.")
        X = read_array(new, "new", table, finite=False, labels=self.labels)
        function, integers = _stage_curve(f, self.structure, X)
        return function, (pack_records(Layout(table.n or 0, 1, table.n or 0), X, integers),)

    def predict(self, fit: Fit, new: Any, kind: str, **options: Any) -> Any:
        function, X = self._inputs(fit, new, kind, options)
        return over_batch(lambda fit: curve(function, _curve_coef(fit), X))(fit)

    def predictions(self, fit: Fit, new: Any, kind: str, **options: Any) -> Estimates:
        interval, weights = options.pop("interval", "confidence"), options.pop("weights", None)
        function, X = self._inputs(fit, new, kind, options)

        @over_batch
        def predictions(fit: Fit) -> Estimates:
            values, jacobian = curve_jacobian(function, _curve_coef(fit), X)
            found = estimates(fit, values, jacobian.T, range(len(values)), "Predictions", tested=False)
            return with_new_outcome(found, fit, interval, weights, new, in_sample=new is None)

        return predictions(fit)


def _curve_coef(fit: Fit) -> Any:
    # Zero stands in for no parameter of a nonlinear function.
    if fit._state is None:
        return fit.coef
    xp, coef, status = namespace(fit._state.optimum.coef, fit.status)
    return xp.where(status == int(Status.BAD_INPUT), xp.nan, coef)
