"""Models of a count."""

import dataclasses
from typing import Any, ClassVar, Self, Unpack

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammaln, logit, xlogy

from jaxecon import losses
from jaxecon.data import outcomes
from jaxecon.data.sample import Sample
from jaxecon.errors import InputError, choose, whole_number
from jaxecon.index.model import Model
from jaxecon.index.prediction import Predictor
from jaxecon.models.common import LikelihoodOptions, Setup, set_up
from jaxecon.numerics.elementwise import safe_divide
from jaxecon.numerics.special import sigmoid
from jaxecon.results.fit import Fit
from jaxecon.rows.blocks import Rows, mean
from jaxecon.runtime.control import is_traced

MAX_COUNTS = 10_000
_NEGLIGIBLE = 1e-7  # a dispersion, or odds of a structural zero, that can only be on its way to zero


@dataclasses.dataclass(frozen=True)
class Count(Model):
    """A count with mean `exp(index)`. If it is `dispersed`, the last index is `log(alpha)`."""

    dispersed: bool = False
    largest: int = 0  # the last count whose probability is predicted
    kinds = ("response", "index", "probability", "positive")
    log_scales: ClassVar[tuple[str, ...]] = ("rate",)

    @property
    def convex(self) -> bool:  # type: ignore[override]
        return not self.dispersed

    null_is_start = convex

    @property
    def boundary_margin(self) -> int | None:  # type: ignore[override]
        return -1 if self.dispersed else None

    def nests(self, other: Model) -> bool:
        """A dispersion of zero gives the same model without one."""
        return other in (self, self.undispersed())

    def undispersed(self) -> "Count":
        return dataclasses.replace(self, dispersed=False)

    def row_loss(self, indices: Array, y: Any, alpha: Array | None, normalized: bool) -> Array:
        return losses.negbin(indices[0], y, alpha, normalized)

    def mean(self, indices: Array, alpha: Array | None) -> Array:
        return jnp.exp(indices[0])

    def loss(self, margins: Array, y: Array) -> Array:
        return self.row_loss(margins, y, jnp.exp(margins[-1]) if self.dispersed else None, False)

    def constant(self, y: Array) -> Array:
        return gammaln(y + 1)

    def supports(self, y: Array) -> Array:
        return (y >= 0) & (y == jnp.round(y)) & (y < jnp.inf)

    def start(self, rows: Rows) -> tuple[Array, ...]:
        level = mean(rows, rows.y)
        exposure = 1 if rows.offset is None else mean(rows, jnp.exp(rows.offset))
        alpha = jnp.clip((mean(rows, jnp.square(rows.y - level)) - level) / level**2, 0.1, 2)
        return (jnp.log(level / exposure), *[jnp.log(alpha)[None]] * self.dispersed)

    def other_starts(self, rows: Rows) -> tuple[tuple[Array, ...], ...]:
        *levels, log_alpha = self.start(rows)
        return ((*levels, jnp.full_like(log_alpha, 2)),) if self.dispersed else ()

    def recession_direction(self, margins: Array, y: Array) -> Array:
        direction = jnp.zeros_like(margins).at[0].set(-1.0 * (y == 0))
        fading = jnp.exp(margins[-1]) * (1 + y + jnp.exp(margins[0])) < _NEGLIGIBLE
        return direction.at[-1].set(-1.0 * fading) if self.dispersed else direction

    def moot(self, limits: Array, y: Array) -> Array:
        return (limits[0] < 0) & (jnp.arange(len(limits)) == len(limits) - 1)[:, None] & self.dispersed

    def widths(self) -> tuple[int, ...]:
        return (1,) * (1 + self.dispersed)

    def ancillary_names(self) -> tuple[str, ...]:
        return ("alpha",) * self.dispersed

    def constrain(self, raw: Array, scale: Any) -> Array:
        return raw.at[-1].set(jnp.exp(raw[-1])) if self.dispersed else raw

    def unconstrain(self, coef: Array, scale: Any) -> Array:
        return coef.at[-1].set(jnp.log(coef[-1])) if self.dispersed else coef

    def predict(self, kind: str, indices: Array, coef: Array, setting: Any) -> Array:
        alpha = coef[-1] if self.dispersed else None
        if kind == "response":
            return self.mean(indices, alpha)
        if kind == "positive":
            return -jnp.expm1(-self.row_loss(indices, jnp.zeros_like(indices[0]), alpha, False))
        return jnp.exp(-self.row_loss(indices, jnp.arange(self.largest + 1.0)[:, None], alpha, True))


