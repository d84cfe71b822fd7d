"""Say in words what is wrong with a concrete fit."""

import itertools
from typing import Any

import numpy as np

from jaxecon.core.inference import Inferred
from jaxecon.core.state import FitState
from jaxecon.covariance.sandwich import CovarianceEstimator
from jaxecon.errors import InputError, Status, listing
from jaxecon.results.info import Info, Solutions

_FAILURES = {
    Status.MAX_ITER: "it reached max_iter. The coefficients are the last iterate.",
    Status.STALLED: "no step improved on the last iterate.",
    Status.SINGULAR: "the Hessian is not positive definite, so the parameters may not be identified.",
}


def diagnose(
    state: FitState, info: Info, estimator: CovarianceEstimator, inferred: Inferred, solutions: Solutions | None
) -> list[str]:
    """Return the notes to warn of."""

    def named(mask: Any) -> str:
        if not (flags := np.asarray(mask)).any():
            return ""
        return listing(itertools.compress(info.names, np.ravel(flags.reshape(-1, len(info.names)).any(0))))

    fields, notes = inferred.fields, []
    statuses = set(np.asarray(fields["status"]).ravel().tolist())
    if Status.BAD_INPUT in statuses:
        raise InputError("The loss is not finite at the start. Check for values so large that they overflow.")
    if terms := named(state.optimum.collinear):
        notes.append(f"Dropped as collinear with earlier columns: {terms}.{_involved(info, solutions)}")
    if Status.SEPARATED in statuses and state.rows.limits is None:
        notes.append("The objective only levels off as the parameters grow, as under separation: no estimate exists.")
    elif Status.SEPARATED in statuses:
        count = int((np.asarray(state.rows.limits) != 0).any(1).sum())
        notes.append(
            f"Perfect separation in {count:,} row{'s' * (count != 1)}: no finite estimate exists for "
            f"{named(state.optimum.unbounded)}. Any other coefficients are at their limits."
        )
    elif terms := named(state.optimum.unbounded):
        notes.append(f"Not identified at the last iterate: {terms}.")
    for status, reason in _FAILURES.items():
        if status in statuses:
            notes.append(f"The fit did not converge: after {np.asarray(fields['n_iter']).max()} iterations {reason}")
    if terms := named(inferred.no_se):
        notes.append(f"No standard error for {terms}: {_why_no_se(state, estimator, fields)}.")
    if terms := named(inferred.only_rounding):
        notes.append(
            f"No standard error for {terms}: the clustered one is zero but for rounding, because the model fits each "
            "cluster's own mean. There are too few clusters to compare."
        )
    if np.asarray(fields["stats"].get("at_boundary", False)).any():
        notes.append(f"{info.names[-1]} is at its boundary of zero, so this is the model without it.")
    if estimator.trusts_model:
        notes += state.doubts(fields)
    if np.asarray(fields["stats"].get("clipped", False)).any():
        notes.append("The multiway covariance had negative eigenvalues, which were set to zero.")
    return notes


def _involved(info: Info, solutions: Solutions | None) -> str:
    """Name every term in a dependence."""
    if solutions is None or info.predictor is None:
        return ""
    null = np.asarray(solutions.null)
    involved = np.ravel(null.reshape(-1, *null.shape[-2:]).any((0, 2)))
    terms = dict.fromkeys(itertools.compress(info.predictor.terms(), involved))
    return f" The dependence involves {listing(terms, 100)}." if terms else ""


def _why_no_se(state: FitState, estimator: CovarianceEstimator, fields: dict[str, Any]) -> str:
    if np.any(np.asarray(fields["df_resid"]) <= 0):
        return "there are no residual degrees of freedom"
    singular = np.any(np.asarray(fields["status"]) != Status.OK) or estimator.trusts_model
    return state.why_no_se() or ("the information matrix is singular" if singular else estimator.why_undefined)
