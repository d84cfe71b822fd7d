"""Results as pandas frames."""

from typing import Any

import numpy as np

from jaxecon.errors import InputError
from jaxecon.numerics.control import is_traced
from jaxecon.numerics.distributions import f_tail
from jaxecon.report.summaries import describe_covariance
from jaxecon.results.estimates import Inference
from jaxecon.results.fit import Fit

_PUBLISHED = {
    "N": "nobs",
    "r2": "r2",
    "adj_r2": "r2_adj",
    "pseudo_r2": "r2_mcfadden",
    "ll": "loglik",
    "llnull": "loglik_null",
    "aic": "aic",
    "bic": "bic",
    "df_resid": "df_resid",
    "rmse": "sigma",
}


def tidy(result: Inference, level: float) -> Any:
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
    return pd.DataFrame(columns | {"lower": limits[..., 0].ravel(), "upper": limits[..., 1].ravel()})


def publication_frame(result: Inference) -> Any:
    """Return the coefficient table under the names that the maketables package reads."""
    if np.ndim(result.coef) > 1:
        raise InputError("A table's column is one result. Index the batch: [fit[0], fit[1], ...].")
    renamed = {
        "term": "Coefficient",
        "coef": "b",
        "stat": "t",
        "pvalue": "p",
        "lower": "ci95l",
        "upper": "ci95u",
    }
    frame = tidy(result, 0.95).rename(columns=renamed).set_index("Coefficient")
    frame[["ci90l", "ci90u"]] = np.asarray(result.confint(0.9))
    return frame


def publication_statistic(fit: Fit, key: str) -> Any:
    """Return the statistic that maketables asks for by `key`, or None if the fit has none."""
    if key == "se_type":
        return describe_covariance(fit)
    if key == "n_clusters":
        return int(np.min(fit.facts[key])) if key in fit.facts else None
    if key in ("fvalue", "f_pvalue") and fit.info.family == "least squares" and hasattr(fit, "overall"):
        return float(fit.overall.stat if key == "fvalue" else fit.overall.pvalue)
    name = "r2_pseudo" if key == "pseudo_r2" and fit.info.family == "quantile" else _PUBLISHED.get(key, "")
    return np.asarray(getattr(fit, name)).item() if hasattr(fit, name) else None


def anova(fit: Fit) -> Any:
    """Return each term's sum of squares given those before it, with its classical F test."""
    import pandas as pd

    source = fit.source("anova")
    if is_traced(fit) or source.transformed == "constrained":
        raise InputError("anova needs a concrete fit without constraints.")
    if fit.info.vcov_name != "classical":
        raise InputError("anova's F tests assume the classical covariance. Use je.wald, or fit.with_vcov('classical').")
    coding, keep = source.sample.codings[0], np.asarray(source.optimum.keep)
    # The working coordinates are triangular in the columns, so the Cholesky factor adds the columns in order.
    factor = np.linalg.cholesky(np.linalg.inv(np.asarray(source.optimum.bread)[np.ix_(keep, keep)]))
    squares = ((np.asarray(source.optimum.theta)[keep] @ factor) ** 2)[int(coding.intercept) :]
    rounding = (np.abs(np.asarray(fit.coef)) <= np.asarray(fit.facts["noise"]))[keep][int(coding.intercept) :]
    owners, terms = pd.factorize(np.asarray(coding.terms, object)[keep][int(coding.intercept) :])
    df = np.append(np.bincount(owners), int(fit.df_resid))
    sums = np.append(np.bincount(owners, squares), float(fit.facts["rss"]))
    # In a perfect fit, terms after the last real one explain only rounding.
    idle = np.logical_and.accumulate((np.bincount(owners, ~rounding) == 0)[::-1])[::-1]
    with np.errstate(all="ignore"):
        means = sums / df
        stats = np.where(np.append(idle, True), np.nan, means / means[-1])
    columns = {"df": df, "sum_sq": sums, "mean_sq": means, "F": stats, "pvalue": f_tail(stats, df, df[-1])}
    return pd.DataFrame(columns, [*terms, "Residuals"])
