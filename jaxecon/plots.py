"""Plots beyond a result's own `.plot()`. Each takes `ax=` and returns the axes."""

import numbers
from typing import Any

import numpy as np

from jaxecon import losses as loss_functions
from jaxecon.core.delta import require_fit
from jaxecon.data.names import show_all
from jaxecon.errors import InputError
from jaxecon.index.scenarios import Scenarios
from jaxecon.inference import binary
from jaxecon.inference.levels import by_level
from jaxecon.inference.margins import margins
from jaxecon.report.figures import GUIDE, axes, label, literal, positions
from jaxecon.results.estimates import Estimates
from jaxecon.results.fit import Fit
from jaxecon.results.info import Capability

_MAX_CURVES = 12


def coefficients(result: Any, ax: Any = None, **options: Any) -> Any:
    """Plot a fit's coefficients, or any estimates such as effects, with their intervals."""
    return result.plot(ax, **options)


def levels(fit: Fit, factor: str, ax: Any = None, *, level: float = 0.95) -> Any:
    """Plot a factor's coefficients along the horizontal axis, with its base level at zero: an event study.

    `factor` is a variable, or a term such as `"C(rel):treated"` if the variable is in several.
    """
    require_fit(fit, "levels")
    if np.ndim(fit.coef) > 1:
        raise InputError("A plot shows one result. Index the batch first.")
    found = by_level(fit, factor)
    numeric = all(isinstance(value, numbers.Real) for value in found.levels)
    order = np.argsort(found.levels) if numeric else np.arange(len(found.levels))
    places = np.asarray(found.levels)[order] if numeric else order
    coef, limits = np.asarray(found.estimates.coef)[order], np.asarray(found.estimates.confint(level))[order]
    ax, fixed = axes(ax), np.asarray(found.estimates.se)[order] == 0
    color = ax.plot(places, coef, "o")[0].get_color()
    ax.vlines(places, *limits.T, color=color)
    ax.plot(places[fixed], coef[fixed], "o", color=color, markerfacecolor="white")
    ax.axhline(0, **GUIDE)
    if not numeric or len(places) <= 15:
        ax.set_xticks(places, [literal(found.estimates.names[j]) for j in order])
    return label(ax, found.variable, f"Estimate and {100 * level:g}% interval", f"{fit.info.title}: {fit.info.outcome}")


def individual_effects(effects: Fit | Estimates, variable: str, ax: Any = None) -> Any:
    """Plot the distribution over rows of one variable's marginal effect, from a fit or from `je.margins`."""
    found = margins(effects, [variable.split("[T.")[0]]) if isinstance(effects, Fit) else effects
    each = np.asarray(found.individual)
    if each.shape[1] != len(found.names):
        raise InputError("Pass effects that were computed without by=.")
    j = 0 if isinstance(effects, Fit) and len(found.names) == 1 else positions(found.names, variable)[0]
    ax = axes(ax)
    # In a linear model all the effects are equal but for rounding.
    values = each[np.isfinite(each[:, j]), j]
    ax.hist(
        values.astype(np.float32) if np.ptp(values) > 1e-5 * np.abs(values).max() else np.full_like(values, values[0]),
        40,
        alpha=0.8,
    )
    ax.axvline(
        float(found.coef[j]),
        color="C3",
        label=f"Estimate {float(found.coef[j]):.4g}",
    )
    return label(ax, f"Effect of {found.names[j]}", "Rows", f"Individual effects: {found.outcome}", "")


def curves(fit: Fit, x: str, by: str | None = None, ax: Any = None, *, at: Any = None, level: float = 0.95) -> Any:
    """Plot the prediction and its band along `x`, a curve for each value of `by`, with all else at its mean.

    `at` fixes other variables, or gives the values of `x` or `by`.
    """
    require_fit(fit, "curves")
    scenarios, at = Scenarios(fit), dict(at or {})

    def values(name: str, argument: str, most: int) -> list[Any]:
        if name in at:
            return list(np.ravel(at.pop(name)))
        known = scenarios.levels(scenarios.require(name, argument))
        distinct = known or list(np.unique(scenarios.observed(name).data))
        if argument == "x" and known is None:
            return list(np.linspace(distinct[0], distinct[-1], 101))
        if len(distinct) > most:
            raise InputError(f"{name} has {len(distinct)} values. Choose some with at={{{name!r}: [...]}}.")
        return distinct

    along, groups = values(x, "x", 100), [None] if by is None else values(by, "by", _MAX_CURVES)
    if any(np.size(value) != 1 for value in at.values()):
        raise InputError("at= may give several values only for x and by.")
    found = fit.predictions(at={**at, **({} if by is None else {by: groups}), x: along})
    outcomes = fit.predictor("curves").outcomes() or ("",)
    shape = (len(groups), len(along), len(outcomes))
    mean, limits = np.asarray(found.coef).reshape(shape), np.asarray(found.confint(level)).reshape(*shape, 2)
    ax, places = axes(ax), [literal(v) if isinstance(v, str) else v for v in along]
    for (g, o), _ in np.ndenumerate(mean[:, 0]):
        name = ", ".join(filter(None, ["" if by is None else show_all(groups)[g], outcomes[o]]))
        line = ax.plot(places, mean[g, :, o], label=literal(name))[0]
        ax.fill_between(places, *limits[g, :, o].T, color=line.get_color(), alpha=0.15, linewidth=0)
    probability = fit.can(Capability.BINARY)
    y = f"P({fit.info.outcome})" if probability or len(outcomes) > 1 else f"Predicted {fit.info.outcome}"
    legend = by if by is not None else "" if len(outcomes) > 1 else None
    return label(ax, x, y, f"{fit.info.title} with {100 * level:g}% bands, all else at its mean", legend)


def roc(fit: Fit, ax: Any = None) -> Any:
    """Plot a binary model's ROC curve."""
    return binary.roc(fit).plot(ax, name=fit.info.title)


def calibration(fit: Fit, ax: Any = None, *, groups: int = 10) -> Any:
    """Plot the observed share of ones, with its 95% Wilson interval, against the mean probability in each group."""
    _, size, _, _, ones, expected = binary.risk_groups(fit, groups, "calibration")[2]
    size, share, predicted = (
        size[size > 0],
        ones[size > 0] / size[size > 0],
        expected[size > 0] / size[size > 0],
    )
    shrink = 1.96**2 / size
    center, half = (
        (share + shrink / 2) / (1 + shrink),
        np.sqrt(shrink * (share * (1 - share) + shrink / 4)) / (1 + shrink),
    )
    ax = axes(ax)
    points = ax.plot(predicted, share, "o")[0]
    ax.vlines(predicted, center - half, center + half, color=points.get_color())
    ax.plot([0, 1], [0, 1], **GUIDE)
    return label(ax, "Predicted probability", "Observed share", f"Calibration: {fit.info.outcome}")


def losses(ax: Any = None) -> Any:
    """Plot the binary losses of a row whose outcome is 1 against its index, beside the squared error."""
    ax, index = axes(ax), np.linspace(-3, 3, 301)
    for name in ("squared", "logit", "probit", "cloglog", "loglog"):
        ax.plot(index, getattr(loss_functions, name)(index, 1.0), label=name)
    ax.set_ylim(0, 6)
    return label(ax, "Index x'b", "Loss", "The loss of a row with y = 1", "")
