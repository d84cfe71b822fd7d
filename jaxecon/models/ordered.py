"""Models of an ordered outcome."""

import dataclasses
import itertools
from typing import Any, ClassVar, Unpack

import jax.numpy as jnp
from jax import Array
from jax.scipy import special

from jaxecon import losses
from jaxecon.data import outcomes
from jaxecon.index.model import Model
from jaxecon.models.common import LikelihoodOptions, set_up, with_intercept
from jaxecon.results.fit import Fit
from jaxecon.rows.blocks import Rows, mean


@dataclasses.dataclass(frozen=True)
class Levelled(Model):
    """An outcome coded from zero, with a probability for each level."""

    levels: tuple[str, ...]

    def outcomes(self) -> tuple[str, ...]:
        return self.levels

    def supports(self, y: Array) -> Array:
        return (y >= 0) & (y < len(self.levels)) & (y == jnp.round(y))

    def shares(self, rows: Rows) -> Array:
        """Return each level's share of the sample; NaN if a level is empty."""
        shares = mean(rows, 1.0 * (rows.y[:, None] == jnp.arange(len(self.levels))[:, None]))
        return jnp.where(shares > 0, shares, jnp.nan)


class Ordered(Levelled):
    """`P(y <= j) = F(c_j - x'b)`. The raw form has an intercept and fixes the first cut point at zero.

    The indices are `x'b` and the cut points below and above the row's level.
    """

    absorbs_intercept, margins_are_indices = True, False
    interval_loss: ClassVar[Any]
    quantile: ClassVar[Any]

    def widths(self) -> tuple[int, ...]:
        return (1, 2)

    def ancillary_names(self) -> tuple[str, ...]:
        return tuple(f"{low}|{high}" for low, high in itertools.pairwise(self.levels))

    def ancillary_designs(self, y: Array, ones: Array) -> tuple[Array, ...]:
        cuts = jnp.arange(1, len(self.levels) - 1)[:, None]
        return (jnp.stack([y - 1 == cuts, y == cuts]) * ones,)

    def recession_direction(self, margins: Any, y: Array) -> Array:
        return jnp.stack([-1.0 * (y > 0), 1.0 * (y < len(self.levels) - 1)])

    def margins(self, indices: Array, y: Array) -> Array:
        return (indices[1:] - indices[0]) * jnp.abs(self.recession_direction(None, y))

    def loss(self, margins: Array, y: Array) -> Array:
        return self.interval_loss(
            jnp.where(y > 0, margins[0], -jnp.inf), jnp.where(y < len(self.levels) - 1, margins[1], jnp.inf)
        )

    def start(self, rows: Rows) -> tuple[Array, ...]:
        shares = self.shares(rows)
        cuts = self.quantile(jnp.cumsum(shares / shares.sum())[:-1])
        return -cuts[0] - (0 if rows.offset is None else mean(rows, rows.offset)), cuts[1:] - cuts[0]

    def constrain(self, raw: Array, scale: Any) -> Array:
        first = len(raw) - len(self.levels) + 2
        return jnp.concatenate([raw[1:first], jnp.pad(raw[first:], (1, 0)) - raw[0]])

    def unconstrain(self, coef: Array, scale: Any) -> Array:
        first = len(coef) - len(self.levels) + 1
        return jnp.concatenate([-coef[first, None], coef[:first], coef[first + 1 :] - coef[first]])

    def predict(self, kind: str, indices: Array, coef: Array, setting: Any) -> Array:
        margins = coef[1 - len(self.levels) :, None] - indices[0]
        lower, upper = (
            jnp.pad(margins, ((1, 0), (0, 0)), constant_values=-jnp.inf),
            jnp.pad(margins, ((0, 1), (0, 0)), constant_values=jnp.inf),
        )
        return jnp.exp(-self.interval_loss(lower, upper))


class OrderedLogit(Ordered):
    title, log_scales = "Ordered logit", ("odds",)
    interval_loss, quantile = staticmethod(losses.logistic_interval), staticmethod(special.logit)


class OrderedProbit(Ordered):
    title = "Ordered probit"
    interval_loss, quantile = staticmethod(losses.normal_interval), staticmethod(special.ndtri)


def _fit(kind: type[Ordered], X: Any, y: Any, levels: Any, options: LikelihoodOptions) -> Fit:
    X, options = with_intercept(X, options)
    setup = set_up(X, y, options)
    codes, names = outcomes.levelled(setup.sample, levels, ordered=True)
    return setup.fit(kind(names), codes)


def ordered_logit(X: Any, y: Any = None, *, levels: Any = None, **options: Unpack[LikelihoodOptions]) -> Fit:
    """Fit `P(y <= j) = 1 / (1 + exp(x'b - c_j))`. The cut points come last, and there is no intercept.

    The outcome is numbers or an ordered categorical; or `levels` lists its values in order. A traced outcome is
    codes from zero and needs `levels`, their count or their names. The other arguments are those of `logit`.

    >>> je.ordered_logit("k5 ~ age + wc", je.datasets.mroz()).names
    ('age', 'wc[T.yes]', '0|1', '1|2', '2|3')
    """
    return _fit(OrderedLogit, X, y, levels, options)


def ordered_probit(X: Any, y: Any = None, *, levels: Any = None, **options: Unpack[LikelihoodOptions]) -> Fit:
    """Fit `P(y <= j) = Φ(c_j - x'b)`. The arguments are those of `ordered_logit`.

    >>> je.ordered_probit("k5 ~ age + wc", je.datasets.mroz()).predict().shape
    (753, 4)
    """
    return _fit(OrderedProbit, X, y, levels, options)
