"""Summaries, frames and plots of a penalized path."""

from typing import Any

import numpy as np

from jaxecon.errors import InputError
from jaxecon.report.figures import GUIDE, axes, figure_of, label, literal
from jaxecon.report.layout import Facts, Grid, Summary, count, number, numbers, render
from jaxecon.report.summaries import summary_of
from jaxecon.results.path import CrossValidation, Path

_ROWS_SHOWN = 12
_NAMED_CURVES = 8


def _choices(cv: CrossValidation) -> list[tuple[str, str]]:
    return [("lam_min", f"{float(cv.lam_min):.6g}"), ("lam_1se", f"{float(cv.lam_1se):.6g}")]


def _is_batch(path: Path) -> bool:
    return np.ndim(path.nobs) > 0


@summary_of.register
def _(path: Path, level: float) -> Summary:
    title = f"{path.info.title}: {path.info.outcome}"
    if _is_batch(path):
        return render(f"{title}: a batch of shape {np.shape(path.nobs)}")
    facts = [("Observations", count(path.nobs))] + [("Dropped for missing values", count(path.n_dropped))] * bool(
        path.n_dropped
    )
    lam, coef, slopes = np.asarray(path.lam), np.asarray(path.coef), np.array(path.names) != "Intercept"
    failed = "" if np.all(path.converged) else f"Not converged at {np.sum(~np.asarray(path.converged))} of the lambdas."
    if path.single:
        kept = np.flatnonzero(coef != 0)
        facts += [
            ("lam", f"{lam:.6g}"),
            ("Slopes not zero", f"{np.sum(coef[slopes] != 0)} of {slopes.sum()}"),
        ]
        rows = list(zip((path.names[j] for j in kept), numbers(coef[kept]), strict=True))
        return render(title, Facts(facts), Grid(("", "Estimate"), rows), failed)
    shown = set(np.linspace(0, len(lam) - 1, _ROWS_SHOWN).round().astype(int))
    if path.cv is not None:
        shown |= set(np.flatnonzero((lam == float(path.cv.lam_min)) | (lam == float(path.cv.lam_1se))))
    rows_shown = sorted(shown)
    columns = {
        "lam": [f"{v:.6g}" for v in lam[rows_shown]],
        "Slopes not zero": list(map(count, (coef[rows_shown][:, slopes] != 0).sum(1))),
    }
    if path.cv is not None:
        columns["CV error"], columns["Std. error"] = (
            numbers(np.asarray(part)[rows_shown]) for part in (path.cv.error, path.cv.se)
        )
    grid = Grid(list(columns), list(zip(*columns.values(), strict=True)))
    chosen = Facts([] if path.cv is None else _choices(path.cv))
    return render(title, Facts([*facts, ("Lambdas", count(len(lam)))]), grid, chosen, failed)


@summary_of.register
def _(cv: CrossValidation, level: float) -> Summary:
    if np.ndim(cv.error) > 1:
        return render(f"Cross-validation: a batch of shape {np.shape(cv.error)[:-1]}")
    return render(f"Cross-validated {cv.measure}", Facts([*_choices(cv), ("Least error", number(np.nanmin(cv.error)))]))


def tidy_path(path: Path) -> Any:
    """Return a row for each lambda and term."""
    import pandas as pd

    if _is_batch(path):
        raise InputError("tidy() takes one path, not a batch.")
    lam = np.ravel(path.lam)
    return pd.DataFrame(
        {"lam": lam.repeat(len(path.names)), "term": list(path.names) * len(lam), "coef": np.ravel(path.coef)}
    )


def _lambda_axis(ax: Any, lam: np.ndarray, cv: CrossValidation | None) -> None:
    if lam.min() > 0:
        ax.set_xscale("log")
    if cv is not None:
        ax.axvline(float(cv.lam_min), **GUIDE, label="lam_min")
        ax.axvline(float(cv.lam_1se), **GUIDE | {"linestyle": ":"}, label="lam_1se")


@figure_of.register
def _(path: Path, ax: Any = None) -> Any:
    if _is_batch(path) or path.single:
        raise InputError("A path's plot needs one path with several lambdas.")
    ax, order = axes(ax), np.argsort(np.asarray(path.lam))
    lam, coef = np.asarray(path.lam)[order], np.asarray(path.coef)[order]
    # The terms that enter first, or for ridge the largest, get names and colors.
    ranked = np.lexsort((-np.abs(coef[0]), -(coef != 0).sum(0)))
    slopes = [j for j in ranked if path.names[j] != "Intercept" and coef[:, j].any()]
    if len(slopes) > _NAMED_CURVES:
        ax.plot(lam, coef[:, slopes[_NAMED_CURVES:2000]], color="0.75", linewidth=0.7)
    for j in slopes[:_NAMED_CURVES]:
        ax.plot(lam, coef[:, j], label=literal(path.names[j]))
    _lambda_axis(ax, lam, path.cv)
    ax.legend(frameon=False, fontsize="small", loc="center left", bbox_to_anchor=(1, 0.5))
    return label(ax, "lambda", "Coefficient", f"{path.info.title}: {path.info.outcome}")


@figure_of.register
def _(cv: CrossValidation, ax: Any = None) -> Any:
    if np.ndim(cv.error) > 1:
        raise InputError("A plot shows one curve, not a batch.")
    ax = axes(ax)
    ax.errorbar(cv.lam, cv.error, cv.se, fmt="o", markersize=3, ecolor="0.75")
    _lambda_axis(ax, np.asarray(cv.lam), cv)
    return label(ax, "lambda", cv.measure.capitalize(), "Cross-validation, with one standard error", "")
