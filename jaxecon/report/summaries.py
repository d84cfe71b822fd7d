"""What goes into the summary of each kind of result."""

import functools
from typing import Any

import numpy as np

from jaxecon.data.names import show_all
from jaxecon.errors import InputError, Status
from jaxecon.report.layout import MAX_ROWS, Facts, Grid, Summary, count, number, numbers, probability, render
from jaxecon.report.selection import shown
from jaxecon.results.estimates import Estimates, Inference
from jaxecon.results.fit import Fit
from jaxecon.results.info import Capability
from jaxecon.results.test import Test
from jaxecon.runtime.control import is_traced

# Each is shown if the model has the capability and defines it.
_STATISTICS = [
    ("Log-likelihood", "loglik", Capability.NONE),
    ("R-squared", "r2", Capability.NONE),
    ("Adjusted R-squared", "r2_adj", Capability.NONE),
    ("Residual std. error", "sigma", Capability.NONE),
    ("Null log-likelihood", "loglik_null", Capability.LIKELIHOOD),
    ("McFadden R-squared", "r2_mcfadden", Capability.NONE),
    ("Sum of check losses", "objective", Capability.QUANTILES),
    ("Pseudo R-squared", "r2_pseudo", Capability.NONE),
    ("AIC", "aic", Capability.NONE),
    ("BIC", "bic", Capability.NONE),
    ("Pearson dispersion", "dispersion", Capability.NONE),
    ("Autocorrelation", "rho", Capability.NONE),
]


def summarize(result: Any, level: float, **chosen: Any) -> Summary:
    """Return a concrete result's summary."""
    if is_traced(result):
        raise InputError("A summary needs concrete numbers. Return the result from the transformed function first.")
    return summary_of(result, level, **chosen)


@functools.singledispatch
def summary_of(result: Any, level: float, **chosen: Any) -> Summary:
    raise NotImplementedError(type(result))


def is_process(result: Any) -> bool:
    """Say whether a result's only batch axis is that of several quantiles."""
    tau = getattr(result, "tau", None)
    return np.ndim(result.coef) == 2 and tau is not None and (len(tau) == 1 or np.ptp(np.asarray(tau)) > 0)


def coefficient_grid(result: Inference, level: float, rows: np.ndarray, tested: bool = True) -> Grid:
    """Return estimates, standard errors, tests and intervals; only the ends of a very long table."""
    total = len(rows)
    listed = rows if total <= MAX_ROWS or isinstance(result, Fit) else np.r_[rows[:10], rows[-10:]]
    limits, letter = np.asarray(result.confint(level))[listed], "z" if result.df is None else "t"
    both = numbers(limits.T.ravel(), 4)
    columns = {
        "": [str(result.names[int(j)]) for j in listed],
        "Estimate": numbers(np.asarray(result.coef)[listed]),
        "Std. error": numbers(np.asarray(result.se)[listed]),
    }
    if tested:
        columns[letter] = [f"{v:.2f}" if abs(v) < 1e6 else number(v) for v in np.asarray(result.stat)[listed]]
        if result.df is not None and np.ptp(np.asarray(result.df)) > 0:
            columns["df"] = [f"{df:.1f}" for df in np.asarray(result.df)[listed]]
        columns[f"P>|{letter}|"] = list(map(probability, np.asarray(result.pvalue)[listed]))
    columns[f"[{100 * level:g}%"], columns["interval]"] = both[: len(listed)], both[len(listed) :]
    lines = list(zip(*columns.values(), strict=True))
    if len(listed) < total:
        lines.insert(10, (f"({total - len(listed):,} more)", *[""] * (len(columns) - 1)))
    return Grid(list(columns), lines)


def _batch(title: str, shape: tuple[int, ...], *facts: tuple[str, str]) -> Summary:
    described = f"{title}: a batch of shape {shape}"
    return render(described, Facts(facts), "Index it for one result, or call .tidy() for all of them.")


def describe_covariance(fit: Fit) -> str:
    """Name the covariance with its settings."""
    name = fit.info.vcov.name
    if "n_clusters" in fit.stats:
        return f"{name} ({' and '.join(map(count, np.asarray(fit.stats['n_clusters'])))} clusters)"
    return f"{name}, {int(fit.stats['lags'])} lags" if "lags" in fit.stats else name


def _header(fit: Fit) -> Facts:
    pairs = [(fit.info.counted, count(fit.nobs))]
    if int(fit.n_dropped):
        pairs.append(("Dropped for missing values", count(fit.n_dropped)))
    pairs += fit.info.remarks
    if fit.info.weights:
        pairs.append(("Weighted by", " and ".join(fit.info.weights)))
    if fit.can(Capability.LEAST_SQUARES):
        pairs.append(("Residual df", count(fit.df_resid)))
    if int(fit.status) != Status.OK:
        pairs.append(("Status", Status(int(fit.status)).name))
    elif int(fit.n_iter):
        pairs.append(("Iterations", count(fit.n_iter)))
    return Facts([*pairs, ("Std. errors", describe_covariance(fit))])


