"""The one entry for data: a formula with a frame, or arrays, and everything else that has a value for each row."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxecon.data import columns
from jaxecon.data.layout import Layout, check_size
from jaxecon.data.matrix import pack_matrix, pack_products, read_matrix
from jaxecon.data.table import Table
from jaxecon.errors import InputError
from jaxecon.numerics.control import is_traced, namespace
from jaxecon.numerics.rounding import with_exact_dependence
from jaxecon.numerics.rows import Rows


class PerRow(NamedTuple):
    """An argument with a value for each row: a vector, or the name of a column."""

    value: Any
    kind: str = "number"  # or "label", "level" (a label that is shown), "period", or "bound", which may be infinite

    def read(self, table: Table, name: str) -> Any:
        array = table.argument(self.value, name)
        if self.kind == "label":
            return columns.labels(array)
        if self.kind == "level":
            return columns.normalize(array, name)
        if self.kind == "period" and columns.holds_times(array):
            raise InputError(f"{name} holds dates, whose period is unknown. Use whole numbers, or .dt.to_period().")
        return columns.numeric(columns.normalize(array, name), name)


@dataclasses.dataclass(frozen=True, eq=False)
class Sample:
    """Validated data. The designs are packed; the vectors have one value for each row in use."""

    layout: Layout
    designs: tuple[Any, ...]
    codings: tuple[Any, ...]
    y: Any
    outcome: str
    vectors: dict[str, Any]
    table: Table
    given: dict[str, PerRow] = dataclasses.field(default_factory=dict, repr=False)
    variables: dict[str, Any] = dataclasses.field(default_factory=dict)  # a formula's columns
    kept: np.ndarray | None = None
    n_dropped: int = 0
    notes: tuple[str, ...] = ()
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
        return column if live is None or is_traced(live) else column[live]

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

    def weighting(self) -> str:
        return " and ".join(name for name in ("weights", "freq_weights") if name in self.vectors)

    def vector(self, argument: PerRow, name: str) -> Any:
        """Read an argument after the fit. It may cover the rows given or only those in use."""
        if name in self.given and self.given[name].value is argument.value:
            return self.vectors[name]
        subset = self.kept is not None and np.ndim(argument.value) > 0 and len(argument.value) == self.n
        table = self.table
        if subset:
            table = Table(n=self.n)
            table.index = None if self.table.index is None else self.table.index[self.kept]
        column = argument.read(table, name)
        if self.kept is not None and not subset:
            column = column[self.kept]
        if not is_traced(column) and columns.missing(column).any():
            raise InputError(
                f"{name} is missing in rows that the fit used. Pass it to the estimator, which drops them."
            )
        return column

    def rows(self, y: Any) -> Rows:
        """Pack the sample with the model's coding of the outcome, whose leaves are `(..., n)`."""
        precision, counts = self.vectors.get("weights"), self.vectors.get("freq_weights")
        xp, precision, counts = namespace(precision, np.ones(self.n) if counts is None else counts)
        pack = self.layout.pack
        weights = pack(counts if precision is None else precision * counts)
        counts = weights if precision is None else pack(xp.where(precision == 0, 0, counts))
        offset = pack(self.vectors["offset"]) if "offset" in self.vectors else None
        y = tuple(map(pack, y)) if isinstance(y, tuple) else pack(y)
        return Rows(self.exact_designs(weights), y, weights, counts, offset)

    def exact_designs(self, weights: Any) -> tuple[Any, ...]:
        """Return the designs, with any dependence that rounding hides made exact."""
        pairs = itertools.zip_longest(self.designs, self.rounding, fillvalue=np.zeros(1)) if self.rounding else None
        return self.designs if pairs is None else tuple(with_exact_dependence(X, weights, own) for X, own in pairs)


def is_valid(rows: Rows) -> Any:
    """Make, on traced rows, the checks that raise an error on concrete ones."""
    total = sum(part.sum() for part in (*rows.X, rows.weights, rows.offset) if part is not None)
    weighted = (rows.weights >= 0) & (rows.counts >= 0) & (rows.counts == jnp.round(rows.counts))
    return jnp.isfinite(total) & weighted.all() & (rows.counts.sum() > 0)


def read_sample(
    first: Any,
    second: Any,
    per_row: Mapping[str, PerRow],
    *,
    intercept: bool = True,
    also: Any = None,
    wide: bool = False,
    unbounded: bool = False,
    settings: Any = None,
) -> Sample:
    """Read `(formula, data)` or `(X, y)`.

    `also` is a second set of regressors, `wide` allows more columns than rows and `unbounded` an infinite
    outcome. If any data or any of `settings` is traced, rows are not padded, since the shape is compiled anyway.
    """
    if not isinstance(intercept, (bool, np.bool_)):
        raise InputError(f"intercept must be True or False, not {intercept!r}.")
    if second is None:
        raise InputError("An estimator takes (formula, data) or (X, y), and the second argument is missing.")
    if isinstance(second, str):
        raise InputError(
            f"An estimator takes (formula, data) or (X, y), but the second argument is the text {second!r}."
        )
    given = {name: argument for name, argument in per_row.items() if argument.value is not None}
    read = _read_formula if isinstance(first, str) else _read_arrays
    sample, regressors, packer = read(first, second, given, bool(intercept), also, wide, unbounded)
    check_vectors(sample)
    width = sum(len(coding.names) for coding in sample.codings)
    if width == 0:
        raise InputError("The model has no regressors and no intercept.")
    counts = sample.vectors.get("freq_weights", np.ones(sample.n))
    check_size(sample.n, width, wide, observations=None if is_traced(counts) else int(sample.observed(counts).sum()))
    layout = Layout.choose(sample.n, width, padded=not is_traced(regressors, sample.y, sample.vectors, settings))
    designs = tuple(packer(layout, *pair) for pair in zip(sample.codings, regressors, strict=True))
    return dataclasses.replace(sample, layout=layout, designs=designs)


