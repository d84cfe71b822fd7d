"""A formula's factors, and the design columns that their products make. formulaic supplies the contrasts."""

import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic.materializers import PandasMaterializer
from formulaic.materializers.types import EvaluatedFactor, FactorValues
from formulaic.transforms.contrasts import Contrasts, CustomContrasts, TreatmentContrasts

from jaxecon.data import columns
from jaxecon.data.formulas.expression import Expression
from jaxecon.data.formulas.grammar import Side, as_written
from jaxecon.data.formulas.interpreter import Recorded
from jaxecon.data.formulas.transforms import Basis, Categories
from jaxecon.data.names import distinct, show
from jaxecon.data.values import Values
from jaxecon.errors import InputError, listing
from jaxecon.rows.layout import check_size
from jaxecon.runtime.control import is_traced

_NUMBER = re.compile(r"\s*[-+]?[$€£]?[.,]?\d[\d.,]*([eE][-+]?\d+)?%?\s*")


class Part(NamedTuple):
    """One factor's share of a design column."""

    factor: int
    choice: int | tuple[float, ...]  # which of its columns or levels, or else a contrast's value at each level


class DesignColumn(NamedTuple):
    name: str
    term: str
    parts: tuple[Part, ...]
    scale: float


@dataclasses.dataclass(frozen=True)
class Factor:
    """An expression that gives numbers, or labels with these `levels`."""

    expression: Expression
    levels: tuple[Any, ...] | None = None
    base: int = 0

    def codes(self, values: Values) -> np.ndarray:
        """Return the position of each value's level."""
        text = self.expression.text
        if is_traced(values.data):
            raise InputError(f"{text} is a factor, so it must be concrete. Multiply by a traced 0/1 column instead.")
        labels = values.labels()
        places = pd.Index(self.levels, tupleize_cols=False).get_indexer(labels.categories)
        codes = np.append(places, -1).astype(np.int32)[labels.codes]
        if (codes < 0).any():
            columns.require_finite(labels, text)
            unseen = labels[codes < 0].remove_unused_categories().categories.tolist()
            raise InputError(
                f"{text} has the level {listing(sorted(map(repr, unseen)))}, which the fit never saw. "
                f"Its levels are {listing(map(repr, self.levels or ()))}."
            )
        return codes


class _Coded(NamedTuple):
    """A factor with what is needed to name and code its columns."""

    factor: Factor
    spans_intercept: bool
    fields: tuple[Any, ...]  # of numeric columns; or the levels, as they are named
    contrasts: Any = None

    def width(self, reduced: bool) -> int:
        return len(self.fields) - reduced

    def columns(self, reduced: bool) -> Sequence[tuple[str, int | tuple[float, ...]]]:
        text = self.factor.expression.text
        if self.contrasts is None:
            return [(text if field is None else f"{text}[{field}]", j) for j, field in enumerate(self.fields)][reduced:]
        levels = list(self.factor.levels or ())
        if len(levels) == 1 and reduced:
            return []
        pattern = self.contrasts.get_factor_format(levels, reduced_rank=reduced)
        if isinstance(self.contrasts, TreatmentContrasts):  # whose matrix would be levels by levels
            kept = [j for j in range(len(levels)) if not reduced or j != self.factor.base]
            return [(pattern.format(name=text, field=self.fields[j]), j) for j in kept]
        matrix, shown = self.contrasts.get_coding_matrix(levels, reduced), dict(zip(levels, self.fields, strict=True))
        return [
            (pattern.format(name=text, field=shown.get(name, name)), tuple(matrix[name].astype(float)))
            for name in matrix
        ]


def _code(recorded: Recorded, observations: int, wide: bool) -> _Coded:
    expression, (values, *_), result = recorded
    if isinstance(result, Basis):
        if any(part.is_labels for part in recorded.values):
            raise InputError(f"The term {expression.text} gives several columns, which must all be numbers.")
        return _Coded(Factor(expression), result.spans_intercept, tuple(result.columns))
    if not isinstance(result, Categories) and not values.is_labels:
        return _Coded(Factor(expression), False, (None,))
    request = result if isinstance(result, Categories) else Categories(result)
    if is_traced(values.data):
        Factor(expression).codes(values)
    labels = columns.in_use(values.labels())
    columns.require_finite(labels, expression.text)
    if request is not result and expression.is_variable:
        _refuse_numbers_as_text(labels, expression.text)
    levels = labels.categories.tolist()
    if len(levels) == observations > 2 and not wide:
        raise InputError(
            f"The term {expression.text} has a different level in each of the {len(values):,} rows, like an identifier."
        )
    if request.levels is not None:
        if extra := set(levels) - set(request.levels):
            raise InputError(f"In {expression.text}, levels= leaves out {listing(sorted(extra))}.")
        levels = list(request.levels)
    contrasts = request.contrasts() if isinstance(request.contrasts, type) else request.contrasts
    contrasts = TreatmentContrasts() if contrasts is None else contrasts
    contrasts = contrasts if isinstance(contrasts, Contrasts) else CustomContrasts(contrasts)
    truth = values.kind == "b" and not expression.is_variable
    names = _level_names([bool(level) for level in levels] if truth else levels)
    # Truth values are stored as 0 and 1, and pandas does not match those with booleans.
    levels = [int(level) for level in levels] if values.kind == "b" else levels
    base = _base(contrasts, levels, names, expression.text)
    return _Coded(Factor(expression, tuple(levels), base), request.spans_intercept, names, contrasts)


