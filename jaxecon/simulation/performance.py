"""Summaries of a study's draws, with their Monte Carlo standard errors."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxecon.data.names import show_all
from jaxecon.errors import InputError, Status, listing
from jaxecon.results.estimates import Inference, check_level
from jaxecon.results.test import Test

MEASURES = ("mean", "bias", "sd", "rmse", "mean_se", "coverage", "rejection")
_OTHER_COLUMNS = (
    "estimator",
    "term",
    "truth",
    "failed",
    "no_se",
    "rep",
    "estimate",
    "se",
    "pvalue",
    "converged",
)


class Draws(NamedTuple):
    """One estimator's replications, each array `(reps, terms)`."""

    terms: Sequence[str]
    estimate: np.ndarray
    converged: np.ndarray
    usable: np.ndarray
    left_out: np.ndarray  # by a lasso, which makes the estimate zero
    source: Any

    def read(self, name: str) -> np.ndarray | None:
        if not isinstance(self.source, (Inference, Test)) or not hasattr(type(self.source), name):
            return None
        return np.asarray(getattr(self.source, name), float).reshape(self.estimate.shape)


def estimators(result: Any) -> Iterator[tuple[str, Draws]]:
    """Name each fit, test or array in what an experiment returned."""
    whole = jax.tree_util.tree_flatten_with_path(result, lambda node: isinstance(node, Test) or hasattr(node, "coef"))
    for path, node in whole[0]:
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        yield name or _default_name(node), _draws_of(node)


def _default_name(node: Any) -> str:
    return node.name if isinstance(node, Test) else getattr(getattr(node, "info", node), "title", "result")


def _draws_of(node: Any) -> Draws:
    values = np.asarray(node.stat if isinstance(node, Test) else getattr(node, "coef", node), float)
    named = hasattr(node, "coef")
    inner = values.shape[1 : values.ndim - named]
    prefixes = [f"[{', '.join(map(str, index))}]" if index else "" for index in np.ndindex(*inner)]
    if named and len(inner) == 1 and getattr(node, "tau", None) is not None and np.ndim(node.tau) == 2:
        prefixes = [f"[tau={tau}]" for tau in show_all(np.asarray(node.tau)[0].tolist())]
    terms = [f"{prefix} {name}".strip() for prefix in prefixes for name in (node.names if named else [""])]
    status = np.asarray(Status.OK if getattr(node, "status", None) is None else node.status)
    status = np.broadcast_to(status[..., None] if named else status, values.shape)
    left_out = np.broadcast_to(~np.asarray(getattr(node, "stats", {}).get("selected", True)), values.shape)
    values = np.where(left_out, 0, values)
    usable = np.isin(status, [Status.OK, Status.SEPARATED]) & (np.isfinite(values) if named else ~np.isnan(values))
    parts = (values, status == Status.OK, usable, left_out)
    return Draws(terms, *(part.reshape(len(values), -1) for part in parts), node)  # type: ignore[call-arg]


def _as_mapping(truth: Any) -> Any:
    """Match a pandas Series by its labels, if they are names."""
    return truth.to_dict() if hasattr(truth, "iloc") and any(isinstance(key, str) for key in truth.index) else truth


def true_values(truth: Any, point: dict[str, Any], estimator: str, draws: Draws) -> np.ndarray:
    """Return each term's true value, NaN where none is given."""
    truth = _as_mapping(truth(**point) if callable(truth) else truth)
    targeted = isinstance(truth, Mapping) and estimator in truth
    truth = _as_mapping(truth[estimator]) if targeted else truth
    unknown = np.full(len(draws.terms), np.nan)
    if isinstance(truth, Mapping):
        return np.array([truth.get(term, np.nan) for term in draws.terms], float)
    if truth is None or (isinstance(draws.source, Test) and not targeted):
        return unknown
    values = np.asarray(truth, float)
    shape = np.shape(
        getattr(draws.source, "coef", draws.source.stat if isinstance(draws.source, Test) else draws.source)
    )
    if values.size == len(unknown) or (values.ndim and values.shape == shape[-values.ndim :]):
        return np.resize(values, len(unknown))
    if targeted or hasattr(draws.source, "coef"):
        raise InputError(f"truth has {values.size} values, but {estimator} has {len(unknown)}: {listing(draws.terms)}.")
    return unknown


