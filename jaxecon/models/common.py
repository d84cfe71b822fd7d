"""The options that estimators share."""

from typing import Any, NamedTuple, TypedDict

from jaxecon.covariance.requests import LIKELIHOOD, Request, Vcov
from jaxecon.data.reading import read_sample
from jaxecon.data.sample import PerRow, Sample
from jaxecon.errors import InputError, listing
from jaxecon.index.model import Model
from jaxecon.index.prediction import Predictor
from jaxecon.index.state import fit_likelihood
from jaxecon.results.fit import Fit
from jaxecon.solvers.smooth.minimize import Options


class DataOptions(TypedDict, total=False):
    """Options of every regression. One that takes a vector also takes a column name."""

    data: Any  # a formula's frame, if it is not the second argument
    weights: Any
    freq_weights: Any
    offset: Any
    intercept: bool


class LinearOptions(DataOptions, total=False):
    vcov: Vcov | None


class LikelihoodOptions(LinearOptions, total=False):
    method: str
    start: Any
    tol: float | None
    max_iter: int | None


def check_options(options: Any, known: Any) -> None:
    """Refuse an option that the estimator does not have."""
    if unknown := [name for name in options if name not in known.__annotations__]:
        hint = " For clustered errors, pass vcov=je.Cluster(...)." * ("cluster" in unknown)
        raise InputError(
            f"This estimator has no option {listing(unknown)}. It takes {listing(known.__annotations__, 20)}.{hint}"
        )


def read(X: Any, y: Any, options: Any, per_row: dict[str, PerRow], **reading: Any) -> Sample:
    """Read the data with the per-row options that all regressions have, and any others."""
    if "data" in options:
        if y is not None or not isinstance(X, str):
            raise InputError("data= goes with a formula alone, in place of the second argument.")
        y = options["data"]
    shared = {name: PerRow(options.get(name)) for name in ("weights", "freq_weights", "offset")}
    return read_sample(X, y, shared | per_row, intercept=options.get("intercept", True), **reading)


class Setup(NamedTuple):
    """A likelihood estimator's arguments, checked and read."""

    sample: Sample
    request: Request
    solver: Options
    start: Any

    def fit(self, model: Model, y: Any, predictor: Predictor | None = None) -> Fit:
        """Fit the model to its coding of the outcome."""
        indices, columns = sum(model.widths()), sum(len(coding.names) for coding in self.sample.codings)
        sample = self.sample if indices == 1 else self.sample.within(indices**2 * columns)
        rows = sample.rows(y)
        return fit_likelihood(
            model, sample, rows, self.request, self.solver, self.start, predictor=predictor, outcome=rows.y
        )


def set_up(
    X: Any,
    y: Any,
    options: Any,
    per_row: dict[str, PerRow] | None = None,
    *,
    expected: bool = False,
    **reading: Any,
) -> Setup:
    """Read a likelihood estimator's arguments. `expected` says that the model knows its expected information."""
    check_options(options, LikelihoodOptions)
    solver = Options.checked(options.get("method", "newton"), options.get("tol"), options.get("max_iter"))
    default = "classical" if options.get("weights") is None else "HC1"
    vcov = options.get("vcov")
    request = Request(default if vcov is None else vcov, LIKELIHOOD + ("expected",) * expected)
    start = options.get("start")
    sample = read(X, y, options, request.per_row() | (per_row or {}), settings=start, **reading)
    return Setup(sample, request, solver, start)


def with_intercept(X: Any, options: Any) -> tuple[Any, Any]:
    """Code factors as if there were an intercept, for a model that has none however it is written."""
    return f"{X} + 1" if isinstance(X, str) else X, {**options, "intercept": True}
