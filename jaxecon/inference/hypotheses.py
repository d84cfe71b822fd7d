"""Wald, likelihood-ratio and score tests, and the delta method."""

import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxecon.core.delta import estimates, over_batch, propagate, require_fit
from jaxecon.custom.nonlinear import linearized
from jaxecon.custom.rowwise import RowwiseScorer, rowwise_objective
from jaxecon.data.restrictions import read_restrictions, whole_terms
from jaxecon.errors import InputError, Status, listing
from jaxecon.index.loss import IndexScorer
from jaxecon.numerics.distributions import chi2_tail
from jaxecon.numerics.factorizations import qr_factor, solve_upper
from jaxecon.numerics.linalg import inverse, mahalanobis
from jaxecon.results.estimates import Estimates
from jaxecon.results.fit import Fit
from jaxecon.results.test import Test
from jaxecon.rows.blocks import Rows, sum_rows
from jaxecon.rows.passes import row_compiled
from jaxecon.runtime.compiling import compiled
from jaxecon.runtime.control import is_traced, namespace
from jaxecon.runtime.precision import real, tolerance


def _on_coefficients(result: Fit | Estimates, function: Callable[..., Any], coef: Array) -> Any:
    """Call a user's function with the coefficients: as a vector, or by name if it asks for them so."""
    structure = getattr(result.description, "structure", None)

    def by_name() -> Any:
        return dict(zip(map(str, result.names), coef, strict=True)) if structure is None else structure.unflatten(coef)

    with contextlib.suppress(ValueError):  # some built-in functions have no signature
        parameters = inspect.signature(function).parameters.values()
        wanted = [own.name for own in parameters if own.default is own.empty and own.kind is not own.VAR_KEYWORD]
        if len(wanted) > 1 and isinstance(named := by_name(), dict) and set(wanted) <= set(named):
            return function(**{name: named[name] for name in wanted})
    try:
        return function(coef)
    except (TypeError, IndexError, ValueError, AttributeError) as error:
        try:
            return function(by_name())
        except KeyError as missing:
            if not isinstance(missing.args[0], str):
                raise error from None
            raise InputError(f"There is no coefficient {missing}. They are {listing(result.names, 30)}.") from None


def _linearized(fit: Fit | Estimates, function: Callable[..., Any]) -> tuple[Any, Any, tuple[str, ...]]:
    """Return a function's values at the estimate, its Jacobian, and names for the values."""
    names: list[str] = []

    def flat(coef: Array) -> tuple[Array, Array]:
        value = _on_coefficients(fit, function, coef)
        parts = value if isinstance(value, Mapping) else {"": value}
        arrays = {str(key): jnp.asarray(part, real()) for key, part in parts.items()}
        names[:] = [f"{key}[{i}]" if a.ndim else key for key, a in arrays.items() for i in range(a.size)]
        vector = jnp.concatenate([array.ravel() for array in arrays.values()])
        return vector, vector

    # A missing coefficient spoils only the values that depend on it.
    coef = jnp.asarray(fit.coef)
    jacobian, values = jax.jacfwd(flat, has_aux=True)(jnp.where(jnp.isnan(coef), 1, coef))
    values = jnp.where(((jacobian != 0) & jnp.isnan(coef)).any(1), jnp.nan, values)
    return values, jacobian, tuple(f"f{name}" if name[:1] in ("", "[") else name for name in names)


_over_results = functools.partial(over_batch, kinds=(Fit, Estimates))


@_over_results
def delta(fit: Fit | Estimates, function: Callable[..., Any]) -> Estimates:
    """Estimate `function(fit.coef)` with delta-method standard errors. A dict of values names them.

    The function may instead take the coefficients by name: `lambda b: b["age"]`, or `lambda a, b: a / b`.

    >>> fit = je.ols("lwg ~ age + I(age**2)", je.datasets.mroz())
    >>> je.delta(fit, lambda b: {"peak age": -b[1] / (2 * b[2])}).names
    ('peak age',)
    """
    return estimates(fit, *_linearized(fit, function), "Delta method")


