"""Eager, traced and batched fits agree on hard data, on both sides of each size at which the route changes."""

import functools
import warnings

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import close, lane, seeded

import jaxecon as je

pytestmark = pytest.mark.accuracy
ESTIMATORS = {
    "ols": (functools.partial(je.ols, vcov="HC1"), lambda rng, index: index + rng.normal(size=len(index))),
    "logit": (je.logit, lambda rng, index: 1.0 * (index + rng.logistic(size=len(index)) > 0)),
    "poisson": (functools.partial(je.poisson, vcov="HC0"), lambda rng, index: 1.0 * rng.poisson(np.exp(index))),
}
# Columns: 8 and 12 change how X'WX is formed, 14 how a batch is inverted, 32 how one matrix is, and 48 the padding.
# Rows: 4,096 with 2**18 entries make several blocks, and 32,768 a start from a subsample.
SIZES = [(60, 3), (90, 7), (90, 8), (120, 11), (120, 12), (150, 13), (150, 14), (300, 30), (300, 31), (400, 48)]
SIZES += [(4096, 64), (4097, 64), (32_768, 3), (32_769, 3), (70_000, 3)]


def hard(seed, kind, n, k, outcome):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, k))
    y = outcome(rng, 0.5 * X[:, 0] - 0.3 * X[:, 1])
    if kind == "units":
        X = (X + rng.choice([0, 1e4], k)) * 10.0 ** rng.integers(-8, 9, k)
    elif kind == "nearly collinear":
        X[:, -1] = X[:, 0] + 1e-5 * X[:, -1]
    elif kind == "collinear":
        X[:, -1] = X[:, 0] - 2 * X[:, 1]
    elif kind == "outlier":
        X[-1, 0] = 9999
    elif kind == "rare dummy":
        X[:, -1] = np.arange(n) < 3
        y[:3] = 0
    return X, y


@functools.cache
def batched(name):
    return jax.jit(jax.vmap(ESTIMATORS[name][0]))


KINDS = ["units", "nearly collinear", "collinear", "outlier", "rare dummy"]


@pytest.mark.parametrize("name", ESTIMATORS)
@pytest.mark.parametrize(
    ("n", "k"), [pytest.param(*size, marks=() if size == SIZES[0] else pytest.mark.slow) for size in SIZES]
)
def test_every_lane_equals_its_eager_fit(name, n, k):
    fit, outcome = ESTIMATORS[name]

    @settings(seeded, max_examples=10 if n < 1000 else 3)
    @given(st.integers(0, 999), st.permutations(KINDS))
    def check(seed, kinds):
        samples = [hard(seed, kind, n, k, outcome) for kind in kinds]
        batch = batched(name)(*map(np.stack, zip(*samples, strict=True)))
        for j, (X, y) in enumerate(samples):
            with warnings.catch_warnings(action="ignore", category=je.EstimationWarning):
                got, want = lane(batch, j), fit(X, y)
            assert int(got.status) == int(want.status) and int(want.status) in (je.Status.OK, je.Status.SEPARATED)
            known = np.isfinite(want.se)
            assert known[:-1].all() and (np.isfinite(got.se) == known).all()
            close(got.se[known], want.se[known], 1e-5)
            close((got.coef - want.coef)[known] / want.se[known], np.zeros(known.sum()), 0, 1e-5)

    check()


@pytest.mark.slow
@pytest.mark.parametrize("estimator", [je.poisson, je.negbin, je.cloglog])
@pytest.mark.parametrize("outlier", [9999, -9999])
def test_an_outlier_that_a_subsample_lacks(estimator, outlier):
    rng = np.random.default_rng(1)
    x = rng.normal(size=40_000)
    y = rng.negative_binomial(9, 9 / (9 + np.exp(0.3 * x)))
    y, x[-1] = (y > 0 if estimator is je.cloglog else y), outlier
    start = [0, 0, 0.1] if estimator is je.negbin else [0, 0]
    close(estimator(x, y, vcov="HC0").coef, estimator(x, y, vcov="HC0", start=start).coef, 1e-7)


@pytest.mark.parametrize("dist", ["poisson", pytest.param("negbin", marks=pytest.mark.slow)])
def test_zero_inflation_with_a_dummy_that_covers_only_zeros(dist):
    rng = np.random.default_rng(1)
    x, dummy = rng.normal(size=200), np.arange(200) < 5
    y = rng.negative_binomial(5, 5 / (5 + np.exp(2 + 0.3 * x))) * (rng.random(200) > 0.4) * ~dummy
    with pytest.warns(je.EstimationWarning, match="separation in 5 rows"):
        fit = je.zero_inflated(np.c_[x, dummy], y, dist=dist)
    rest = je.zero_inflated(x[~dummy], y[~dummy], dist=dist)
    close([fit.coef[1], fit.se[1], fit.loglik], [rest.coef[1], rest.se[1], rest.loglik], 1e-6)


def test_a_failed_search_is_not_reported_as_separation(d):
    with pytest.warns(je.EstimationWarning, match="did not converge"):
        fit = je.logit("b ~ x + rare", d.assign(rare=(d.index < 20) & (d.b == 1)), max_iter=2)
    assert fit.status == je.Status.MAX_ITER


@pytest.mark.parametrize(
    ("spoiled", "options"),
    [
        ("X", {}),
        ("y", {}),
        pytest.param("weights", {}, marks=pytest.mark.slow),
        pytest.param("X", {"l1_ratio": 0.5}, marks=pytest.mark.slow),
        pytest.param("X", {"l1_ratio": 0.0}, marks=pytest.mark.slow),
        pytest.param("X", {"family": "binomial"}, marks=pytest.mark.slow),
        pytest.param("wide", {}, marks=pytest.mark.slow),
    ],
)
def test_cross_validation_with_one_extreme_cell(spoiled, options):
    rng, options = np.random.default_rng(1), {"l1_ratio": 1.0} | options
    X, folds, w = rng.normal(size=(60, 200 if spoiled == "wide" else 3)), np.arange(60) % 5, np.ones(60)
    y = X[:, 0] + rng.normal(size=60)
    y = 1.0 * (y > 0) if "family" in options else y
    {"X": X[0], "wide": X[0], "y": y, "weights": w}[spoiled][0] = 999_999_999

    def error(own):
        index = je.elastic_net(X[~own], y[~own], weights=w[~own], lam=0.05, **options).predict(X[own], "index")
        return w[own] @ (
            2 * np.logaddexp(0, (1 - 2 * y[own]) * index) if "family" in options else (y[own] - index) ** 2
        )

    def validated(y):
        return je.elastic_net(X, y, weights=w, lam=[0.1, 0.05], cv=folds, **options).cv.error[1]

    close([validated(y), jax.jit(validated)(y)], [sum(error(folds == f) for f in range(5)) / w.sum()] * 2, 1e-5)


@pytest.mark.parametrize("estimator", [je.ols, lambda X, y: je.logit(X, y > 0), je.lad], ids=["ols", "logit", "lad"])
def test_float32_columns_that_sum_to_one_are_collinear(estimator):
    rng = np.random.default_rng(1)
    shares, y = np.asarray(jax.nn.softmax(rng.normal(size=(81, 4)).astype("float32"))), rng.normal(size=81)
    with pytest.warns(je.EstimationWarning, match="collinear.*x4"):
        fit = estimator(shares, y)
    close(fit.coef, [*estimator(shares[:, :3], y).coef, np.nan], 1e-5, nan=True)
