"""What follows a fit is the same eager, traced, in a study and after pickling, and its derivatives are right."""

import copy
import pickle
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from estimators import ESTIMATORS, PATHS, N, X, cases
from support import close, lane

import jaxecon as je

CLUSTERS = np.arange(N) // 6
FITS = [name for name in ESTIMATORS if name not in PATHS]


def table(result):
    return jnp.concatenate([result.coef, result.se, result.confint().ravel()])


def inference(name, fit):
    """Return the numbers of everything that follows this estimator's fit without resampling."""
    model = ESTIMATORS[name]
    if name in PATHS:
        return {"predict": fit.predict(X[:4]), "bic": fit.bic, "refit": fit.refit().coef}
    rows = 3 if name == "conditional_logit" else 1
    clustered = fit.with_vcov(je.Cluster(CLUSTERS.repeat(rows)))
    found = {
        "other vcov": table(fit.with_vcov(model.other_vcov)),
        "clustered": table(clustered),
        "wald": je.wald(clustered, (np.eye(len(fit.names))[model.slopes[0]], 0.5)).pvalue,
        "delta": table(je.delta(fit, lambda b: b[0] * b[1])),
        "influence": fit.influence,
    }
    if model.predicts:
        found |= {"predictions": table(fit.predictions()), "fitted": fit.fitted}
    if model.has_variables:
        found |= {"margins": table(je.margins(fit)), "index": fit.predict(kind="index")}
    return found


def resampling(name, fit):
    kinds = ["pairs", "bayesian"] + ["residual", "wild"] * ESTIMATORS[name].least_squares
    return {kind: je.bootstrap(fit, 6, kind, seed=2).draws for kind in kinds}


def same(got, want, rtol=1e-6):
    assert got.keys() == want.keys()
    for part in want:
        close(got[part], want[part], rtol, 1e-9)


@pytest.mark.parametrize("name", cases(ESTIMATORS))
def test_a_batch_and_a_study_equal_eager_calls(name):
    fit, outcomes = ESTIMATORS[name][:2]

    def experiment(key):
        which = jax.random.bernoulli(key).astype(int)
        return which, inference(name, fit(X, jnp.asarray(outcomes)[which]))

    eager = [inference(name, fit(X, y)) for y in outcomes]
    batch = jax.jit(jax.vmap(lambda X, y: inference(name, fit(X, y))))(np.stack([X, X]), outcomes)
    which, draws = je.simulate(experiment, 6).draws
    assert set(which) == {0, 1}
    for j, want in enumerate(eager):
        same(lane(batch, j), want)
        same(lane(draws, list(which).index(j)), want)


@pytest.mark.parametrize("name", cases(name for name in FITS if name != "quantile"))
def test_influence_gives_hc0_and_leverage_counts_the_coefficients(name):
    fit = ESTIMATORS[name].fit(X, ESTIMATORS[name].outcomes[0])
    close(fit.influence.T @ fit.influence, fit.with_vcov("HC0").vcov, 1e-8, 1e-13)
    close(fit.leverage.sum(), fit.nobs - fit.df_resid)


@pytest.mark.parametrize("name", ["ols", "logit"])
def test_influence_is_the_derivative_in_a_rows_weight(name):
    fit, (y, _) = ESTIMATORS[name][:2]
    close(fit(X, y).influence.T, jax.jit(jax.jacrev(lambda w: fit(X, y, weights=w).coef))(np.ones(N)), 1e-7, 1e-12)


@pytest.mark.parametrize("name", cases(FITS))
def test_traced_bootstraps_equal_eager_ones(name):
    fit, outcomes = ESTIMATORS[name][:2]
    batch = jax.jit(jax.vmap(lambda y: resampling(name, fit(X, y))))(outcomes)
    same(lane(batch, 1), resampling(name, fit(X, outcomes[1])))


@pytest.mark.parametrize("name", cases(ESTIMATORS))
def test_a_pickle_and_a_copy_do_all_that_the_fit_does(name):
    fit = ESTIMATORS[name].fit(X, ESTIMATORS[name].outcomes[0])
    for twin in (pickle.loads(pickle.dumps(fit)), copy.deepcopy(fit)):
        same(inference(name, twin), inference(name, fit), 1e-12)
        assert str(twin) == str(fit)


@pytest.mark.slow
@pytest.mark.parametrize("name", ESTIMATORS)
def test_forward_and_reverse_derivatives_equal_finite_differences(name):
    fit, outcomes = ESTIMATORS[name][:2]
    direction = np.random.default_rng(1).normal(size=X.shape)

    def numbers(t):
        found = fit(X + t * direction, outcomes[0])
        parts = inference(name, found)
        if name not in PATHS:
            parts["bootstrap"] = je.bootstrap(found, 4).se
        return {part: jnp.ravel(v) @ np.cos(np.arange(jnp.size(v))) for part, v in parts.items()}

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", je.EstimationWarning)
        differences = jax.tree.map(lambda up, down: (up - down) / 2e-6, numbers(1e-6), numbers(-1e-6))
    forward = jax.jit(jax.jacfwd(numbers))(0.0)
    for part, want in differences.items():
        close(forward[part], want, 5e-4, 1e-5)
    close(jax.jit(jax.grad(lambda t: sum(numbers(t).values())))(0.0), sum(forward.values()), 1e-7)
