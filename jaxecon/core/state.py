"""A fit's hold on its data, and the last step of every estimator."""

import dataclasses
import itertools
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxecon.core.optimum import Inferred, Optimum, infer
from jaxecon.covariance.requests import Request
from jaxecon.data.sample import Sample
from jaxecon.errors import InputError, Status, listing, warn
from jaxecon.results.display import derived
from jaxecon.results.fit import Fit, Info, Solutions
from jaxecon.rows.blocks import Rows
from jaxecon.runtime.control import is_traced, namespace


@dataclasses.dataclass(frozen=True, eq=False)
class FitState:
    """The data and the solver's state behind a fit. `rows` are those solved on, whitened for GLS."""

    sample: Sample
    rows: Rows
    optimum: Optimum
    request: Request
    response: Any = None  # the packed outcome that residuals are measured from, if not `rows.y`
    transformed: str = ""  # how `rows` differ from the sample: "whitened" or "constrained"
    problem: Any = None  # whatever else the model's own inference needs
    covariance: Any = None  # in working coordinates
    notes: tuple[str, ...] = ()

    def has_intercept(self) -> bool:
        """Say whether the first column of `rows` is constant."""
        return self.sample.codings[0].intercept and not self.transformed

    def infer(self, estimator: Any, info: Info) -> Inferred:
        return infer(estimator, self.rows, self.optimum, self.sample.n_dropped, info.family == "least squares")

    def with_vcov(self, fit: Fit, vcov: Any) -> Fit:
        request = self.request.switched(vcov, self.sample)
        estimator, name = request.resolve(self.sample)
        state = dataclasses.replace(self, request=request)
        return finish(dataclasses.replace(fit.info, vcov_name=name), state, estimator, known=self.notes)

    def predict(self, fit: Fit, kind: str, **options: Any) -> Any:
        return fit._predictor("predict").predict(fit, None, kind, **options)

    @derived
    def resid(self, fit: Fit) -> Any:
        fitted = self.predict(fit, "response")
        y = self.rows.y if self.response is None else self.response
        if isinstance(y, tuple):
            raise InputError(f"resid is not defined for this model ({fit.info.title}): the outcome is not a point.")
        xp, y, fitted = namespace(self.sample.layout.unpack(y), fitted)
        if fit.info.predictor.outcomes():
            y = y[:, None] == xp.arange(fitted.shape[-1])
        return y - fitted


def finish(info: Info, state: FitState, estimator: Any, known: tuple[str, ...] = ()) -> Fit:
    """Build the fit and, on concrete data, warn once of whatever is not among the `known` notes."""
    state.request.check_series(state.sample)
    inferred = state.infer(estimator, info)
    solutions = None if state.optimum.null is None else info.predictor.solutions(state.optimum, state.sample)
    notes = () if is_traced(inferred) else (*state.sample.notes, *_notes(info, state, inferred, solutions))
    warn([note for note in notes if note not in known])
    state = dataclasses.replace(state, covariance=inferred.working_covariance, notes=notes)
    if state.sample.selected is not None:
        inferred.fields["stats"]["selected"] = state.sample.selected
    shape = np.shape(inferred.fields["status"])
    learned = tuple(jnp.broadcast_to(number, shape) for number in state.sample.learned)
    return Fit(**inferred.fields, info=info, solutions=solutions, learned=learned, _state=state)


def _notes(info: Info, state: FitState, inferred: Inferred, solutions: Solutions | None) -> list[str]:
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
        notes.append(f"No standard error for {terms}: {_why_no_se(info, fields)}.")
    if np.asarray(fields["stats"].get("at_boundary", False)).any():
        notes.append(f"{info.names[-1]} is at its boundary of zero, so this is the model without it.")
    if info.predictor is not None and state.request.vcov in ("classical", "expected"):
        notes += info.predictor.doubts(fields["stats"], fields["df_resid"])
    if np.asarray(fields["stats"].get("clipped", False)).any():
        notes.append("The multiway covariance had negative eigenvalues, which were set to zero.")
    return notes


def _involved(info: Info, solutions: Solutions | None) -> str:
    """Name every term in a dependence."""
    if solutions is None:
        return ""
    null = np.asarray(solutions.null)
    involved = null.reshape(-1, *null.shape[-2:]).any((0, 2))
    terms = dict.fromkeys(itertools.compress(info.predictor.terms(), involved))
    return f" The dependence involves {listing(terms, 100)}." if terms else ""


_FAILURES = {
    Status.MAX_ITER: "it reached max_iter. The coefficients are the last iterate.",
    Status.STALLED: "no step improved on the last iterate.",
    Status.SINGULAR: "the Hessian is not positive definite, so the parameters may not be identified.",
}


def _why_no_se(info: Info, fields: dict[str, Any]) -> str:
    if np.any(np.asarray(fields["df_resid"]) <= 0):
        return "there are no residual degrees of freedom"
    if info.family == "quantile":
        return "too few rows lie near this quantile to estimate the density there"
    if np.any(np.asarray(fields["status"]) != Status.OK) or info.vcov_name.startswith(
        ("classical", "outer", "expected")
    ):
        return "the information matrix is singular"
    if info.vcov_name.startswith("CR3"):
        return "leaving out one cluster leaves them unidentified"
    return "they rest on a row whose leverage is one"
