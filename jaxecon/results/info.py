"""What a fit is, apart from its numbers."""

import dataclasses
import enum
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    from jaxecon.data.parameters import Structure
    from jaxecon.data.sample import Sample
    from jaxecon.index.prediction import Predictor
    from jaxecon.results.estimates import Estimates
    from jaxecon.results.fit import Fit


class Capability(enum.Flag):
    """What applies to a model. Its estimator declares these, and nothing else decides."""

    NONE = 0
    LIKELIHOOD = enum.auto()  # whose `weights` are sampling weights
    LEAST_SQUARES = enum.auto()  # its residuals can be resampled
    LINEAR_RESIDUALS = enum.auto()  # the tests made for the residuals of OLS hold
    OWN_COLUMNS = enum.auto()  # the regression that was solved has a column for each coefficient
    OWN_ROWS = enum.auto()  # and its rows are those of the data, not combinations of them
    NEW_OUTCOMES = enum.auto()  # the variance of a new outcome about its prediction is known
    BINARY = enum.auto()
    QUANTILES = enum.auto()


MODELS_WITH = {
    Capability.LIKELIHOOD: "likelihood models",
    Capability.LEAST_SQUARES: "least squares",
    Capability.LINEAR_RESIDUALS: "linear least squares",
    Capability.OWN_COLUMNS: "linear least squares without constraints",
    Capability.OWN_ROWS: "ols without constraints",
    Capability.NEW_OUTCOMES: "ols and nls",
    Capability.BINARY: "binary models",
    Capability.QUANTILES: "quantile regression",
}


@dataclasses.dataclass(frozen=True)
class VcovInfo:
    """What a covariance is called and what it assumes."""

    name: str = ""
    classical: bool = False
    trusts_model: bool = False
    clustered: bool = False
    own_df: bool = False  # each contrast has its own degrees of freedom


class Solutions(NamedTuple):
    """The coefficients that fit equally well, where columns are collinear or rows are separated."""

    coef: Any  # one of them, with no NaN
    null: Any  # the directions to the others, as columns over the designs' own coefficients
    noise: tuple[Any, ...]  # for each design, by how much a value may be off before its row counts as another


class Predicts(Protocol):
    """Maps new data and coefficients to predictions. It holds no data, and is equal to any that predicts the same."""

    def predict(self, fit: "Fit", new: Any, kind: str, **options: Any) -> Any: ...

    def predictions(self, fit: "Fit", new: Any, kind: str, **options: Any) -> "Estimates": ...

    def outcomes(self) -> tuple[str, ...]:
        """Name the columns of the response, if it has several."""

    def terms(self) -> tuple[str, ...]:
        """Return the term of each row of `Solutions.null`."""

    def coefficient_terms(self) -> tuple[str, ...]:
        """Return the term of each reported coefficient, with its equation's prefix."""

    def solutions(self, coef: Any, null: Any, sample: "Sample") -> Solutions | None:
        """Describe the coefficients that fit the sample as well as these do."""

    def regression(self) -> "Predictor | None":
        """Return this, or None if the model has no linear index."""


@dataclasses.dataclass(frozen=True)
class Info:
    """The estimator gives the first fields, and `finish` the last three."""

    title: str
    names: tuple[str, ...]
    capabilities: Capability = Capability.NONE
    predictor: Predicts | None = None
    structure: "Structure | None" = None  # of a user's parameters
    remarks: tuple[tuple[str, str], ...] = ()  # labelled values for the head of the summary
    counted: str = "Observations"  # what `nobs` counts
    outcome: str = ""
    weights: tuple[str, ...] = ()  # the options that gave them
    vcov: VcovInfo = VcovInfo()
