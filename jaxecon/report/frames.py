"""Results as pandas frames."""

import contextlib
from typing import Any

import numpy as np

from jaxecon.data.names import show_all
from jaxecon.errors import InputError
from jaxecon.report.selection import shown
from jaxecon.results.estimates import Inference
from jaxecon.results.fit import Fit
from jaxecon.runtime.control import is_traced


def tidy(result: Inference, level: float, keep: Any = None, drop: Any = None) -> Any:
    """Return a row for each term, and for each member of a batch."""
    import pandas as pd

    if is_traced(result):
        raise InputError("tidy() needs concrete numbers. Return the result from the transformed function first.")
    limits = np.asarray(result.confint(level))
    shape = limits.shape[:-1]
    *batch, term = np.indices(shape).reshape(len(shape), -1)
    columns: dict[str, Any] = {"batch" + str(axis or ""): index for axis, index in enumerate(batch)}
    if (tau := getattr(result, "tau", None)) is not None:
        columns = dict(list(columns.items())[:-1]) | {"tau": np.repeat(np.ravel(tau), shape[-1])}
    columns["term"] = np.asarray(result.names, object)[term]
    for name in ("coef", "se", "stat", "pvalue"):
        columns[name] = np.asarray(getattr(result, name)).ravel()
    frame = pd.DataFrame(columns | {"lower": limits[..., 0].ravel(), "upper": limits[..., 1].ravel()})
    return frame[np.isin(term, shown(result.names, keep, drop))].reset_index(drop=True)


def augment(fit: Fit) -> Any:
    """Return the fitted values and residuals on all the rows given, with a column for each tau or outcome."""
    import pandas as pd

    sample = fit.state("augment").sample
    if is_traced(fit):
        raise InputError("augment() needs concrete numbers.")
    parts, columns = {"fitted": fit.fitted}, dict[str, Any]()
    with contextlib.suppress(InputError):  # an outcome that is a bracket has none
        parts["resid"] = fit.resid
    by_tau = np.ndim(fit.coef) > 1
    labels = show_all(np.asarray(fit.tau).tolist()) if by_tau else fit.predictor("augment").outcomes()
    for name, values in parts.items():
        placed = np.full((len(sample.used()), max(len(labels), 1)), np.nan)
        placed[sample.used()] = np.asarray(values).T if by_tau else np.asarray(values).reshape(sample.n, -1)
        columns |= dict(zip([f"{name}_{label}" for label in labels] or [name], placed.T, strict=True))
    return pd.DataFrame(columns, sample.table.labels())


def frame(columns: dict[str, Any], index: list[str]) -> Any:
    import pandas as pd

    return pd.DataFrame(columns, index)