@_over_results
def wald(fit: Fit | Estimates, restrictions: Any) -> Test:
    """Test restrictions on a fit, or on any estimates, with their covariance: F where the table has t, else chi-square.

    They are text such as `"a + b = 1, c = 0"`, whole terms such as `"C(year)"`, a pair `(R, r)`, or a function of
    `coef` that is zero under the null.

    >>> fit = je.logit("lfp ~ k5 + k618 + age", je.datasets.mroz())
    >>> je.wald(fit, "k5 = k618").df.item()
    1
    """
    names, tested = tuple(map(str, fit.names)), None
    if callable(restrictions):
        excess, jacobian, _ = _linearized(fit, restrictions)
    else:
        if (members := whole_terms(restrictions, names, _terms_of(fit, names))) is not None:
            restrictions, tested = np.eye(len(names))[members], _not_dropped(fit)[members]
        xp, (jacobian, target), coef = namespace(read_restrictions(restrictions, names), fit.coef)
        jacobian = jacobian if tested is None else jacobian * tested[:, None]
        excess = xp.where(jacobian == 0, 0, jacobian * coef).sum(1) - target
    tested = np.ones(len(jacobian), bool) if tested is None else tested
    loading, inner, df = propagate(fit, jacobian)
    stat = _wald_statistic(excess, jacobian, loading, inner, tested, getattr(fit, "stats", {}).get("noise"))
    if not is_traced(stat) and np.isnan(stat):
        _explain_undefined(fit, np.asarray(jacobian), np.asarray(tested))
    xp, stat, df, count = namespace(stat, df, tested.sum())
    return Test(stat, count, "Wald test") if df is None else Test(stat / count, (count, df.min()), "Wald test")


def _terms_of(result: Fit | Estimates, names: tuple[str, ...]) -> tuple[str, ...]:
    predictor = getattr(result.description, "predictor", None)
    return (
        tuple(re.sub(r"\[[^\]]*\]", "", name) for name in names) if predictor is None else predictor.coefficient_terms()
    )


def _not_dropped(result: Fit | Estimates) -> Any:
    """Mark the coefficients that a test of their term counts: all but those dropped as collinear."""
    xp, coef, status = namespace(result.coef, getattr(result, "status", Status.SEPARATED))
    return ~xp.isnan(coef) | (status != int(Status.OK))


@compiled()
def _wald_statistic(
    excess: Array, jacobian: Array, loading: Array, inner: Array, tested: Array, noise: Array | None
) -> Array:
    # Orthonormal restrictions test the same thing, without the squared condition number of R V R'.
    # The statistic is the same after any fixed recombination, so the one that is chosen needs no derivative.
    scale = jnp.sqrt(jnp.maximum(jnp.diagonal(inner), jnp.finfo(inner.dtype).tiny))
    r = qr_factor(jnp.concatenate([(loading * scale).T, jnp.diag(1.0 * ~tested)]))
    independent = jnp.all(jnp.abs(jnp.diagonal(r)) > tolerance(1e-11) * jnp.linalg.norm(r, axis=0))
    mix = solve_upper(r, jnp.eye(len(r), dtype=r.dtype)).T
    rotated = mix @ loading
    stat = mahalanobis(mix @ excess, rotated @ inner @ rotated.T, tested)
    if noise is not None:  # a perfect fit rejects for certain, unless the restrictions hold to rounding
        rounding = jnp.all(jnp.abs(excess) <= jnp.abs(jacobian) @ noise)
        stat = jnp.where(noise.any(), jnp.where(rounding, jnp.nan, jnp.inf), stat)
    return jnp.where(independent & tested.any(), stat, jnp.nan)


def _explain_undefined(fit: Fit | Estimates, jacobian: np.ndarray, tested: np.ndarray) -> None:
    lacking = (jacobian != 0).any(0) & np.isnan(np.asarray(fit.se))
    if lacking.any():
        terms = listing(name for name, flag in zip(fit.names, lacking, strict=True) if flag)
        raise InputError(f"The restrictions involve {terms}, for which the fit has no estimate or no standard error.")
    if not tested.any():
        raise InputError("Every coefficient of the term was dropped as collinear, so there is nothing to test.")
    if not np.any(getattr(fit, "stats", {}).get("noise", 0)):
        raise InputError(
            "The restrictions are rank-deficient under this covariance: some are redundant or fixed by constraints, "
            "they are not finite at the estimate, or there are more of them than clusters."
        )