def _footer(fit: Fit) -> Facts:
    pairs = [
        (label, number(getattr(fit, name)))
        for label, name, needs in _STATISTICS
        if fit.can(needs) and hasattr(fit, name)
    ]
    if hasattr(fit, "r2") and int(fit.stats["df_total"]) == int(fit.nobs):  # there is no intercept
        pairs = [(label.replace("R-squared", "R-squared, uncentered"), value) for label, value in pairs]
    if hasattr(fit, "n_outside"):
        pairs.append(("Fitted outside [0, 1]", count(fit.n_outside)))
    return Facts(pairs or [("Objective", number(fit.objective))])


def describe_test(test: Test) -> str:
    """Return a test on one line."""
    degrees = test.df if isinstance(test.df, tuple) else () if test.df is None else (test.df,)
    symbol = test.symbol or ("F" if len(degrees) == 2 else "chi2")
    arguments = f"({', '.join(f'{float(df):.10g}' if float(df) % 1 == 0 else f'{float(df):.1f}' for df in degrees)})"
    pvalue = probability(test.pvalue)
    relation = f"< {pvalue[1:]}" if "<" in pvalue else f"= {pvalue}"
    return f"{symbol}{arguments * bool(degrees)} = {number(test.stat)}, p {relation}"


@summary_of.register
def _(fit: Fit, level: float, **chosen: Any) -> Summary:
    title = f"{fit.info.title}: {fit.info.outcome}" if fit.info.outcome else fit.info.title
    shape = np.shape(fit.status)
    rows = shown(fit.names, **chosen)
    notes = () if fit._state is None else (*fit._state.applied.notes, *fit._state.sample.remarks)
    notes = (_hidden(fit, rows), *notes)
    if is_process(fit):
        return render(title, _header(fit[0]), *_quantile_process(fit, rows), *notes)
    if shape:
        return _batch(
            title,
            shape,
            ("Converged", f"{count(np.sum(np.asarray(fit.converged)))} of {count(np.prod(shape))}"),
        )
    if fit.can(Capability.QUANTILES):
        title += f", tau = {float(fit.tau):g}"
    return render(title, _header(fit), coefficient_grid(fit, level, rows), _footer(fit), _overall(fit), *notes)


def has_overall_test(fit: Fit) -> bool:
    """Say whether a table can show the overall test without much work."""
    freedom = fit.freedom() if "overall_unscaled" in fit.stats else None
    return "overall" in fit.stats or (freedom is not None and freedom().is_affordable(len(fit.names)))


def _overall(fit: Fit) -> str:
    shown = has_overall_test(fit) and not np.isnan(float((test := fit.overall).stat))
    return f"All slopes zero: {describe_test(test)}" if shown else ""


def _hidden(result: Inference, rows: np.ndarray) -> str:
    return f"{len(result.names) - len(rows):,} more not shown." if len(rows) < len(result.names) else ""


def _quantile_process(fit: Fit, listed: np.ndarray) -> list[Any]:
    """Set the taus side by side, five to a table, with standard errors below the estimates."""
    coef, se, taus, r2 = map(np.asarray, (fit.coef, fit.se, fit.tau, fit.r2_pseudo))
    blocks: list[Any] = []
    for first in range(0, len(taus), 5):
        part = slice(first, first + 5)
        rows: list[Any] = []
        for j in listed:
            rows += [
                (fit.names[j], *(f"{v} " for v in numbers(coef[part, j]))),
                ("", *(f"({v})" for v in numbers(se[part, j], 4))),
            ]
        rows.append(("Pseudo R-squared", *(f"{number(v)} " for v in r2[part])))
        blocks.append(Grid(["tau", *(f"{tau} " for tau in show_all(taus.tolist())[part])], rows))
    failed = ", ".join(f"{tau:g}" for tau in taus[~np.asarray(fit.converged)])
    return [*blocks, "Standard errors in parentheses.", failed and f"Not converged at tau = {failed}."]


@summary_of.register
def _(estimates: Estimates, level: float, **chosen: Any) -> Summary:
    title = f"{estimates.title}: {estimates.outcome}" if estimates.outcome else estimates.title
    if np.ndim(estimates.coef) > 1 and not is_process(estimates):
        return _batch(title, np.shape(estimates.coef)[:-1])
    rows = shown(estimates.names, **chosen)
    parts = [estimates[j] for j in range(len(estimates.coef))] if is_process(estimates) else [estimates]
    grids = [coefficient_grid(part, level, rows, estimates.tested) for part in parts]
    if estimates.tau is not None:
        taus = show_all(np.ravel(estimates.tau).tolist())
        grids = [
            grid._replace(headings=[f"tau = {tau}", *grid.headings[1:]]) for grid, tau in zip(grids, taus, strict=True)
        ]
    facts = Facts([("Observations", count(parts[0].nobs)), ("Std. errors", estimates.vcov_info.name)])
    return render(title, facts, *grids, _hidden(estimates, rows), *estimates.notes)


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
