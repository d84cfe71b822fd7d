"""The plots that results draw of themselves."""

import functools
from typing import Any

import numpy as np

from jaxecon.errors import InputError, listing
from jaxecon.report import selection
from jaxecon.report.summaries import is_process
from jaxecon.results.diagnostics import ROC
from jaxecon.results.estimates import Inference
from jaxecon.runtime.control import is_traced

MAX_TERMS = 300
GUIDE: dict[str, Any] = {"color": "0.55", "linewidth": 0.9, "linestyle": "--", "zorder": 0}


def pyplot() -> Any:
    """Import matplotlib, which is optional."""
    try:
        import matplotlib.pyplot
    except ImportError as error:
        raise ImportError("Plots need matplotlib. Install jaxecon's `plot` extra.") from error
    return matplotlib.pyplot


def axes(ax: Any, height: float = 4.2) -> Any:
    """Return the given axes, or new ones."""
    return ax if ax is not None else pyplot().subplots(figsize=(6.4, height), layout="constrained")[1]


def literal(text: Any) -> str:
    """Keep matplotlib from reading a user's text as mathematics, or hiding it from a legend."""
    text = str(text).replace("$", r"\$")
    return f" {text}" if text.startswith("_") else text


def label(ax: Any, x: Any, y: Any, title: Any = "", legend: Any = None) -> Any:
    """Label the axes and return them. `legend` is its title, or None for no legend."""
    ax.set(xlabel=literal(x), ylabel=literal(y), title=literal(title))
    ax.spines[["top", "right"]].set_visible(False)
    if legend is not None:
        ax.legend(title=literal(legend) or None, frameon=False)
    return ax


def positions(names: Any, wanted: Any) -> list[int]:
    """Return the positions of the wanted terms."""
    wanted = [wanted] if isinstance(wanted, str) else list(wanted)
    if unknown := [name for name in wanted if name not in names]:
        raise InputError(f"There is no term {listing(unknown)}. The terms are {listing(names)}.")
    return [list(names).index(name) for name in wanted]


def plot(result: Any, **options: Any) -> Any:
    """Draw a concrete result."""
    if is_traced(result):
        raise InputError("A plot needs concrete numbers. Return the result from the transformed function first.")
    return figure_of(result, **options)


@functools.singledispatch
def figure_of(result: Any, **options: Any) -> Any:
    raise NotImplementedError(type(result))


@figure_of.register
def _(
    result: Inference, ax: Any = None, terms: Any = None, level: float = 0.95, keep: Any = None, drop: Any = None
) -> Any:
    if np.ndim(result.coef) > 1 and not is_process(result):
        raise InputError("A plot shows one result. Index the batch first.")
    shown = selection.shown(result.names, keep, drop).tolist()
    if terms is not None:
        shown = [j for j in positions(result.names, terms) if j in shown]
    elif keep is None:
        shown = [j for j in shown[: MAX_TERMS + 2] if result.names[j] != "Intercept"] or shown
    if is_process(result):
        return _quantile_process(result, ax, shown, level)
    if len(shown) > MAX_TERMS:
        raise InputError(f"A plot shows at most {MAX_TERMS} terms. Choose some with keep= or drop=.")
    ax, places = axes(ax, 1.4 + 0.32 * len(shown)), -np.arange(len(shown))
    limits = np.asarray(result.confint(level))[shown]
    points = ax.plot(np.asarray(result.coef)[shown], places, "o")
    ax.hlines(places, *limits.T, color=points[0].get_color())
    title, outcome = result.description.title, result.description.outcome
    if getattr(result, "tested", True):
        ax.axvline(1 if getattr(result, "link", "") == "log" else 0, **GUIDE)
    ax.set_yticks(places, [literal(result.names[j]) for j in shown])
    ax.set_ylim(places[-1] - 0.6, 0.6)
    return label(ax, f"Estimate and {100 * level:g}% interval", "", f"{title}: {outcome}" if outcome else title)


def _quantile_process(fit: Any, ax: Any, shown: list[int], level: float) -> Any:
    """Plot coefficients against tau with their band and the least-squares line, a panel for each term."""
    if ax is None and len(shown) > 1:
        if len(shown) > 30:
            raise InputError("A plot shows at most 30 panels. Choose some with keep= or drop=.")
        across = min(len(shown), 3)
        size = (3.6 * across, 2.9 * -(-len(shown) // across))
        figure = pyplot().figure(figsize=size, layout="constrained")
        ax = np.array([figure.add_subplot(-(-len(shown) // across), across, i + 1) for i in range(len(shown))])
    ax = axes(ax)
    if np.size(ax) != len(shown):
        raise InputError(
            f"There are {len(shown)} terms to plot and {np.size(ax)} axes. Choose some with keep= or drop=."
        )
    order, uniform = np.argsort(np.asarray(fit.tau)), hasattr(fit, "band")
    tau, coef, limits = (
        np.asarray(part)[order] for part in (fit.tau, fit.coef, (fit.band if uniform else fit.confint)(level))
    )
    for panel, j in zip(np.ravel(ax), shown, strict=True):
        line = panel.plot(tau, coef[:, j], marker="." if len(tau) < 25 else "", label="Quantile regression")[0]
        panel.fill_between(
            tau,
            *limits[:, j].T,
            color=line.get_color(),
            alpha=0.2,
            linewidth=0,
            label=f"{100 * level:g}% {'uniform band' if uniform else 'interval'}",
        )
        if getattr(fit, "_state", None) is not None:
            panel.axhline(
                float(fit._state.mean_coef[j]),
                color="C3",
                linestyle="--",
                linewidth=1,
                label="Least squares",
            )
        label(panel, "Quantile", "Coefficient", fit.names[j], "" if j == shown[0] else None)
    return ax


@figure_of.register
def _(curve: ROC, ax: Any = None, name: str = "") -> Any:
    if np.ndim(curve.auc):
        raise InputError("A plot shows one curve, not a batch.")
    ax = axes(ax)
    area = f"area {float(curve.auc):.3f}"
    ax.plot(curve.fpr, curve.tpr, label=literal(f"{name}, {area}" if name else area.capitalize()))
    ax.plot([0, 1], [0, 1], **GUIDE)
    return label(ax, "1 - specificity", "Sensitivity", f"ROC curve: {curve.outcome}", "")
