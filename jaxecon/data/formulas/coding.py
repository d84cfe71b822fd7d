"""A formula's right side as a function of its variables."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, cast

import numpy as np

from jaxecon.data.formulas.expression import Influence, Lookup
from jaxecon.data.formulas.factors import DesignColumn, Factor, Part
from jaxecon.data.formulas.lags import Lag, Window
from jaxecon.data.matrix import Product, multiply_into
from jaxecon.data.names import distinct
from jaxecon.data.table import Table
from jaxecon.data.values import Meaning, Values
from jaxecon.errors import InputError
from jaxecon.runtime.control import is_traced, namespace


class Contrast:
    """A factor's column, worked out for a few rows at a time so that no matrix of dummies is ever held."""

    ndim = 1

    def __init__(self, codes: np.ndarray, choice: int | tuple[float, ...]) -> None:
        self._codes, self._choice = codes, choice if isinstance(choice, int) else np.array(choice)

    def __getitem__(self, rows: slice) -> np.ndarray:
        codes = self._codes[rows]
        return codes == self._choice if isinstance(self._choice, int) else self._choice[codes]


def multiplied(product: Product) -> Any:
    """Return a design column's values."""
    return functools.reduce(operator.mul, (part[:] if isinstance(part, Contrast) else part for part in product), 1.0)


def with_nan_of(values: Any, variables: Sequence[Values]) -> Any:
    """Carry over what is not finite in traced variables, which a comparison would hide."""
    return values + sum(0 * own.data for own in variables if is_traced(own.data)) if is_traced(values) else values


