"""Models of a binary outcome."""

import dataclasses
from typing import Any, ClassVar, Unpack

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy import special

from jaxecon import losses
from jaxecon.data import outcomes
from jaxecon.index.model import Model
from jaxecon.models.common import LikelihoodOptions, set_up
from jaxecon.numerics.special import INVERSE_LINKS
from jaxecon.results.fit import Fit
from jaxecon.rows.blocks import Rows, mean


@dataclasses.dataclass(frozen=True)
class Binary(Model):
    """`P(y = 1)` is the named link's distribution function at the index, and `quantile` inverts it."""

    row_loss: ClassVar[Any]
    quantile: ClassVar[Any]

    def loss(self, margins: Array, y: Array) -> Array:
        return self.row_loss(margins[0], y)

    def start(self, rows: Rows) -> tuple[Array, ...]:
        shift = 0 if rows.offset is None else mean(rows, rows.offset)
        return (self.quantile(mean(rows, rows.y)) - shift,)

    def predict(self, kind: str, indices: Array, coef: Array, setting: Any) -> Array:
        return INVERSE_LINKS[self.link](indices[0])

    def supports(self, y: Array) -> Array:
        return (y == 0) | (y == 1)

    def recession_direction(self, margins: Array, y: Array) -> Array:
        return 2 * y[None] - 1

    def expected_curvature(self, margins: Array, y: Array) -> Array:
        # p'² / (p (1 - p)) is minus the product of the two outcomes' slopes, which are accurate in the tails.
        slopes = [jax.grad(lambda u, y=y: self.row_loss(u, y).sum())(jnp.clip(margins, -700, 700)) for y in (0.0, 1.0)]
        return -(slopes[0] * slopes[1])[None]


class Logit(Binary):
    title, link, log_scales = "Logit", "logit", ("odds",)
    row_loss, quantile = staticmethod(losses.logit), staticmethod(special.logit)


class Probit(Binary):
    title, link = "Probit", "probit"
    row_loss, quantile = staticmethod(losses.probit), staticmethod(special.ndtri)


class ComplementaryLogLog(Binary):
    title, link = "Complementary log-log", "cloglog"
    row_loss, quantile = staticmethod(losses.cloglog), staticmethod(lambda p: jnp.log(-jnp.log1p(-p)))


class LogLog(Binary):
    title, link = "Log-log", "loglog"
    row_loss, quantile = staticmethod(losses.loglog), staticmethod(lambda p: -jnp.log(-jnp.log(p)))


def _fit(model: Binary, X: Any, y: Any, options: LikelihoodOptions) -> Fit:
    setup = set_up(X, y, options, expected=True)
    coded, name = outcomes.binary(setup.sample)
    return setup._replace(sample=dataclasses.replace(setup.sample, outcome=name)).fit(model, coded)


def logit(X: Any, y: Any = None, **options: Unpack[LikelihoodOptions]) -> Fit:
    """Fit `P(y = 1) = 1 / (1 + exp(-x'b))`, from `(formula, data)` or from `X` of shape `(n, k)` and `y`.

    The outcome is 0 and 1, booleans, or two labels of which the later is 1. The options are `weights`,
    `freq_weights`, `offset`, `intercept`, `vcov`, `method`, `start`, `tol` and `max_iter`.

    >>> fit = je.logit("lfp ~ k5 + age + wc", je.datasets.mroz())
    >>> fit.names
    ('Intercept', 'k5', 'age', 'wc[T.yes]')
    """
    return _fit(Logit(), X, y, options)


def probit(X: Any, y: Any = None, **options: Unpack[LikelihoodOptions]) -> Fit:
    """Fit `P(y = 1) = Φ(x'b)`. The arguments are those of `logit`.

    >>> fit = je.probit("lfp ~ k5 + age + wc", je.datasets.mroz(), vcov="HC1")
    """
    return _fit(Probit(), X, y, options)


def cloglog(X: Any, y: Any = None, **options: Unpack[LikelihoodOptions]) -> Fit:
    """Fit `P(y = 1) = 1 - exp(-exp(x'b))`. The arguments are those of `logit`.

    >>> fit = je.cloglog("lfp ~ k5 + age + wc", je.datasets.mroz())
    """
    return _fit(ComplementaryLogLog(), X, y, options)


def loglog(X: Any, y: Any = None, **options: Unpack[LikelihoodOptions]) -> Fit:
    """Fit `P(y = 1) = exp(-exp(-x'b))`, EViews' "extreme value" model. The arguments are those of `logit`.

    >>> fit = je.loglog("lfp ~ k5 + age + wc", je.datasets.mroz())
    """
    return _fit(LogLog(), X, y, options)
