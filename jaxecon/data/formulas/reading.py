"""Read a formula and its frame: choose the rows, and freeze each term on them."""

import ast
import collections
import contextlib
import dataclasses
from typing import Any

import numpy as np

from jaxecon.data import columns
from jaxecon.data.formulas.coding import FormulaCoding, multiplied, stacked, with_nan_of
from jaxecon.data.formulas.column import Column, Recorder
from jaxecon.data.formulas.factors import design_columns
from jaxecon.data.formulas.grammar import Side, as_written, free_names, name_of, parse_formula, parse_regressors
from jaxecon.data.formulas.interpreter import Interpreter, Recorded, Scope
from jaxecon.data.formulas.lags import Variables
from jaxecon.data.formulas.transforms import Categories
from jaxecon.data.matrix import Product, Regressors, pack_products
from jaxecon.data.sample import PerRow, Sample, check_vectors, read_vectors
from jaxecon.data.table import Table
from jaxecon.data.values import Meaning, Values
from jaxecon.errors import InputError, caller
from jaxecon.rows.layout import Layout
from jaxecon.rows.rounding import rounding_of
from jaxecon.runtime.control import is_traced, namespace

_MAX_REPEATED_ROWS = 10**8


def read_formula(
    text: str, data: Any, given: dict[str, PerRow], intercept: bool, also: Any, wide: bool, unbounded: bool
) -> tuple[Sample, list[Regressors]]:
    """Return a sample without its designs, and what they are to be packed from."""
    table, frame = Table(data), caller()[0]
    left, *sides = parse_formula(text, table.names, intercept)
    if also is not None and not isinstance(also, str):
        raise InputError("With a formula, the second set of regressors is a right-hand formula too, such as 'x + z'.")
    explained = {name for node in left.factors.values() for name in map(name_of, free_names(node))}
    sides += [] if also is None else [parse_regressors(also, [name for name in table.names if name not in explained])]
    offset = given.get("offset", PerRow(None)).value
    computed = {}
    if isinstance(offset, str) and offset not in table.names and not offset.isidentifier():
        computed = {"offset": parse_regressors(f"0 + I({offset})", ())}

    source = Variables(table, Scope(table, collections.ChainMap(frame.f_locals, frame.f_globals)), [])
    outcome_names, *other_names = (_variables_of(side, source) for side in (left, *sides, *computed.values()))
    used = {name: source.values[name] for names in (outcome_names, *other_names) for name in names}
    vectors = read_vectors({name: argument for name, argument in given.items() if name not in computed}, table)
    vectors = {name: columns.on_host(values) for name, values in vectors.items()}
    kept, n_dropped = _complete_rows(table.n or 0, used, vectors)
    if kept is not None:
        used, vectors = {name: v.take(kept) for name, v in used.items()}, {name: v[kept] for name, v in vectors.items()}
    used = {name: dataclasses.replace(v, data=columns.in_use(v.data)) for name, v in used.items()}
    for name, values in used.items():
        columns.require_finite(values.data, f"Column {name!r}", infinity=unbounded and name in outcome_names)
    n = (table.n or 0) if kept is None else int(kept.sum())
    vectors = {name: columns.in_use(column) for name, column in vectors.items()}
    sample = Sample(Layout(n, 1, 0), (), (), None, "", vectors, table, given, kept=kept, n_dropped=n_dropped)
    check_vectors(sample)

    freezer = _Freezer(source, used, sample)
    (outcome,) = freezer.record(left)
    if not isinstance(outcome.result, (Column, Categories)):
        raise InputError(f"The outcome {outcome.expression.text} must be a single column.")
    y = outcome.values[0].labels() if isinstance(outcome.result, Categories) else outcome.values[0].data
    columns.require_finite(y, outcome.expression.text, infinity=unbounded)
    y = with_nan_of(y, [used[name] for name in outcome_names]) if not outcome.expression.is_variable else y
    designs = [freezer.freeze(side, wide) for side in sides]
    arguments = {}
    for name, side in computed.items():
        coding, products = freezer.freeze(side, True)
        if len(products) != 1 or coding.factors[0].levels is not None:
            raise InputError(f"{name} must be one number for each row.")
        arguments[name], vectors[name] = coding, multiplied(products[0])
        columns.require_finite(vectors[name], name)
    for name in {"weights", "freq_weights"}.intersection(vectors) if freezer.unfaithful else ():
        xp, counts = namespace(freezer.counts)
        vectors[name] = xp.where((counts == 1).all(), vectors[name], np.nan)

    codings = tuple(coding for coding, _ in designs)
    lone = [f.expression.text for coding in codings for f in coding.factors if len(f.levels or ()) == 1]
    # A design is a copy, so a variable that is one of its columns needs no other.
    in_design = {
        name
        for coding, products in designs
        for name in coding.variables
        if coding.position(name) is not None
        and used[name].exact is None
        and is_traced(used[name].data) == is_traced(products)
    }
    regressors = {name for names in other_names for name in names}
    sample = dataclasses.replace(
        sample,
        codings=codings,
        y=y if is_traced(y) else y.copy(),
        outcome=outcome.expression.text,
        variables={name: used[name] if kept is not None else used[name].owned() for name in regressors - in_design},
        dtypes={name: used[name].dtype for name in in_design},
        learned=tuple(source.learned),
        computed=arguments,
        one_series=tuple(name for name, own in source.derived.items() if own.assumes_one_series),
        notes=tuple(f"{text} has only one level, so it has no contrast to estimate." for text in dict.fromkeys(lone)),
    )
    return sample, [_regressors(coding, products, used, n) for coding, products in designs]


