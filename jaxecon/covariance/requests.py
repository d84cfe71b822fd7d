"""Turn a user's `vcov=` into something that compiled code can run."""

import dataclasses
import functools
import itertools
from typing import Any

import numpy as np

from jaxecon.covariance.adjusted import Adjusted
from jaxecon.covariance.cluster import Cluster, Clustered
from jaxecon.covariance.hac import HAC, MAX_BANDED_LAGS, Serial
from jaxecon.covariance.independent import ROBUST, Independent
from jaxecon.covariance.sandwich import CovarianceEstimator
from jaxecon.data.sample import PerRow, Sample
from jaxecon.errors import InputError, listing
from jaxecon.rows.bundles import Bundles
from jaxecon.rows.groups import Groups, compact
from jaxecon.rows.layout import Layout, bucket
from jaxecon.runtime.control import is_traced, namespace
from jaxecon.runtime.precision import real

Vcov = str | Cluster | HAC
LEAST_SQUARES = ("classical", *ROBUST)
LIKELIHOOD = ("classical", *ROBUST, "opg")
_DESCRIPTIONS = {"opg": "outer product of gradients", "expected": "expected information"}
_MAX_PERIODS = 10**7


@dataclasses.dataclass(frozen=True)
class Request:
    """A covariance that was asked for, among those that a model allows."""

    vcov: Vcov
    words: tuple[str, ...]
    classes: tuple[type, ...] = (Cluster, HAC)
    read: dict[str, Any] | None = None  # its vectors, once they are no longer to be read from the sample

    def __post_init__(self) -> None:
        if not (isinstance(self.vcov, self.classes) or (isinstance(self.vcov, str) and self.vcov in self.words)):
            choices = [*map(repr, self.words), *(f"je.{kind.__name__}(...)" for kind in self.classes)]
            asked = f"je.{type(self.vcov).__name__}" if isinstance(self.vcov, (Cluster, HAC)) else repr(self.vcov)
            raise InputError(f"vcov={asked} is not available for this model. Use one of {listing(choices)}.")

    def per_row(self) -> dict[str, PerRow]:
        """Return the vectors that it needs, which share the sample's mask of missing rows."""
        if isinstance(self.vcov, Cluster):
            names = ["cluster"] if len(self.vcov.ids) == 1 else [f"cluster {i + 1}" for i in range(len(self.vcov.ids))]
            return {name: PerRow(ids, "label") for name, ids in zip(names, self.vcov.ids, strict=True)}
        if isinstance(self.vcov, HAC) and self.vcov.time is not None:
            return {"time": PerRow(self.vcov.time, "period")}
        return {}

    def switched(self, vcov: Vcov, sample: Sample) -> "Request":
        """Ask for another covariance of a sample, reading its labels as they are now."""
        request = dataclasses.replace(self, vcov=vcov)
        return dataclasses.replace(
            request, read={name: sample.vector(own, name) for name, own in request.per_row().items()}
        )

    def detached(self, sample: Sample) -> "Request":
        """Let go of the user's vectors, which may lead to a whole frame, and keep their names."""

        def name_of(values: Any) -> str:
            name = values if isinstance(values, str) else getattr(values, "name", "")
            return name if isinstance(name, str) else ""

        vcov = self.vcov
        if isinstance(vcov, Cluster):
            vcov = Cluster(*map(name_of, vcov.ids), kind=vcov.kind)
        elif isinstance(vcov, HAC) and vcov.time is not None:
            vcov = HAC(vcov.lags, vcov.kernel, name_of(vcov.time))
        return dataclasses.replace(self, vcov=vcov, read=self.vectors(sample))

    def layout(self, sample: Sample) -> Layout:
        """Return the layout of the rows that have scores."""
        return sample.layout

    def vectors(self, sample: Sample) -> dict[str, Any]:
        return {name: sample.vectors[name] for name in self.per_row()} if self.read is None else self.read

    def check_series(self, sample: Sample) -> None:
        """Refuse lags across all rows in what its clusters show to be a panel."""
        if isinstance(self.vcov, Cluster) and sample.one_series:
            raise InputError(
                f"{listing(sample.one_series)} would run across all rows, but the fit is clustered. Write "
                "lag(x, by=unit, time=t) for a panel, or lag(x, by=None) if the rows are one series."
            )

    def resolve(self, sample: Sample) -> tuple[CovarianceEstimator, str]:
        """Return the estimator of a detached request, and its name for the summary."""
        if isinstance(self.vcov, str):
            return Independent(self.vcov), _DESCRIPTIONS.get(self.vcov, self.vcov)
        vectors = self.vectors(sample)
        if isinstance(self.vcov, HAC):
            by = f" over {self.vcov.time}" if self.vcov.time else ""
            return _serial(self.vcov, vectors.get("time"), sample), f"HAC{by}, {self.vcov.kernel} kernel"
        by = f" by {' and '.join(self.vcov.ids)}" if all(self.vcov.ids) else ""
        return _clustered(self.vcov, vectors, sample), f"{self.vcov.kind}, clustered{by}"


