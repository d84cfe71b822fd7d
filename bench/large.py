"""Single fits and what follows them, on large data."""

import functools

import numpy as np

import jaxecon as je
from bench.data import after_se, frame, regressors, sm, with_ones
from bench.harness import Python, R, Workload, case


def pyfixest(formula, data, vcov, read="coef"):
    def call():
        import pyfixest

        return getattr(pyfixest.feols(formula, data, vcov=vcov, copy_data=False, store_data=False, lean=True), read)()

    return Python("pyfixest", call)


def fixest(X, y, vcov, threads="parallel::detectCores()", **more):
    build = "frame <- data.frame(y, X, " + ", ".join([*more, "check.names = TRUE"]) + ")"
    terms = "X" if X.shape[1] == 1 else f"X.[1:{X.shape[1]}]"
    call = f"se(feols(y ~ {terms}, frame, vcov = {vcov}, nthreads = {threads}))"
    return R("fixest", call, {"X": X, "y": y, **more}, setup=build)


def ols(n, k, by_formula=False, awkward=False):
    X, index, rng = regressors(n, k)
    y = index + rng.normal(size=n)
    if awkward:  # a cubic in a year, and columns in very different units
        X[:, :3] = (2000 + 5 * X[:, :1]) ** np.arange(1, 4)
        X[:, 3:] *= 10.0 ** rng.integers(-3, 4, k - 3)
    data, right = frame(X, y=y)
    ours = (lambda: je.ols(f"y ~ {right}", data, vcov="HC1").se) if by_formula else lambda: je.ols(X, y, vcov="HC1").se
    ones = with_ones(X)
    peers = {
        "statsmodels": Python(
            "statsmodels",
            lambda: sm().OLS(y, ones, hasconst=True).fit(method="qr" if awkward else "pinv", cov_type="HC1").bse,
        )
    }
    if not awkward:  # on which the normal equations give no correct digits
        peers |= {"pyfixest": pyfixest(f"y ~ {right}", data, "HC1", "se"), "fixest": fixest(X, y, "'hetero'")}
    return Workload(ours, peers, 1e-3 if awkward else 1e-6, design_bytes=ones.nbytes)


case("OLS with HC1, 1e6 x 30", 2, 5)(functools.partial(ols, 10**6, 29))
case("OLS with HC1, 1e6 x 30, by formula", 2, 5)(functools.partial(ols, 10**6, 29, by_formula=True))
case("OLS with HC1, 1e6 x 30, ill-conditioned")(functools.partial(ols, 10**6, 29, awkward=True))
case("OLS with HC1, 1e5 x 30", 2, 5)(functools.partial(ols, 10**5, 29))
case("OLS with HC1, 1e6 x 2")(functools.partial(ols, 10**6, 1))
case("OLS with HC1, 1e5 x 200")(functools.partial(ols, 10**5, 199))


@case("Logit, 1e6 x 30", 1.5, 3)
def _():
    X, index, rng = regressors(10**6, 29)
    y = 1.0 * (index + rng.logistic(size=len(X)) > 0)

    def scikit():
        from sklearn.linear_model import LogisticRegression

        fit = LogisticRegression(C=np.inf, tol=1e-7).fit(X, y)
        return np.r_[fit.intercept_, fit.coef_[0]]

    def glum():
        from glum import GeneralizedLinearRegressor

        fit = GeneralizedLinearRegressor(family="binomial", alpha=0, gradient_tol=1e-7).fit(X, y)
        return np.r_[fit.intercept_, fit.coef_]

    ones = with_ones(X)
    statsmodels = Python("statsmodels", lambda: after_se(sm().Logit(y, ones, check_rank=False).fit(disp=0)))
    peers = {
        "scikit-learn": Python("sklearn", scikit),
        "glum": Python("glum", glum),
        "statsmodels": statsmodels,
    }
    return Workload(lambda: after_se(je.logit(X, y)), peers, 1e-4, design_bytes=ones.nbytes)


