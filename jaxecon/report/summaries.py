"""What goes into the summary of each kind of result."""

import functools
from typing import Any

import numpy as np

from jaxecon.errors import InputError, Status
from jaxecon.numerics.control import is_traced
from jaxecon.report.layout import MAX_ROWS, Facts, Grid, Summary, count, number, numbers, probability, render
from jaxecon.results.bootstrap import Bootstrap
from jaxecon.results.estimates import Estimates, Inference
from jaxecon.results.fit import Fit
from jaxecon.results.test import Test

_STATISTICS = {
    "least squares": [
        ("R-squared", "r2"),
        ("Adjusted R-squared", "r2_adj"),
        ("Residual std. error", "sigma"),
    ],
    "likelihood": [("Null log-likelihood", "loglik_null"), ("McFadden R-squared", "r2_mcfadden")],
    "objective": [("Objective", "objective")],
    "quantile": [("Sum of check losses", "objective"), ("Pseudo R-squared", "r2_pseudo")],
}


def summarize(result: Any, level: float) -> Summary:
    """Return a concrete result's summary."""
    if is_traced(result):
        raise InputError("A summary needs concrete numbers. Return the result from the transformed function first.")
    return summary_of(result, level)


@functools.singledispatch
def summary_of(result: Any, level: float) -> Summary:
    raise NotImplementedError(type(result))


def coefficient_grid(result: Inference, level: float, tested: bool = True) -> Grid:
    """Return estimates, standard errors, tests and intervals; only the ends of a very long table."""
    total = len(result.names)
    shown = np.arange(total) if total <= MAX_ROWS or isinstance(result, Fit) else np.r_[:10, total - 10 : total]
    limits, letter = np.asarray(result.confint(level))[shown], "z" if result.df is None else "t"
    both = numbers(limits.T.ravel(), 4)
    columns = {
        "": [str(result.names[int(j)]) for j in shown],
        "Estimate": numbers(np.asarray(result.coef)[shown]),
        "Std. error": numbers(np.asarray(result.se)[shown]),
    }
    if tested:
        columns[letter] = [f"{v:.2f}" if abs(v) < 1e6 else number(v) for v in np.asarray(result.stat)[shown]]
        if result.df is not None and np.ptp(np.asarray(result.df)) > 0:
            columns["df"] = [f"{df:.1f}" for df in np.asarray(result.df)[shown]]
        columns[f"P>|{letter}|"] = list(map(probability, np.asarray(result.pvalue)[shown]))
    columns[f"[{100 * level:g}%"], columns["interval]"] = both[: len(shown)], both[len(shown) :]
    rows = list(zip(*columns.values(), strict=True))
    if len(shown) < total:
        rows.insert(10, (f"({total - len(shown):,} more)", *[""] * (len(columns) - 1)))
    return Grid(list(columns), rows)


def _batch(title: str, shape: tuple[int, ...], *facts: tuple[str, str]) -> Summary:
    described = f"{title}: a batch of shape {shape}"
    return render(described, Facts(facts), "Index it for one result, or call .tidy() for all of them.")


def describe_covariance(fit: Fit) -> str:
    """Name the covariance with its settings."""
    name = fit.info.vcov_name
    if "n_clusters" in fit.facts:
        return f"{name} ({' and '.join(map(count, np.asarray(fit.facts['n_clusters'])))} clusters)"
    return f"{name}, {int(fit.facts['lags'])} lags" if "lags" in fit.facts else name


def _header(fit: Fit) -> Facts:
    pairs = [("Groups" if fit.info.title == "Conditional logit" else "Observations", count(fit.nobs))]
    if int(fit.n_dropped):
        pairs.append(("Dropped for missing values", count(fit.n_dropped)))
    if fit.info.weighting:
        pairs.append(("Weighted by", fit.info.weighting))
    if fit.info.family == "least squares":
        pairs.append(("Residual df", count(fit.df_resid)))
    if int(fit.status) != Status.OK:
        pairs.append(("Status", Status(int(fit.status)).name))
    elif int(fit.n_iter):
        pairs.append(("Iterations", count(fit.n_iter)))
    return Facts([*pairs, ("Std. errors", describe_covariance(fit))])


def _footer(fit: Fit) -> Facts:
    wanted = [("Log-likelihood", "loglik"), *_STATISTICS[fit.info.family], ("AIC", "aic"), ("BIC", "bic")]
    pairs = [(label, number(getattr(fit, name))) for label, name in wanted if hasattr(fit, name)]
    if hasattr(fit, "rho"):
        pairs.append(("Autocorrelation", number(fit.rho)))
    if hasattr(fit, "n_outside"):
        pairs.append(("Fitted outside [0, 1]", count(fit.n_outside)))
    return Facts(pairs)


