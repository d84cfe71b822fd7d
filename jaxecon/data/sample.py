"""The data of a fit, checked and packed."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxecon.data import columns
from jaxecon.data.coding import Coding
from jaxecon.data.table import Table
from jaxecon.data.values import Values
from jaxecon.errors import InputError
from jaxecon.rows.blocks import Rows
from jaxecon.rows.layout import Layout
from jaxecon.rows.rounding import with_exact_dependence
from jaxecon.runtime.control import is_traced, namespace, on_device


class PerRow(NamedTuple):
    """An argument with a value for each row: a vector, or the name of a column."""

    value: Any
    kind: str = "number"  # or "label", "level" (a label that is shown), "period", or "bound", which may be infinite

    def read(self, table: Table, name: str) -> Any:
        array = table.argument(self.value, name)
        if self.kind == "label":
            return columns.labels(array, name)
        if self.kind == "level":
            return array if is_traced(array) else Values.read(array, name).labels()
        if self.kind == "period" and columns.holds_times(array):
            raise InputError(f"{name} holds dates, whose period is unknown. Use whole numbers, or .dt.to_period().")
        return columns.numeric(columns.normalize(array, name), name)


@dataclasses.dataclass(frozen=True, eq=False)
class Sample:
    """Validated data. The designs are packed; the vectors have one value for each row in use."""

    layout: Layout
    designs: tuple[Any, ...]
    codings: tuple[Coding, ...]
    y: Any
    outcome: str
    vectors: dict[str, Any]
    table: Table
    given: dict[str, PerRow] = dataclasses.field(default_factory=dict, repr=False)
    variables: dict[str, Values] = dataclasses.field(default_factory=dict)  # those that are no column of a design
    dtypes: dict[str, Any] = dataclasses.field(default_factory=dict)  # as the others were stored
    learned: tuple[Any, ...] = ()  # the traced numbers that a formula's terms hold
    computed: dict[str, Any] = dataclasses.field(default_factory=dict)  # the codings of arguments given as formulas
    one_series: tuple[str, ...] = ()  # the lags that take all rows as one series, without having been told to
    kept: np.ndarray | None = None
    n_dropped: int = 0
    notes: tuple[str, ...] = ()  # to warn of
    remarks: tuple[str, ...] = ()  # for the summary alone
    selected: Any = None  # a traced mask of the columns that a lasso chose, the others having been emptied
    rounding: tuple[np.ndarray, ...] = ()  # of each design's columns, if they arrived in a narrow float

    @property
    def n(self) -> int:
        return self.layout.n

    def used(self) -> np.ndarray:
        return np.ones(self.n, bool) if self.kept is None else self.kept.copy()

    def live(self) -> Any:
        """Mark the rows that have weight; None if they all do by construction."""
        xp, *weights = namespace(*(self.vectors[name] for name in ("weights", "freq_weights") if name in self.vectors))
        return xp.all(xp.stack(weights) > 0, axis=0) if weights else None

    def observed(self, column: Any) -> Any:
        """Return a concrete column's values on the rows known to have weight."""
        live = self.live()
        if live is None or is_traced(live) or live.all():
            return column
        return column[jnp.flatnonzero(live)] if on_device(column) else column[np.asarray(live)]

    def total_weights(self) -> Any:
        """Return the product of both kinds of weight."""
        return self.vectors.get("weights", 1.0) * self.vectors.get("freq_weights", np.ones(self.n))

    def nobs(self) -> Any:
        """Count the observations."""
        live = self.live()
        _, counts, live = namespace(self.vectors.get("freq_weights", np.ones(self.n)), True if live is None else live)
        return (counts * live).sum().astype(int)

    def intercepts(self, rows: Rows) -> tuple[bool, ...]:
        """Say for each design in `rows` whether it begins with an intercept, which one shared by indices never does."""
        return tuple(coding.intercept and X.ndim == 3 for coding, X in zip(self.codings, rows.X, strict=True))

    def weight_options(self) -> tuple[str, ...]:
        return tuple(name for name in ("weights", "freq_weights") if name in self.vectors)

    def within(self, entries: int) -> "Sample":
        """Cut the blocks finer, if need be, for a model whose temporaries have so many entries for each row."""
        if (layout := self.layout.within(entries)) == self.layout:
            return self
        designs = tuple(layout.pack(self.layout.unpack(design)) for design in self.designs)
        return dataclasses.replace(self, layout=layout, designs=designs)

    def variable(self, name: str, whole: bool = True) -> Values:
        """Return one of the model's variables, or at least its first rows."""
        if name in self.variables:
            return self.variables[name]
        position, design = next(
            (j, X)
            for coding, X in zip(self.codings, self.designs, strict=True)
            if (j := coding.position(name)) is not None
        )
        return Values(self.layout.unpack(namespace(design)[1][: None if whole else 1, position]), self.dtypes.get(name))

    def has_variable(self, name: Any) -> bool:
        return isinstance(name, str) and any(name in coding.variables for coding in self.codings)

    def without_arguments(self) -> "Sample":
        """Let go of the user's vectors, keeping the name of each that is a column or is one of the variables."""

        def column_of(name: str, value: Any) -> str | None:
            label = getattr(value, "name", "")
            if self.has_variable(label) and not is_traced(data := self.variable(label).data, self.vectors[name]):
                return label if not columns.is_labels(data) and np.array_equal(data, self.vectors[name]) else None
            return value if isinstance(value, str) else None

        given = {
            name: argument._replace(value=column_of(name, argument.value)) for name, argument in self.given.items()
        }
        return dataclasses.replace(self, given=given)

    def vector(self, argument: PerRow, name: str) -> Any:
        """Read an argument after the fit. It may cover the rows given or only those in use."""
        if isinstance(argument.value, str):  # a column that the fit used is as it was then
            for own, given in self.given.items():
                if given == argument and own not in self.computed:
                    return self.vectors[own]
            if self.has_variable(argument.value) and not is_traced((values := self.variable(argument.value)).data):
                return argument.read(Table({argument.value: values.stored()}), name)
        subset = self.kept is not None and np.ndim(argument.value) > 0 and len(argument.value) == self.n
        column = read_vectors({name: argument}, self.table.subset(self.used()) if subset else self.table)[name]
        if self.kept is not None and not subset:
            column = column[self.kept]
        if not is_traced(column) and columns.missing(column).any():
            raise InputError(
                f"{name} is missing in rows that the fit used. Pass it to the estimator, which drops them."
            )
        return column

    def rows(self, y: Any, penalized: bool = False) -> Rows:
        """Pack the sample with the model's coding of the outcome, whose leaves are `(..., n)`."""
        precision, counts, pack = self.vectors.get("weights"), self.vectors.get("freq_weights"), self.layout.pack
        if counts is not None and is_traced(counts):  # a fraction cannot be refused now, so it is made invalid
            counts = jnp.where(counts == jnp.round(counts), counts, jnp.nan)
        if counts is None:
            counts = (jnp if on_device(self.designs) else np).ones(self.n)
        xp, precision, counts = namespace(precision, counts)
        weights = pack(counts if precision is None else precision * counts)
        counts = weights if precision is None else pack(xp.where(precision == 0, 0, counts))
        offset = pack(self.vectors["offset"]) if "offset" in self.vectors else None
        y = jax.tree.map(pack, y)
        return Rows(self.designs if penalized else self.exact_designs(weights), y, weights, counts, offset)

    def used_designs(self) -> tuple[Any, ...]:
        """Return the designs, with any column that a lasso left out as zeros."""
        return self.designs if self.selected is None else (self.designs[0] * self.selected[:, None],)

    def exact_designs(self, weights: Any) -> tuple[Any, ...]:
        """Return the designs, with any dependence that rounding hides made exact."""
        if not self.rounding:
            return self.designs
        return tuple(with_exact_dependence(X, weights, own) for X, own in zip(self.designs, self.rounding, strict=True))