@dataclasses.dataclass(frozen=True)
class FormulaCoding:
    """The frozen factors, and the design columns that are their products."""

    factors: tuple[Factor, ...]
    columns: tuple[DesignColumn, ...]
    meanings: tuple[tuple[str, Meaning], ...]  # of each variable, and of each column behind a derived one
    derived: tuple[Lag | Window, ...]

    def __hash__(self) -> int:
        return hash(self.names)

    @functools.cached_property
    def names(self) -> tuple[str, ...]:
        return distinct(column.name for column in self.columns)

    @property
    def terms(self) -> tuple[str, ...]:
        """The term that each column belongs to."""
        return tuple(column.term for column in self.columns)

    @property
    def intercept(self) -> bool:
        return bool(self.columns) and not self.columns[0].parts

    @functools.cached_property
    def _in_use(self) -> list[Factor]:
        used = {part.factor for column in self.columns for part in column.parts}
        return [factor for j, factor in enumerate(self.factors) if j in used]

    @functools.cached_property
    def variables(self) -> tuple[str, ...]:
        """The variables in order of first use. A lag counts as one of its own."""
        return tuple(dict.fromkeys(name for factor in self._in_use for name in factor.expression.variables))

    def select(self, positions: Sequence[int]) -> "FormulaCoding":
        return dataclasses.replace(self, columns=tuple(self.columns[j] for j in positions))

    @functools.cached_property
    def _alone(self) -> dict[str, int]:
        lone = (
            (j, self.factors[c.parts[0].factor]) for j, c in enumerate(self.columns) if len(c.parts) == 1 == c.scale
        )
        return {f.expression.variables[0]: j for j, f in lone if f.expression.is_variable and f.levels is None}

    def position(self, name: str) -> int | None:
        """Return the column that holds a variable as it is, if one does."""
        return self._alone.get(name)

    def _touched_by(self, names: Collection[str]) -> list[int]:
        touched = {j for j, factor in enumerate(self.factors) if not set(names).isdisjoint(factor.expression.variables)}
        return [j for j, column in enumerate(self.columns) if any(part.factor in touched for part in column.parts)]

    def is_plain(self, name: str) -> bool:
        """Say whether a variable enters only as itself, if at all."""
        return set(self._touched_by([name])) <= {self.position(name)}

    def conform(self, name: str, values: Values) -> Values:
        """Read new values of a variable as the fit's were."""
        return dict(self.meanings)[name].conform(values, f"Column {name!r}")

    def part_reader(self, outputs: Callable[[int], Sequence[Values]]) -> Callable[[Part], Any]:
        """Return a function from a part to its values, which evaluates each factor at most once."""

        @functools.cache
        def evaluated(j: int) -> Any:
            return outputs(j) if self.factors[j].levels is None else self.factors[j].codes(outputs(j)[0])

        def read(part: Part) -> Any:
            found = evaluated(part.factor)
            return found[part.choice].data if self.factors[part.factor].levels is None else Contrast(found, part.choice)

        return read

    def _reader(self, variable: Lookup, learned: Sequence[Any]) -> Callable[[Part], Any]:
        return self.part_reader(lambda j: self.factors[j].expression.evaluate(variable, learned))

    def products(self, read: Callable[[Part], Any]) -> list[Product]:
        return [(*map(read, c.parts), *[c.scale] * (c.scale != 1 or not c.parts)) for c in self.columns]

    def values(
        self, variable: Lookup, learned: Sequence[Any], changed: Collection[str] | None = None
    ) -> dict[int, Any]:
        """Return by position the columns that depend on the `changed` variables, or all of them."""
        read = self._reader(variable, learned)
        wanted = range(len(self.columns)) if changed is None else self._touched_by(changed)
        return {j: multiplied((self.columns[j].scale, *map(read, self.columns[j].parts))) for j in wanted}

    def slopes(self, name: str, variable: Lookup, learned: Sequence[Any]) -> dict[int, Any]:
        """Return by position the columns' derivatives in a variable, by the product rule."""
        read, found = self._reader(variable, learned), dict[int, Any]()

        @functools.cache
        def slopes_of(j: int) -> list[Any]:
            expression = self.factors[j].expression
            slopes = expression.slopes(name, variable, learned)
            if any(part is not None and not is_traced(part) and not np.isfinite(part).all() for part in slopes):
                raise InputError(f"The derivative of {expression.text} in {name} is not finite in every row.")
            return slopes

        for j in self._touched_by([name]):
            _, _, parts, scale = self.columns[j]
            for part in parts:
                numeric = self.factors[part.factor].levels is None
                if numeric and (own := slopes_of(part.factor)[cast(int, part.choice)]) is not None:
                    found[j] = found.get(j, 0) + multiplied((scale, own, *(read(p) for p in parts if p is not part)))
        return found

    def influence(self, name: str) -> Influence:
        parts = ((f.expression.influence(name), f.levels) for f in self._in_use if name in f.expression.variables)
        return Influence.of_all(own if levels is None else Influence(False, any(own)) for own, levels in parts)

    def levels(self, name: str) -> list[Any] | None:
        """Return the levels, base first, of a variable that is a label or is used as a factor."""
        for factor in self._in_use:
            if factor.levels is not None and factor.expression.is_variable and name in factor.expression.variables:
                return sorted(factor.levels, key=lambda level, own=factor: level != own.levels[own.base])  # type: ignore[misc]
        known = dict(self.meanings)[name].levels if name in self.variables else None
        return None if known is None else list(known)

    def design(self, new: Any, learned: Sequence[Any] = ()) -> Any:
        """Return the `(k, n)` design for new data, with NaN for each row that has a missing value."""
        table, derived = Table.of_new(new, list(dict(self.meanings))), {own.text: own for own in self.derived}

        @functools.cache
        def variable(name: str) -> Values:
            if name in derived and name not in table.names:
                for source in derived[name].variables:
                    variable(source)
                return self.conform(name, derived[name].evaluate(variable, learned, table.n or 0))
            values = self.conform(name, Values.read(table.column(name), f"Column {name!r}"))
            if not values.is_labels and not is_traced(values.data) and np.isinf(values.data).any():
                raise InputError(f"Column {name!r} is infinite in new.")
            return values

        used = list(map(variable, self.variables))
        complete = ~np.any(
            [np.zeros(1 if table.n is None else table.n, bool), *(values.missing() for values in used)], axis=0
        )
        if not complete.any():
            return np.full((len(self.columns), len(complete)), np.nan)
        rows = slice(None) if complete.all() else complete
        products = self.products(self._reader(lambda name: variable(name).take(rows), learned))
        design = stacked(products, int(complete.sum()))
        if not complete.all():
            xp, design = namespace(design)
            design = xp.where(complete, design[:, np.maximum(np.cumsum(complete) - 1, 0)], xp.nan)
        return with_nan_of(design, used)


def stacked(products: Sequence[Product], n: int) -> Any:
    """Return the `(k, n)` design."""
    if is_traced(products):
        xp, columns = namespace([multiplied(product) for product in products])
        return xp.stack([xp.broadcast_to(column, (n,)) for column in columns])
    design = np.empty((len(products), n))
    with np.errstate(all="ignore"):
        for out, product in zip(design, products, strict=True):
            multiply_into(out, product, slice(None))
    return design
