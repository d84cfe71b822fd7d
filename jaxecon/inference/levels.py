"""A factor's coefficients, level by level."""

from typing import Any, NamedTuple

import numpy as np

from jaxecon.core.delta import estimates
from jaxecon.data.names import show_all
from jaxecon.errors import InputError, listing
from jaxecon.results.estimates import Estimates
from jaxecon.results.fit import Fit


class ByLevel(NamedTuple):
    variable: str
    levels: tuple[Any, ...]
    estimates: Estimates


def by_level(fit: Fit, name: str) -> ByLevel:
    """Return what a term adds to the index at each level of its factor, whatever its contrasts."""
    predictor = fit.regression("levels")
    coding: Any = predictor.codings[0]
    if not hasattr(coding, "factors") or predictor.model.widths()[0] > 1:
        raise InputError("levels needs a fit by formula, with one coefficient for each level.")
    own: dict[tuple[str, int], list[tuple[int, Any]]] = {}
    for j, column in enumerate(coding.columns):
        for part in column.parts:
            factor = coding.factors[part.factor]
            if factor.levels and name in (column.term, factor.expression.text, *factor.expression.variables):
                own.setdefault((column.term, part.factor), []).append((j, part.choice))
    alone = [key for key, found in own.items() if len(coding.columns[found[0][0]].parts) == 1]
    # Of the two factors in a term, the one that runs along the axis has a column for each of its levels.
    candidates = [key for key in alone or own if len({choice for _, choice in own[key]}) == len(own[key])]
    if len(candidates) != 1:
        terms = dict.fromkeys(term for term, _ in own) or dict.fromkeys(coding.terms)
        raise InputError(
            f"{name!r} must name one factor with one coefficient for each level. The terms are {listing(terms)}."
        )
    factor = coding.factors[candidates[0][1]]
    jacobian = np.zeros((len(factor.levels), len(fit.names)))
    for j, choice in own[candidates[0]]:
        jacobian[:, j - predictor.model.absorbs_intercept] = (
            np.arange(len(jacobian)) == choice if isinstance(choice, int) else choice
        )
    values = np.where(jacobian == 0, 0, jacobian * np.asarray(fit.coef)).sum(1)
    variable = factor.expression.variables[0] if factor.expression.is_variable else factor.expression.text
    return ByLevel(variable, factor.levels, estimates(fit, values, jacobian, show_all(factor.levels), "Levels"))