def check_vectors(sample: Sample) -> None:
    """Refuse an empty sample and unusable per-row arguments."""
    if sample.n == 0:
        raise InputError("The data has no rows.")
    for name, column in sample.vectors.items():
        columns.require_finite(column, name, infinity=sample.given[name].kind == "bound")
        if name in ("weights", "freq_weights") and not is_traced(column):
            if (column < 0).any():
                raise InputError(f"{name} must not be negative, but one is {column.min():g}.")
            if name == "freq_weights" and (column != np.rint(column)).any():
                raise InputError("freq_weights count repeated rows, so they must be whole numbers. Use weights=.")
    live = sample.live()
    if live is not None and not is_traced(live) and not live.any():
        raise InputError(f"{sample.weighting()} leave no row with positive weight.")


def _own(column: Any) -> Any:
    """Copy a column that the user might later change in place."""
    return column.copy() if isinstance(column, np.ndarray) else column


# A sample without its designs, the regressors for each coding, and the function that packs them.
_Reading = tuple[Sample, list[Any], Callable[[Layout, Any, Any], Any]]


def _read_arrays(
    X: Any, y: Any, given: dict[str, PerRow], intercept: bool, also: Any, wide: bool, unbounded: bool
) -> _Reading:
    coding, values, table = read_matrix(X, intercept)
    matrices = [(coding, values)]
    if isinstance(also, str):
        raise InputError(f"The formula {also!r} needs a formula for the main model too. With arrays, pass a matrix.")
    if also is not None:
        matrices.append(read_matrix(also, True, table, "z")[:2])
    if len(coding.variables) == 1 and getattr(y, "ndim", 1) == 2 and y.shape[1] > 1:
        raise InputError(f"y has {y.shape[1]} columns and X has one. The order is (X, y), with the regressors first.")
    name = getattr(y, "name", None)
    name = name if isinstance(name, str) and name else "y"
    outcome = columns.normalize(table.aligned(y, name), name)
    columns.require_finite(outcome, name, infinity=unbounded)
    vectors = {key: _own(argument.read(table, key)) for key, argument in given.items()}
    sample = Sample(
        Layout(table.n or 0, 1, 0),
        (),
        tuple(c for c, _ in matrices),
        _own(outcome),
        name,
        vectors,
        table,
        given,
    )
    return sample, [values for _, values in matrices], pack_matrix


def _read_formula(
    text: str, data: Any, given: dict[str, PerRow], intercept: bool, also: Any, wide: bool, unbounded: bool
) -> _Reading:
    from jaxecon.data import formula, terms

    table = Table(data)
    left, right = terms.parse(text, table, intercept=intercept)
    if also is not None and not isinstance(also, str):
        raise InputError("With a formula, the second set of regressors is a right-hand formula too, such as 'x + z'.")
    sides = [right] if also is None else [right, terms.parse(also.lstrip("~ "), table, outcome=False)[1]]
    variables = {name: column for side in (left, *sides) for name, column in side.gather(table).items()}
    vectors = {key: _own(argument.read(table, key)) for key, argument in given.items()}

    kept, n_dropped = _complete_rows(table.n or 0, variables, vectors)
    n = (table.n or 0) if kept is None else int(kept.sum())
    variables, vectors = (
        {name: columns.in_use(column if kept is None else column[kept]) for name, column in group.items()}
        for group in (variables, vectors)
    )
    for name, column in variables.items():
        columns.require_finite(column, f"Column {name!r}", infinity=unbounded and name in left.variables)
    name, outcome = formula.evaluate_outcome(left, variables, n)
    columns.require_finite(outcome, name, infinity=unbounded)
    sample = Sample(Layout(n, 1, 0), (), (), _own(outcome), name, vectors, table, given, variables, kept, n_dropped)
    check_vectors(sample)

    counts = vectors.get("freq_weights")
    learned = [formula.learn(side, variables, n, None if is_traced(counts) else counts, wide) for side in sides]
    lone = [expr for coding, _ in learned for expr, levels in coding.levels.items() if len(levels) == 1]
    notes = tuple(f"{expr} has only one level, so it has no contrast to estimate." for expr in dict.fromkeys(lone))
    sample = dataclasses.replace(sample, codings=tuple(coding for coding, _ in learned), notes=notes)
    return sample, [products for _, products in learned], pack_products


def _complete_rows(n: int, variables: dict[str, Any], vectors: dict[str, Any]) -> tuple[np.ndarray | None, int]:
    """Return the mask of rows that are complete and have weight, or None for all, and how many are incomplete."""
    if n == 0:
        raise InputError("The data has no rows.")
    wanted, complete = np.ones(n, bool), np.ones(n, bool)
    for name, column in [*variables.items(), *vectors.items()]:
        if not is_traced(column):
            absent = columns.missing(column)
            if absent.all():
                raise InputError(f"No rows are left, because {name} is missing in all of them.")
            complete &= ~absent
    for name in ("weights", "freq_weights"):
        if name in vectors and not is_traced(vectors[name]):
            wanted &= vectors[name] != 0
    kept = wanted & complete
    if not kept.any():
        raise InputError("No rows are left: each has a missing value or zero weight.")
    return None if kept.all() else kept, int((wanted & ~complete).sum())
