"""A factor of a formula, frozen at the fit into steps that each read one row."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxecon.data.formulas.operations import SAWTOOTH, STEPS, operate
from jaxecon.data.values import Values
from jaxecon.errors import InputError
from jaxecon.rows.layout import bucket
from jaxecon.runtime.compiling import compiled
from jaxecon.runtime.control import is_traced
from jaxecon.runtime.precision import real

Lookup = Callable[[str], Values]


class Step(NamedTuple):
    """An operation on the results of earlier steps, or one of these, with its `detail`:

    - `"variable"`: its name
    - `"literal"`: a number in the code
    - `"constant"`: a number that was learned, which is passed to compiled code and not written into it
    - `"traced"`: the position of a traced number among those that the fit carries
    - `"helper"`: a `Helper`, which gives several results
    - `"unfrozen"`: nothing, since the values depended on other rows
    """

    operation: str
    inputs: tuple[int, ...] = ()
    detail: Any = None


class Influence(NamedTuple):
    """The ways in which a variable reaches a result."""

    smoothly: bool = False
    by_steps: bool = False
    through_helper: bool = False

    @staticmethod
    def of_all(parts: Iterable["Influence"]) -> "Influence":
        return Influence(*map(any, zip(*parts, strict=True)))


def _data(result: Any) -> Any:
    return result.data if isinstance(result, Values) else result


@dataclasses.dataclass(frozen=True)
class Expression:
    """The steps in order, and which of them give the factor's columns."""

    text: str
    steps: tuple[Step, ...]
    outputs: tuple[int, ...]

    @staticmethod
    def of(text: str, steps: Sequence[Step], outputs: Sequence[int]) -> "Expression":
        """Keep only the steps that the outputs need."""
        places = {old: new for new, old in enumerate(_needed(steps, outputs))}
        kept = (steps[old]._replace(inputs=tuple(places[j] for j in steps[old].inputs)) for old in places)
        return Expression(text, tuple(kept), tuple(places[j] for j in outputs))

    @functools.cached_property
    def variables(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(step.detail for step in self.steps if step.operation == "variable"))

    @property
    def is_variable(self) -> bool:
        return len(self.steps) == 1 == len(self.variables)

    def evaluate(self, variable: Lookup, learned: Sequence[Any]) -> list[Values]:
        """Return the columns. A variable with a single value stands for that value in every row."""
        results = self._run(self.outputs, variable, learned)
        return [found if isinstance(found := results[j], Values) else Values(found) for j in self.outputs]

    def _run(self, wanted: Sequence[int], variable: Lookup, learned: Sequence[Any]) -> dict[int, Any]:
        order, results = _needed(self.steps, wanted), dict[int, Any]()
        last_use = {j: place for place in order for j in self.steps[place].inputs}
        for place in order:
            operation, inputs, detail = self.steps[place]
            try:
                results[place] = _result(operation, [results[j] for j in inputs], detail, variable, learned)
            except InputError as error:
                raise InputError(f"The term {self.text} cannot be evaluated on other values: {error}.") from error
            for j in set(inputs).difference(wanted):
                if last_use[j] == place:
                    del results[j]
        return results

    def _influences(self, name: str) -> list[Influence]:
        found: list[Influence] = []
        for operation, inputs, detail in self.steps:
            parts = [found[j] for j in inputs]
            flat = operation in STEPS or (operation == "helper" and not detail.has_slope)
            flat |= operation == "bspline" and detail[0] == 0
            for j, part in enumerate(parts):
                if flat or (operation == "where" and j == 0):
                    parts[j] = Influence(False, any(part))
                elif part.smoothly:
                    parts[j] = Influence(True, part.by_steps or operation in SAWTOOTH, part[2] or operation == "helper")
            found.append(Influence(True) if (operation, detail) == ("variable", name) else Influence.of_all(parts))
        return found

    def influence(self, name: str) -> Influence:
        found = self._influences(name)
        return Influence.of_all(found[j] for j in self.outputs)

    def slopes(self, name: str, variable: Lookup, learned: Sequence[Any]) -> list[Any]:
        """Return each column's derivative in a variable with the steps held fixed, or None where it has none."""
        if self.is_variable:
            return [1.0 if name in self.variables else None]
        smooth = [influence.smoothly for influence in self._influences(name)]
        outputs = tuple(j for j in self.outputs if smooth[j])
        if not outputs:
            return [None] * len(self.outputs)
        path = [j for j in _needed(self.steps, outputs, smooth) if smooth[j]]
        # What does not move with the variable is worked out beforehand, and so is whatever runs in Python.
        helpers = [j for j in path if self.steps[j].operation in ("helper", "unfrozen")]
        fixed = {j for place in path for j in self.steps[place].inputs if not smooth[j] or place in helpers}
        results = self._run(sorted(fixed.union(helpers)), variable, learned)
        program, known = [], dict[int, Any]()
        for j in sorted(fixed.union(path)):
            step = self.steps[j]
            if j in helpers:
                moving = tuple(i for i in step.inputs if smooth[i])
                inputs = [results[i] for i in step.inputs]
                slopes = [step.detail.slopes(inputs, step.inputs.index(i), self.text) for i in moving]
                step, known[j] = Step("linear", moving), ([part.data for part in results[j]], slopes)
            elif not smooth[j] and step.operation != "literal":
                step = Step("known")
                if any(j in self.steps[place].inputs for place in path if place not in helpers):
                    known[j] = _data(results[j])
            program.append((j, step._replace(detail=None) if step.operation == "variable" else step))
        found = iter(_padded_call(functools.partial(_slopes, tuple(program), outputs), variable(name).data, known))
        return [next(found) if smooth[j] else None for j in self.outputs]


