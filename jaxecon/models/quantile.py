"""Quantile regression."""

from typing import Any, Unpack

from jaxecon.core.finish import finish
from jaxecon.covariance.cluster import Cluster
from jaxecon.covariance.requests import Request
from jaxecon.data import columns, outcomes
from jaxecon.errors import InputError
from jaxecon.linear import least_squares
from jaxecon.models.common import LinearOptions, check_options, read
from jaxecon.quantiles import solution
from jaxecon.quantiles.state import QuantilePredictor, QuantileState
from jaxecon.results.fit import Fit
from jaxecon.results.info import Capability, Info
from jaxecon.runtime.control import pvary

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
    vcov = options.get("vcov")
    request = Request("kernel" if vcov is None else vcov, ("kernel", "nid", "iid"), (Cluster,))
    sample = read(X, y, options, request.per_row(), settings=taus)
    coding, layout = sample.codings[0], sample.layout
    rows = sample.rows(outcomes.continuous(sample))
    rows = rows._replace(weights=pvary(rows.weights, (rows, taus)))

    mean_fit, valid = least_squares.solve(rows)
    length = layout.run_length(1024)
    problem = solution.prepare(rows, mean_fit, valid, length)
    solved = solution.solve_all(taus, problem)
    nulls = solution.null_objectives(taus, problem.program, coding.intercept)
    optimum = solution.over_groups(solution.optima_at, (solved, nulls), (problem, rows))

    own = {"problem": problem, "taus": taus, "solved": solved, "mean_coef": mean_fit.coef}
    state = QuantileState(sample=sample, rows=rows, optimum=optimum, request=request, outcome=rows.y, **own)
    predictor = QuantilePredictor.of(least_squares.Linear(), sample)
    return finish(state, Info("Quantile regression", coding.names, Capability.QUANTILES, predictor))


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
