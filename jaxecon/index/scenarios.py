"""A fit's designs with its variables set to other values: what effects and prediction grids are made of."""

import functools
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxecon.data import columns
from jaxecon.data.formulas.expression import Influence, Lookup
from jaxecon.data.matrix import MatrixCoding
from jaxecon.data.names import show_all
from jaxecon.data.sample import PerRow
from jaxecon.data.values import Values
from jaxecon.errors import InputError, listing
from jaxecon.index.effects import Columns, Shift
from jaxecon.results.fit import Fit
from jaxecon.rows.layout import Layout
from jaxecon.runtime.control import is_traced, namespace

MAX_GRID = 100_000
MAX_GROUPS = 1000
Setting = Mapping[str, Any]


class Changes(NamedTuple):
    """Values, or derivatives, of some columns of each design by position, and of some per-row arguments by name."""

    columns: list[dict[int, Any]]
    arguments: dict[str, Any]

    def mapped(self, function: Any) -> "Changes":
        columns = [{j: function(values) for j, values in own.items()} for own in self.columns]
        return Changes(columns, {name: function(values) for name, values in self.arguments.items()})

    def packed(self, layout: Layout) -> Shift:
        positions = (np.broadcast_to(np.array(list(own), np.int32), (layout.blocks, len(own))) for own in self.columns)
        values = (pack_columns(layout, list(own.values())) for own in self.columns)
        arguments = {name: pack_columns(layout, [own])[:, 0] for name, own in self.arguments.items()}
        return Shift(tuple(map(Columns, positions, values)), arguments)


def pack_columns(layout: Layout, values: Sequence[Any]) -> Any:
    """Pack columns, keeping to one value each if none has more."""
    xp, values = namespace(values)
    if any(own.size > 1 for own in values):
        return layout.pack(xp.stack([xp.broadcast_to(own, (layout.n,)) for own in values]))
    constants = xp.asarray([own.reshape(()) for own in values], float)
    return xp.broadcast_to(constants.reshape(1, -1, 1), (layout.blocks, len(values), 1))


class Strata(NamedTuple):
    labels: Sequence[str]
    codes: Any  # of each row, or None if all are one group

    @staticmethod
    def of(labels: Any, live: Any, name: str) -> "Strata":
        if is_traced(labels):
            raise InputError("by must be concrete, since the groups set the shape of the result.")
        labels = Values(labels).labels()
        columns.require_finite(labels, "by")
        present = columns.in_use(labels if live is None or is_traced(live) else labels[live]).categories
        if len(present) > MAX_GROUPS:
            raise InputError(f"by has {len(present):,} groups, over the limit of {MAX_GROUPS:,}. See .individual.")
        codes = np.maximum(present.get_indexer(labels.categories), 0)[labels.codes]
        return Strata([f"{name}={label}" for label in show_all(present.tolist())], codes)


