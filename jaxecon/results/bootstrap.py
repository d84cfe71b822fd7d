"""The result of a bootstrap."""

import dataclasses
from typing import Any

from jaxecon.errors import InputError, choose
from jaxecon.results.display import derived, pytree, static
from jaxecon.results.estimates import Estimates, check_level
from jaxecon.runtime.control import namespace


def _quantiles(values: Any, shares: list[float], axis: int) -> Any:
    """Return quantiles on a last axis, from the `(draws + 1) * share`-th ordered draws, leaving out NaN."""
    xp, values = namespace(values)
    ordered = xp.sort(xp.moveaxis(values, axis, -1), axis=-1)
    count = (~xp.isnan(ordered)).sum(-1, keepdims=True)
    place = xp.clip((count + 1) * xp.asarray(shares) - 1, 0, xp.maximum(count - 1, 0))
    low, high = (xp.take_along_axis(ordered, rounded(place).astype(int), -1) for rounded in (xp.floor, xp.ceil))
    return low + (place - xp.floor(place)) * (high - low)


@pytree
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Bootstrap(Estimates):
    """A fit's coefficients, with the spread of their resampled values as standard errors."""

    samples: Any = None  # (..., reps, k)
    process: bool = static(default=False)  # there is a tau axis

    @property
    def draws(self) -> Any:
        """The resampled coefficients, `(reps, k)` or `(reps, taus, k)`, with NaN where a refit gave none."""
        return self.samples.swapaxes(-3, -2) if self.process and self.samples.ndim > 2 else self.samples

    @property
    @derived
    def failed(self) -> Any:
        """The number of draws that lack an estimate of some coefficient."""
        xp, samples, coef = namespace(self.samples, self.coef)
        return (xp.isnan(samples) & ~xp.isnan(coef)[..., None, :]).any(-1).sum(-1)

    @derived
    def confint(self, level: float = 0.95, method: str = "percentile") -> Any:
        """Return `(k, 2)` limits by the `"percentile"`, `"basic"`, `"studentized"` or `"normal"` method."""
        check_level(level)
        if choose("method", method, ("percentile", "basic", "studentized", "normal")) == "normal":
            return self._limits(self.coef, self.se, level)
        shares = [(1 - level) / 2, (1 + level) / 2]
        if method == "studentized":
            if self.details is None:
                raise InputError(
                    "A studentized interval refits, so it must be asked for inside the transformed function."
                )
            _, coef, samples, (own, drawn) = namespace(self.coef, self.samples, self.details.standard_errors)
            return coef[..., None] - own[..., None] * _quantiles(
                (samples - coef[..., None, :]) / drawn, shares[::-1], -2
            )
        _, coef, limits = namespace(self.coef, _quantiles(self.samples, shares, -2))
        return limits if method == "percentile" else 2 * coef[..., None] - limits[..., ::-1]

    @derived
    def band(self, level: float = 0.95) -> Any:
        """Return `(taus, k, 2)` sup-t limits, which cover each coefficient at all the taus at once."""
        check_level(level)
        if not self.process:
            raise InputError("A uniform band needs the bootstrap of a quantile fit with several taus.")
        xp, coef, samples, se = namespace(self.coef, self.samples, self.se)
        largest = xp.abs((samples - coef[..., None, :]) / se[..., None, :]).max(-3, keepdims=True)
        return coef[..., None] + _quantiles(largest, [level], -2) * se[..., None] * xp.array([-1, 1])
