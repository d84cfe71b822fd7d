"""Models of a choice among unordered alternatives."""

import dataclasses
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxecon import losses
from jaxecon.data import outcomes
from jaxecon.data.choices import Alternatives, ChoiceSets
from jaxecon.data.names import show
from jaxecon.data.sample import PerRow
from jaxecon.errors import InputError, listing
from jaxecon.index.choices import ChoicePredictor, ChoiceShare, GroupRequest
from jaxecon.index.model import Model
from jaxecon.index.state import fit_likelihood
from jaxecon.models.common import LikelihoodOptions, set_up, with_intercept
from jaxecon.models.ordered import Levelled
from jaxecon.results.fit import Fit
from jaxecon.rows.blocks import Rows, mean


class Choice(Model):
    """Each margin is a rival alternative's advantage over the one chosen."""

    margins_are_indices = False

    def chosen(self, y: Any) -> Array:
        raise NotImplementedError

    def rivals(self, y: Any) -> Array:
        return ~self.chosen(y)

    def margins(self, indices: Array, y: Any) -> Array:
        return jnp.where(self.rivals(y), indices - jnp.where(self.chosen(y), indices, 0).sum(0), 0)

    def loss(self, margins: Array, y: Any) -> Array:
        return losses.choice(margins, self.rivals(y))

    def recession_direction(self, margins: Array, y: Any) -> Array:
        return -1.0 * self.rivals(y)

    def curvature_bound(self, gradients: Array) -> Array:
        return gradients


@dataclasses.dataclass(frozen=True)
class MultinomialLogit(Choice, Levelled):
    """There is an index for each level but the `base`."""

    base: int = 0

    title, log_scales = "Multinomial logit", ("odds",)

    def widths(self) -> tuple[int, ...]:
        return (len(self.levels) - 1,)

    def _with_base(self, indices: Array) -> Array:
        return jnp.concatenate([indices[: self.base], jnp.zeros_like(indices[:1]), indices[self.base :]])

    def nests(self, other: Model) -> bool:
        return type(other) is type(self) and set(other.outcomes()) == set(self.levels)

    def remarks(self) -> tuple[tuple[str, str], ...]:
        return (("Base outcome", self.levels[self.base]),)

    def offset_loading(self) -> np.ndarray:
        return np.ones(self.widths())

    def chosen(self, y: Array) -> Array:
        return y == jnp.arange(len(self.levels))[:, None]

    def margins(self, indices: Array, y: Array) -> Array:
        return super().margins(self._with_base(indices), y)

    def start(self, rows: Rows) -> tuple[Array, ...]:
        shares = self.shares(rows)
        return (
            jnp.log(jnp.delete(shares, self.base) / shares[self.base])
            - (0 if rows.offset is None else mean(rows, rows.offset)),
        )

    def names(self, columns: tuple[tuple[str, ...], ...]) -> tuple[str, ...]:
        return tuple(f"{level}: {name}" for j, level in enumerate(self.levels) if j != self.base for name in columns[0])

    def predict(self, kind: str, indices: Array, coef: Array, setting: Any) -> Array:
        return jax.nn.softmax(self._with_base(indices), axis=0)


@dataclasses.dataclass(frozen=True)
class ConditionalLogit(Choice):
    """A row is a group."""

    alternatives: int
    title, counted = "Conditional logit", "Groups"

    def widths(self) -> tuple[int, ...]:
        return (self.alternatives,)

    def chosen(self, y: Alternatives) -> Array:
        return y.chosen == 1

    def rivals(self, y: Alternatives) -> Array:
        return (y.chosen != 1) & (y.exists == 1)

    def loss(self, margins: Array, y: Alternatives) -> Array:
        return super().loss(margins + self.margins(y.offset, y), y)

    def supports(self, y: Alternatives) -> Array:
        return ((y.chosen == 0) | (y.chosen == 1)).all(0) & (y.chosen.sum(0) == 1)

    def start(self, rows: Rows) -> tuple[Array, ...]:
        return (jnp.zeros(()),)

    def names(self, columns: tuple[tuple[str, ...], ...]) -> tuple[str, ...]:
        return columns[0][1:]


def multinomial_logit(
    X: Any, y: Any = None, *, levels: Any = None, base: Any = None, **options: Unpack[LikelihoodOptions]
) -> Fit:
    """Fit `P(y = j) ∝ exp(x'b_j)`. Coefficients run outcome by outcome, against `base`, by default the first level.

    `levels` lists the outcome's values in another order. A traced outcome is codes from zero and needs `levels`,
    their count or their names. An offset is added to every log odds against the base.

    >>> je.multinomial_logit("k5 ~ age", je.datasets.mroz()).names[:3]
    ('1: Intercept', '1: age', '2: Intercept')
    """
    setup = set_up(X, y, options)
    codes, names = outcomes.levelled(setup.sample, levels, ordered=False)
    shown = names[0] if base is None else show(base, 15)
    if shown not in names:
        raise InputError(f"base={base!r} is not a level of the outcome. They are {listing(names)}.")
    return setup.fit(MultinomialLogit(names, names.index(shown)), codes)


def conditional_logit(X: Any, y: Any = None, *, group: Any, **options: Unpack[LikelihoodOptions]) -> Fit:
    """Fit `P(row is chosen) ∝ exp(x'b)` within each `group`, which has a row for each alternative and one choice.

    There is no intercept, and `nobs` counts groups. Weights and clusters are constant within a group.

    >>> X = np.array([1.0, 2, 3, 1, 2, 2, 1])
    >>> int(je.conditional_logit(X, [0, 0, 1, 1, 0, 1, 0], group=list("aaabbcc")).nobs)
    3
    """
    X, options = with_intercept(X, options)
    setup = set_up(X, y, options, {"group": PerRow(group, "label")})
    chosen, name = outcomes.binary(setup.sample)
    sets = ChoiceSets.of(setup.sample)
    rows, notes = sets.rows(setup.sample, chosen)
    sample = dataclasses.replace(setup.sample, outcome=name, notes=setup.sample.notes + notes)
    request = GroupRequest(setup.request.vcov, setup.request.words, sets=sets)
    predictor = dataclasses.replace(
        ChoicePredictor.of(ChoiceShare(), sample), group=group if isinstance(group, str) else None
    )
    model = ConditionalLogit(len(sets.members))
    return fit_likelihood(
        model, sample, rows, request, setup.solver, setup.start, predictor=predictor, outcome=sample.layout.pack(chosen)
    )
