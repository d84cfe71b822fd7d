"""Covariances robust to heteroskedasticity and autocorrelation."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxecon.covariance.sandwich import Covariance, CovarianceEstimator, Sandwich
from jaxecon.errors import choose, whole_number
from jaxecon.rows.blocks import take, unblock
from jaxecon.rows.reduction import map_rows
from jaxecon.runtime import platform
from jaxecon.runtime.compiling import compiled

MAX_BANDED_LAGS = 256


def _parzen(x: Array) -> Array:
    return jnp.where(x <= 0.5, 1 - 6 * x**2 + 6 * x**3, 2 * jnp.maximum(1 - x, 0) ** 3)


def _quadratic_spectral(x: Array) -> Array:
    near = x < 1e-2
    z = 1.2 * jnp.pi * x
    safe = jnp.where(near, 1, z)
    series = 1 - z**2 / 10 + z**4 / 280 - z**6 / 15120
    return jnp.where(near, series, 3 / safe**2 * (jnp.sin(safe) / safe - jnp.cos(safe)))


KERNELS: dict[str, Callable[[Array], Array]] = {
    "bartlett": lambda x: jnp.maximum(1 - x, 0),
    "parzen": _parzen,
    "quadratic_spectral": _quadratic_spectral,
}


class HAC:
    """A covariance that allows correlation between nearby periods: Newey-West with the default kernel.

    The bandwidth is `lags + 1`, and `lags=None` means `floor(4 (n / 100)^(2/9))`. `time` gives each row's
    period as a whole number, so that rows may come in any order and with gaps; without it they are consecutive.

    >>> fit = je.ols("foodexp ~ income", je.datasets.engel(), vcov=je.HAC(4))
    """

    def __init__(self, lags: int | None = None, kernel: str = "bartlett", time: Any = None) -> None:
        self.lags = None if lags is None else whole_number("lags", lags, 0)
        self.kernel = choose("kernel", kernel, KERNELS)
        self.time = time


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Serial(CovarianceEstimator):
    """A `HAC` request on rows put in time order, those of zero weight last."""

    order: Array
    periods: Array  # of the ordered rows, from zero
    lags: Any
    valid: Any
    kernel: str = dataclasses.field(metadata={"static": True})
    reach: int = dataclasses.field(metadata={"static": True})  # a bound on the lags or, by FFT, on the periods
    by_fft: bool = dataclasses.field(metadata={"static": True})

    kind = "HAC"

    @compiled()
    def estimate(self, fit: Sandwich) -> Covariance:
        meat = self._spectral_meat(fit) if self.by_fft else self._banded_meat(fit)
        return Covariance(fit.around(meat), fit.default_df(), stats={"lags": self.lags}, valid=self.valid)

    def _weight(self, distance: Array) -> Array:
        return KERNELS[self.kernel](distance / (self.lags + 1.0))

    def _banded_meat(self, fit: Sandwich) -> Array:
        """Cut time into tiles as long as the lags. Each tile then meets only itself and the one before."""
        tile, n = max(self.reach, 1), len(self.order)
        rows_at_once = max(2048, platform.current().least_chunk // (2 * tile + fit.bread.shape[1]))
        tiles = min(-(-n // tile), max(rows_at_once // tile, 1))

        def half_meat(first: Array) -> Array:
            places = first + jnp.arange(-tile, tiles * tile)
            real, places = (places >= 0) & (places < n), jnp.clip(places, 0, n - 1)
            scores = fit.scorer.scores(take(fit.rows, self.order[places])) * real
            scores, periods = (
                scores.T.reshape(tiles + 1, tile, -1),
                self.periods[places].reshape(tiles + 1, tile),
            )
            distance = periods[1:, :, None] - jnp.concatenate([periods[:-1], periods[1:]], 1)[:, None]
            weights = jnp.where(distance > 0, self._weight(distance), 0.5 * (distance == 0))
            smoothed = weights @ jnp.concatenate([scores[:-1], scores[1:]], 1)
            return jnp.einsum("mtp,mtq->pq", scores[1:], smoothed)

        half = lax.map(half_meat, jnp.arange(0, n, tiles * tile)).sum(0)
        return half + half.T

    def _spectral_meat(self, fit: Sandwich) -> Array:
        """Smooth each score series over all lags by FFT, one series at a time."""
        scores = unblock(map_rows(fit.scorer.scores, fit.rows))
        length = 2 * self.reach
        places = jnp.zeros_like(self.order).at[self.order].set(self.periods.astype(self.order.dtype))
        distance = jnp.minimum(jnp.arange(length), length - jnp.arange(length))
        gain = jnp.fft.rfft(self._weight(distance)).real

        def against_all(series: Array) -> Array:
            spectrum = jnp.fft.rfft(jnp.zeros(length, series.dtype).at[places].add(series))
            return scores @ jnp.fft.irfft(gain * spectrum, length)[places]

        return lax.map(against_all, scores, batch_size=platform.current().least_chunk // length or None)
