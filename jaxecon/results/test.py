"""The result of a hypothesis test."""

import dataclasses
from typing import Any

import numpy as np

from jaxecon.numerics.distributions import chi2_tail, f_tail
from jaxecon.results.display import Displayed, derived, pytree, static


@pytree
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Test(Displayed):
    """A statistic with its reference distribution: chi-square, or F if `df` is a pair.

    Tests that rest on neither carry their own p-value. Some also carry a `table` of named columns.
    """

    __test__ = False  # not a test case for pytest to collect

    stat: Any
    df: Any
    name: str = static(default="Test")
    own_pvalue: Any = None
    symbol: str = static(default="")
    columns: tuple[Any, ...] = ()
    headings: tuple[str, ...] = static(default=())

    @property
    @derived
    def pvalue(self) -> Any:
        """The probability under the null of a statistic at least this extreme."""
        if self.own_pvalue is not None:
            return self.own_pvalue
        return f_tail(self.stat, *self.df) if isinstance(self.df, tuple) else chi2_tail(self.stat, self.df)

    @property
    def table(self) -> Any:
        """The groups behind a goodness-of-fit test, as a pandas frame."""
        import pandas as pd

        return pd.DataFrame({name: np.asarray(c) for name, c in zip(self.headings, self.columns, strict=True)})