def _nested(restricted: Fit, full: Fit, test: str) -> tuple[Any, Any]:
    """Return the number of restrictions, and whether the two fits can be compared."""
    for fit in (restricted, full):
        require_fit(fit, test)
        if not hasattr(fit, "loglik"):
            raise InputError(
                f"{test} needs a likelihood, which this model ({fit.info.title}) does not have. Use je.wald."
            )
    if restricted.info.family != full.info.family:
        raise InputError(f"{test} cannot compare {restricted.info.title} with {full.info.title}.")
    xp, first, second = namespace(*((f.nobs, f.stats["n_params"], f.status) for f in (restricted, full)))
    df, same = second[1] - first[1], first[0] == second[0]
    if restricted._state is not None and full._state is not None:
        same = same & _same_rows(restricted._state, full._state)
    if not is_traced(same) and not np.all(same):
        raise InputError(
            f"{test} needs two fits of the same outcome on the same rows with the same weights; these have "
            f"{np.max(first[0])} and {np.max(second[0])} observations. Drop rows with missing values beforehand."
        )
    if xp is np and np.any(df <= 0):
        raise InputError(f"{test} takes the restricted fit first, and it must have fewer free parameters.")
    ended = [(status == int(Status.OK)) | (status == int(Status.SEPARATED)) for status in (first[2], second[2])]
    if xp is np and np.ndim(df) == 0 and not all(ended):
        raise InputError(f"{test} needs two fits that converged.")
    return df, same & (df > 0) & ended[0] & ended[1]


def _same_rows(first: Any, second: Any) -> Any:
    samples = first.sample, second.sample
    if samples[0].n != samples[1].n:
        return False
    masks = [sample.kept for sample in samples if sample.kept is not None]
    if len(masks) == 2 and len(masks[0]) == len(masks[1]) and not np.array_equal(*masks):
        return False

    def identity(state: Any) -> list[Any]:
        vectors = [state.sample.vectors.get(name, np.ones(state.sample.n)) for name in ("weights", "freq_weights")]
        return [*vectors, getattr(state.sample.y, "codes", state.sample.y)]

    pairs = [(a, b) for a, b in zip(identity(first), identity(second), strict=True) if a is not None and b is not None]
    xp, pairs = namespace(pairs)
    return xp.all(xp.stack([xp.all(a == b) for a, b in pairs]))


def _refuse_pseudo_likelihood(fit: Fit, test: str) -> None:
    if fit.info.family == "likelihood" and "weights" in fit.info.weighting.split():
        raise InputError(f"{test} is not valid under sampling weights. Use je.wald.")
    if not fit.info.vcov_name.startswith(("classical", "expected", "outer")):
        raise InputError(
            f"{test} assumes the likelihood is right, but the fit's covariance is {fit.info.vcov_name}. "
            "Use je.wald, or compare fits with vcov='classical'."
        )


def lr_test(restricted: Fit, full: Fit) -> Test:
    """Compare two nested fits on the same rows: `2 (loglik of full - loglik of restricted)` is chi-square.

    If only the full model has a dispersion `alpha`, it is an equal mixture of that and one with a degree less.

    >>> mroz = je.datasets.mroz()
    >>> je.lr_test(je.logit("lfp ~ k5", mroz), je.logit("lfp ~ k5 + age + wc", mroz)).df.item()
    2
    """
    df, comparable = _nested(restricted, full, "lr_test")
    _refuse_pseudo_likelihood(full, "lr_test")
    xp, low, high, comparable = namespace(restricted.loglik, full.loglik, comparable)
    nested = high - low >= -tolerance(1e-9) * (1 + xp.abs(low))
    if xp is np and np.ndim(nested) == 0 and not nested:
        raise InputError("The restricted fit has the higher likelihood, so the models are not nested.")
    stat = xp.where(comparable & nested, xp.maximum(2 * (high - low), 0), xp.nan)
    if "at_boundary" not in full.stats or "at_boundary" in restricted.stats:
        return Test(stat, df, "Likelihood-ratio test")
    # Under the null the dispersion is estimated at zero half of the time (Self and Liang).
    inside = xp.where(df > 1, chi2_tail(stat, xp.maximum(df - 1, 1)), 0)
    pvalue = xp.where(stat <= tolerance(1e-12) * xp.abs(low), 1, (inside + chi2_tail(stat, df)) / 2)
    return Test(stat, df, "Likelihood-ratio test, with alpha = 0 on its boundary", pvalue, "chibar2")


