"""Quantile regression."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, Unpack

import jax
import numpy as np

from jaxecon.core.optimum import Inferred
from jaxecon.core.state import FitState, finish
from jaxecon.covariance.cluster import Cluster, Clustered
from jaxecon.covariance.requests import Request
from jaxecon.data import columns, outcomes
from jaxecon.errors import InputError
from jaxecon.index.prediction import Predictor
from jaxecon.linear import least_squares
from jaxecon.models.common import LinearOptions, check_options, read
from jaxecon.numerics.distributions import critical_value
from jaxecon.quantiles import covariance as quantile_covariance
from jaxecon.quantiles import solution as engine
from jaxecon.quantiles.rank_interval import rank_limits
from jaxecon.results.display import derived
from jaxecon.results.estimates import check_level
from jaxecon.results.fit import Fit, Info
from jaxecon.rows.layout import bucket
from jaxecon.runtime.control import is_traced, namespace, pvary

MAX_TAUS = 10_000


def quantile(X: Any, y: Any = None, *, tau: Any = 0.5, **options: Unpack[LinearOptions]) -> Fit:
    """Minimize `sum w r (tau - 1[r < 0])` with `r = y - x'b`, exactly.

    A vector `tau` gives a fit with a leading tau axis. `vcov` is `"kernel"`, `"nid"`, `"iid"` or a `Cluster`.
    The other options are `weights`, `freq_weights`, `offset` and `intercept`.

    >>> je.quantile("foodexp ~ income", je.datasets.engel(), tau=[0.1, 0.5, 0.9]).coef.shape
    (3, 2)
    """
    check_options(options, LinearOptions)
    taus = _read_taus(tau)
    request = Request(
        "kernel" if options.get("vcov") is None else options["vcov"], ("kernel", "nid", "iid"), (Cluster,)
    )
    sample = read(X, y, options, request.per_row(), settings=taus)
    estimator, vcov_name = request.resolve(sample)
    coding, layout = sample.codings[0], sample.layout
    rows = sample.rows(outcomes.continuous(sample))
    rows = rows._replace(weights=pvary(rows.weights, (rows, taus)))

    mean_fit, valid = least_squares.solve(rows)
    length = layout.run_length(1024)
    problem = engine.prepare(rows, mean_fit, valid, length)
    solved = engine.solve_all(taus, problem)
    nulls = engine.null_objectives(taus, problem.program, coding.intercept)
    optimum = engine.over_groups(engine.describe_group, (solved, nulls), (problem, rows))

    predictor = QuantilePredictor.of(least_squares.Linear(), sample)
    info = Info(
        "Quantile regression",
        sample.outcome,
        coding.names,
        "quantile",
        predictor,
        vcov_name,
        sample.weighting(),
    )
    state = QuantileState(
        sample, rows, optimum, request, problem=problem, taus=taus, solved=solved, mean_coef=mean_fit.coef
    )
    return finish(info, state, estimator)


def lad(X: Any, y: Any = None, **options: Unpack[LinearOptions]) -> Fit:
    """Fit least absolute deviations: `quantile` at the median.

    >>> round(float(je.lad("foodexp ~ income", je.datasets.engel()).coef[1]), 4)
    0.5602
    """
    check_options(options, LinearOptions)
    return quantile(X, y, tau=0.5, **options)


def _read_taus(tau: Any) -> Any:
    taus = columns.setting(tau, "tau", 1, "strictly between 0 and 1", lambda tau: (tau > 0) & (tau < 1))
    if taus.size > MAX_TAUS:
        raise InputError(f"tau may have at most {MAX_TAUS:,} values.")
    return taus


@dataclasses.dataclass(frozen=True, eq=False)
class QuantileState(FitState):
    """A state whose optimum may have a leading tau axis."""

    taus: Any = None
    solved: Any = None
    mean_coef: Any = None  # the least-squares fit, which plots show

    def hessians(self, kind: str) -> Any:
        """Return each tau's Hessian under the named estimate of the density."""
        if kind == "kernel":
            return engine.over_groups(quantile_covariance.kernel_hessians, self.solved, (self.problem,))
        return engine.over_taus(
            functools.partial(quantile_covariance.hessian, kind=kind, room=self._room(kind)),
            self.solved,
            (self.problem,),
        )

    def _room(self, kind: str) -> int:
        """Bound the number of residuals that the iid sparsity is read from."""
        counts = self.sample.vectors.get("freq_weights", np.int64(self.sample.n))
        if kind != "iid":
            return 0
        if is_traced(counts):
            raise InputError("vcov='iid' needs concrete freq_weights.")
        return bucket(int(counts.sum() ** (2 / 3)) + len(self.problem.start) + 3, 2)

    def infer(self, estimator: Any, info: Info) -> Inferred:
        clustered = isinstance(estimator, Clustered)
        if clustered and estimator.kind not in ("CR0", "CR1"):
            raise InputError(f"Quantile regression has no leverages for {estimator.kind}. Use CR1, or je.bootstrap.")
        batched = self.solved, self.optimum, self.hessians("kernel" if clustered else estimator.kind)
        shared = self.problem, estimator if clustered else None, self.sample.n_dropped
        inferred = engine.over_groups(quantile_covariance.covariance_group, batched, shared)
        return inferred if is_traced(inferred) else jax.device_put(inferred)

    def split(self, fit: Fit) -> Iterator[Fit]:
        """Yield the fit at each tau."""
        return (self.pick(fit, j) for j in range(len(fit.coef)))

    def pick(self, fit: Fit, index: Any) -> Fit:
        """Return the fit at some of its taus, still with its data."""
        _, batched = namespace((fit, self.solved, self.optimum, self.covariance, self.taus))
        one, solved, optimum, covariance, taus = jax.tree.map(lambda leaf: leaf[index], batched)
        return dataclasses.replace(
            one,
            _state=dataclasses.replace(self, solved=solved, optimum=optimum, covariance=covariance, taus=taus),
        )

    @derived
    def rank_interval(self, fit: Fit, level: float) -> Any:
        check_level(level)
        if isinstance(self.request.vcov, Cluster):
            raise InputError("Rank intervals assume independent rows, and this fit is clustered.")
        critical = critical_value(level, namespace(fit.df_resid)[1].ravel()[:1] * 1.0)[0]
        return engine.over_taus(rank_limits, self.solved, (self.problem, critical))


class QuantilePredictor(Predictor):
    """Adds `rearrange=True`, which sorts each row's predictions so that quantiles do not cross."""

    def predict(self, fit: Fit, new: Any, kind: str, **options: Any) -> Any:
        rearrange = options.pop("rearrange", False)
        xp, values, taus = namespace(super().predict(fit, new, kind, **options), fit.tau)
        if rearrange:
            if taus.ndim == 0:
                raise InputError("rearrange=True needs a fit of several taus.")
            values = xp.take_along_axis(xp.sort(values, -2), xp.argsort(xp.argsort(taus))[..., None], -2)
        return values if xp is not np else jax.device_put(values)
