import warnings

import jax
import numpy as np
import pytest
from scipy.optimize import linprog
from support import close

import jaxecon as je

pytestmark = pytest.mark.accuracy


def separated_rows(X, y):
    """Find by linear programming the rows that some direction predicts perfectly."""
    signed = np.c_[np.ones(len(y)), X] * (2 * y - 1)[:, None]
    n, k = signed.shape
    bounds = [(None, None)] * k + [(0, 1)] * n
    return linprog(np.r_[np.zeros(k), -np.ones(n)], np.c_[-signed, np.eye(n)], np.zeros(n), bounds=bounds).x[k:] > 0.5


def small_problems(count, n=16):
    rng = np.random.default_rng(0)
    X = rng.integers(-2, 3, (count, n, 3)) * [1.0, 0.1, 1.0]
    X[::2, :, 0] += rng.normal(size=(count // 2, n))
    X[::3, :, 2] = rng.random((-(-count // 3), n)) < 0.2
    X[:, :2, 2] = [0, 1]
    y = 1.0 * (X @ [1.0, 4.0, 1.0] + rng.logistic(size=(count, n)) > 0)
    y[:, 2:4] = [0, 1]
    return X, y


@pytest.mark.parametrize("estimator", [je.logit, je.probit, je.cloglog])
def test_a_batch_agrees_with_linear_programming(estimator):
    X, y = small_problems(200)
    batch = jax.jit(jax.vmap(estimator))(X, y)
    rows = [separated_rows(*problem) for problem in zip(X, y, strict=True)]
    assert 40 < sum(map(np.any, rows)) < 160
    assert np.asarray(batch.status).tolist() == [je.Status.SEPARATED if r.any() else je.Status.OK for r in rows]
    for lane, gone in enumerate(rows):
        design = np.c_[np.ones(16), X[lane]][~gone]
        pinned = np.isclose(np.diag(np.linalg.pinv(design) @ design), 1)
        assert (np.isfinite(batch.coef[lane]) == pinned).all()
        if pinned.any():
            with warnings.catch_warnings(action="ignore"):
                rest = estimator(X[lane], y[lane], freq_weights=~gone) if len(design) >= 4 else batch[lane]
            close(np.asarray(batch.coef[lane])[pinned], np.asarray(rest.coef)[pinned], 1e-6, 1e-8)


def test_complete_separation_across_a_narrow_gap(d):
    x = np.r_[d.x, -1e-6, 1e-6]
    with pytest.warns(je.EstimationWarning, match="separation.*Intercept, x1"):
        fit = je.logit(x, x > 0)
    assert fit.status == je.Status.SEPARATED and np.isnan(fit.coef).all() and not fit.converged
    close(fit.fitted, x > 0)


def test_partial_separation_gives_the_limits(d):
    data = d.assign(b=d.b.mask(d.f == "c", 1), time=1.7e9 + 86400 * d.x)
    with pytest.warns(je.EstimationWarning, match=r"separation.*f\[T.c\]") as caught:
        fit = je.probit("b ~ time + f", data, weights=np.where(d.f == "c", 1e-9, 1), vcov="classical")
    assert len(caught) == 1
    rest = je.probit("b ~ time + f", data[d.f != "c"])
    close([*fit.coef, *fit.se, fit.loglik], [*rest.coef, np.nan, *rest.se, np.nan, rest.loglik], 1e-7, nan=True)
    close(fit.predict(data), rest.predict(data.assign(f=d.f.mask(d.f == "c"))), 1e-7, nan=True)
    effects = je.margins(fit)
    close([effects.coef[0], effects.coef[2]], [je.margins(rest).coef[0], np.nan], 1e-6, nan=True)


def test_collinearity_is_not_mistaken_for_separation(d):
    with pytest.warns(je.EstimationWarning, match="collinear.*twice"):
        fit = je.logit("b ~ x + twice + z", d.assign(twice=2 * d.x))
    assert fit.converged
    close(np.delete(np.asarray(fit.se), 2), je.logit("b ~ x + z", d).se)


@pytest.mark.parametrize("size", [1e2, 1e5, 1e9, 1e13])
@pytest.mark.parametrize("estimator", [je.logit, je.probit, je.loglog])
def test_an_extreme_row_on_the_right_side_changes_nothing(d, estimator, size):
    fit, plain = estimator(np.r_[d.x, size], np.r_[d.b, 1]), estimator(d.x, d.b)
    assert fit.converged
    close([*fit.coef, *fit.se], [*plain.coef, *plain.se], 1e-7)


@pytest.mark.parametrize("overlap", [1e-2, 1e-7])
def test_one_overlapping_pair_is_enough_for_an_estimate(d, overlap):
    x, y = np.r_[d.x, -overlap, overlap], np.r_[d.x > 0, 1, 0]
    fit = je.logit(x, y)
    assert fit.converged
    close(np.c_[np.ones(len(x)), x / overlap].T @ fit.resid, [0, 0], atol=1e-8)


def test_own_likelihood_reports_separation(d):
    with pytest.warns(je.EstimationWarning, match="separation"):
        fit = je.mle(lambda b, x, y: -je.losses.logit(b[0] + b[1] * x, y), np.zeros(2), d.x, d.x > 0)
    assert not fit.converged