def score_test(restricted: Fit, full: Fit) -> Test:
    """Test a restriction by the full model's score and observed information at the restricted estimate.

    The full model must reproduce the restricted one: by its columns for a regression, and by coefficient names,
    the absent ones being zero, for `nls` and `mle`.

    >>> mroz = je.datasets.mroz()
    >>> test = je.score_test(je.logit("lfp ~ k5", mroz), je.logit("lfp ~ k5 + age + wc", mroz))
    """
    df, comparable = _nested(restricted, full, "score_test")
    _refuse_pseudo_likelihood(full, "score_test")
    small, large = restricted.state("score_test"), full.state("score_test")
    if full.info.structure is not None:
        point = _by_name(restricted, full)
    else:
        if restricted.info.predictor.model != full.info.predictor.model:
            raise InputError(f"score_test cannot compare {restricted.info.title} with {full.info.title}.")
        same_shape = small.rows.weights.shape == large.rows.weights.shape
        rows = small.rows if same_shape else _on_layout(small.rows, small.sample.layout, large.sample.layout)
        point = _reproduce(small.optimum.scorer, rows, large.optimum.scorer, large.rows, large.optimum.keep)
    least_squares = full.info.family == "least squares"
    scorer, rows = large.optimum.scorer, large.rows
    if large.problem is not None and least_squares:
        rows = linearized(large.problem, point, rows._replace(X=large.sample.designs, y=large.response))
        point = scorer.theta
    stat, value = _score_statistic(scorer, rows, large.optimum.keep, point, least_squares)
    xp, stat, value, target, comparable = namespace(stat, value, restricted.objective, comparable)
    nested = xp.abs(value - target) <= tolerance(1e-7) * xp.abs(target)
    if xp is np and not nested:
        raise InputError("The full model cannot reproduce the restricted fit, so the models are not nested.")
    return Test(xp.where(comparable & nested, stat, xp.nan), df, "Score test")


def _by_name(restricted: Fit, full: Fit) -> Any:
    if stray := set(restricted.names) - set(full.names):
        raise InputError(f"The full model has no coefficient {listing(sorted(stray))}, so the models are not nested.")
    placing = np.array([[name == other for other in restricted.names] for name in full.names], real())
    return placing @ restricted.coef


def _on_layout(rows: Rows, old: Any, new: Any) -> Rows:
    return jax.tree.map(lambda leaf: new.pack(old.unpack(leaf), leaf.dtype), rows)


@compiled()
def _reproduce(small: IndexScorer, small_rows: Rows, large: IndexScorer, rows: Rows, keep: Array) -> Array:
    """Return the full model's working coefficients that give the restricted fit's margins."""

    def term(block: Rows) -> tuple[Array, Array]:
        view = large.loss.view(block)
        wanted = small.loss.margins(small.loss.view(block.extra).at(small.theta), block.extra)
        shortfall = (wanted - large.loss.margins(view.at(large.theta), block)) * block.weights
        design = large.loss.margin_design(block) if large.loss.basis is None else view.dense()
        return jnp.einsum("cpn,cqn->pq", design * block.weights, design), jnp.einsum("cpn,cn->p", design, shortfall)

    moments, target = sum_rows(term, rows._replace(extra=small_rows))
    return large.theta + inverse(moments, keep) @ target


@row_compiled("least_squares")
def _score_statistic(scorer: Any, rows: Rows, keep: Array, point: Array, least_squares: bool) -> tuple[Array, Array]:
    """Return the statistic, and the full model's objective at the point."""
    rowwise = isinstance(scorer, RowwiseScorer)
    objective = rowwise_objective(scorer.loss, rows, True) if rowwise else scorer.loss.objective(rows)
    value, gradient, hessian, _ = objective.newton(point)
    value += 0 if rowwise else scorer.loss.model.summed_constant(rows)
    stat = mahalanobis(gradient, hessian, keep)
    return (stat * rows.counts.sum() / (2 * value), 2 * value) if least_squares else (stat, value)