def is_valid(rows: Rows) -> Any:
    """Make, on traced rows, the checks that raise an error on concrete ones."""
    total = sum(part.sum() for part in (*rows.X, rows.weights, rows.offset) if part is not None)
    weighted = (rows.weights >= 0) & (rows.counts >= 0)
    return jnp.isfinite(total) & weighted.all() & (rows.counts.sum() > 0)


def read_vectors(given: Mapping[str, PerRow], table: Table) -> dict[str, Any]:
    """Read per-row arguments into arrays of their own, which no later change to the user's can reach."""
    found = {name: argument.read(table, name) for name, argument in given.items()}
    return {name: column if is_traced(column) else column.copy() for name, column in found.items()}


def check_vectors(sample: Sample) -> None:
    """Refuse an empty sample and unusable per-row arguments."""
    if sample.n == 0:
        raise InputError("The data has no rows.")
    for name, column in sample.vectors.items():
        columns.require_finite(column, name, infinity=sample.given[name].kind == "bound")
        if name in ("weights", "freq_weights") and not is_traced(column):
            if (column < 0).any():
                raise InputError(f"{name} must not be negative, but one is {column.min():g}.")
            if name == "freq_weights" and (column != column.round()).any():
                raise InputError("freq_weights count repeated rows, so they must be whole numbers. Use weights=.")
    live = sample.live()
    if live is not None and not is_traced(live) and not live.any():
        raise InputError(f"{' and '.join(sample.weight_options())} leave no row with positive weight.")