class Scenarios:
    """The variables behind a fit's designs. For arrays a variable is a column; for a formula, a column of data."""

    def __init__(self, fit: Fit) -> None:
        self.sample = fit.state("Setting variables to other values").sample
        self.codings, self.weights = self.sample.codings, self.sample.total_weights()
        if not self.codings:
            raise InputError(f"This model ({fit.info.title}) has no named variables. Use je.delta on its coefficients.")
        self.variables = tuple(dict.fromkeys(name for coding in self.codings for name in coding.variables))
        self.predictor = fit.regression("margins")
        self._arguments = dict(self.predictor.arguments)
        self._named = {spec: name for name, spec in self._arguments.items() if isinstance(spec, str)}
        # An offset or a limit that comes from variables moves with them.
        self._moving = {
            name: MatrixCoding((spec,), None, False) if isinstance(spec, str) else spec
            for name, spec in self._arguments.items()
            if isinstance(spec, str) or name in self.sample.computed
        }
        self._all = (*self.codings, *self._moving.values())
        self._known = tuple(dict.fromkeys(name for coding in self._all for name in coding.variables))
        self.observed = functools.lru_cache(maxsize=4)(self._observed)

    def _observed(self, name: str) -> Values:
        """Return a variable in the sample."""
        own = name in self._named and name not in self.variables and name not in self.sample.variables
        return Values(self.sample.vectors[self._named[name]]) if own else self.sample.variable(name)

    def require(self, name: Any, argument: str) -> str:
        if name not in self._known:
            raise InputError(
                f"{argument} names {name!r}, which is not a variable of the model: {listing(self._known)}."
            )
        return name

    def levels(self, name: str) -> list[Any] | None:
        """Return the levels, base first, of a factor or of a variable that is known to be 0 or 1."""
        if found := next(filter(None, (coding.levels(name) for coding in self.codings)), None):
            return found
        if self._is_plainly_continuous(name):
            return None
        values = self.observed(name)
        if is_traced(values.data):
            return [0.0, 1.0] if values.kind == "b" else None
        data = self.sample.observed(values.data)
        return [0.0, 1.0] if _is_binary(data).all() else None

    def _is_plainly_continuous(self, name: str) -> bool:
        """Judge by a few rows, which spares a copy of the rest."""
        if name not in self.variables or is_traced(live := self.sample.live()):
            return False
        head = self.sample.variable(name, whole=False).data[:64]
        return not is_traced(head) and bool((~_is_binary(head) & (True if live is None else live[: len(head)])).any())

    def binary_if(self, name: str) -> Any:
        """Return a traced flag that says whether a variable without `levels` is 0 or 1, or None if it is not."""
        if self._is_plainly_continuous(name):
            return None
        data, live = self.observed(name).data, self.sample.live()
        if not (is_traced(data) or (is_traced(live) and _is_binary(data).any())):
            return None
        return (_is_binary(data) if live is None else ~live | _is_binary(data)).all()

    def influence(self, name: str) -> Influence:
        found = Influence.of_all(coding.influence(name) for coding in self._all)
        if found.through_helper:  # whose steps show only in its values
            slopes = self.slopes(self.observed, name)
            values = [*slopes.arguments.values(), *(values for own in slopes.columns for values in own.values())]
            if not is_traced(values) and not any(map(np.any, values)):
                return Influence(False, True)
        return found

    def groups(self, by: Any) -> Strata:
        if by is None:
            return Strata([""], None)
        known = isinstance(by, str) and by in self._known
        values = self.observed(by) if known else Values(self.sample.vector(PerRow(by, "level"), "by"))
        name = by if isinstance(by, str) else getattr(by, "name", None) or "group"
        return Strata.of(values.data if is_traced(values.data) else values.labels(), self.sample.live(), name)

    def grid(self, at: Any) -> list[dict[str, Any]]:
        """Return every combination of the values in `at`."""
        if not isinstance(at, Mapping) or not at:
            raise InputError(f"at must be 'mean' or a dict such as {{'age': [30, 40]}}, not {at!r}.")
        axes = {
            self.require(name, "at"): list(v) if np.iterable(v) and not isinstance(v, str) else [v]
            for name, v in at.items()
        }
        if not 0 < np.prod([float(len(values)) for values in axes.values()]) <= MAX_GRID:
            raise InputError(f"at must give between 1 and {MAX_GRID:,} combinations of values.")
        return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]

    def _given(self, name: str, values: list[Any]) -> Values:
        """Read values that a variable is set to."""
        label = f"at[{name!r}]"
        found = Values.read(columns.vector(values, label), label)
        columns.require_finite(found.data, label, infinity=name not in self.variables)
        return next(coding for coding in self._all if name in coding.variables).conform(name, found)

    def under(self, setting: Setting) -> Lookup:
        """Return the sample's variables, but with those of the setting at its values."""
        given = {name: self._given(name, [value]) for name, value in setting.items()}
        return lambda name: given[name] if name in given else self.observed(name)

    def values(self, variable: Lookup, changed: Collection[str] | None = None) -> Changes:
        """Return whatever depends on the `changed` variables, or everything."""
        return self._collect(lambda coding: coding.values(variable, self.sample.learned, changed))

    def slopes(self, variable: Lookup, name: str) -> Changes:
        return self._collect(lambda coding: coding.slopes(name, variable, self.sample.learned))

    def _collect(self, compute: Any) -> Changes:
        arguments = {name: own[0] for name, coding in self._moving.items() if (own := compute(coding))}
        return Changes(list(map(compute, self.codings)), arguments)

    def mean(self, values: Any, weights: Any, name: str) -> Any:
        xp, values, weights = namespace(values, weights)
        present = xp.where(weights > 0, values, 0)
        finite = xp.isfinite(present).all()
        # Limits that are all infinite are no limit, but the mean of some that are and some that are not means nothing.
        first = values[(weights > 0).argmax()]
        same = ((values == first) | (weights == 0)).all()
        if not is_traced(finite) and not finite and not same:
            raise InputError(
                f"{name} is infinite in only some rows, so it has no mean. Give it a value, or average instead."
            )
        return xp.where(finite, xp.where(finite, present, 0) @ weights / weights.sum(), xp.where(same, first, xp.nan))

    def fixed_arguments(self, weights: Any, given: Collection[str] = ()) -> dict[str, Any]:
        """Return the per-row arguments that no variable moves, at their means."""
        return {
            name: self.mean(self.sample.vectors[name], weights, name) if spec is None else spec
            for name, spec in self._arguments.items()
            if name not in self._moving and name not in given
        }

    def at_means(self, settings: Sequence[Setting], weights: Any, given: Collection[str] = ()) -> "AtMeans":
        """Set variables to each setting, the other continuous ones to their means, and factors to their shares.

        So age squared is the square of the mean age. The arguments that are `given` need no mean.
        """
        unread = {self._arguments[name] for name in given if isinstance(self._arguments.get(name), str)}
        others = [
            name for name in self._known if name not in settings[0] and (name in self.variables or name not in unread)
        ]
        # In a column of its own, a dummy's mean is its share.
        mixed = [name for name in others if not all(coding.is_plain(name) for coding in self._all)]
        factors = [name for name in mixed if self.levels(name) is not None]
        undecided = {name: flag for name in mixed if name not in factors and (flag := self.binary_if(name)) is not None}
        rows, shares = self._patterns([*factors, *undecided], weights)
        found = {name: Values(np.zeros(1)) for name in unread}
        for name in others:
            values = self.observed(name)
            if name not in factors:
                mean = self.mean(values.data, weights, name)[None]
                if name not in undecided:
                    found[name] = Values(mean, values.dtype if values.kind in "Mm" else None)
                    continue
                values = Values(namespace(undecided[name])[0].where(undecided[name], values.data, mean))
            found[name] = values.take(np.tile(rows, len(settings)))
        for name in settings[0]:
            found[name] = self._given(name, [own[name] for own in settings]).take(
                np.arange(len(settings)).repeat(len(rows))
            )
        return AtMeans(found.__getitem__, shares, len(settings))

    def _patterns(self, names: list[str], weights: Any) -> tuple[np.ndarray, Any]:
        """Return a row for each distinct combination of the variables, and that combination's share of the weight."""
        xp, weights = namespace(weights)
        if not names:
            return np.zeros(1, int), np.ones(1)
        if any(is_traced(self.observed(name).data) or self.levels(name) is None for name in names):
            return np.arange(self.sample.n), weights / weights.sum()
        which = np.zeros(self.sample.n, np.int64)
        for name in names:
            codes = self.observed(name).labels().codes
            _, rows, which = np.unique(which * (int(codes.max()) + 1) + codes, return_index=True, return_inverse=True)
        totals = np.bincount(which, weights) if xp is np else xp.zeros(len(rows)).at[which].add(weights)
        return rows, totals / weights.sum()


def _is_binary(values: Any) -> Any:
    return (values == 0) | (values == 1)


class AtMeans(NamedTuple):
    """Made-up rows: for each setting, one for each combination of the factors."""

    variable: Lookup
    shares: Any
    settings: int

    def averaged(self, changes: Changes) -> Changes:
        """Return one value for each setting."""

        def average(values: Any) -> Any:
            xp, values, shares = namespace(values, self.shares)
            if values.size == 1:
                return xp.broadcast_to(values.reshape(()), (self.settings,))
            return xp.where(shares > 0, values.reshape(self.settings, -1), 0) @ shares

        return changes.mapped(average)
