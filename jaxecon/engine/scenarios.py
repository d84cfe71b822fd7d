"""A fit's designs with its variables set to other values: what effects and prediction grids are made of."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxecon.data import columns
from jaxecon.data.layout import Layout
from jaxecon.data.matrix import MatrixCoding
from jaxecon.errors import InputError, listing
from jaxecon.numerics.control import is_traced, namespace
from jaxecon.numerics.rows import Rows
from jaxecon.results.fit import Fit

MAX_GRID = 100_000
_STEP = 2.0**-11

Change = dict[int, Any]  # the new values of some columns of one design, by position


class Scenarios:
    """The variables behind a fit's designs. For arrays a variable is a column; for a formula, a column of data."""

    def __init__(self, fit: Fit, options: Mapping[str, Any] | None = None) -> None:
        self.fit, self.source = fit, fit.source("Setting variables to other values")
        self.sample = self.source.sample
        if not any(coding.variables for coding in self.sample.codings):
            raise InputError(f"This model ({fit.info.title}) has no named variables. Use je.delta on its coefficients.")
        self.codings, self.options = self.sample.codings, dict(options or {})
        self.from_arrays = isinstance(self.codings[0], MatrixCoding)
        self.variables = tuple(dict.fromkeys(name for coding in self.codings for name in coding.variables))
        self.weights = self.sample.total_weights()

    def require(self, name: Any, argument: str) -> str:
        if name not in self.variables:
            raise InputError(
                f"{argument} names {name!r}, which is not a variable of the model: {listing(self.variables)}."
            )
        return name

    def values(self, name: str) -> Any:
        """Return a variable in the sample."""
        if not self.from_arrays:
            return self.sample.variables[name]
        coding, design = next(
            (c, X) for c, X in zip(self.codings, self.sample.designs, strict=True) if name in c.variables
        )
        _, design = namespace(design)
        return self.sample.layout.unpack(design[:, coding.names.index(name)])

    def levels(self, name: str) -> list[Any] | None:
        """Return the levels of a factor or 0/1 variable, base first, or None for a continuous variable."""
        values = self.values(name)
        if is_traced(values):
            return None
        if not self.from_arrays and (found := [c.factor_levels(name, values) for c in self.codings]) and any(found):
            return next(filter(None, found))
        values = self.sample.observed(values)
        return (
            [0.0, 1.0]
            if np.all((values[:64] == 0) | (values[:64] == 1)) and np.all((values == 0) | (values == 1))
            else None
        )

    def average(self, values: Any, weights: Any = None) -> Any:
        _, values, weights = namespace(values, self.weights if weights is None else weights)
        return values @ weights / weights.sum()

    def changes(self, setting: Mapping[str, Any], name: str | None = None) -> list[Change]:
        """Return for each design the columns that depend on `name`, or on any variable set, under the setting."""
        wanted = set(setting) if name is None else {name}
        if self.from_arrays:
            return [{c.names.index(v): setting[v] for v in wanted if v in c.variables} for c in self.codings]
        variables = {**self.sample.variables, **{v: self._filled(v, value) for v, value in setting.items()}}
        return [coding.columns_of(wanted, variables, self.sample.n) for coding in self.codings]

    def _filled(self, name: str, value: Any) -> Any:
        if is_traced(value):
            raise InputError("A formula needs concrete values of its variables. Fit on arrays to trace them.")
        if np.ndim(value):
            return value
        if columns.is_labels(self.sample.variables[name]):
            return columns.labels(np.array([value], object)).repeat(self.sample.n)
        if isinstance(value, str):
            raise InputError(f"{name} is numeric, so it cannot be set to {value!r}.")
        return np.full(self.sample.n, float(value))

    def slopes(self, setting: Mapping[str, Any], name: str) -> list[Change]:
        """Return the derivatives of the columns in a continuous variable."""
        if self.from_arrays:
            return self.changes({name: 1.0})
        if all(coding.is_plain(name) for coding in self.codings):
            return [dict.fromkeys(change, 1.0) for change in self.changes({name: 1.0})]
        observed = self.sample.variables[name]
        values = self._filled(name, setting[name]) if name in setting else observed
        spread = observed.std() or 1.0
        # A relative step keeps clear of the pole of a logarithm; the spread serves far from zero and at it.
        step = _STEP * np.where(values == 0, spread / 64, np.minimum(np.abs(values), spread))
        step = np.maximum(step, _STEP**2 * spread * (observed.min() <= 0))

        def at(multiple: Any) -> list[Change]:
            return self.changes({**setting, name: values + multiple * step}, name)

        # At the ends of the data, where splines stop, the stencil leans inward.
        lean = 1.0 * (values - 2 * step < observed.min()) - 1.0 * (values + 2 * step > observed.max())
        points = [
            at(np.where(lean == 0, central, lean * inward))
            for central, inward in zip((-2, -1, 1, 2), range(4), strict=True)
        ]
        stencil = [
            np.where(lean == 0, c / 12, lean * i / 6) / step
            for c, i in zip((1, -8, 8, -1), (-11, 18, -9, 2), strict=True)
        ]
        return [
            {
                j: sum(w * (point[d][j] - points[0][d][j]) for w, point in zip(stencil[1:], points[1:], strict=True))
                for j in change
            }
            for d, change in enumerate(points[0])
        ]

    def grid(self, at: Any) -> list[dict[str, Any]]:
        """Return every combination of the values in `at`."""
        if not isinstance(at, Mapping) or not at:
            raise InputError(f"at must be 'mean' or a dict such as {{'age': [30, 40]}}, not {at!r}.")
        axes = {self.require(name, "at"): [v] if np.ndim(v) == 0 else list(v) for name, v in at.items()}
        if not 0 < np.prod([float(len(values)) for values in axes.values()]) <= MAX_GRID:
            raise InputError(f"at must give between 1 and {MAX_GRID:,} combinations of values.")
        for name, values in axes.items():
            if any(not is_traced(v) and not isinstance(v, str) and not np.isfinite(v) for v in values):
                raise InputError(f"at[{name!r}] holds NaN or infinity.")
        return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]

    def means(self, weights: Any = None) -> dict[str, Any]:
        """Return the mean of each continuous variable. Factors are left to their shares of the sample."""
        numeric = [name for name in self.variables if self.from_arrays or self.levels(name) is None]
        return {name: self.average(self.values(name), weights) for name in numeric}

    def designs_at_means(self, settings: list[dict[str, Any]], weights: Any = None) -> tuple[Any, ...]:
        """Return `(k, settings)` designs, all else at its mean: age squared is that of the mean age."""
        means = self.means(weights)
        if self.from_arrays:
            xp, full = namespace(
                [[{**means, **s, "Intercept": 1.0}[name] for s in settings] for c in self.codings for name in c.names]
            )
            return tuple(xp.split(xp.asarray(full, float), np.cumsum([len(c.names) for c in self.codings])[:-1]))
        free = [name for name in self.variables if name not in means and name not in settings[0]]
        patterns, which = self._patterns(free)
        xp, weights = namespace(self.weights if weights is None else weights)
        shares = np.bincount(which, weights) if xp is np else xp.zeros(len(patterns)).at[which].add(weights)
        variables = {name: self.sample.variables[name][np.tile(patterns, len(settings))] for name in free}
        for name in set(self.variables) - set(free):
            values = [{**means, **setting}[name] for setting in settings]
            if is_traced(values):
                raise InputError("A formula needs concrete values of its variables. Fit on arrays to trace them.")
            labelled = columns.is_labels(self.sample.variables[name])
            variables[name] = columns.normalize(
                np.repeat(np.array(values, object if labelled else None), len(patterns)), name
            )
        count = len(patterns) * len(settings)
        designs = (c.evaluate({v: variables[v] for v in c.variables}, count) for c in self.codings)
        return tuple(design.reshape(len(design), len(settings), -1) @ shares / shares.sum() for design in designs)

    def _patterns(self, names: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """Return a row for each distinct combination of the variables, and each row's combination."""
        which = np.zeros(self.sample.n, np.int64)
        for name in names:
            codes = columns.labels(self.sample.variables[name]).codes
            which = np.unique(which * (int(codes.max()) + 1) + codes, return_inverse=True)[1]
        return np.unique(which, return_index=True)[1], which

    def arguments(self, weights: Any = None, averaged: bool = True) -> dict[str, Any]:
        """Return the offset and the model's other per-row arguments."""
        found = {
            name: self.sample.vectors.get(name, value) for name, value in self.fit.info.predictor.arguments
        } | self.options
        return {name: self.average(v, weights) if averaged and np.ndim(v) else v for name, v in found.items()}

    def grid_at_means(self, at: Any) -> tuple[tuple[str, ...], Layout, Rows]:
        """Return labels and packed rows for a grid, with all else at its mean."""
        settings = [{}] if isinstance(at, str) and at == "mean" else self.grid(at)
        designs, arguments = self.designs_at_means(settings), self.arguments()
        layout = Layout.choose(len(settings), len(designs[0]), padded=not is_traced(designs, arguments))
        rows = self.fit.info.predictor.rows_at_means(layout, designs, arguments)
        return tuple(describe(setting) or "at means" for setting in settings), layout, rows


def show(value: Any) -> str:
    """Write a level or a number as a label."""
    return (
        "?"
        if is_traced(value)
        else value
        if isinstance(value, str)
        else f"{value:g}"
        if np.isrealobj(value)
        else str(value)
    )


def describe(setting: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={show(value)}" for name, value in setting.items())