def _mean(values: np.ndarray) -> tuple[float, float]:
    """Return a mean and its standard error."""
    if len(values) < 2:
        return (float(values[0]) if len(values) else math.nan), math.nan
    return float(values.mean()), float(values.std(ddof=1) / math.sqrt(len(values)))


def _root(square: float, its_error: float) -> tuple[float, float]:
    root = math.sqrt(square)
    return root, its_error / (2 * root) if root else its_error


def _measures(estimate: np.ndarray, truth: float) -> dict[str, tuple[float, float]]:
    mean, count = _mean(estimate), len(estimate)
    variance = _mean((estimate - mean[0]) ** 2 * (count / (count - 1) if count > 1 else math.nan))
    return {
        "mean": mean,
        "bias": _mean(estimate - truth),
        "sd": _root(*variance),
        "rmse": _root(*_mean((estimate - truth) ** 2)),
    }


def _rows(draws: Draws, truth: np.ndarray, level: float) -> Iterator[dict[str, Any]]:
    se, pvalue = draws.read("se"), draws.read("pvalue")
    limits = None if se is None else np.asarray(draws.source.confint(level)).reshape(*se.shape, 2)
    for j, term in enumerate(draws.terms):
        usable = with_se = draws.usable[:, j]
        with np.errstate(invalid="ignore"):
            found = _measures(draws.estimate[usable, j], truth[j])
        if se is not None and limits is not None:
            with_se = usable & ~np.isnan(se[:, j]) & ~np.isnan(limits[:, j]).any(1)
            found["mean_se"] = _mean(se[with_se, j])
            if not np.isnan(truth[j]):
                lower, upper = limits[with_se, j].T
                found["coverage"] = _mean(1.0 * ((lower <= truth[j]) & (truth[j] <= upper)))
        if pvalue is not None:
            tested = usable & (~np.isnan(pvalue[:, j]) | draws.left_out[:, j])
            found["rejection"] = _mean(1.0 * (pvalue[tested, j] < round(1 - level, 12)))
        row: dict[str, Any] = {"term": term, "truth": truth[j]}
        for name in MEASURES:
            row[name], row[f"{name}_mcse"] = found.get(name, (math.nan, math.nan))
        yield row | {"failed": int((~usable).sum()), "no_se": int((usable & ~with_se).sum())}


def grid_columns(point: dict[str, Any]) -> dict[str, Any]:
    """Return a point's values by column name, which yields to the frame's own columns."""
    return {f"grid_{name}" if name in MEASURES + _OTHER_COLUMNS else name: value for name, value in point.items()}


def table(points: Sequence[dict[str, Any]], results: Sequence[Any], truth: Any, level: float) -> Any:
    """Return a row for each grid point, estimator and term."""
    import pandas as pd

    check_level(level)
    rows = []
    for point, result in zip(points, results, strict=True):
        for name, draws in estimators(result):
            values = true_values(truth, point, name, draws)
            rows += [grid_columns(point) | {"estimator": name} | row for row in _rows(draws, values, level)]
    if isinstance(truth, Mapping) and (
        stray := set(truth) - {row[key] for row in rows for key in ("estimator", "term")}
    ):
        raise InputError(f"truth names {listing(sorted(map(str, stray)))}, which is neither an estimator nor a term.")
    return pd.DataFrame(rows)


def long_frame(points: Sequence[dict[str, Any]], results: Sequence[Any]) -> Any:
    """Return a row for each grid point, estimator, replication and term."""
    import pandas as pd

    frames = []
    for point, result in zip(points, results, strict=True):
        for name, draws in estimators(result):
            reps, count = draws.estimate.shape
            numbers = {"estimate": draws.estimate, "se": draws.read("se"), "pvalue": draws.read("pvalue")}
            columns: dict[str, Any] = {key: [value] * (reps * count) for key, value in grid_columns(point).items()}
            columns |= {
                "estimator": name,
                "rep": np.repeat(np.arange(reps), count),
                "term": list(draws.terms) * reps,
            }
            columns |= {key: np.nan if value is None else value.ravel() for key, value in numbers.items()}
            frames.append(pd.DataFrame(columns | {"converged": draws.converged.ravel()}))
    return pd.concat(frames, ignore_index=True)