class Poisson(Count):
    title, link = "Poisson", "log"

    def supports(self, y: Array) -> Array:
        return (y >= 0) & (y < jnp.inf)

    def curvature_scale(self, rows: Rows) -> Array:
        return jnp.vdot(rows.weights, rows.y)

    def statistics(self, margins: Array, y: Array) -> dict[str, Array]:
        """Return Pearson's squares, and the score and variance of Dean and Lawless's test of overdispersion."""
        mean = jnp.exp(margins[0])
        squares = jnp.square(y - mean)
        return {"pearson": safe_divide(squares, mean), "excess_squares": squares - y, "their_variance": 2 * mean**2}

    def doubts(self, stats: dict[str, Any], df_resid: Any) -> list[str]:
        if int(df_resid) <= 0:
            return []
        dispersion = (
            float(stats["pearson"]) / float(stats["total_weight"]) * (1 + int(stats["n_params"]) / int(df_resid))
        )
        if dispersion < 1.5 or float(stats["excess_squares"]) < 4 * float(stats["their_variance"]) ** 0.5:
            return []
        return [
            f"The counts vary {dispersion:.3g} times as much as a Poisson's, so the classical standard errors are too "
            "small. Use vcov='HC1', or je.negbin."
        ]

    def least_loss(self, y: Array) -> Array:
        return y - xlogy(y, y)

    def expected_curvature(self, margins: Array, y: Array) -> Array:
        return jnp.exp(margins)[None]


class NegativeBinomial(Count):
    title, link = "Negative binomial", "log"

    def undispersed(self) -> Count:
        return Poisson()


class TwoPart(Count):
    """A count and a logit for its zeros, each with its own design."""

    convex = null_is_start = False
    log_scales = ("rate", "odds")

    def widths(self) -> tuple[int, ...]:
        return (1, *super().widths())

    def names(self, columns: tuple[tuple[str, ...], ...]) -> tuple[str, ...]:
        parts = (f"{part}: {name}" for part, names in zip(("count", "zero"), columns, strict=True) for name in names)
        return (*parts, *self.ancillary_names())

    def _start(self, rows: Rows, share: Array) -> tuple[Array, ...]:
        level, *dispersion = super().start(rows._replace(weights=rows.weights * (rows.y > 0)))
        return (level, logit(share), *dispersion)


class ZeroInflated(TwoPart):
    multimodal = True

    @property
    def title(self) -> str:  # type: ignore[override]
        return f"Zero-inflated {'negative binomial' if self.dispersed else 'Poisson'}"

    def row_loss(self, indices: Array, y: Any, alpha: Array | None, normalized: bool) -> Array:
        return losses.zero_inflated(indices[0], indices[1], y, alpha, normalized)

    def mean(self, indices: Array, alpha: Array | None) -> Array:
        return jnp.exp(indices[0]) * sigmoid(-indices[1])

    def start(self, rows: Rows) -> tuple[Array, ...]:
        return self._start(rows, 0.7 * mean(rows, 1.0 * (rows.y == 0)))

    def other_starts(self, rows: Rows) -> tuple[tuple[Array, ...], ...]:
        """Let the count explain nearly all the zeros, and then the logit."""
        zeros = mean(rows, 1.0 * (rows.y == 0))
        level, *dispersion = Count.start(self, rows)
        return (level, logit(0.05 * zeros), *dispersion), self._start(rows, zeros)

    def moot(self, limits: Array, y: Array) -> Array:
        return (y == 0) & ((limits[0] < 0) | (limits[1] > 0))

    def recession_direction(self, margins: Array, y: Array) -> Array:
        zero_loss = losses.negbin(
            margins[0], jnp.zeros_like(y), jnp.exp(margins[-1]) if self.dispersed else None, False
        )
        return (
            super()
            .recession_direction(margins, y)
            .at[1]
            .set(jnp.where((y > 0) | (margins[1] + zero_loss < np.log(_NEGLIGIBLE)), -1, 1))
        )


class Hurdle(TwoPart):
    margins_are_indices = False

    @property
    def title(self) -> str:  # type: ignore[override]
        return f"{'Negative binomial' if self.dispersed else 'Poisson'} hurdle"

    def row_loss(self, indices: Array, y: Any, alpha: Array | None, normalized: bool) -> Array:
        return losses.hurdle(indices[0], indices[1], y, alpha, normalized)

    def margins(self, indices: Array, y: Array) -> Array:
        return jnp.where((y > 0) | (jnp.arange(len(indices)) == 1)[:, None], indices, 0)

    def mean(self, indices: Array, alpha: Array | None) -> Array:
        # The truncated mean is mean / P(y > 0), which is P(1 | y > 0) / (P(1) / mean).
        one = jnp.ones_like(indices[0])
        return jnp.exp(losses.negbin(indices[0], one, alpha) + indices[0] - self.row_loss(indices, one, alpha, True))

    def start(self, rows: Rows) -> tuple[Array, ...]:
        return self._start(rows, mean(rows, 1.0 * (rows.y > 0)))

    def recession_direction(self, margins: Array, y: Array) -> Array:
        return super().recession_direction(margins, y).at[0].set(-1.0 * (y == 1)).at[1].set(jnp.where(y > 0, 1, -1))


