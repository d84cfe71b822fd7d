"""Ridge, lasso and elastic net."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Unpack

import jax
import numpy as np

from jaxecon.covariance.requests import LEAST_SQUARES, LIKELIHOOD, Request
from jaxecon.data import columns, outcomes
from jaxecon.data.folds import assign_folds
from jaxecon.data.sample import PerRow, Sample
from jaxecon.errors import InputError, Status, choose, listing, warn, whole_number
from jaxecon.index.model import Model
from jaxecon.index.prediction import Predictor
from jaxecon.index.state import fit_likelihood
from jaxecon.linear.least_squares import Linear
from jaxecon.models.binary import Logit
from jaxecon.models.common import DataOptions, check_options, read
from jaxecon.models.count import CountPredictor, Poisson
from jaxecon.models.linear import ORDINARY, solved_state
from jaxecon.penalized import paths
from jaxecon.penalized.problem import Settings, prepare
from jaxecon.penalized.state import PathPredictor, PathState
from jaxecon.penalized.validation import solve_path
from jaxecon.results.fit import Fit
from jaxecon.results.info import Capability, Info
from jaxecon.results.path import CrossValidation, Path
from jaxecon.rows.blocks import Rows
from jaxecon.runtime.control import is_traced, namespace, pvary
from jaxecon.runtime.precision import real
from jaxecon.solvers.smooth.minimize import Options

MAX_LAMBDAS = 10_000


def _least_squares(sample: Sample, rows: Rows, vcov: Any) -> Fit:
    request = Request("classical", LEAST_SQUARES).switched(vcov or "classical", sample)
    return solved_state(sample, rows, request).finished("Least squares", ORDINARY)


def _likelihood(model: Model, predictor: type[Predictor], sample: Sample, rows: Rows, vcov: Any) -> Fit:
    default = "HC1" if "weights" in sample.vectors else "classical"
    request = Request(default, (*LIKELIHOOD, "expected")).switched(vcov or default, sample)
    options = Options.checked("newton", None, None)
    return fit_likelihood(model, sample, rows, request, options, predictor=predictor.of(model, sample), outcome=rows.y)


class _Family(NamedTuple):
    model: Model
    outcome: Callable[[Sample], tuple[Any, str]]  # its values and its name
    unpenalized: Callable[[Sample, Rows, Any], Fit]


_FAMILIES = {
    "gaussian": _Family(Linear(), lambda sample: (outcomes.continuous(sample), sample.outcome), _least_squares),
    "binomial": _Family(Logit(), outcomes.binary, functools.partial(_likelihood, Logit(), Predictor)),
    "poisson": _Family(
        Poisson(),
        lambda sample: (outcomes.count(sample, whole=False), sample.outcome),
        functools.partial(_likelihood, Poisson(), CountPredictor),
    ),
}


class PathOptions(DataOptions, total=False):
    lam: Any
    n_lam: int
    lam_ratio: float
    standardize: bool
    penalty_factor: Any
    family: str
    cv: Any
    seed: int


def elastic_net(X: Any, y: Any = None, *, l1_ratio: Any = 0.5, **options: Unpack[PathOptions]) -> Path:
    """Minimize `RSS / 2n + lam (l1_ratio |b|_1 + (1 - l1_ratio) |b|² / 2)`, or the like for another `family`.

    `lam` is a number, a vector, or by default `n_lam` values down to `lam_ratio` of the largest useful one.
    `penalty_factor` scales each term's penalty, and zero frees it. `cv` is a number of folds, drawn by `seed`,
    or a label for each row. The other options are `standardize`, `weights`, `freq_weights`, `offset` and `intercept`.

    >>> je.elastic_net("lwg ~ k5 + age + wc + inc", je.datasets.mroz(), n_lam=20).coef.shape
    (20, 5)
    """
    check_options(options, PathOptions)
    family_name = choose("family", options.get("family", "gaussian"), _FAMILIES)
    family = _FAMILIES[family_name]
    l1_ratio = columns.setting(l1_ratio, "l1_ratio", 0, "between 0 and 1", lambda ratio: (ratio >= 0) & (ratio <= 1))
    lam = options.get("lam")
    lam = (
        None
        if lam is None
        else columns.setting(lam, "lam", 1, "finite and not negative", lambda lam: (lam >= 0) & (lam < np.inf))
    )
    cv = options.get("cv")
    by_label = cv is not None and (np.ndim(cv) > 0 or (isinstance(cv, str) and cv != "loo"))
    given = (lam, l1_ratio, options.get("penalty_factor"))
    sample = read(X, y, options, {"cv": PerRow(cv if by_label else None, "label")}, wide=True, settings=given)

    coding = sample.codings[0]
    factors = _penalty_factors(options.get("penalty_factor"), coding)
    mix = "net" if is_traced(l1_ratio) or 0 < l1_ratio < 1 else "lasso" if l1_ratio == 1 else "ridge"
    wide = len(coding.names) > sample.n + 128
    settings = Settings(family.model, coding.intercept, _flag(options.get("standardize", True)), mix, wide)
    response, outcome = family.outcome(sample)
    sample = dataclasses.replace(sample, outcome=outcome)
    rows = sample.rows(response, penalized=True)
    rows = rows._replace(weights=pvary(rows.weights, (rows, lam, l1_ratio, factors)))
    length = sample.layout.run_length(256)
    data, sums = prepare(settings, rows, length)
    free = None if is_traced(factors) else tuple(np.flatnonzero(factors == 0).tolist())
    problem = paths.Problem(data, sums, factors, l1_ratio, settings, free)

    if isinstance(cv, str) and not by_label and (mix != "ridge" or not settings.gaussian):
        raise InputError("cv='loo' is exact only for a Gaussian ridge. Give a number of folds.")
    # A training sample needs a positive outcome, and in a binary model a zero too.
    classes = [response > 0] * (not settings.gaussian) + [response == 0] * (
        Capability.BINARY in family.model.capabilities
    )
    folds = (
        cv
        if cv is None or (isinstance(cv, str) and not by_label)
        else assign_folds(sample, cv, whole_number("seed", options.get("seed", 0), 0), length, *classes)
    )
    title = {"lasso": "Lasso", "ridge": "Ridge", "net": "Elastic net"}[mix] + f", {family_name}" * (
        not settings.gaussian
    )
    predictor = PathPredictor.of(settings.model, sample)
    info = Info(title, coding.names, predictor=predictor, outcome=outcome, weights=sample.weight_options())
    state = PathState(sample, rows, problem, _fit_path, family.unpenalized)
    return _fit_path(info, state, _grid(problem, sample, options) if lam is None else _given(lam, options), folds)


def lasso(X: Any, y: Any = None, **options: Unpack[PathOptions]) -> Path:
    """Minimize `RSS / 2n + lam |b|_1`: `elastic_net` with `l1_ratio=1`.

    >>> path = je.lasso("lwg ~ k5 + k618 + age + wc + hc + inc", je.datasets.mroz(), cv=10)
    >>> path.at("1se").refit().names
    ('Intercept', 'wc[T.yes]')
    """
    check_options(options, PathOptions)
    return elastic_net(X, y, l1_ratio=1.0, **options)


def ridge(X: Any, y: Any = None, **options: Unpack[PathOptions]) -> Path:
    """Minimize `RSS / 2n + lam |b|² / 2`: `elastic_net` with `l1_ratio=0`. `cv="loo"` is exact leave-one-out.

    >>> je.ridge("lwg ~ k5 + age + wc + inc", je.datasets.mroz(), cv="loo").cv.error.shape
    (100,)
    """
    check_options(options, PathOptions)
    return elastic_net(X, y, l1_ratio=0.0, **options)


def _flag(standardize: Any) -> bool:
    if not isinstance(standardize, (bool, np.bool_)):
        raise InputError(f"standardize must be True or False, not {standardize!r}.")
    return bool(standardize)


def _penalty_factors(given: Any, coding: Any) -> Any:
    """Return a factor for each column. A dict names terms or columns, and the rest have one."""
    first = int(coding.intercept)
    names, terms = coding.names[first:], coding.terms[first:]
    if hasattr(given, "items"):
        named = dict(given.items())
        if stray := set(named) - {*names, *terms}:
            raise InputError(
                f"penalty_factor names {listing(sorted(map(str, stray)))}, but the terms are {listing(names)}."
            )
        given = [named.get(name, named.get(term, 1.0)) for name, term in zip(names, terms, strict=True)]
    if not names:
        raise InputError("A penalized model needs a regressor besides the intercept.")
    rule = "finite and not negative"
    factors = (
        np.ones(len(names))
        if given is None
        else columns.setting(given, "penalty_factor", 1, rule, lambda f: (f >= 0) & (f < np.inf))
    )
    if factors.shape != (len(names),):
        raise InputError(
            f"penalty_factor has {factors.size} values, but there are {len(names)} columns besides the intercept."
        )
    return namespace(factors)[0].pad(factors, (first, 0)).astype(real())


def _given(lam: Any, options: Any) -> Any:
    if "n_lam" in options or options.get("lam_ratio") is not None:
        raise InputError("n_lam and lam_ratio shape the automatic grid, so they cannot be given along with lam.")
    if lam.size > MAX_LAMBDAS:
        raise InputError(f"lam may have at most {MAX_LAMBDAS:,} values.")
    return lam


def _grid(problem: paths.Problem, sample: Sample, options: Any) -> Any:
    count = whole_number("n_lam", options.get("n_lam", 100), 1)
    if count > MAX_LAMBDAS:
        raise InputError(f"n_lam must be at most {MAX_LAMBDAS:,}.")
    smallest = options.get("lam_ratio")
    if smallest is None:
        xp, nobs = namespace(sample.nobs())
        smallest = xp.where(nobs < len(problem.factors) - problem.settings.intercept, 0.01, 1e-4)
    smallest = columns.setting(smallest, "lam_ratio", 0, "between 0 and 1", lambda ratio: (ratio > 0) & (ratio < 1))
    grid = paths.automatic_grid(problem, count, smallest)
    if not is_traced(grid) and not np.asarray(grid)[0] > 0:
        raise InputError("There is no automatic grid: no penalized term has anything to explain. Give lam.")
    return grid


def _fit_path(info: Info, state: PathState, lam: Any, folds: Any) -> Path:
    xp, lams = namespace(lam)
    lams = lams.reshape(-1)
    order = xp.argsort(-lams)
    solved = solve_path(state.problem.checked(lams), state.rows, lams[order], folds)
    xp, solved, back = namespace(solved, xp.argsort(order))
    coefs, status, working, validation = jax.tree.map(lambda leaf: leaf[back], solved)
    if not is_traced(status, lams):
        _report(np.asarray(status), np.asarray(lams))
    measure = "mean squared error" if state.problem.settings.gaussian else "deviance"
    cv = None if validation is None else CrossValidation(lams, validation[0], validation[1], measure)
    path = Path(
        lams,
        coefs,
        status,
        state.sample.nobs(),
        np.int64(state.sample.n_dropped),
        cv,
        info,
        False,
        state.sample.learned,
    )
    path = dataclasses.replace(path, _state=dataclasses.replace(state, working=working))
    path = path.pick(np.int64(0)) if np.ndim(lam) == 0 else path
    return path if is_traced(path) else dataclasses.replace(jax.device_put(path), _state=path._state)


def _report(status: np.ndarray, lams: np.ndarray) -> None:
    if (status == Status.BAD_INPUT).any():
        raise InputError("The data holds values so large that they overflow.")
    reasons = {
        Status.SEPARATED: "Terms that have no penalty give perfect separation, in the sample or in a fold,",
        Status.MAX_ITER: "The solver did not converge",
    }
    failed = {reason: lams[status == code] for code, reason in reasons.items()}
    warn(
        [
            f"{reason} at lam = {listing((f'{v:.4g}' for v in values), 4)}."
            for reason, values in failed.items()
            if len(values)
        ]
    )
