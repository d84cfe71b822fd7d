"""What a penalized path does with its data afterwards: predict, move to another lambda, score and refit."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxecon.data.sample import Sample
from jaxecon.errors import InputError, Status, choose
from jaxecon.index.model import Model
from jaxecon.index.prediction import Predictor
from jaxecon.index.responses import Points, predict_block
from jaxecon.penalized import paths
from jaxecon.results.display import derived
from jaxecon.results.fit import Fit
from jaxecon.results.path import Path
from jaxecon.rows.blocks import Rows
from jaxecon.rows.reduction import map_rows
from jaxecon.runtime.compiling import compiled
from jaxecon.runtime.control import is_traced, namespace
from jaxecon.runtime.precision import real

_IGNORES_SELECTION = "The terms were selected on these same data, and the standard errors take no account of that."


@compiled("model", "kind")
def _predict_each(model: Model, kind: str, coefs: Array, points: Points) -> Array:
    return map_rows(lambda block: jax.vmap(lambda coef: predict_block(model, kind, coef, block)[0])(coefs), points)


class PathPredictor(Predictor):
    @derived
    def predict_path(self, path: Any, new: Any, kind: str, **options: Any) -> Any:
        choose("kind", kind, ("response", "index"))
        if path.learned and np.ndim(path.nobs):
            return jax.vmap(lambda one: self.predict_path(one, new, kind, **options))(path)
        layout, points = self.sample_points(path, options) if new is None else self.new_points(path, new, options)
        _, coefs = namespace(path.coef)
        values = _predict_each(self.model, kind, coefs.reshape(-1, coefs.shape[-1]), points)
        return layout.unpack(values).reshape(*coefs.shape[:-1], layout.n)


@dataclasses.dataclass(frozen=True, eq=False)
class PathState:
    """The data and the problem behind a path."""

    sample: Sample
    rows: Rows
    problem: paths.Problem
    fit_path: Callable[..., Path]
    unpenalized: Callable[[Sample, Rows, Any], Fit]  # fits the same family, with a `vcov`
    working: Any = None

    def pick(self, index: Any) -> "PathState":
        _, working, index = namespace(self.working, index)
        return dataclasses.replace(self, working=working[index])

    def at(self, path: Path, lam: Any) -> Path:
        if np.ndim(lam) > 0 or (not is_traced(lam) and not 0 <= lam < np.inf):
            raise InputError(f"at() takes one lambda that is not negative, not {lam!r}.")
        if not is_traced(path, lam) and not path.single and (on_grid := np.asarray(path.lam) == float(lam)).any():
            return path.pick(on_grid.argmax())
        return dataclasses.replace(self.fit_path(path.info, self, namespace(lam)[1].astype(real()), None), cv=None)

    def criteria(self, path: Path) -> tuple[Any, Any, Any]:
        """Return the degrees of freedom, AIC and BIC."""
        _, lams, working = namespace(path.lam, self.working)
        found = paths.complexity(self.problem, lams.reshape(-1), working.reshape(lams.size, -1))
        xp, (df, loss), weights, counts = namespace(found, self.rows.weights, self.rows.counts)
        df, loss, n = df.reshape(lams.shape), loss.reshape(lams.shape), counts.sum()
        if not self.problem.settings.gaussian:
            deviance, count = 2 * loss * n / weights.sum(), df
        else:
            log_weights = (counts * xp.log(xp.where(counts > 0, weights / xp.maximum(counts, 1), 1))).sum()
            deviance, count = n * (xp.log(4 * np.pi * loss / n) + 1) - log_weights, df + 1
        return df, deviance + 2 * count, deviance + xp.log(n) * count

    def refit(self, path: Path, options: dict[str, Any]) -> Fit:
        sample, vcov = self.sample, options.pop("vcov", None)
        if options:
            raise InputError(f"refit takes only vcov=, not {next(iter(options))}=.")
        xp, coef, factors = namespace(path.coef, self.problem.factors)
        design = namespace(sample.designs[0])[1]
        selected = (coef != 0) | (factors == 0)
        count = len(coef) if xp is not np else int(selected.sum())
        if not 0 < count <= sample.n:
            raise InputError(
                f"refit would have {count} columns and {sample.n} rows. Under a transformation all columns count."
            )
        if xp is np:
            coding = sample.codings[0].select(np.flatnonzero(selected).tolist())
            held = {name: sample.variable(name) for name in coding.variables if coding.position(name) is None}
            designs, rounding = (jax.device_put(design[:, selected]),), (sample.rounding[0][selected],)
            sample = dataclasses.replace(
                sample, codings=(coding,), designs=designs, rounding=rounding, variables=sample.variables | held
            )
        else:  # the shape cannot depend on the selection, so the other columns are emptied and get NaN
            designs = (design * xp.where(path.status == Status.BAD_INPUT, xp.nan, selected)[:, None],)
        rows = self.rows._replace(X=dataclasses.replace(sample, designs=designs).exact_designs(self.rows.weights))
        sample = dataclasses.replace(sample, selected=None if xp is np else selected, remarks=(_IGNORES_SELECTION,))
        return self.unpenalized(sample, rows, vcov)
