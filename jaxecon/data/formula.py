"""Turn a formula's terms into design columns, and keep the coding for new data."""

import dataclasses
import functools
import itertools
import math
import pickle
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from formulaic import ModelSpec
from formulaic.errors import FormulaicError
from formulaic.materializers import PandasMaterializer
from formulaic.transforms import C
from formulaic.utils.cast import as_columns

from jaxecon.data import columns
from jaxecon.data.layout import check_size
from jaxecon.data.matrix import Product, multiply_into
from jaxecon.data.table import Table
from jaxecon.data.terms import Terms
from jaxecon.errors import InputError, listing

_MAX_REPEATED_ROWS = 10**8
_NUMBER = re.compile(r"\s*[-+]?[$€£]?[.,]?\d[\d.,]*([eE][-+]?\d+)?%?\s*")


def _factor(data: Any, *args: Any, levels: Any = None, **kwargs: Any) -> Any:
    """formulaic's `C`, with whole numbers named as such and no level silently coded as the base."""
    values = columns.vector(getattr(data, "__wrapped__", data), "The argument of C()")
    if values.dtype.kind == "f" and np.array_equal(values, np.rint(values)):
        values = values.astype(np.int64)
    values = columns.in_use(pd.Categorical(values))
    if levels is not None and (extra := set(values.categories) - set(levels)):
        raise InputError(f"levels= leaves out {listing(sorted(extra))}")
    return C(pd.Series(values), *args, levels=levels, **kwargs)


class _Materializer(PandasMaterializer):
    """formulaic's coding on clean columns. It inspects factors before coding them, and multiplies nothing."""

    REGISTER_NAME = "jaxecon"
    REGISTER_INPUTS = ()
    INTERFACE_EXPLICIT_OVERRIDES = False

    def __init__(self, terms: Terms, variables: dict[str, Any], n: int, inspect: Callable[..., None]) -> None:
        self.terms, self.n, self.inspect = terms, n, inspect
        self.products: list[Product] = []
        series = {name: pd.Series(column, copy=False) for name, column in variables.items()}
        super().__init__(series, {**terms.context, "C": _factor})

    def run(self, spec: Any) -> Any:
        try:
            with np.errstate(all="ignore"):
                return self.get_model_matrix(spec).model_spec
        except InputError:
            raise
        except (FormulaicError, ValueError, TypeError) as error:
            hint = " Powers are written **, not ^." if "xor" in str(error) else ""
            raise InputError(f"The formula cannot be evaluated on this data. {error}{hint}") from error

    def _init(self) -> None:
        pass

    @property
    def nrows(self) -> int:
        return self.n

    def _evaluate(self, expr: str, metadata: Any, spec: Any) -> tuple[Any, set[Any]]:
        if expr in self.data:
            return self.data[expr], set()
        value, variables = super()._evaluate(expr, metadata, spec)
        if not hasattr(value, "__formulaic_metadata__") and np.ndim(value) == 1:
            value = pd.Series(columns.normalize(columns.vector(value, expr), expr), copy=False)
        plain = getattr(value, "__wrapped__", value)
        if not isinstance(plain, dict) and np.shape(plain)[:1] != (self.n,):
            raise InputError("it does not give one value for each row")
        return value, variables

    def _build_model_matrix(self, spec: Any, drop_rows: Any) -> Any:
        self.inspect(self)
        return super()._build_model_matrix(spec, drop_rows)

    def _encode_constant(self, value: Any, metadata: Any, encoder_state: Any, spec: Any, drop_rows: Any) -> Any:
        return float(value)

    def _get_columns_for_term(self, factors: list[dict[str, Any]], spec: Any, scale: float = 1) -> dict[str, Any]:
        arrays = [[(name, np.asarray(getattr(v, "__wrapped__", v))) for name, v in f.items()] for f in factors]
        scaling = () if scale == 1 else (scale,)
        combinations = (combination[::-1] for combination in itertools.product(*reversed(arrays)))
        return {":".join(name for name, _ in c): (*(array for _, array in c), *scaling) for c in combinations}

    def _combine_columns(self, cols: Any, spec: Any, drop_rows: Any) -> Any:
        self.products = [product if isinstance(product, tuple) else (product,) for _, product in cols]
        return np.empty((0, len(cols)))

    def factors(self) -> dict[str, Any]:
        """Return the evaluated factors that are categorical."""
        found = {expr: factor.values.__wrapped__ for expr, factor in self.factor_cache.items()}
        return {expr: values.array for expr, values in found.items() if columns.is_labels(getattr(values, "array", 0))}


