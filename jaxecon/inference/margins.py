"""Marginal effects of variables, for any model with a mean function."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxecon.data import columns
from jaxecon.data.layout import Layout
from jaxecon.data.sample import PerRow
from jaxecon.engine.derived import estimates, over_batch, usable_coef
from jaxecon.engine.effects import Columns, Effect, average, each_row
from jaxecon.engine.model import Model
from jaxecon.engine.prediction import separating_directions
from jaxecon.engine.scenarios import Change, Scenarios, describe, show
from jaxecon.errors import InputError, Status, choose, listing
from jaxecon.numerics.control import is_traced, namespace
from jaxecon.numerics.rows import Rows
from jaxecon.results.estimates import Estimates
from jaxecon.results.fit import Fit

MAX_GROUPS = 1000
_TITLES = {
    "dydx": "marginal effects",
    "eyex": "elasticities",
    "dyex": "semi-elasticities dy/ex",
    "eydx": "semi-elasticities ey/dx",
}


@dataclasses.dataclass(frozen=True, eq=False)
class Details:
    """What the effects were computed from, so that each row's can be had on request."""

    rows_of_effects: Any
    notes: tuple[str, ...]

    @functools.cached_property
    def individual(self) -> Any:
        return self.rows_of_effects()


@over_batch
def margins(
    fit: Fit,
    variables: Any = None,
    at: Any = None,
    by: Any = None,
    kind: str = "dydx",
    *,
    predict: str = "response",
) -> Estimates:
    """Estimate each variable's effect on the prediction, through all the terms that it enters.

    Factors and 0/1 variables get the change from their base level. The default averages over the sample;
    `at="mean"` evaluates at the means, and `at={"age": [30, 40]}` averages with those values imposed. `by`
    averages within groups. `kind` is `"dydx"`, or `"eyex"`, `"dyex"`, `"eydx"` with logs where the `e` stands.

    >>> fit = je.logit("lfp ~ k5 + age + I(age**2) + wc", je.datasets.mroz())
    >>> je.margins(fit).names
    ('k5', 'age', 'wc[T.yes]')
    """
    choose("kind", kind, _TITLES)
    model = getattr(fit._predictor("margins"), "model", None)
    scenarios = Scenarios(fit)
    assert model is not None
    choose("predict", predict, [name for name in model.kinds if name != "probability"])
    names = _chosen(scenarios, variables)
    at_mean = isinstance(at, str) and at == "mean"
    settings = [{}] if at is None or at_mean else scenarios.grid(at)
    labels, groups = _groups(scenarios, by)
    job = _Job(fit, scenarios, model, predict, kind, groups, len(labels))

    effects = [(name, *pair) for name in names for pair in _contrasts(scenarios, name, kind, variables is None)]
    if not effects:
        raise InputError("The model has no continuous variable, and a factor has no elasticity.")
    run = job.at_means if at_mean else job.averaged
    found = [run(effects, setting) for setting in settings]
    xp, found = namespace(found)
    # From (settings, effects, groups, outcomes) to effects first.
    values, jacobian = (xp.swapaxes(xp.stack(part), 0, 1) for part in zip(*found, strict=True))
    outcomes = model.outcomes() if values.shape[-1] > 1 else ("",)
    terms = tuple(
        label + "".join(f" | {part}" for part in (describe(setting), group, outcome) if part)
        for _, label, _ in effects
        for setting in settings
        for group in labels
        for outcome in (outcomes if len(outcomes) == values.shape[-1] else map(str, range(values.shape[-1])))
    )
    if xp is np and int(fit.status) == Status.OK and kind.startswith("ey") and np.isnan(values).any():
        raise InputError(f"kind={kind!r} is undefined here: it takes the log of predictions that are not all positive.")

    discrete = [label for _, label, levels in effects if levels is not None]
    notes = (f"Discrete change from the base level: {listing(discrete)}.",) if discrete else ()
    title = f"{_TITLES[kind].capitalize()} at the means" if at_mean else f"Average {_TITLES[kind]}"
    details = Details(functools.partial(job.individual, effects, settings), notes)
    return estimates(
        fit, values.ravel(), jacobian.reshape(len(terms), -1), terms, title, estimable=True, details=details
    )


def _chosen(scenarios: Scenarios, variables: Any) -> Sequence[str]:
    names = scenarios.variables if variables is None else [variables] if isinstance(variables, str) else list(variables)
    if not names:
        raise InputError("There are no variables to take effects of.")
    return [scenarios.require(name, "variables") for name in names]


def _contrasts(scenarios: Scenarios, name: str, kind: str, by_default: bool) -> Iterator[tuple[str, Any]]:
    """Yield the label of each of a variable's effects, with its pair of levels or None for a derivative."""
    levels = scenarios.levels(name)
    if levels is None:
        yield name, None
    elif not kind.endswith("ex"):
        plain = levels == [0, 1] and not columns.is_labels(scenarios.values(name))
        yield from ((name if plain else f"{name}[T.{show(level)}]", (level, levels[0])) for level in levels[1:])
    elif not by_default:
        raise InputError(f"kind={kind!r} is undefined for {name}, which is discrete. Use 'dydx' or 'eydx'.")


