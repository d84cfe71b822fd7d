"""Predictions of a nonlinear regression."""

import dataclasses
from typing import Any, cast

from jaxecon.core.delta import estimates, over_batch
from jaxecon.custom.functions import Recipe
from jaxecon.custom.nonlinear import curve, curve_jacobian
from jaxecon.custom.state import CurveState
from jaxecon.data.records import pack_records, read_array
from jaxecon.data.sample import Sample
from jaxecon.data.table import Table
from jaxecon.errors import InputError, Status, choose
from jaxecon.index.prediction import with_new_outcome
from jaxecon.results.estimates import Estimates
from jaxecon.results.fit import Fit
from jaxecon.rows.layout import Layout
from jaxecon.runtime.control import namespace
from jaxecon.runtime.staging import Staged


@dataclasses.dataclass(frozen=True)
class CurvePredictor:
    recipe: Recipe
    labels: tuple[Any, ...] | None  # the columns of X, if that was a frame

    def outcomes(self) -> tuple[str, ...]:
        return ()

    def coefficient_terms(self) -> tuple[str, ...]:
        return self.recipe.structure.names()

    terms = coefficient_terms

    def solutions(self, coef: Any, null: Any, sample: Sample) -> None:
        return None

    def regression(self) -> None:
        return None

    def _inputs(self, fit: Fit, new: Any, kind: str, options: dict[str, Any]) -> tuple[Staged, Any]:
        choose("kind", kind, ("response",))
        if options:
            raise InputError(f"{next(iter(options))}= does not apply to predictions from this model.")
        if new is None:
            state = cast(CurveState, fit.state("Predicting on the fitted sample"))
            return state.function, state.sample.designs
        X = read_array(new, "new", table := Table(), finite=False, labels=self.labels)
        function, integers = self.recipe.staged(X)
        return function, (pack_records(Layout(table.n or 0, 1, table.n or 0), X, integers),)

    def predict(self, fit: Fit, new: Any, kind: str, **options: Any) -> Any:
        function, X = self._inputs(fit, new, kind, options)
        return over_batch(lambda fit: curve(function, _last_iterate(fit), X))(fit)

    def predictions(self, fit: Fit, new: Any, kind: str, **options: Any) -> Estimates:
        interval, weights = options.pop("interval", "confidence"), options.pop("weights", None)
        function, X = self._inputs(fit, new, kind, options)

        @over_batch
        def predictions(fit: Fit) -> Estimates:
            values, jacobian = curve_jacobian(function, _last_iterate(fit), X)
            found = estimates(fit, values, jacobian.T, range(len(values)), "Predictions", tested=False)
            return with_new_outcome(found, fit, interval, weights, new, in_sample=new is None)

        return predictions(fit)


def _last_iterate(fit: Fit) -> Any:
    # Zero stands in for no parameter of a nonlinear function.
    if fit._state is None:
        return fit.coef
    xp, coef, status = namespace(fit._state.optimum.coef, fit.status)
    return xp.where(status == int(Status.BAD_INPUT), xp.nan, coef)
