import jax
import numpy as np
import pytest
from support import R, close, same_fit

import jaxecon as je

MODEL = "~ x + z + f + o + h"
OUTCOMES = {"gaussian": "y", "binomial": "b", "poisson": "count"}
MEANS = {"gaussian": lambda u: u, "binomial": lambda u: 1 / (1 + np.exp(-u)), "poisson": np.exp}


@pytest.mark.parametrize("family", OUTCOMES)
def test_agrees_with_glmnet(d, family):
    ratio, want = 1 if family == "gaussian" else 0.6, R[f"glmnet_{family}"]
    lam = [0.2, 0.1, 0.05, 0.02, 0.005]
    path = je.elastic_net(
        OUTCOMES[family] + MODEL,
        d,
        l1_ratio=ratio,
        lam=lam,
        family=family,
        weights="w",
        offset="o",
        cv=d.g % 4,
    )
    close(path.coef, want["coef"], 1e-6, 1e-8)
    assert ((np.ravel(path.coef) == 0) == (np.array(want["coef"]) == 0)).all()
    close([*path.cv.error, *path.cv.se], [*want["error"], *want["se"]], 1e-6)


def awkward_design(n, p):
    rng = np.random.default_rng(p)
    X = rng.normal(size=(n, p)) + rng.normal(size=(n, 1))
    X[:, 1], X[:, 2], X[:, 4] = X[:, 0], 0.1, X[:, 3] + 1e-6 * rng.normal(size=n)
    X[:, 5], X[:, 6] = 1e6 * X[:, 5] + 1e9, X[:, 6] > 1.5
    return X, X[:, 0] - X[:, 3] + X[:, 7] / 2 + rng.normal(size=n)


@pytest.mark.parametrize(
    ("n", "p", "family", "l1_ratio"),
    [
        (80, 30, "gaussian", 1),
        (80, 150, "gaussian", 1),
        (80, 30, "gaussian", 0.3),
        (80, 30, "gaussian", 0),
        (80, 30, "poisson", 1),
        (1500, 30, "binomial", 1),
        (1500, 30, "poisson", 0.5),
        (80, 700, "gaussian", 1),
        (80, 700, "gaussian", 0.1),
        (80, 700, "gaussian", 0),
        (80, 700, "binomial", 1),
        (80, 700, "binomial", 0),
    ],
)
def test_optimality_conditions(n, p, family, l1_ratio):
    X, latent = awkward_design(n, p)
    y = {"gaussian": latent, "binomial": 1.0 * (latent > 0), "poisson": np.floor(np.exp(latent / 2))}[family]
    factors = np.r_[np.ones(7), 0, np.linspace(0.5, 2, p - 8)]
    path = je.elastic_net(X, y, l1_ratio=l1_ratio, family=family, penalty_factor=factors, n_lam=25)
    assert path.converged.all()
    varies = np.arange(p) != 2
    scale, centered = X.std(0)[varies], (X - X.mean(0))[:, varies]
    for lam, coef in zip(np.asarray(path.lam), np.asarray(path.coef), strict=True):
        resid, slopes = y - MEANS[family](coef[0] + X @ coef[1:]), coef[1:][varies] * scale
        pull = centered.T @ resid / (n * scale) - lam * (1 - l1_ratio) * factors[varies] * slopes
        bound = lam * l1_ratio * factors[varies]
        miss = np.where(slopes == 0, np.abs(pull) - bound, np.abs(pull - bound * np.sign(slopes)))
        assert max(miss.max(), abs(resid.mean())) < 1e-8 * lam + 1e-12 and coef[3] == 0
    if l1_ratio:
        assert np.flatnonzero(path.coef[0]).tolist() == [0, 8] and np.count_nonzero(path.coef[1]) > 2


def test_no_penalty_is_the_plain_model(d):
    close(je.lasso("y" + MODEL, d, lam=0).coef, je.ols("y" + MODEL, d).coef)
    path, plain = (
        je.ridge("b ~ 0 + x + z", d, lam=0, family="binomial", standardize=False),
        je.logit("b ~ 0 + x + z", d),
    )
    close([*path.coef, path.bic], [*plain.coef, plain.bic])
    with pytest.warns(je.EstimationWarning, match="separation"):
        assert np.isnan(je.lasso(d.x, d.x > 0, lam=0, family="binomial").coef).all()


