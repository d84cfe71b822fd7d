"""Monte Carlo studies with the data drawn inside, and what a script pays."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np

import jaxecon as je
from bench.by_hand import batched_logit
from bench.data import after_se, sm, with_ones
from bench.harness import Python, R, Workload, case
from bench.scripts import MROZ

N, BETA = 500, np.array([0.2, 0.5, -0.5, 0.3, -0.3, 0.1])
R_DRAW = "X <- cbind(1, matrix(rnorm(2500), 500)); index <- drop(X %*% beta)"


def study(fit, reps):
    def experiment(key):
        regressors, errors = jax.random.split(key)
        X = je.random.normal(regressors, (N, 5))
        return fit(X, BETA[0] + X @ BETA[1:], errors)

    return lambda: je.simulate(experiment, reps).draws.coef.mean(0)


def python_loop(package, fit, reps=300):
    rng = np.random.default_rng(0)

    def one():
        X = with_ones(rng.standard_normal((N, 5)))
        return fit(X, X @ BETA, rng)

    return Python(package, lambda: np.mean([one() for _ in range(reps)], 0), True, reps)


def r_loop(package, fit, reps=500):
    return R(package, f"rowMeans(replicate({reps}, {{ {R_DRAW}; {fit} }}))", {"beta": BETA}, True, reps)


def logit_study():
    return study(lambda X, index, key: je.logit(X, jax.random.uniform(key, (N,)) < jax.nn.sigmoid(index)), 20_000)


@case("Monte Carlo logit, 500 x 6", 8, 20)
def _():
    def statsmodels(X, index, rng):
        return after_se(sm().Logit(rng.random(N) < 1 / (1 + np.exp(-index)), X, check_rank=False).fit(disp=0))

    glm = (
        "f <- glm.fit(X, rbinom(500, 1, plogis(index)), family = binomial()); sqrt(diag(chol2inv(f$R))); f$coefficients"
    )
    return Workload(
        logit_study(),
        {"statsmodels": python_loop("statsmodels", statsmodels), "glm.fit": r_loop("stats", glm)},
        0.06,
        20_000,
    )


@case("Monte Carlo logit, against NumPy batched by hand", 1, 2)
def _():
    rng = np.random.default_rng(0)

    def batch():
        X = np.concatenate([np.ones((32, 1, N)), rng.standard_normal((32, 5, N))], 1)
        return batched_logit(np, X, rng.random((32, N)) < 1 / (1 + np.exp(-BETA @ X)))[0]

    by_hand = Python("numpy", lambda: np.mean([batch() for _ in range(50)], (0, 1)), True, 1600)
    return Workload(logit_study(), {"NumPy": by_hand}, 0.06, 20_000)


@case("Monte Carlo OLS with HC1, 500 x 6", 5, 12)
def _():
    def statsmodels(X, index, rng):
        return after_se(sm().OLS(index + rng.standard_normal(N), X, hasconst=True).fit(cov_type="HC1"))

    lm = """f <- .lm.fit(X, index + rnorm(500)); B <- chol2inv(f$qr)
        sqrt(diag(B %*% crossprod(X * f$residuals) %*% B) * 500 / 494); f$coefficients"""
    ours = study(lambda X, index, key: je.ols(X, index + je.random.normal(key, (N,)), vcov="HC1"), 40_000)
    return Workload(
        ours,
        {"statsmodels": python_loop("statsmodels", statsmodels), ".lm.fit": r_loop("stats", lm, 2000)},
        0.03,
        40_000,
    )


@case("Monte Carlo quantile, 500 x 6", 5, 10)
def _():
    rq = 'y <- index + rnorm(500); coef(summary(rq(y ~ X - 1, 0.3), se = "ker"))[, 1]'
    ours = study(lambda X, index, key: je.quantile(X, index + je.random.normal(key, (N,)), tau=0.3), 5000)
    return Workload(ours, {"rq": r_loop("quantreg", rq, 300)}, 0.05, 5000)


@case("Monte Carlo 10-fold lasso, 100 x 20", 30, 100)
def _():
    def experiment(key):
        draws = je.random.normal(key, (21, 100))
        return je.lasso(draws[1:].T, draws[:4].sum(0), cv=10).at("min").coef

    glmnet = """rowMeans(replicate(30, { X <- matrix(rnorm(2000), 100)
        as.numeric(coef(cv.glmnet(X, rowSums(X[, 1:3]) + rnorm(100)), "lambda.min")) }))"""
    return Workload(
        lambda: je.simulate(experiment, 2000).draws.mean(0),
        {"cv.glmnet": R("glmnet", glmnet, {}, True, 30)},
        0.1,
        2000,
    )


@case("The Mroz logit by formula, on a subset of a new length", 0.7, 2)
def _():
    mroz = je.datasets.mroz().sample(frac=1, random_state=0)
    mroz = mroz.assign(lfp=1 * (mroz.lfp == "yes"))

    def on_subsets(fit):
        lengths = itertools.cycle(range(300, 750))
        return lambda: [
            [after_se(fit(MROZ, mroz[: next(lengths)])) for _ in range(10)],
            after_se(fit(MROZ, mroz))[-1],
        ][1]

    peer = on_subsets(lambda formula, data: sm().Logit.from_formula(formula, data).fit(disp=0))
    return Workload(on_subsets(je.logit), {"statsmodels": Python("statsmodels", peer, units=11)}, units=11)


def cr2_study(freedom):
    """States and years as dummies, with every coefficient's standard error and perhaps its degrees of freedom."""
    cluster, period = np.divmod(np.arange(720), 18)
    dummies = np.c_[np.eye(40)[cluster][:, 1:], np.eye(18)[period][:, 1:]]

    def experiment(key):
        x, noise = je.random.normal(key, (2, 720))
        fit = je.ols(jnp.column_stack([x, dummies]), x + noise, vcov=je.Cluster(cluster, kind="CR2"))
        return jnp.concatenate([1e3 * fit.se[1:2], fit.df if freedom else fit.se])

    def by_hand(rng):
        x, noise = rng.standard_normal((2, 720))
        X = np.column_stack([np.ones(720), x, dummies])
        bread = np.linalg.inv(X.T @ X)
        resid, reach = x + noise - X @ (bread @ (X.T @ (x + noise))), X @ bread
        sums, squares, loadings = [], [], []
        for rows in np.arange(720).reshape(40, 18):
            values, vectors = np.linalg.eigh(np.eye(18) - reach[rows] @ X[rows].T)
            own = (vectors * np.where(values > 1e-10, np.abs(values) ** -0.5, 0)) @ vectors.T @ reach[rows]
            sums.append(resid[rows] @ own)
            if freedom:
                squares.append((own**2).sum(0))
                loadings.append(own.T @ X[rows])
        se = np.linalg.norm(sums, axis=0)
        if not freedom:
            return 1e3 * se[1:2]
        loadings = np.stack(loadings, 1)
        products = np.transpose(squares)[:, None] * np.eye(40) - loadings @ bread @ loadings.swapaxes(1, 2)
        return np.append(1e3 * se[1], np.trace(products, axis1=1, axis2=2) ** 2 / (products**2).sum((1, 2)))

    rng = np.random.default_rng(0)
    loop = Python("numpy", lambda: np.mean([by_hand(rng) for _ in range(100)], 0), True, 100)
    return Workload(lambda: je.simulate(experiment, 1000).draws.mean(0), {"NumPy": loop}, 0.05, 1000)


case("Monte Carlo CR2, 40 clusters of 18 rows, 58 columns", 1, 3)(functools.partial(cr2_study, False))
case("Monte Carlo CR2, the same with all 58 degrees of freedom", 1, 3)(functools.partial(cr2_study, True))