def _needed(steps: Sequence[Step], wanted: Iterable[int], within: Sequence[bool] | None = None) -> list[int]:
    """List in order the steps that the wanted ones depend on, going back only through those `within`."""
    needed = set(wanted)
    for place in range(max(needed, default=0), -1, -1):
        if place in needed and (within is None or within[place]):
            needed.update(steps[place].inputs)
    return sorted(needed)


def _result(operation: str, inputs: list[Any], detail: Any, variable: Lookup, learned: Sequence[Any]) -> Any:
    match operation:
        case "variable":
            return variable(detail)
        case "literal" | "constant":
            return detail
        case "traced":
            return learned[detail]
        case "helper":
            return detail(inputs)
        case "unfrozen":
            raise InputError(
                "it reads other rows in a way that cannot be frozen. Make it a column of the data, "
                "or write it with NumPy's functions and statistics"
            )
    return operate(operation, inputs if operation == "item" else list(map(_data, inputs)), detail)


def _padded_call(function: Callable[..., list[Array]], *args: Any) -> list[Any]:
    """Call a compiled function of rows. Concrete rows are padded, so that few lengths are ever compiled."""
    n = max(np.shape(leaf)[-1] for leaf in jax.tree.leaves(args) if np.ndim(leaf))
    length = n if is_traced(args) else bucket(max(n, 1024), 4)

    def pad(leaf: Any) -> Any:
        if is_traced(leaf) or np.ndim(leaf) == 0:
            return leaf
        leaf = np.asarray(leaf, real())
        return np.pad(leaf, [(0, 0)] * (leaf.ndim - 1) + [(0, length - leaf.shape[-1])], "edge")

    return [(part if is_traced(part) else np.asarray(part))[:n] for part in function(*jax.tree.map(pad, args))]


@compiled("program", "outputs")
def _slopes(program: tuple[tuple[int, Step], ...], outputs: tuple[int, ...], x: Array, known: Any) -> list[Array]:
    def columns(x: Array) -> list[Array]:
        results: dict[int, Any] = {}
        for place, (operation, inputs, detail) in program:
            if operation == "linear":
                values, slopes = known[place]
                moves = [results[j] - jax.lax.stop_gradient(results[j]) for j in inputs]
                results[place] = jnp.stack(values) + sum(
                    slope * move for slope, move in zip(slopes, moves, strict=True)
                )
            elif operation in ("variable", "known", "literal"):
                results[place] = {"variable": x, "known": known.get(place), "literal": detail}[operation]
            else:
                results[place] = operate(operation, [results[j] for j in inputs], detail)
        return [results[j] for j in outputs]

    return jax.jvp(columns, (x,), (jnp.ones_like(x),))[1]