def _clustered(spec: Cluster, vectors: dict[str, Any], sample: Sample) -> Clustered:
    ways = [compact(labels) for labels in vectors.values()]
    for name, (codes, _) in zip(vectors, ways, strict=True):
        if not is_traced(codes) and np.ptp(sample.observed(codes)) == 0:
            raise InputError(f"{name} has a single cluster, and a clustered covariance needs at least two.")

    def intersect(first: tuple[Any, int], second: tuple[Any, int]) -> tuple[Any, int]:
        return compact(first[0].astype(int) * second[1] + second[0])

    subsets = [subset for count in range(1, len(ways) + 1) for subset in itertools.combinations(ways, count)]
    coded, layout = [functools.reduce(intersect, subset) for subset in subsets], sample.layout
    groupings = tuple(Groups(layout.pack(codes, np.int32), size) for codes, size in coded)
    signs = tuple(1 if len(subset) % 2 else -1 for subset in subsets)
    if spec.kind in ("CR0", "CR1"):
        return Clustered(groupings, signs, spec.kind)
    return Adjusted(groupings, signs, spec.kind, tuple(Bundles.of(codes, layout.padded) for codes, _ in coded))


def time_order(time: Any, sample: Sample) -> tuple[Any, Any, Any]:
    """Return the packed rows' positions in time order, their periods from zero, and whether those are valid.

    Rows of zero weight come last, and without `time` the others close up.
    """
    live = sample.live()
    xp, live, time = namespace(np.ones(sample.n, bool) if live is None else live, time)
    in_order = time is None and sample.live() is None
    time = xp.cumsum(live) if time is None else time
    order = xp.arange(sample.n) if in_order else xp.argsort(xp.where(live, time, xp.inf), stable=True)
    periods = xp.where(live[order], time[order] - time[order[0]], 0)
    repeated = live[order][1:] & (xp.diff(periods) == 0)
    whole = xp.all(periods == xp.round(periods))
    if not is_traced(whole) and repeated.any():
        raise InputError(
            f"time has repeated values, such as {time[order][repeated.argmax()]:.15g}: a period has one row."
        )
    if not is_traced(whole) and not whole:
        raise InputError("time must count whole periods.")
    padding = sample.layout.blocks * sample.layout.size - sample.n
    order = xp.concatenate([order, sample.n + xp.arange(padding)])
    return order, xp.pad(periods, (0, padding)).astype(real()), whole & ~repeated.any()


def _default_lags(n: Any) -> Any:
    return namespace(n)[0].floor(4 * (n / 100) ** (2 / 9) + 1e-9).astype(int)


def _serial(spec: HAC, time: Any, sample: Sample) -> Serial:
    if "freq_weights" in sample.vectors:
        raise InputError("HAC cannot use freq_weights: repeated rows would share one period.")
    order, periods, valid = time_order(time, sample)
    live = sample.live()
    lags = _default_lags(np.int64(sample.n) if live is None else live.sum()) if spec.lags is None else spec.lags
    reach = min(int(_default_lags(np.int64(sample.n))) if spec.lags is None else spec.lags, sample.n)
    by_fft = spec.kernel == "quadratic_spectral" or reach > MAX_BANDED_LAGS
    if by_fft:
        if time is not None and is_traced(periods):
            raise InputError(f"With this kernel, or over {MAX_BANDED_LAGS} lags, time and weights must be concrete.")
        reach = bucket(sample.n if is_traced(periods) else int(periods.max()) + 1, 2)
        if reach > max(_MAX_PERIODS, 20 * sample.n):
            raise InputError(f"time spans {periods.max():,.0f} periods for {sample.n:,} rows. Count it in periods.")
    return Serial(order, periods, lags, valid, spec.kernel, reach, by_fft)