@pytest.mark.parametrize("p", [8, 200])
def test_ridge_leave_one_out_and_degrees_of_freedom(p):
    X, y = awkward_design(30, p)
    X = np.delete(X, [2, 5], 1)
    path = je.ridge(X, y, lam=[0.5, 2.0], cv="loo")
    Z, penalty = np.c_[np.ones(30), X / X.std(0)], np.diag(np.r_[0, np.full(p - 2, 30 * 0.5)])
    errors = [
        y[i] - Z[i] @ np.linalg.solve(Z[k].T @ Z[k] + penalty, Z[k].T @ y[k])
        for i, k in enumerate(~np.eye(30, dtype=bool))
    ]
    close(path.cv.error[0], np.mean(np.square(errors)))
    close(path.df[0], np.trace(np.linalg.solve(Z.T @ Z + penalty, Z.T @ Z)), 1e-6)


def test_choosing_predicting_and_refitting(d):
    path = je.lasso("y" + MODEL, d, cv=5, seed=3)
    best, sparse = path.at("min"), path.at("1se")
    assert sparse.lam > best.lam == path.lam[np.argmin(path.cv.error)]
    close(path.at(0.123).coef, je.lasso("y" + MODEL, d, lam=[0.01, 0.123, 1]).coef[1])
    close(best.predict(d), path.predict()[np.argmin(path.cv.error)])
    sparse = path.at(0.3)
    assert sparse.refit().names == ("Intercept", "x", "z")[: np.count_nonzero(sparse.coef)]
    same_fit(path.at(0.0).refit(vcov="HC1"), je.ols("y" + MODEL, d, vcov="HC1"))
    close(sparse.refit().predict(d), sparse.refit().fitted)
    close(path.at(0.0).aic, je.ols("y" + MODEL, d).aic)
    assert "lam_1se" in str(path) and "Estimate" in str(best) and len(path.tidy()) == 700
    assert path.plot().has_data() and path.cv.plot().has_data()


def test_cross_validation_inside_a_simulation():
    def experiment(key):
        draws = je.random.normal(key, (50, 9))
        return je.lasso(draws[:, 1:], draws[:, :3].sum(1), cv=4, n_lam=20)

    study = je.simulate(experiment, 40)
    replayed = experiment(study.key(17))
    close(study.draws.cv.error[17], replayed.cv.error)
    close(study.draws.at("1se").coef[17], replayed.at("1se").coef)


@pytest.mark.parametrize("p", [8, 200])
def test_derivatives_in_lambda_and_penalty_factors(p):
    rng = np.random.default_rng(0)
    X, direction = rng.normal(size=(40, p)), rng.normal(size=p)
    y = X[:, :3].sum(1) + rng.normal(size=40)

    def loss(t):
        return (je.elastic_net(X, y, lam=0.2 + t, penalty_factor=1 + t * direction).coef ** 2).sum()

    close(jax.jit(jax.grad(loss))(0.0), (loss(1e-5) - loss(-1e-5)) / 2e-5, 1e-4)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"lam": [0.1, -1]}, "lam must be"),
        ({"l1_ratio": 1.5}, "l1_ratio"),
        ({"cv": 241}, "more folds"),
        ({"cv": "b", "family": "binomial"}, "one class"),
        ({"cv": "loo"}, "ridge"),
        ({"penalty_factor": [1]}, "penalty_factor has 1"),
        ({"penalty_factor": {"q": 0}}, "names q"),
        ({"lam": 1, "n_lam": 5}, "n_lam"),
    ],
)
def test_refusals(d, options, cause):
    with pytest.raises(je.InputError, match=cause):
        je.elastic_net("b ~ x + z", d, **options)


@pytest.mark.parametrize("rare", [1, 12, 100])
def test_a_free_term_that_separates_is_reported_at_every_lambda(d, rare):
    marked = np.isin(np.arange(len(d)), np.flatnonzero(d.b)[:rare])
    with pytest.warns(je.EstimationWarning, match="separation"):
        path = je.lasso(np.column_stack([marked, d.x, d.z]), d.b, family="binomial", penalty_factor=[0, 1, 1])
    assert (path.status == je.Status.SEPARATED).all() and np.isnan(path.coef).all()


@pytest.mark.slow
def test_a_wide_lasso_at_one_small_lambda_equals_the_end_of_its_path():
    for seed in range(30):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(48, 200))
        y, X[0, 0] = X[:, 0] + rng.normal(size=48), 1e9
        close(je.lasso(X, y, lam=0.05).predict(), je.lasso(X, y, lam=np.geomspace(2, 0.05, 20)).predict()[-1], 0, 1e-6)