@dataclasses.dataclass(frozen=True)
class CountPredictor(Predictor):
    """Adds `max_count=` to `kind="probability"`, by default the largest count in a concrete sample."""

    largest: int | None = None

    @classmethod
    def of(cls, model: Model, sample: Sample, **constants: Any) -> Self:
        y = outcomes.continuous(sample)
        largest = None if is_traced(y) else max(int(sample.observed(y).max()), 1)
        return dataclasses.replace(super().of(model, sample, **constants), largest=largest)

    def model_for(self, kind: str, options: dict[str, Any]) -> Model:
        if kind != "probability":
            return super().model_for(kind, options)
        largest = options.pop("max_count", self.largest)
        if largest is None or whole_number("max_count", largest, 1) > MAX_COUNTS:
            raise InputError(f"kind='probability' needs max_count= here, of at most {MAX_COUNTS:,}.")
        return dataclasses.replace(self.model, largest=int(largest))  # type: ignore[call-arg]


def _fit(model: Count, setup: Setup, y: Any) -> Fit:
    return setup.fit(model, y, CountPredictor.of(model, setup.sample))


def poisson(X: Any, y: Any = None, **options: Unpack[LikelihoodOptions]) -> Fit:
    """Fit `E[y] = exp(x'b)` by the Poisson likelihood. The arguments are those of `logit`; `offset` is log exposure.

    Any outcome that is not negative will do, but one that is not a count needs a robust `vcov`.

    >>> fit = je.poisson("k618 ~ age + wc", je.datasets.mroz())
    """
    setup = set_up(X, y, options, expected=True)
    y = outcomes.count(setup.sample, whole=False)
    if options.get("vcov") is None and setup.request.vcov == "classical" and not is_traced(y):
        outcomes.require(setup.sample, y, y == y.round(), "a count unless vcov= is given (such as 'HC1')")
    return _fit(Poisson(), setup, y)


def negbin(X: Any, y: Any = None, **options: Unpack[LikelihoodOptions]) -> Fit:
    """Fit a negative binomial with mean `m = exp(x'b)` and variance `m + alpha m²`. The arguments are those of `logit`.

    Without overdispersion it warns and returns the Poisson fit, with `alpha` zero.

    >>> je.negbin("k618 ~ wc + inc", je.datasets.mroz()).names[-1]
    'alpha'
    """
    setup = set_up(X, y, options)
    return _fit(NegativeBinomial(True), setup, outcomes.count(setup.sample))


def _two_part(kind: type[TwoPart], X: Any, y: Any, dist: str, zero: Any, options: LikelihoodOptions) -> Fit:
    model = kind(choose("dist", dist, ("poisson", "negbin")) == "negbin")
    setup = set_up(X, y, options, also=zero)
    sample, y = setup.sample, outcomes.count(setup.sample)
    if not is_traced(y) and sample.observed(y).min() > 0:
        raise InputError(f"The outcome {sample.outcome} has no zeros, so there is no zero part to estimate.")
    if zero is None:
        setup = setup._replace(
            sample=dataclasses.replace(
                sample, designs=sample.designs * 2, codings=sample.codings * 2, rounding=sample.rounding * 2
            )
        )
    return _fit(model, setup, y)


def zero_inflated(
    X: Any, y: Any = None, *, dist: str = "poisson", zero: Any = None, **options: Unpack[LikelihoodOptions]
) -> Fit:
    """Fit a `"poisson"` or `"negbin"` count that a logit replaces by a structural zero.

    `zero` is the logit's right-hand formula or matrix, by default the count's regressors.

    >>> je.zero_inflated("k618 ~ age", je.datasets.mroz(), zero="age").names
    ('count: Intercept', 'count: age', 'zero: Intercept', 'zero: age')
    """
    return _two_part(ZeroInflated, X, y, dist, zero, options)


def hurdle(
    X: Any, y: Any = None, *, dist: str = "poisson", zero: Any = None, **options: Unpack[LikelihoodOptions]
) -> Fit:
    """Fit a logit for `y > 0` and a `"poisson"` or `"negbin"` count truncated at zero. See `zero_inflated`.

    >>> fit = je.hurdle("k618 ~ age", je.datasets.mroz(), zero="age + wc")
    """
    return _two_part(Hurdle, X, y, dist, zero, options)
