"""Models of a normal outcome that is censored, truncated or bracketed."""

import dataclasses
from typing import Any, ClassVar, NamedTuple, Unpack

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxecon import losses
from jaxecon.data import outcomes
from jaxecon.data.sample import PerRow, Sample
from jaxecon.errors import InputError
from jaxecon.index.model import Model
from jaxecon.index.prediction import Predictor
from jaxecon.index.state import fit_likelihood
from jaxecon.models.common import LikelihoodOptions, Setup, set_up
from jaxecon.numerics.normal import LOG_ROOT_2PI, log_normal_cdf, normal_cdf
from jaxecon.results.fit import Fit
from jaxecon.rows.blocks import Rows
from jaxecon.runtime.control import is_traced, namespace
from jaxecon.runtime.derivatives import frozen


class Scale(NamedTuple):
    """The outcome is fitted as `(y - offset - level) / spread`."""

    level: Any
    spread: Any


class _Censored(NamedTuple):
    value: Any  # standardized, as in the other outcomes
    log_spread: Any
    side: Any  # -1 or +1 if the row is censored


class _Truncated(NamedTuple):
    value: Any
    log_spread: Any
    to_left: Any  # the distance to each limit
    to_right: Any


class _Bracket(NamedTuple):
    value: Any  # the lower bound
    log_spread: Any
    upper: Any
    has_lower: Any
    has_upper: Any


class Latent(Model):
    """`y* = x'b + sigma e`. The raw coefficients are Olsen's, `b / sigma` and `1 / sigma`, in which tobit is convex.

    The last margin is `1 / sigma`.
    """

    null_is_start = margins_are_indices = False
    means_within: ClassVar[tuple[str, ...]] = ("truncated",)  # the predictions that are the mean between the limits
    linear_kinds: ClassVar[tuple[str, ...]] = ("index", "latent")
    kinds: ClassVar[tuple[str, ...]] = ("response", "index", "latent")

    def widths(self) -> tuple[int, ...]:
        return (1, 1)

    def ancillary_names(self) -> tuple[str, ...]:
        return ("sigma",)

    def margins(self, indices: Array, y: Any) -> Array:
        return jnp.stack([indices[1] * y.value - indices[0], indices[1]])

    def supports(self, y: Any) -> Array:
        return jnp.isfinite(y.value + y.log_spread)

    def start(self, rows: Rows) -> tuple[Array, ...]:
        return jnp.zeros((), rows.weights.dtype), jnp.ones(1, rows.weights.dtype)

    def constrain(self, raw: Array, scale: Scale) -> Array:
        return (raw.at[-1].set(1) * scale.spread / raw[-1]).at[0].add(scale.level)

    def unconstrain(self, coef: Array, scale: Scale) -> Array:
        return coef.at[0].add(-scale.level).at[-1].set(scale.spread) / coef[-1]

    def predict(self, kind: str, indices: Array, coef: Array, setting: Any) -> Array:
        index, sigma = indices[0], coef[-1]
        if kind == "latent" or not setting:
            return index
        limits = [jnp.where(jnp.isinf(setting[side]), 0, setting[side]) for side in ("left", "right")]
        low, high = (
            jnp.where(jnp.isinf(setting[s]), setting[s], (v - index) / sigma)
            for s, v in zip(("left", "right"), limits, strict=True)
        )
        outside = losses.normal_interval(low, high)
        hazards = [
            jnp.where(jnp.isinf(z), 0, jnp.exp(outside - jnp.where(jnp.isinf(z), 1e3, z) ** 2 / 2 - LOG_ROOT_2PI))
            for z in (low, high)
        ]
        within = index + sigma * (hazards[0] - hazards[1])
        if kind in self.means_within:
            return within
        if kind == "uncensored":
            return jnp.exp(-outside)
        tails = [normal_cdf(jnp.clip(z, -40, 40)) for z in (low, -high)]
        return limits[0] * tails[0] + limits[1] * tails[1] + jnp.exp(-outside) * within


class Tobit(Latent):
    title = "Tobit"
    kinds = (*Latent.kinds, "truncated", "uncensored")

    def loss(self, margins: Array, y: Any) -> Array:
        return losses.tobit(margins[0], 1 / margins[1], y.side) + jnp.where(
            margins[1] > 0, (y.side == 0) * y.log_spread, jnp.nan
        )

    def recession_direction(self, margins: Array, y: Any) -> Array:
        return jnp.stack([-y.side, jnp.abs(y.side)])


