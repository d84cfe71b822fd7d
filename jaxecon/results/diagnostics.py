"""Descriptive results of a binary model."""

import dataclasses
from typing import Any

from jaxecon.results.display import Displayed, pytree, report, static
from jaxecon.runtime.control import namespace


@pytree
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Classification(Displayed):
    """Counts with predictions in the rows and outcomes in the columns. `expected` sums probabilities instead.

    All rates are fractions. Gains are against the constant-only model, classified at the same cutoff.
    """

    table: Any
    expected: Any
    cutoff: Any
    outcome: str = static()

    def _observed(self) -> tuple[Any, Any]:
        xp, table = namespace(self.table)
        return xp, table.sum(-2) / table.sum((-2, -1))[..., None]

    @property
    def accuracy(self) -> Any:
        """The share of rows that are predicted correctly."""
        return (self.table[..., 0, 0] + self.table[..., 1, 1]) / self.table.sum((-2, -1))

    @property
    def sensitivity(self) -> Any:
        """The share of ones that are predicted correctly."""
        return self.table[..., 1, 1] / self.table[..., 1].sum(-1)

    @property
    def specificity(self) -> Any:
        """The share of zeros that are predicted correctly."""
        return self.table[..., 0, 0] / self.table[..., 0].sum(-1)

    @property
    def baseline(self) -> Any:
        """The accuracy of the constant-only model."""
        xp, shares = self._observed()
        return xp.where(shares[..., 1] > self.cutoff, shares[..., 1], shares[..., 0])

    @property
    def total_gain(self) -> Any:
        """Accuracy less the baseline."""
        return self.accuracy - self.baseline

    @property
    def percent_gain(self) -> Any:
        """The share of the baseline's errors that the model removes."""
        return self.total_gain / (1 - self.baseline)

    @property
    def expected_accuracy(self) -> Any:
        """The mean probability given to the observed outcome."""
        return (self.expected[..., 0, 0] + self.expected[..., 1, 1]) / self.table.sum((-2, -1))

    @property
    def expected_baseline(self) -> Any:
        """The same for the constant-only model."""
        return (self._observed()[1] ** 2).sum(-1)


@pytree
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ROC(Displayed):
    """The false and true positive rates of predicting 1 at or above each threshold, and the area under them."""

    auc: Any
    fpr: Any
    tpr: Any
    thresholds: Any
    outcome: str = static()

    def plot(self, ax: Any = None, **options: Any) -> Any:
        """Draw the curve, and return the axes."""
        return report().plot(self, ax=ax, **options)


@pytree
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class OutcomeSummary(Displayed):
    """The counts of 0 and 1, and each regressor's `means` and `sds` where the outcome is 0, is 1, and overall."""

    counts: Any
    means: Any
    sds: Any
    names: tuple[str, ...] = static()
    outcome: str = static()
