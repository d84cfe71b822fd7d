"""Large fits, whose sums over rows are shared among threads."""

import numpy as np
import pytest
from scipy.special import expit
from support import close
from threadpoolctl import threadpool_info

import jaxecon as je
from jaxecon.rows import reduction
from jaxecon.runtime import platform


@pytest.fixture
def large(monkeypatch):
    """Rows sorted by a regressor, in blocks that three threads share unevenly."""
    monkeypatch.setattr(platform, "cores", lambda: 3)
    monkeypatch.setattr(reduction, "_BLOCKS_PER_THREAD", 1)
    rng = np.random.default_rng(0)
    X = rng.normal(size=(20_011, 16)) + 3
    X[:, 0].sort()
    return X, X[:, 0] - X[:, 1] + rng.logistic(size=len(X))


def test_least_squares_with_a_collinear_column(large):
    X, y = large
    design = np.column_stack([np.ones(len(X)), X[:, :-1]])
    solver = np.linalg.pinv(design)
    X[:, -1] = X[:, 0] + X[:, 1]
    with pytest.warns(je.EstimationWarning, match="x16"):
        fit = je.ols(X, y, vcov="HC0")
    close(fit.coef[:-1], solver @ y)
    close(fit.se[:-1], np.linalg.norm(solver * (y - design @ (solver @ y)), axis=1))


def test_logit_solves_its_score_equations(large):
    X, y = large[0], large[1] > 0
    fit, design = je.logit(X, y), np.column_stack([np.ones(len(X)), X])
    p = expit(design @ np.asarray(fit.coef))
    assert np.abs((y - p) @ design).max() < 1e-8
    close(fit.vcov, np.linalg.inv(design.T * (p * (1 - p)) @ design))
    close(je.margins(fit, "x1").coef, fit.coef[1] * (p * (1 - p)).mean())


@pytest.mark.slow
@pytest.mark.parametrize("method", ["bfgs", "bhhh"])
def test_other_methods_take_the_same_steps_as_on_one_thread(large, monkeypatch, method):
    X, y = large[0], large[1] > 0
    with pytest.warns(je.EstimationWarning, match="max_iter"):
        shared = je.logit(X, y, method=method, max_iter=2)
        monkeypatch.setattr(platform, "cores", lambda: 1)
        close(shared.coef, je.logit(X, y, method=method, max_iter=2).coef)


@pytest.mark.slow
def test_separation_in_one_threads_share(large):
    X, y = large[0], large[1] > 0
    X[:, -1], y[-5:] = np.arange(len(X)) >= len(X) - 5, True
    with pytest.warns(je.EstimationWarning, match="separation in 5 rows"):
        fit = je.logit(X, y)
    close(fit.coef[:-1], je.logit(X[:-5, :-1], y[:-5]).coef)


def test_a_study_leaves_the_blas_threads_as_they_were():
    import scipy.linalg  # noqa: F401  (a study loads its BLAS)

    before = threadpool_info()
    je.simulate(lambda key: je.random.normal(key), 10)
    assert threadpool_info() == before