@dataclasses.dataclass(frozen=True, eq=False)
class FormulaCoding:
    """A formula's right side with the levels, knots and centers that it learned."""

    source: Terms
    spec: Any
    levels: dict[str, tuple[Any, ...]]  # of each categorical factor
    labelled: frozenset[str]  # the variables that are labels and not numbers
    intercept: bool

    @functools.cached_property
    def _key(self) -> tuple[Any, ...]:
        constants = tuple((name, repr(value)) for name, value in sorted(self.source.context.items()))
        return self.names, tuple(self.levels.items()), pickle.dumps(self.spec.transform_state), constants

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FormulaCoding) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self.names)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(name for term in self.spec.structure for name in term.columns)

    @property
    def terms(self) -> tuple[str, ...]:
        """The term that each column belongs to."""
        return tuple(str(term.term) for term in self.spec.structure for _ in term.columns)

    @property
    def variables(self) -> tuple[str, ...]:
        return self.source.variables

    def design(self, new: Any) -> np.ndarray:
        """Return the `(k, n)` design for new data, with NaN for each row that has a missing value."""
        table = Table(new)
        variables = self.source.gather(table)
        complete = np.ones(table.n or 1, bool)
        for name, column in variables.items():
            complete &= ~columns.missing(column)
            if not columns.is_labels(column) and np.isinf(column).any():
                raise InputError(f"Column {name!r} is infinite in new.")
        design = np.full((len(self.names), len(complete)), np.nan)
        if complete.any():
            design[:, complete] = self.evaluate(
                {name: v[complete] for name, v in variables.items()}, int(complete.sum())
            )
        return design

    def products(self, variables: dict[str, Any], n: int) -> list[Product]:
        """Return the design's columns for complete variables."""
        typed = {
            name: pd.Categorical(column) if name in self.labelled else columns.numeric(column, f"Column {name!r}")
            for name, column in variables.items()
        }
        materializer = _Materializer(self.source, typed, n, self._refuse_new_levels)
        materializer.run(self.spec)
        return materializer.products

    def evaluate(self, variables: dict[str, Any], n: int) -> np.ndarray:
        """Return the `(k, n)` design for complete variables."""
        design = np.empty((len(self.names), n))
        for out, product in zip(design, self.products(variables, n), strict=True):
            multiply_into(out, product, slice(None))
        return design

    def is_plain(self, name: str) -> bool:
        """Say whether a variable enters only as itself, if at all."""
        return all(str(term) == name or [f.expr for f in term.factors] == [name] for term in self._terms_of({name}))

    def _terms_of(self, names: set[str]) -> list[Any]:
        inputs = self.source.inputs
        uses = {expr for expr in inputs if names & ({expr} if self.source.spans_rows(expr) else set(inputs[expr]))}
        return [term for term in self.source.formula if any(factor.expr in uses for factor in term.factors)]

    def columns_of(self, names: set[str], variables: dict[str, Any], n: int) -> dict[int, np.ndarray]:
        """Return, by position, the design columns that depend on the named variables."""
        terms = self._terms_of(names)
        if not terms:
            return {}
        wanted = {str(term) for term in terms}
        needed = dataclasses.replace(
            self.source, inputs={f.expr: self.source.inputs.get(f.expr, ()) for t in terms for f in t.factors}
        )
        part = dataclasses.replace(self, spec=self.spec.subset(terms, ordering="none"))
        values = part.evaluate({name: variables[name] for name in needed.variables}, n)
        return dict(zip((j for j, term in enumerate(self.terms) if term in wanted), values, strict=True))

    def factor_levels(self, name: str, values: Any) -> list[Any] | None:
        """Return the levels, base first, of a variable that is a label or is used as a factor."""
        own = [expr for expr in self.levels if self.source.inputs.get(expr) == (name,)]
        if name not in self.variables or not (own or columns.is_labels(values)):
            return None
        levels = list(values.categories if columns.is_labels(values) else np.unique(values))
        coded = next((expr for expr in own if set(self.levels[expr]) == set(levels)), None)
        if coded is None:
            if columns.is_labels(values):
                return levels
            raise InputError(
                f"{name} enters through the steps of {own[0]}, so it has no derivative. Make that a column."
            )
        state = self.spec.encoder_state[coded][1]["contrasts"]
        base = getattr(state.contrasts, "base", None)
        return sorted(self.levels[coded], key=lambda level: level != base)

    def _refuse_new_levels(self, materializer: _Materializer) -> None:
        for expr, values in materializer.factors().items():
            known = self.levels.get(expr, ())
            if unseen := set(columns.in_use(values).categories) - set(known):
                raise InputError(
                    f"{expr} has the level {listing(sorted(map(repr, unseen)))}, which the fit never saw. "
                    f"Its levels are {listing(map(repr, known))}."
                )


