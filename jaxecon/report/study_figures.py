"""Plots of a simulation."""

from typing import Any

import numpy as np

from jaxecon.data.names import describe_settings
from jaxecon.errors import InputError, choose, listing
from jaxecon.report.figures import GUIDE, axes, figure_of, label, literal
from jaxecon.simulation import performance
from jaxecon.simulation.study import Study


@figure_of.register
def _(
    study: Study,
    kind: str,
    ax: Any = None,
    term: Any = None,
    truth: Any = None,
    level: float = 0.95,
    x: Any = None,
) -> Any:
    choose("kind", kind, ("distribution", "coverage", "power"))
    terms = [t for result in study.results for _, draws in performance.estimators(result) for t in draws.terms]
    term = next((t for t in terms if t not in ("Intercept", "")), terms[0]) if term is None else term
    if term not in terms:
        raise InputError(f"There is no term {term!r}. The terms are {listing(dict.fromkeys(filter(None, terms)))}.")
    if kind == "distribution":
        return _distributions(study, axes(ax), term, truth)
    return _curves(study, axes(ax), kind, term, truth, level, x)


def _distributions(study: Study, ax: Any, term: str, truth: Any) -> Any:
    samples, truths = [], set()
    for point, result in zip(study.points, study.results, strict=True):
        found = [(name, draws) for name, draws in performance.estimators(result) if term in draws.terms]
        for name, draws in found:
            j = list(draws.terms).index(term)
            values = draws.estimate[draws.usable[:, j] & np.isfinite(draws.estimate[:, j]), j]
            samples.append((", ".join(filter(None, [name * (len(found) > 1), describe_settings([point])[0]])), values))
            truths.add(performance.true_values(truth, point, name, draws)[j])
    for name, values in samples:
        if len(values):
            # Bins cover the bulk, so that a few wild draws cannot flatten the picture; heights still count them.
            heights, edges = np.histogram(values, 80, tuple(np.quantile(values, [0.001, 0.999])))
            ax.stairs(heights / (len(values) * np.diff(edges)), edges, linewidth=1.5, label=literal(name))
    for value in truths:
        if not np.isnan(value):
            ax.axvline(value, **GUIDE)
    title = f"Sampling distribution, {study.reps:,} replications"
    return label(ax, term or "Value", "Density", title, "" if len(samples) > 1 else None)


def _curves(study: Study, ax: Any, kind: str, term: str, truth: Any, level: float, x: Any) -> Any:
    grid = list(study.points[0])
    if not grid or (x is not None and x not in grid):
        raise InputError(f"A {kind} curve runs along a grid variable x. The grid has: {listing(grid) or 'none'}.")
    if kind == "coverage" and truth is None:
        raise InputError("A coverage curve needs truth=.")
    x = max(grid, key=lambda name: len({repr(point[name]) for point in study.points})) if x is None else x
    measure = "coverage" if kind == "coverage" else "rejection"
    column = dict(zip(grid, performance.grid_columns(study.points[0]), strict=True))
    table = study.performance(truth, level)
    table = table[table["term"].isin([term, ""]) & table[measure].notna()]
    others = [name for name in grid if name != x]
    for (estimator, *values), rows in table.groupby(["estimator", *(column[name] for name in others)], sort=False):
        rows = rows.sort_values(column[x]) if rows[column[x]].dtype.kind in "fi" else rows
        name = ", ".join(filter(None, [estimator, describe_settings([dict(zip(others, values, strict=True))])[0]]))
        places = rows[column[x]] if rows[column[x]].dtype.kind in "fi" else rows[column[x]].map(literal)
        ax.errorbar(
            places,
            rows[measure],
            1.96 * rows[f"{measure}_mcse"],
            marker="o",
            markersize=4,
            label=literal(name),
        )
    ax.axhline(level if kind == "coverage" else 1 - level, **GUIDE)
    y = f"Coverage of {100 * level:g}% intervals" if kind == "coverage" else f"Rejection rate at {100 * (1 - level):g}%"
    return label(ax, x, y, f"{study.reps:,} replications, with 95% Monte Carlo intervals", "")