def _groups(scenarios: Scenarios, by: Any) -> tuple[list[str], Any]:
    """Return the groups' labels and each row's code."""
    if by is None:
        return [""], None
    sample = scenarios.sample
    known = isinstance(by, str) and by in scenarios.variables
    values = scenarios.values(by) if known else sample.vector(PerRow(by, "level"), "by")
    if is_traced(values):
        raise InputError("by must be concrete, since the groups set the shape of the result.")
    import pandas as pd

    present = pd.Categorical(sample.observed(values)).remove_unused_categories().categories
    if len(present) > MAX_GROUPS:
        raise InputError(f"by has {len(present):,} groups, over the limit of {MAX_GROUPS:,}. See .individual.")
    prefix = by if isinstance(by, str) else getattr(by, "name", None) or "group"
    return [describe({prefix: level}) for level in present], np.maximum(present.get_indexer(values), 0)


@dataclasses.dataclass(frozen=True, eq=False)
class _Job:
    fit: Fit
    scenarios: Scenarios
    model: Model
    predict: str
    kind: str
    groups: Any
    count: int

    def _run(self, function: Any, rows: Rows, imposed: Any, effect: Effect, *more: Any) -> Any:
        fixed = (self.model, self.predict, self.kind.startswith("ey"), usable_coef(self.fit))
        return function(*fixed, separating_directions(self.fit), rows, imposed, effect, *more)

    def _in_sample(self, effects: Any, setting: dict[str, Any]) -> Iterator[tuple[Rows, Any, Effect]]:
        """Yield the inputs for one effect at a time, so that memory does not grow with their number."""
        scenarios, sample = self.scenarios, self.scenarios.sample
        layout, rows = self.fit.info.predictor.sample_rows(self.fit, {})
        rows = rows._replace(
            weights=layout.pack(scenarios.weights),
            y=None if self.groups is None else layout.pack(self.groups, np.int32),
        )
        imposed = _packed(sample.layout, scenarios.changes(setting)) if setting else None
        for name, _, levels in effects:
            if levels is None:
                scale = setting.get(name, scenarios.values(name)) if self.kind.endswith("ex") else None
                scale = None if scale is None else _packed(layout, [{0: scale}])[0].values
                yield rows, imposed, Effect(_packed(layout, scenarios.slopes(setting, name)), None, scale)
            else:
                ends = (_packed(layout, scenarios.changes({**setting, name: level}, name)) for level in levels)
                yield rows, imposed, Effect(*ends, None)  # type: ignore[call-arg]

    def averaged(self, effects: Any, setting: dict[str, Any]) -> tuple[Any, Any]:
        xp, found = namespace([self._run(average, *inputs, self.count) for inputs in self._in_sample(effects, setting)])
        return tuple(xp.stack(part) for part in zip(*found, strict=True))

    def individual(self, effects: Any, settings: list[dict[str, Any]]) -> Any:
        unpack = self.scenarios.sample.layout.unpack
        found = [[unpack(self._run(each_row, *inputs)) for inputs in self._in_sample(effects, s)] for s in settings]
        xp, found = namespace(found)
        return xp.swapaxes(xp.asarray(found), 0, 1).reshape(-1, self.scenarios.sample.n).T

    def at_means(self, effects: Any, _: dict[str, Any]) -> tuple[Any, Any]:
        scenarios, layout = self.scenarios, Layout(1, 1, 1)
        found = []
        for group in range(self.count):
            weights = scenarios.weights if self.groups is None else scenarios.weights * (self.groups == group)
            designs = scenarios.designs_at_means([{}], weights)
            rows = self.fit.info.predictor.rows_at_means(layout, designs, scenarios.arguments(weights))
            found.append([self._run(average, rows, None, self._at_means(e, weights), 1) for e in effects])
        xp, found = namespace(found)
        return tuple(
            xp.stack([xp.concatenate([own[e][part] for own in found]) for e in range(len(effects))]) for part in (0, 1)
        )

    def _at_means(self, effect: Any, weights: Any) -> Effect:
        scenarios, (name, _, levels) = self.scenarios, effect

        def whole(designs: Any, column: int = 0) -> tuple[Columns, ...]:
            return tuple(
                Columns(np.arange(len(design), dtype=np.int32)[None], design[None, :, column, None])
                for design in designs
            )

        if levels is not None:
            designs = scenarios.designs_at_means([{name: level} for level in levels], weights)
            return Effect(whole(designs), whole(designs, 1), None)
        means = scenarios.means(weights)
        slopes = [
            {j: scenarios.average(v, weights) if np.ndim(v) else v for j, v in change.items()}
            for change in scenarios.slopes(means, name)
        ]
        scale = _packed(Layout(1, 1, 1), [{0: means[name]}])[0].values if self.kind.endswith("ex") else None
        return Effect(_packed(Layout(1, 1, 1), slopes), None, scale)


def _packed(layout: Layout, changes: list[Change]) -> tuple[Columns, ...]:
    def pack(change: Change) -> Columns:
        xp, values = namespace(list(change.values()))
        if any(value.ndim for value in values):
            packed = layout.pack(xp.stack([xp.broadcast_to(value, (layout.n,)) for value in values]))
        else:
            packed = xp.broadcast_to(xp.asarray(values, float).reshape(1, -1, 1), (layout.blocks, len(values), 1))
        return Columns(np.broadcast_to(np.array(list(change), np.int32), (layout.blocks, len(change))), packed)

    return tuple(map(pack, changes))
