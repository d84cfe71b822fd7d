"""Classic data sets, as pandas frames."""

from importlib import resources
from typing import Any


def _load(name: str) -> Any:
    import pandas as pd

    with resources.files(__name__).joinpath(f"{name}.csv").open("rb") as file:
        return pd.read_csv(file)


def mroz() -> Any:
    """Labor-force participation of 753 married women in 1975.

    `lfp`: in the labor force; `k5`, `k618`: children aged up to 5, and 6 to 18; `age`; `wc`, `hc`: the wife
    or the husband attended college; `lwg`: log expected wage; `inc`: other family income in $1000.

    From Mroz (1987), Econometrica 55, using the Panel Study of Income Dynamics, as in the R package carData.
    """
    return _load("mroz")


def engel() -> Any:
    """Annual `income` and food expenditure, `foodexp`, of 235 Belgian working-class households, in francs.

    From Engel (1857), as used by Koenker and Bassett (1982) and distributed in the R package quantreg.
    """
    return _load("engel")