def _empty_spec(terms: Terms) -> Any:
    return ModelSpec(formula=terms.formula, output="numpy", na_action="ignore")


def learn(
    terms: Terms, variables: dict[str, Any], n: int, counts: np.ndarray | None, wide: bool
) -> tuple[FormulaCoding, list[Product]]:
    """Code the terms on complete variables. Centers and knots count each row as often as `counts` says."""
    own = {name: variables[name] for name in terms.variables}
    observations = n if counts is None else int(counts.sum())
    materializer = _Materializer(terms, own, n, lambda found: _refuse_oversized(found, n, observations, wide))
    spec = materializer.run(_empty_spec(terms))
    levels = {
        expr: tuple(state["categories"]) for expr, (_, state) in spec.encoder_state.items() if "categories" in state
    }
    labelled = frozenset(name for name, column in own.items() if columns.is_labels(column))
    intercept = any(str(term) == "1" for term in terms.formula)
    coding = FormulaCoding(terms, spec, levels, labelled, intercept)
    if counts is None or not any(spec.transform_state.values()):
        return coding, materializer.products
    if observations > _MAX_REPEATED_ROWS:
        raise InputError(
            f"{listing(spec.transform_state)} would learn from {observations:,} repeated rows, over the limit of "
            f"{_MAX_REPEATED_ROWS:,}. Compute it as a column beforehand."
        )
    repeated = {name: column.repeat(counts.astype(np.intp)) for name, column in own.items()}
    coding = learn(terms, repeated, observations, None, wide=True)[0]
    return coding, coding.products(own, n)


def evaluate_outcome(terms: Terms, variables: dict[str, Any], n: int) -> tuple[str, Any]:
    """Return the left side's name and its values, as numbers or as labels."""
    factor = terms.formula[0].factors[0]
    if factor.expr in variables:
        return factor.expr, variables[factor.expr]
    materializer = _Materializer(terms, {name: variables[name] for name in terms.variables}, n, lambda _: None)
    try:
        with np.errstate(all="ignore"):
            values = materializer._evaluate_factor(factor, _empty_spec(terms), set()).values.__wrapped__
    except FormulaicError as error:
        raise InputError(f"The outcome cannot be evaluated on this data. {error}") from error
    return factor.expr, columns.normalize(columns.vector(values, factor.expr), factor.expr)


def _refuse_oversized(materializer: _Materializer, n: int, observations: int, wide: bool) -> None:
    """Refuse, from the factors alone, a design that is too large or that codes numbers as levels."""
    widths = {}
    for expr, values in materializer.factors().items():
        columns.require_finite(values, expr)
        if expr in materializer.data:
            refuse_numbers_as_text(values, expr, f" To use it as a factor, write C({expr}).")
        if len(values.categories) == observations > 2 and not wide:
            raise InputError(f"The term {expr} has a different level in each of the {n:,} rows, like an identifier.")
        widths[expr] = len(values.categories) - 1
    for expr, factor in materializer.factor_cache.items():
        if (
            expr not in widths
            and expr not in materializer.data
            and isinstance(split := as_columns(factor.values), dict)
        ):
            widths[expr] = sum(not str(key).startswith("__") for key in split)
    sizes = {str(term): math.prod(widths.get(f.expr, 1) for f in term.factors) for term in materializer.terms.formula}
    if sizes:
        largest = max(sizes, key=sizes.__getitem__)
        culprit = f" The term {largest} makes {sizes[largest]:,} of the columns." if sizes[largest] > 1 else ""
        check_size(n, sum(sizes.values()), wide, culprit, observations)


def refuse_numbers_as_text(values: Any, name: str, advice: str = "") -> None:
    """Refuse labels that are mostly numbers stored as text: they could be meant either way."""
    levels = values.categories
    if values.ordered or levels.dtype.kind != "O" or not isinstance(levels[0], str):
        return
    numbers = [level for level in levels[:100] if _reads_as_number(level)]
    if 2 * len(numbers) > min(len(levels), 100) and len(levels) > 2:
        others = [level for level in levels if not _reads_as_number(level)]
        also = f" along with {listing(map(repr, others), 3)}" if others else ""
        raise InputError(
            f"Column {name!r} holds numbers as text, such as {numbers[0]!r}{also}. Convert it to numbers.{advice}"
        )


def _reads_as_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text))