def _level_names(levels: Sequence[Any]) -> tuple[str, ...]:
    names = [str(level) if isinstance(level, float) else show(level) for level in levels]
    if len(set(names)) < len(names):
        names = [repr(level) if isinstance(level, str) else name for level, name in zip(levels, names, strict=True)]
    return distinct(names)


def _base(contrasts: Any, levels: list[Any], names: Sequence[str], text: str) -> int:
    if not isinstance(contrasts, TreatmentContrasts):
        return 0
    if isinstance(contrasts.base, str) and contrasts.base in names and contrasts.base not in levels:
        return names.index(contrasts.base)
    try:
        return levels.index(contrasts.get_drop_field(levels, reduced_rank=False))
    except ValueError as error:
        raise InputError(f"In {text}, the base is not among the levels: {listing(names)}.") from error


def _refuse_numbers_as_text(labels: Any, name: str) -> None:
    """Refuse labels that are mostly numbers stored as text: they could be meant either way."""
    levels = labels.categories
    if labels.ordered or levels.dtype.kind != "O" or not all(isinstance(level, str) for level in levels[:100]):
        return
    numbers = [level for level in levels[:100] if _NUMBER.fullmatch(level)]
    if 2 * len(numbers) > min(len(levels), 100) and len(levels) > 2:
        others = [level for level in levels if not _NUMBER.fullmatch(str(level))]
        also = f" along with {listing(map(repr, others), 3)}" if others else ""
        raise InputError(
            f"Column {name!r} holds numbers as text, such as {numbers[0]!r}{also}. Convert it to numbers. "
            f"To use it as a factor, write C({name})."
        )


class _Product(NamedTuple):
    """Some of a term's columns: the products of these factors, each in full or less one column."""

    term: str
    factors: tuple[tuple[int, bool], ...]
    scale: float


@functools.lru_cache(maxsize=256)
def _full_rank(
    terms: tuple[Any, ...], written: tuple[Any, ...], spanning: tuple[tuple[str, bool], ...]
) -> list[_Product]:
    """Have formulaic decide which factors lose a column. Its terms are equal in any order, hence `written`."""
    spans, places = dict(spanning), {code: j for j, (code, _) in enumerate(spanning)}
    materializer = PandasMaterializer({})
    for factor in (factor for term in terms for factor in term.factors):
        if factor.expr in spans:
            values = FactorValues(0, kind="numerical", spans_intercept=spans[factor.expr])
        else:
            values = FactorValues(float(factor.expr), kind="constant")
        materializer.factor_cache[factor.expr] = EvaluatedFactor(factor, values)
    return [
        _Product(
            ":".join(as_written(factor.expr) for factor in term.factors),
            tuple((places[own.factor.expr], own.reduced) for own in scoped.factors),
            float(scoped.scale),
        )
        for term, found in materializer._get_scoped_terms(terms)
        for scoped in found
    ]


def design_columns(
    side: Side, recorded: Sequence[Recorded], n: int, observations: int, wide: bool
) -> tuple[tuple[Factor, ...], tuple[DesignColumn, ...]]:
    """Code a side's factors. A design that is too large is refused before any of it is built."""
    coded = [_code(own, observations, wide) for own in recorded]
    spanning = tuple((code, own.spans_intercept) for code, own in zip(side.factors, coded, strict=True))
    written = tuple(tuple(factor.expr for factor in term.factors) for term in side.terms)
    products = _full_rank(side.terms, written, spanning)
    sizes = dict.fromkeys((product.term for product in products), 0)
    for product in products:
        sizes[product.term] += math.prod(coded[j].width(reduced) for j, reduced in product.factors)
    if sizes:
        largest = max(sizes, key=sizes.__getitem__)
        culprit = f" The term {largest} makes {sizes[largest]:,} of the columns." if sizes[largest] > 1 else ""
        check_size(n, sum(sizes.values()), wide, culprit, observations)

    def columns_of(product: _Product) -> Iterator[DesignColumn]:
        choices = [
            [(name, Part(j, choice)) for name, choice in coded[j].columns(reduced)] for j, reduced in product.factors
        ]
        for combination in itertools.product(*reversed(choices)):  # the first factor varies fastest
            name = ":".join(name for name, _ in reversed(combination)) or "Intercept"
            yield DesignColumn(name, product.term, tuple(part for _, part in reversed(combination)), product.scale)

    return tuple(own.factor for own in coded), tuple(column for product in products for column in columns_of(product))
