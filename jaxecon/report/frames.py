"""Results as pandas frames."""

import contextlib
from typing import Any

import numpy as np

from jaxecon.data.names import show_all
from jaxecon.errors import InputError
from jaxecon.numerics.distributions import f_tail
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
    parts, columns = {"fitted": fit.fitted}, {}
    with contextlib.suppress(InputError):  # an outcome that is a bracket has none
        parts["resid"] = fit.resid
    by_tau = np.ndim(fit.coef) > 1
    labels = show_all(np.asarray(fit.tau).tolist()) if by_tau else fit.info.predictor.outcomes()
    for name, values in parts.items():
        placed = np.full((len(sample.used()), max(len(labels), 1)), np.nan)
        placed[sample.used()] = np.asarray(values).T if by_tau else np.asarray(values).reshape(sample.n, -1)
        columns |= dict(zip([f"{name}_{label}" for label in labels] or [name], placed.T, strict=True))
    return pd.DataFrame(columns, sample.table.labels())


def anova(fit: Fit) -> Any:
    """Return each term's sum of squares given those before it, with its classical F test."""
    import pandas as pd

    state = fit.state("anova")
    if is_traced(fit) or state.transformed == "constrained":
        raise InputError("anova needs a concrete fit without constraints.")
    if fit.info.vcov_name != "classical":
        raise InputError("anova's F tests assume the classical covariance. Use je.wald, or fit.with_vcov('classical').")
    coding, keep = state.sample.codings[0], np.asarray(state.optimum.keep)
    # The working coordinates are triangular in the columns, so the Cholesky factor adds the columns in order.
    factor = np.linalg.cholesky(np.linalg.inv(np.asarray(state.optimum.bread)[np.ix_(keep, keep)]))
    squares = ((np.asarray(state.optimum.theta)[keep] @ factor) ** 2)[int(coding.intercept) :]
    rounding = (np.abs(np.asarray(fit.coef)) <= np.asarray(fit.stats["noise"]))[keep][int(coding.intercept) :]
    owners, terms = pd.factorize(np.asarray(coding.terms, object)[keep][int(coding.intercept) :])
    df = np.append(np.bincount(owners), int(fit.df_resid))
    sums = np.append(np.bincount(owners, squares), float(fit.stats["rss"]))
    # In a perfect fit, terms after the last real one explain only rounding.
    idle = np.logical_and.accumulate((np.bincount(owners, ~rounding) == 0)[::-1])[::-1]
    with np.errstate(all="ignore"):
        means = sums / df
        stats = np.where(np.append(idle, True), np.nan, means / means[-1])
    columns = {"df": df, "sum_sq": sums, "mean_sq": means, "F": stats, "pvalue": f_tail(stats, df, df[-1])}
    return pd.DataFrame(columns, [*terms, "Residuals"])
