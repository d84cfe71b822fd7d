"""Marginal effects of variables, for any model with a mean function."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxecon.core.delta import estimates, open_solutions, over_batch, usable_coef, warn_if_undetermined
from jaxecon.data.names import describe_settings, show_all
from jaxecon.errors import InputError, Status, choose, listing
from jaxecon.index.effects import Average, Effect, Target, average, each_row
from jaxecon.index.responses import Points
from jaxecon.index.scenarios import Scenarios, Setting, Strata, pack_columns
from jaxecon.results.estimates import Estimates
from jaxecon.results.fit import Fit
from jaxecon.runtime.control import is_traced, namespace, pvary, select, unvmap_any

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

    @functools.cached_property
    def individual(self) -> Any:
        return self.rows_of_effects()


class _Contrast(NamedTuple):
    """One effect of a variable."""

    variable: str
    label: str
    levels: tuple[Any, Any] | None = None  # to and from; None for a derivative
    binary_if: Any = None  # a traced flag, under which a derivative gives way to the change from 0 to 1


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
    fit.predictor("margins")
    scenarios = Scenarios(fit)
    predictor = scenarios.predictor
    choose("predict", predict, [name for name in predictor.model.kinds if name != "probability"])
    contrasts, notes = _contrasts(scenarios, variables, kind)
    at_mean = isinstance(at, str) and at == "mean"
    settings = [{}] if at is None or at_mean else scenarios.grid(at)
    target = Target(predictor.model, predict, kind.startswith("ey"))
    job = _Job(fit, target, kind.endswith("ex"), contrasts, scenarios.groups(by))
    xp, found = namespace([job.at_means(scenarios) if at_mean else job.averaged(scenarios, own) for own in settings])
    # From (settings, effects, groups, outcomes) to effects first.
    values, jacobian, lost = (
        xp.swapaxes(xp.asarray([[effect[part] for effect in own] for own in found]), 0, 1) for part in range(3)
    )
    outcomes = target.model.outcomes() if values.shape[-1] > 1 else ("",)
    terms = tuple(
        contrast.label + "".join(f" | {part}" for part in (setting, group, outcome) if part)
        for contrast in contrasts
        for setting in describe_settings(settings)
        for group in job.groups.labels
        for outcome in (outcomes if len(outcomes) == values.shape[-1] else map(str, range(values.shape[-1])))
    )
    if not is_traced(values) and int(fit.status) == Status.OK and np.isnan(values[~lost]).any():
        cause = "it takes the log of predictions that are not all positive" if target.logged else "a term is not finite"
        raise InputError(f"kind={kind!r} is undefined here: {cause}.")
    warn_if_undetermined(fit, lost, "Some effects")
    title = f"{_TITLES[kind].capitalize()} at the means" if at_mean else f"Average {_TITLES[kind]}"
    title += "" if predict == "response" else f" on the {predict} prediction"
    details = Details(functools.partial(job.individual, settings))
    jacobian = jacobian.reshape(len(terms), -1)
    return estimates(fit, values.ravel(), jacobian, terms, title, estimable=True, notes=notes, details=details)


def _contrasts(scenarios: Scenarios, variables: Any, kind: str) -> tuple[list[_Contrast], tuple[str, ...]]:
    """Return the effects to estimate, and notes on them. The default list leaves out what has no such effect."""
    names = scenarios.variables if variables is None else [variables] if isinstance(variables, str) else list(variables)
    if not names:
        raise InputError("There are no variables to take effects of.")
    found: list[_Contrast] = []
    stepped, only_stepped = [], []
    for name in (scenarios.require(name, "variables") for name in names):
        if (levels := scenarios.levels(name)) is None:
            influence = scenarios.influence(name)
            stepped += [name] * (influence.smoothly and influence.by_steps)
            only_stepped += [name] * (not influence.smoothly)
            found += [_Contrast(name, name, None, scenarios.binary_if(name))] * influence.smoothly
        elif not kind.endswith("ex"):
            plain = levels == [0, 1] and not scenarios.observed(name).is_labels
            for level, shown in list(zip(levels, show_all(levels), strict=True))[1:]:
                found.append(_Contrast(name, name if plain else f"{name}[T.{shown}]", (level, levels[0])))
        elif variables is not None:
            raise InputError(f"kind={kind!r} is undefined for {name}, which is discrete. Use 'dydx' or 'eydx'.")
    if only_stepped and (variables is not None or not found):
        raise InputError(
            f"{listing(only_stepped)} enters the model only through steps, so it has no derivative. "
            "Make the step a column, or compare fit.predictions(at=..., average=True)."
        )
    if not found:
        raise InputError("The model has no continuous variable, and a factor has no elasticity.")
    notes = {
        "Discrete change from the base level": [contrast.label for contrast in found if contrast.levels is not None],
        "Steps are held fixed in": stepped,
        "Left out, as entering only through steps": only_stepped,
    }
    return found, tuple(f"{note}: {listing(names)}." for note, names in notes.items() if names)


@dataclasses.dataclass(frozen=True, eq=False)
class _Job:
    fit: Fit
    target: Target
    proportional: bool  # a derivative is multiplied by its variable
    contrasts: Sequence[_Contrast]
    groups: Strata

    def _resolved(self, compute: Callable[[_Contrast], Any], contrast: _Contrast) -> Any:
        """Compute an effect. For a traced variable, the discrete change runs only if some lane is 0 or 1."""
        found, flag = compute(contrast), contrast.binary_if
        if flag is None:
            return found
        if self.proportional:
            return jax.tree.map(lambda part: part if part.dtype == bool else jnp.where(flag, jnp.nan, part), found)
        discrete = contrast._replace(levels=(1.0 * flag, 0.0 * flag))
        return lax.cond(unvmap_any(flag), lambda: select(flag, compute(discrete), found), lambda: pvary(found, flag))

    def _run(self, function: Callable[..., Any], points: Points, *more: Any) -> Any:
        return function(self.target, usable_coef(self.fit), open_solutions(self.fit), points, *more)

    def _in_sample(self, scenarios: Scenarios, setting: Setting, function: Any, *more: Any) -> Iterator[Any]:
        """Yield one effect at a time, so that memory does not grow with their number."""
        layout, points = scenarios.predictor.sample_points(self.fit, {})
        codes = None if self.groups.codes is None else layout.pack(self.groups.codes, np.int32)
        points, variable = (
            points._replace(weights=layout.pack(scenarios.weights), groups=codes),
            scenarios.under(setting),
        )
        imposed = scenarios.values(variable, setting).packed(layout) if setting else None

        def compute(contrast: _Contrast) -> Any:
            name = contrast.variable
            if contrast.levels is None:
                scale = pack_columns(layout, [variable(name).data]) if self.proportional else None
                effect = Effect(imposed, scenarios.slopes(variable, name).packed(layout), None, scale)
            else:
                ends = (scenarios.values(scenarios.under({**setting, name: end}), [name]) for end in contrast.levels)
                effect = Effect(imposed, *(end.packed(layout) for end in ends))
            return self._run(function, points._replace(effect=effect), *more)

        return (self._resolved(compute, contrast) for contrast in self.contrasts)

    def averaged(self, scenarios: Scenarios, setting: Setting) -> list[Average]:
        return list(self._in_sample(scenarios, setting, average, len(self.groups.labels)))

    def individual(self, settings: Sequence[Setting]) -> Any:
        scenarios = Scenarios(self.fit)
        unpack = scenarios.sample.layout.unpack
        xp, found = namespace([list(map(unpack, self._in_sample(scenarios, own, each_row))) for own in settings])
        return xp.swapaxes(xp.asarray(found), 0, 1).reshape(-1, scenarios.sample.n).T

    def at_means(self, scenarios: Scenarios) -> list[Average]:
        codes = self.groups.codes
        shares = [True] if codes is None else [codes == group for group in range(len(self.groups.labels))]
        xp, found = namespace([self._at_means_of(scenarios, scenarios.weights * members) for members in shares])
        return [Average(*map(xp.concatenate, zip(*groups, strict=True))) for groups in zip(*found, strict=True)]

    def _at_means_of(self, scenarios: Scenarios, weights: Any) -> list[Average]:
        center = scenarios.at_means([{}], weights)
        layout, points = scenarios.predictor.points_at_means(scenarios, center, weights, {})

        def compute(contrast: _Contrast) -> Average:
            name = contrast.variable
            if contrast.levels is None:
                scale = (
                    pack_columns(layout, [scenarios.mean(scenarios.observed(name).data, weights, name)])
                    if self.proportional
                    else None
                )
                effect = Effect(
                    None, center.averaged(scenarios.slopes(center.variable, name)).packed(layout), None, scale
                )
            else:
                ends = (scenarios.at_means([{name: end}], weights) for end in contrast.levels)
                effect = Effect(
                    None, *(end.averaged(scenarios.values(end.variable, [name])).packed(layout) for end in ends)
                )
            return self._run(average, points._replace(effect=effect), 1)

        return [self._resolved(compute, contrast) for contrast in self.contrasts]
