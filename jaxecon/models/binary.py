"""Models of a binary outcome."""

import dataclasses
from typing import Any, Unpack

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
from jaxecon.results.info import Capability
from jaxecon.rows.blocks import Rows, mean


class Binary(Model):
    """`P(y = 1)` is `cdf(index)`. A new link is a subclass with a title and that function."""

    capabilities = Capability.LIKELIHOOD | Capability.BINARY
    convex = null_is_start = False
    link, link_kind = "logit", "log odds"

    def cdf(self, index: Array) -> Array:
        raise NotImplementedError

    def quantile(self, share: Array) -> Array:
        """Invert `cdf`. It need only be rough, unless `null_is_start`."""
        return special.logit(share)

    def row_loss(self, index: Array, y: Any) -> Array:
        probability = self.cdf(index)
        return -jnp.log(jnp.where(y == 1, probability, 1 - probability))

    def loss(self, margins: Array, y: Array) -> Array:
        return self.row_loss(margins[0], y)

    def start(self, rows: Rows) -> tuple[Array, ...]:
        shift = 0 if rows.offset is None else mean(rows, rows.offset)
        return (self.quantile(mean(rows, rows.y)) - shift,)

    def predict(self, kind: str, indices: Array, coef: Array, setting: Any) -> Array:
        return special.logit(self.cdf(indices[0])) if kind == "log odds" else self.cdf(indices[0])

    def supports(self, y: Array) -> Array:
        return (y == 0) | (y == 1)

    def recession_direction(self, margins: Array, y: Array) -> Array:
        return 2 * y[None] - 1

    def expected_curvature(self, margins: Array, y: Array) -> Array:
        # p'² / (p (1 - p)) is minus the product of the two outcomes' gradients, which are accurate in the tails.
        index = jnp.clip(margins, -700, 700)
        at_zero, at_one = (jax.grad(lambda u, y=y: self.row_loss(u, y).sum())(index) for y in (0.0, 1.0))
        return -(at_zero * at_one)[None]

    def fit(self, X: Any, y: Any = None, **options: Unpack[LikelihoodOptions]) -> Fit:
        """Fit this link, with the arguments of `logit`."""
        setup = set_up(X, y, options, expected=True)
        coded, name = outcomes.binary(setup.sample)
        return setup._replace(sample=dataclasses.replace(setup.sample, outcome=name)).fit(self, coded)


class _Classic(Binary):
    """A link that results know by name, with a convex loss that is accurate far into the tails."""

    convex = null_is_start = True
    link_kind = "index"
    row_loss: Any
    quantile: Any

    def cdf(self, index: Array) -> Array:
        return INVERSE_LINKS[self.link](index)


class Logit(_Classic):
    title, link, log_scales = "Logit", "logit", ("odds",)
    row_loss, quantile = staticmethod(losses.logit), staticmethod(special.logit)


class Probit(_Classic):
    title, link = "Probit", "probit"
    row_loss, quantile = staticmethod(losses.probit), staticmethod(special.ndtri)


class ComplementaryLogLog(_Classic):
    title, link = "Complementary log-log", "cloglog"
    row_loss, quantile = staticmethod(losses.cloglog), staticmethod(lambda p: jnp.log(-jnp.log1p(-p)))


class LogLog(_Classic):
    title, link = "Log-log", "loglog"
    row_loss, quantile = staticmethod(losses.loglog), staticmethod(lambda p: -jnp.log(-jnp.log(p)))


def logit(X: Any, y: Any = None, **options: Unpack[LikelihoodOptions]) -> Fit:
    """Fit `P(y = 1) = 1 / (1 + exp(-x'b))`, from `(formula, data)` or from `X` of shape `(n, k)` and `y`.

    The outcome is 0 and 1, booleans, or two labels of which the later is 1. The options are `weights`,
    `freq_weights`, `offset`, `intercept`, `vcov`, `method`, `start`, `tol` and `max_iter`.

    >>> fit = je.logit("lfp ~ k5 + age + wc", je.datasets.mroz())
    >>> fit.names
    ('Intercept', 'k5', 'age', 'wc[T.yes]')
    """
    return Logit().fit(X, y, **options)


def probit(X: Any, y: Any = None, **options: Unpack[LikelihoodOptions]) -> Fit:
    """Fit `P(y = 1) = Φ(x'b)`. The arguments are those of `logit`.

    >>> fit = je.probit("lfp ~ k5 + age + wc", je.datasets.mroz(), vcov="HC1")
    """
    return Probit().fit(X, y, **options)


def cloglog(X: Any, y: Any = None, **options: Unpack[LikelihoodOptions]) -> Fit:
    """Fit `P(y = 1) = 1 - exp(-exp(x'b))`. The arguments are those of `logit`.

    >>> fit = je.cloglog("lfp ~ k5 + age + wc", je.datasets.mroz())
    """
    return ComplementaryLogLog().fit(X, y, **options)


def loglog(X: Any, y: Any = None, **options: Unpack[LikelihoodOptions]) -> Fit:
    """Fit `P(y = 1) = exp(-exp(-x'b))`, EViews' "extreme value" model. The arguments are those of `logit`.

    >>> fit = je.loglog("lfp ~ k5 + age + wc", je.datasets.mroz())
    """
    return LogLog().fit(X, y, **options)