def _variables_of(side: Side, source: Variables) -> list[str]:
    found = (
        [source.read(name_of(node.id))] if isinstance(node, ast.Name) else source.used_by(node)
        for node in side.factors.values()
    )
    return list(dict.fromkeys(name for names in found for name in names))


def _complete_rows(n: int, variables: dict[str, Values], vectors: dict[str, Any]) -> tuple[np.ndarray | None, int]:
    """Return the mask of rows that are complete and have weight, or None for all, and how many are incomplete."""
    if n == 0:
        raise InputError("The data has no rows.")
    wanted, complete = np.ones(n, bool), np.ones(n, bool)
    for name, values in [*variables.items(), *((name, Values(column)) for name, column in vectors.items())]:
        if (absent := values.missing()).all():
            raise InputError(f"No rows are left, because {name} is missing in all of them.")
        complete &= ~absent
    for name in ("weights", "freq_weights"):
        if name in vectors and not is_traced(vectors[name]):
            wanted &= vectors[name] != 0
    kept = wanted & complete
    if not kept.any():
        raise InputError("No rows are left: each has a missing value or zero weight.")
    return None if kept.all() else kept, int((wanted & ~complete).sum())


class _Freezer:
    """Records terms so that what they learn is what they would learn from rows repeated by their frequency."""

    def __init__(self, source: Variables, used: dict[str, Values], sample: Sample) -> None:
        self.source, self.used, self.n = source, used, sample.n
        counts, live = sample.vectors.get("freq_weights"), sample.live()
        self.counts = live * (1.0 if counts is None else counts) if is_traced(live) else counts
        self.unfaithful = False  # some term ignored traced counts, so it is right only if they are all one

    def record(self, side: Side) -> list[Recorded]:
        return [self._factor(node, as_written(code)) for code, node in side.factors.items()]

    def _attempt(self, node: ast.expr, text: str, counts: Any, rows: Any = None) -> tuple[Recorded, bool]:
        recorder = Recorder(self.n if rows is None else len(rows), counts, self.source.learned)

        def variable(name: str) -> Values:
            return self.used[name] if rows is None else self.used[name].take(rows)

        found = Interpreter(recorder, self.source.scope, variable, self.source.is_derived).record(node, text)
        return found, counts is not None and recorder.ignored_counts

    def _factor(self, node: ast.expr, text: str) -> Recorded:
        if is_traced(self.counts):
            with contextlib.suppress(InputError):
                found, ignored = self._attempt(node, text, self.counts)
                if not ignored and not (isinstance(found.result, Categories) and is_traced(found.values[0].data)):
                    return found
            self.unfaithful = True
            return self._attempt(node, text, None)[0]
        found, ignored = self._attempt(node, text, self.counts)
        if not ignored or self.counts is None:
            return found
        if (total := int(self.counts.sum())) > _MAX_REPEATED_ROWS:
            raise InputError(
                f"{text} would learn from {total:,} repeated rows, over the limit of {_MAX_REPEATED_ROWS:,}. "
                "Compute it as a column beforehand."
            )
        counts = self.counts.astype(np.intp)
        found = self._attempt(node, text, None, np.arange(self.n).repeat(counts))[0]
        return found._replace(values=[values.take(np.cumsum(counts) - counts) for values in found.values])

    def freeze(self, side: Side, wide: bool) -> tuple[FormulaCoding, list[Product]]:
        recorded = self.record(side)
        observations = self.n if self.counts is None or is_traced(self.counts) else int(self.counts.sum())
        factors, design = design_columns(side, recorded, self.n, observations, wide)
        names = list(dict.fromkeys(name for factor in factors for name in factor.expression.variables))
        for name in names:  # which grows by the columns behind the derived ones
            names += [own for own in getattr(self.source.derived.get(name), "variables", ()) if own not in names]
        meanings = tuple((name, Meaning.of(self.used.get(name) or self.source.values[name])) for name in names)
        derived = tuple(self.source.derived[name] for name in names if name in self.source.derived)
        coding = FormulaCoding(factors, design, meanings, derived)
        return coding, coding.products(coding.part_reader(lambda j: recorded[j].values))


def _regressors(coding: FormulaCoding, products: list[Product], used: dict[str, Values], n: int) -> Regressors:
    def pack(layout: Layout) -> Any:
        if not is_traced(products):
            return pack_products(layout, coding.names, products)
        return layout.pack(with_nan_of(stacked(products, n), [used[name] for name in coding.variables]))

    return Regressors(pack, is_traced(products), _rounding(coding, used))


def _rounding(coding: FormulaCoding, used: dict[str, Values]) -> np.ndarray:
    """Return each column's rounding. Several functions of one variable share its error, so theirs does not count."""
    narrow = {name: error for name in coding.variables if (error := rounding_of(used[name].dtype))}
    by_factor = np.zeros(len(coding.factors))
    for name, error in narrow.items():
        own = [j for j, f in enumerate(coding.factors) if f.levels is None and f.expression.influence(name).smoothly]
        if len(own) == 1 and len(coding.factors[own[0]].expression.outputs) == 1:
            by_factor[own] = np.maximum(by_factor[own], error)
    if not narrow:
        return np.zeros(len(coding.columns))
    return np.array([max((by_factor[part.factor] for part in column.parts), default=0.0) for column in coding.columns])
