"""The last step of every estimator."""

import dataclasses

import jax.numpy as jnp
import numpy as np

from jaxecon.core.diagnoses import diagnose
from jaxecon.core.state import Applied, FitState
from jaxecon.errors import warn
from jaxecon.results.fit import Fit
from jaxecon.results.info import Info, VcovInfo
from jaxecon.runtime.control import is_traced


def finish(state: FitState, info: Info, known: tuple[str, ...] = ()) -> Fit:
    """Apply the covariance and build the fit. On concrete data, warn once of whatever is not a `known` note."""
    sample, request = state.sample, state.request.detached(state.sample)
    request.check_series(sample)
    estimator, name = request.resolve(sample)
    inferred = state.infer(estimator)
    own_df, clustered = inferred.whitening is not None, estimator.clusters is not None
    vcov = VcovInfo(name, estimator.is_classical, estimator.trusts_model, clustered, own_df)
    info = dataclasses.replace(info, outcome=sample.outcome, weights=sample.weight_options(), vcov=vcov)
    solutions = (
        None if info.predictor is None else info.predictor.solutions(state.optimum.coef, state.optimum.null, sample)
    )
    notes = () if is_traced(inferred) else (*sample.notes, *diagnose(state, info, estimator, inferred, solutions))
    warn([note for note in notes if note not in known])

    applied = Applied(estimator, inferred.working_vcov, inferred.whitening, notes)
    if sample.selected is not None:
        inferred.fields["stats"]["selected"] = sample.selected
    learned = tuple(jnp.broadcast_to(number, np.shape(inferred.fields["status"])) for number in sample.learned)
    state = dataclasses.replace(state, request=request, applied=applied)
    return Fit(**inferred.fields, info=info, solutions=solutions, learned=learned, _state=state)