@case("Weighted logit with 100 dummies, 1e5 rows, by formula")
def _():
    X, index, rng = regressors(10**5, 3)
    group, w = rng.integers(0, 100, len(X)), rng.uniform(0.5, 2, len(X))
    y = 1.0 * (index + np.sin(group) + rng.logistic(size=len(X)) > 0)
    data, right = frame(X, y=y, g=group, w=w)
    feglm = """f <- feglm(y ~ X1 + X2 + X3 + factor(g), data.frame(y, X, g), 'logit', weights = w, vcov = 'hetero')
        se(f); coef(f)"""
    peers = {"fixest": R("fixest", feglm, {"X": X, "y": y, "g": group, "w": w})}
    return Workload(
        lambda: after_se(je.logit(f"y ~ {right} + C(g)", data, weights="w")),
        peers,
        design_bytes=8 * 103 * len(X),
    )


def dependent(kind):
    X, index, rng = regressors(10**6, 9)
    y, g, ones = index + rng.normal(size=len(X)), rng.integers(0, 1000, len(X)), with_ones(X)
    data, right = frame(X, y=y, g=g)

    def statsmodels(name, **options):
        return Python("statsmodels", lambda: sm().OLS(y, ones, hasconst=True).fit(cov_type=name, cov_kwds=options).bse)

    spec, peers = {
        "CR1": (
            je.Cluster(g),
            {
                "statsmodels": statsmodels("cluster", groups=g),
                "pyfixest": pyfixest(f"y ~ {right}", data, {"CRV1": "g"}, "se"),
                "fixest": fixest(X, y, "~g", g=g),
            },
        ),
        "CR3": (
            je.Cluster(g, kind="CR3"),
            {
                "pyfixest": Python(
                    "pyfixest",
                    lambda: __import__("pyfixest").feols(f"y ~ {right}", data, vcov={"CRV3": "g"}).se(),
                )
            },
        ),
        "HAC": (
            je.HAC(30),
            {
                "statsmodels": statsmodels("HAC", maxlags=30),
                "fixest": fixest(X, y, "NW(30) ~ t", threads=1, t=np.arange(len(X))),  # on more it drops lags
            },
        ),
    }[kind]
    return Workload(lambda: je.ols(X, y, vcov=spec).se, peers, 2e-3, design_bytes=ones.nbytes)


for kind in ("CR1", "CR3", "HAC"):
    case(f"OLS with {kind}, 1e6 x 10", 2, 5)(functools.partial(dependent, kind))


def effects(n, by_formula):
    X, index, rng = regressors(n, 10)
    y = 1.0 * (index + rng.logistic(size=n) > 0)
    data, right = frame(X, y=y)
    fit = je.logit(f"y ~ {right}", data) if by_formula else je.logit(X, y)
    other = functools.cache(lambda: sm().Logit(y, with_ones(X)).fit(disp=0))
    slopes = "s <- avg_slopes(f); s$std.error[match(paste0('X', 1:10), s$term)]"
    peers = {"statsmodels": Python("statsmodels", lambda: other().get_margeff().margeff_se)}
    if n <= 10**5:
        peers["marginaleffects"] = R(
            "marginaleffects", slopes, {"X": X, "y": y}, setup="f <- glm(y ~ ., binomial, data.frame(y, X))"
        )
    return Workload(lambda: je.margins(fit).se, peers, 1e-3, design_bytes=8 * 11 * n)


case("Average effects, 1e5 x 10, by formula", 5)(functools.partial(effects, 10**5, True))
case("Average effects, 1e6 x 10")(functools.partial(effects, 10**6, False))


def quantile(n, k, taus, methods):
    X, index, rng = regressors(n, k - 1)
    y = index + (1 + 0.3 * np.abs(X[:, 0])) * rng.standard_t(4, n)
    calls = {
        "pfnb": "rq.fit.pfnb(cbind(1, X), y, taus)$coefficients",
        "pfn": "rq.fit.pfn(cbind(1, X), y, taus)$coefficients",
        "fn": "rq.fit.fnb(cbind(1, X), y, taus)$coefficients",
    }
    peers = {name: R("quantreg", calls[name], {"X": X, "y": y, "taus": taus}, split=len(taus) > 1) for name in methods}
    return Workload(lambda: after_se(je.quantile(X, y, tau=taus)), peers, 1e-3, design_bytes=8 * n * k)