@dataclasses.dataclass(frozen=True)
class Truncated(Latent):
    """`side` is -1 or +1 if there is only one limit."""

    side: int
    title = "Truncated regression"
    convex, means_within = False, ("response",)

    def loss(self, margins: Array, y: Any) -> Array:
        low, high = (
            jnp.where(jnp.isinf(d), d, margins[0] + margins[1] * jnp.where(jnp.isinf(d), 0, d))
            for d in (y.to_left, y.to_right)
        )
        inside = log_normal_cdf(-low if self.side < 0 else high) if self.side else -losses.normal_interval(low, high)
        return losses.normal(margins[0], 1 / margins[1]) + y.log_spread + inside


class Interval(Latent):
    title = "Interval regression"
    linear_kinds = Latent.kinds

    def recession_direction(self, margins: Any, y: Any) -> Array:
        bracket = 1 - y.has_lower * y.has_upper * (y.value == y.upper)
        return jnp.stack([-y.has_lower, y.has_upper, jnp.ones_like(bracket)]) * bracket

    def margins(self, indices: Array, y: Any) -> Array:
        index, precision = jnp.unstack(indices)
        return jnp.stack(
            [
                (precision * y.value - index) * y.has_lower,
                (precision * y.upper - index) * self.recession_direction(None, y)[1],
                precision,
            ]
        )

    def loss(self, margins: Array, y: Any) -> Array:
        (low, high, precision), direction = jnp.unstack(margins), self.recession_direction(None, y)
        bracketed = losses.normal_interval(
            jnp.where(direction[0] < 0, low, -jnp.inf), jnp.where(direction[1] > 0, high, jnp.inf)
        )
        exact = losses.normal(low, 1 / precision) + y.log_spread
        return jnp.where(direction[2] == 0, exact, bracketed + jnp.where(precision > 0, 0, jnp.nan))


def _standardizer(sample: Sample, typical: Any) -> tuple[Scale, Any, Any]:
    """Return the scale, a function that applies it, and each row's log spread, NaN where `typical` is."""
    xp, typical, offset, weights = namespace(typical, sample.vectors.get("offset", 0.0), sample.total_weights())
    level = (typical - offset) @ weights / weights.sum() * sample.codings[0].intercept
    spread = xp.sqrt(xp.square(typical - offset - level) @ weights / weights.sum())
    if not is_traced(spread) and spread <= 1e-14 * abs(level):
        raise InputError(f"The outcome {sample.outcome} is constant, so there is nothing to explain.")
    scale = frozen(Scale(level, spread))
    return (
        scale,
        lambda values: (values - offset - scale.level) / scale.spread,
        xp.log(scale.spread) + 0 * typical,
    )


def _fit(model: Latent, setup: Setup, y: tuple[Any, ...], scale: Scale, response: Any, **limits: Any) -> Fit:
    sample, rows = setup.sample, setup.sample.rows(y)._replace(offset=None)
    predictor = Predictor.of(model, sample, **limits)
    return fit_likelihood(
        model,
        sample,
        rows,
        setup.request,
        setup.solver,
        setup.start,
        scale=scale,
        predictor=predictor,
        outcome=None if response is None else sample.layout.pack(response),
    )


def _read_limited(X: Any, y: Any, left: Any, right: Any, options: Any) -> tuple[Setup, dict[str, Any], tuple[Any, ...]]:
    """Return the setup, the constant limits, and an array module with the outcome and both limits."""
    given = {"left": -np.inf if left is None else left, "right": np.inf if right is None else right}
    constants = {name: value for name, value in given.items() if not isinstance(value, str) and np.ndim(value) == 0}
    setup = set_up(
        X,
        y,
        options,
        {name: PerRow(value, "bound") for name, value in given.items() if name not in constants},
    )
    sample = setup.sample
    for name in [name for name, value in constants.items() if is_traced(value)]:
        sample.vectors[name], sample.given[name] = constants.pop(name) + jnp.zeros(sample.n), PerRow(None, "bound")
    constants = {name: float(value) for name, value in constants.items()}
    xp, y, left, right = namespace(outcomes.continuous(sample), *((sample.vectors | constants)[name] for name in given))
    if not is_traced(y, left, right) and not sample.observed((left < right) | np.zeros(sample.n, bool)).all():
        raise InputError("left must be below right in every row.")
    # A limit such as 0.1 is met by an outcome that was stored in float32.
    for limit in (left, right):
        y = xp.where(y == xp.clip(limit, -1e38, 1e38).astype(np.float32), limit, y)
    inside = (y >= left) & (y <= right) & (left < right)
    outcomes.require(sample, y, inside, "within its limits, left and right")
    live = True if sample.live() is None else sample.live()
    return (
        setup,
        dict.fromkeys(given) | constants,
        (xp, xp.where(inside | ~xp.asarray(live), y, xp.nan), left, right),
    )