def describe_test(test: Test) -> str:
    """Return a test on one line."""
    degrees = test.df if isinstance(test.df, tuple) else () if test.df is None else (test.df,)
    symbol = test.symbol or ("F" if len(degrees) == 2 else "chi2")
    arguments = f"({', '.join(f'{float(df):.10g}' if float(df) % 1 == 0 else f'{float(df):.1f}' for df in degrees)})"
    pvalue = probability(test.pvalue)
    relation = f"< {pvalue[1:]}" if "<" in pvalue else f"= {pvalue}"
    return f"{symbol}{arguments * bool(degrees)} = {number(test.stat)}, p {relation}"


@summary_of.register
def _(fit: Fit, level: float) -> Summary:
    title = f"{fit.info.title}: {fit.info.outcome}" if fit.info.outcome else fit.info.title
    shape = np.shape(fit.status)
    notes = () if fit._source is None else fit._source.notes
    if len(shape) == 1 and fit.info.family == "quantile" and np.ptp(np.asarray(fit.tau)) > 0:
        return render(title, _header(fit[0]), *_quantile_process(fit), *notes)
    if shape:
        return _batch(
            title,
            shape,
            ("Converged", f"{count(np.sum(np.asarray(fit.converged)))} of {count(np.prod(shape))}"),
        )
    if fit.info.family == "quantile":
        title += f", tau = {float(fit.tau):g}"
    tested = "overall" in fit.facts and not np.isnan(float(fit.facts["overall"]))
    overall = f"All slopes zero: {describe_test(fit.overall)}" if tested else ""
    return render(title, _header(fit), coefficient_grid(fit, level), _footer(fit), overall, *notes)


def _quantile_process(fit: Fit) -> list[Any]:
    """Set the taus side by side, five to a table, with standard errors below the estimates."""
    coef, se, taus, r2 = map(np.asarray, (fit.coef, fit.se, fit.tau, fit.r2_pseudo))
    blocks: list[Any] = []
    for first in range(0, len(taus), 5):
        part = slice(first, first + 5)
        rows: list[Any] = []
        for j, name in enumerate(fit.names):
            rows += [
                (name, *(f"{v} " for v in numbers(coef[part, j]))),
                ("", *(f"({v})" for v in numbers(se[part, j], 4))),
            ]
        rows.append(("Pseudo R-squared", *(f"{number(v)} " for v in r2[part])))
        blocks.append(Grid(["tau", *(f"{tau:g} " for tau in taus[part])], rows))
    failed = ", ".join(f"{tau:g}" for tau in taus[~np.asarray(fit.converged)])
    return [*blocks, "Standard errors in parentheses.", failed and f"Not converged at tau = {failed}."]


@summary_of.register
def _(estimates: Estimates, level: float) -> Summary:
    title = f"{estimates.title}: {estimates.outcome}" if estimates.outcome else estimates.title
    if np.ndim(estimates.coef) == 2 and isinstance(estimates, Bootstrap) and estimates.process:
        grids = [coefficient_grid(estimates[j], level) for j in range(len(estimates.coef))]
        titled = [
            grid._replace(headings=[f"tau = {tau:g}", *grid.headings[1:]])
            for grid, tau in zip(grids, np.asarray(estimates.tau), strict=True)
        ]
        return render(
            title,
            Facts([("Std. errors", estimates.vcov_name)]),
            *titled,
            *getattr(estimates.details, "notes", ()),
        )
    if np.ndim(estimates.coef) > 1:
        return _batch(title, np.shape(estimates.coef)[:-1])
    facts = Facts([("Observations", count(estimates.nobs)), ("Std. errors", estimates.vcov_name)])
    return render(
        title,
        facts,
        coefficient_grid(estimates, level, estimates.tested),
        *getattr(estimates.details, "notes", ()),
    )


@summary_of.register
def _(test: Test, level: float) -> Summary:
    if np.ndim(test.stat):
        return render(f"{test.name}: a batch of shape {np.shape(test.stat)}")
    return render(test.name, column_grid(test.headings, test.columns), describe_test(test))


def column_grid(headings: Any, columns: Any) -> Grid:
    """Return numeric columns as a table, with whole numbers shown as such."""
    arrays = [np.asarray(column) for column in columns]
    cells = [list(map(count, c)) if np.all(np.nan_to_num(c) % 1 == 0) else numbers(c, 3) for c in arrays]
    return Grid(headings, list(zip(*cells, strict=True)))