case("49 quantiles, 50,000 x 10", 1.5, 3)(functools.partial(quantile, 50_000, 10, np.arange(1, 50) / 50, ["pfnb"]))
case("One quantile, 1e5 x 10")(functools.partial(quantile, 10**5, 10, [0.3], ["pfnb", "pfn", "fn"]))
case("One quantile, 1e6 x 10")(functools.partial(quantile, 10**6, 10, [0.3], ["pfnb", "pfn"]))
case("One quantile, 50,000 x 50")(functools.partial(quantile, 50_000, 50, [0.3], ["pfnb", "pfn", "fn"]))


def penalized(n, p, l1_ratio, family="gaussian", folds=10):
    """Peers get the same lambdas and folds, and keep their own looser tolerances."""
    X, _, rng = regressors(n, p)
    X = (X - X.mean(0)) / X.std(0)
    y = X[:, :20] @ rng.normal(size=20) + 3 * rng.normal(size=n)
    y = 1.0 * (y > 0) if family == "binomial" else (y - y.mean()) / y.std()
    labels = np.arange(n) % folds if folds else None
    lam = np.abs(X.T @ (y - y.mean())).max() / n / max(l1_ratio, 1e-3) * np.geomspace(1, 1e-4 if n > p else 1e-2, 100)

    def ours():
        return je.elastic_net(X, y, l1_ratio=l1_ratio, family=family, cv=labels).coef[50, 1:]

    options = f"X, y, family = '{family}', alpha = {l1_ratio}, lambda = lam"
    call = f"cv.glmnet({options}, foldid = labels + 1)$glmnet.fit" if folds else f"glmnet({options})"
    peers = {
        "glmnet": R(
            "glmnet",
            f"{call}$beta[, 51]",
            {"X": X, "y": y, "lam": lam, "labels": labels if folds else [0]},
            split=bool(folds),
        )
    }
    if family == "gaussian" and l1_ratio and folds and n > p:
        peers["scikit-learn"] = Python(
            "sklearn", functools.partial(_scikit_path, X, y, lam, l1_ratio, labels), split=True
        )
    return Workload(ours, peers, 1e-2, design_bytes=X.nbytes)


def _scikit_path(X, y, lam, l1_ratio, labels):
    from sklearn import linear_model, model_selection

    split = model_selection.PredefinedSplit(labels)
    linear_model.ElasticNetCV(l1_ratio=l1_ratio, alphas=lam, cv=split, precompute=True).fit(X, y)
    return linear_model.ElasticNet(lam[50], l1_ratio=l1_ratio, precompute=True).fit(X, y).coef_


case("10-fold lasso, 10,000 x 200", 3, 8)(functools.partial(penalized, 10_000, 200, 1))
case("10-fold lasso, 500 x 5,000", 1, 2)(functools.partial(penalized, 500, 5000, 1))
case("Lasso path, 500 x 50,000")(functools.partial(penalized, 500, 50_000, 1, folds=0))
case("10-fold elastic net, 10,000 x 200")(functools.partial(penalized, 10_000, 200, 0.5))
case("10-fold ridge, 10,000 x 200")(functools.partial(penalized, 10_000, 200, 0))
case("Binomial lasso path, 10,000 x 200")(functools.partial(penalized, 10_000, 200, 1, "binomial", 0))


@case("Leave-one-out ridge, 10,000 x 200")
def _():
    X, index, rng = regressors(10_000, 200)
    y, lam = index + rng.normal(size=len(X)), np.geomspace(10, 1e-3, 100)

    def scikit():
        from sklearn.linear_model import RidgeCV

        return RidgeCV(lam * len(X)).fit(X, y).coef_

    return Workload(
        lambda: je.ridge(X, y, lam=lam, cv="loo", standardize=False).at("min").coef[1:],
        {"scikit-learn": Python("sklearn", scikit)},
    )