def tobit(X: Any, y: Any = None, *, left: Any = 0, right: Any = None, **options: Unpack[LikelihoodOptions]) -> Fit:
    """Fit a normal regression whose outcome is recorded as `left` or `right` when it passes them. `sigma` comes last.

    A limit is a number, None, or a value for each row. `predict` gives the censored mean, and also has the kinds
    `"latent"`, `"truncated"` (the mean between the limits) and `"uncensored"` (the probability of being there).

    >>> mroz = je.datasets.mroz()
    >>> fit = je.tobit("capped ~ age + hc", mroz.assign(capped=mroz.inc.clip(upper=30)), left=None, right=30)
    """
    setup, limits, (_, y, left, right) = _read_limited(X, y, left, right, options)
    side = 1.0 * (y >= right) - 1.0 * (y <= left)
    if not is_traced(side) and setup.sample.observed(side).all():
        raise InputError(f"The outcome {setup.sample.outcome} is censored in every row.")
    scale, standardized, log_spread = _standardizer(setup.sample, y)
    return _fit(Tobit(), setup, _Censored(standardized(y), log_spread, side), scale, y, **limits)


def truncated(
    X: Any, y: Any = None, *, left: Any = None, right: Any = None, **options: Unpack[LikelihoodOptions]
) -> Fit:
    """Fit a normal regression on a sample that holds only outcomes between `left` and `right`. See `tobit`.

    `predict` gives the mean between the limits, and with `kind="latent"` that of the whole population.

    >>> fit = je.truncated("lwg ~ age + wc", je.datasets.mroz().query("lwg > 0.5"), left=0.5)
    """
    if left is None and right is None:
        raise InputError("truncated needs left=, right= or both.")
    setup, limits, (_, y, low, high) = _read_limited(X, y, left, right, options)
    scale, standardized, log_spread = _standardizer(setup.sample, y)
    side = (
        -1 if right is None and limits["left"] is not None else 1 if left is None and limits["right"] is not None else 0
    )
    side *= bool(np.isfinite([limits["left"] or 0, limits["right"] or 0]).any())
    return _fit(
        Truncated(side),
        setup,
        _Truncated(standardized(y), log_spread, (low - y) / scale.spread, (high - y) / scale.spread),
        scale,
        y,
        **limits,
    )


def interval(X: Any, y: Any = None, *, upper: Any, **options: Unpack[LikelihoodOptions]) -> Fit:
    """Fit a normal regression whose outcome is known only to lie between `y` and `upper`. `sigma` comes last.

    An open end is infinite, and equal bounds are an exact value.

    >>> mroz = je.datasets.mroz()
    >>> fit = je.interval("low ~ age + hc", mroz.assign(low=mroz.inc // 10 * 10), upper=mroz.inc // 10 * 10 + 10)
    """
    if upper is None:
        raise InputError("interval needs upper=, the upper bound of each row.")
    setup = set_up(X, y, options, {"upper": PerRow(upper, "bound")}, unbounded=True)
    xp, lower, upper = namespace(outcomes.continuous(setup.sample), setup.sample.vectors["upper"])
    ordered = (lower <= upper) & (lower < np.inf) & (upper > -np.inf)
    outcomes.require(setup.sample, lower, ordered, "a lower bound, not above upper")
    has_lower, has_upper = xp.isfinite(lower), xp.isfinite(upper)
    lower, upper = (
        xp.where(has_lower, lower, xp.where(has_upper, upper, 0)),
        xp.where(has_upper, upper, xp.where(has_lower, lower, 0)),
    )
    live = True if setup.sample.live() is None else setup.sample.live()
    scale, standardized, log_spread = _standardizer(
        setup.sample, xp.where(ordered | ~xp.asarray(live), (lower + upper) / 2, xp.nan)
    )
    return _fit(
        Interval(),
        setup,
        _Bracket(standardized(lower), log_spread, standardized(upper), 1.0 * has_lower, 1.0 * has_upper),
        scale,
        None,
    )
