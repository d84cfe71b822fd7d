"""Everything that follows a fit, on few rows, on many, and in a batch. Only the call itself is timed."""

import copy
import functools
import importlib

import jax
import numpy as np

import jaxecon as je
from bench.data import regressors, sm, with_ones
from bench.harness import Python, R, Workload, case

TAUS = [0.25, 0.5, 0.75]
CONTRASTS = np.eye(6)[1:3]


class Fits:
    """One data set and the fits to it, each made when first asked for."""

    def __init__(self, X, index, noise):
        self.X, self.y = X, index + noise
        self.binary = 1.0 * (self.y > 0)

    ones = functools.cached_property(lambda self: with_ones(self.X))
    ols = functools.cached_property(lambda self: je.ols(self.X, self.y))
    logit = functools.cached_property(lambda self: je.logit(self.X, self.binary))
    smaller = functools.cached_property(lambda self: je.logit(self.X[:, :3], self.binary))
    quantiles = functools.cached_property(lambda self: je.quantile(self.X, self.y, tau=TAUS))
    median = functools.cached_property(lambda self: je.lad(self.X, self.y))
    path = functools.cached_property(lambda self: je.lasso(self.X, self.y, lam=np.geomspace(0.3, 1e-3, 50)))
    _peer_ols = functools.cached_property(lambda self: sm().OLS(self.y, self.ones, hasconst=True).fit())
    _peer_logit = functools.cached_property(lambda self: sm().Logit(self.binary, self.ones).fit(disp=0))
    peer_smaller = functools.cached_property(lambda self: sm().Logit(self.binary, self.ones[:, :4]).fit(disp=0))
    peer_ols = property(lambda self: _unused(self._peer_ols))
    peer_logit = property(lambda self: _unused(self._peer_logit))


def _unused(fit):
    """Copy a statsmodels result without what it remembers from earlier calls."""
    fresh = copy.copy(fit._results)
    fresh._cache = {}
    return fresh


def stats(module):
    return importlib.import_module(f"statsmodels.stats.{module}")


def metrics():
    return importlib.import_module("sklearn.metrics")


def statsmodels(call):
    return lambda f: {"statsmodels": Python("statsmodels", lambda: call(f))}


def scikit(call):
    return lambda f: {"scikit-learn": Python("sklearn", lambda: call(f))}


def in_r(package, fit, call):
    return lambda f: {package: R(package, call, {"X": f.X, "y": f.y}, setup=f"f <- {fit}")}


def alone(f):
    return {}


def variance_inflation(f):
    return [stats("outliers_influence").variance_inflation_factor(f.ones, j) for j in range(1, 6)]


LM, GLM = "lm(y ~ ., data.frame(y, X))", "glm(y > 0 ~ ., binomial, data.frame(y, X))"
LASSO = "glmnet(X, y, lambda = exp(seq(log(0.3), log(1e-3), length.out = 50)))"
CALLS = {
    "predict": (lambda f: f.logit.predict(f.X), statsmodels(lambda f: f.peer_logit.predict(f.ones))),
    "predictions": (
        lambda f: f.ols.predictions(f.X).se,
        statsmodels(lambda f: f.peer_ols.get_prediction(f.ones).se_mean),
    ),
    "resid": (lambda f: f.logit.resid, statsmodels(lambda f: f.peer_logit.resid_response)),
    "with_vcov": (
        lambda f: f.ols.with_vcov("HC3").se,
        statsmodels(lambda f: f.peer_ols.get_robustcov_results("HC3").bse),
    ),
    "confint": (lambda f: f.ols.confint(), statsmodels(lambda f: f.peer_ols.conf_int())),
    "summary": (
        lambda f: "Intercept" in str(f.logit.summary()),
        statsmodels(lambda f: "const" in str(f.peer_logit.summary())),
    ),
    "anova": (lambda f: len(f.ols.anova()), in_r("stats", LM, "nrow(anova(f))")),
    "wald": (
        lambda f: je.wald(f.ols, (CONTRASTS, np.zeros(2))).stat,
        statsmodels(lambda f: f.peer_ols.f_test(CONTRASTS).fvalue),
    ),
    "lr_test": (
        lambda f: je.lr_test(f.smaller, f.logit).stat,
        in_r("lmtest", f"list(glm(y > 0 ~ X[, 1:3], binomial), {GLM})", "lrtest(f[[1]], f[[2]])$Chisq[2]"),
    ),
    "score_test": (
        lambda f: je.score_test(f.smaller, f.logit).stat,
        statsmodels(lambda f: f.peer_smaller.score_test(exog_extra=f.X[:, 3:])[0]),
    ),
    "delta": (
        lambda f: je.delta(f.ols, lambda b: b[1] / b[2]).se,
        in_r("car", LM, "deltaMethod(f, 'X1 / X2')$SE"),
    ),
    "margins": (lambda f: je.margins(f.logit).se, statsmodels(lambda f: f.peer_logit.get_margeff().margeff_se)),
    "odds_ratios": (lambda f: je.odds_ratios(f.logit).se, alone),
    "classification": (
        lambda f: je.classification(f.logit).table.T,
        statsmodels(lambda f: f.peer_logit.pred_table()),
    ),
    "roc": (lambda f: je.roc(f.logit).auc, scikit(lambda f: metrics().roc_auc_score(f.binary, f.peer_logit.predict()))),
    "hosmer_lemeshow": (lambda f: je.hosmer_lemeshow(f.logit).stat, alone),
    "andrews": (lambda f: je.andrews(f.logit).stat, alone),
    "outcome_summary": (lambda f: je.outcome_summary(f.logit).counts, alone),
    "breusch_pagan": (
        lambda f: je.breusch_pagan(f.ols).stat,
        statsmodels(lambda f: stats("diagnostic").het_breuschpagan(f.peer_ols.resid, f.ones)[0]),
    ),
    "white": (
        lambda f: je.white(f.ols).stat,
        statsmodels(lambda f: stats("diagnostic").het_white(f.peer_ols.resid, f.ones)[0]),
    ),
    "breusch_godfrey": (
        lambda f: je.breusch_godfrey(f.ols, 4).stat,
        statsmodels(lambda f: stats("diagnostic").acorr_breusch_godfrey(f.peer_ols, 4)[0]),
    ),
    "durbin_watson": (
        lambda f: je.durbin_watson(f.ols).stat,
        in_r("lmtest", LM, "dwtest(f, exact = FALSE)$statistic"),
    ),
    "reset": (lambda f: je.reset(f.ols).stat, in_r("lmtest", LM, "resettest(f)$statistic")),
    "jarque_bera": (
        lambda f: je.jarque_bera(f.ols).stat,
        statsmodels(lambda f: stats("stattools").jarque_bera(f.peer_ols.resid)[0]),
    ),
    "vif": (lambda f: je.vif(f.ols), lambda f: statsmodels(variance_inflation)(f) | in_r("car", LM, "vif(f)")(f)),
    "equal_slopes": (
        lambda f: je.equal_slopes(f.quantiles).stat,
        in_r("quantreg", "rq(y ~ X, c(0.25, 0.5, 0.75), method = 'fn')", "anova(f)$table$Tn"),
    ),
    "across_taus": (lambda f: je.across_taus(f.quantiles).se, alone),
    "Path.predict": (lambda f: f.path.predict(f.X)[25], in_r("glmnet", LASSO, "predict(f, X)[, 26]")),
    "Path.bic": (lambda f: f.path.bic, alone),
    "Path.refit": (lambda f: f.path.at(0.3).refit().se, alone),
}


def on_rows(ours, peers, n):
    X, index, rng = regressors(n, 5)
    fits = Fits(X, index, rng.logistic(size=n))
    return Workload(lambda: ours(fits), peers(fits), 5e-3)


for name, (ours, peers) in CALLS.items():
    for label, n in (("500", 500), ("2e5", 200_000)):
        case(f"After a fit: {name}, {label} x 6")(functools.partial(on_rows, ours, peers, n))

case("After a fit: rank intervals, 500 x 6")(
    functools.partial(
        on_rows,
        lambda f: f.median.confint(0.9, method="rank").T,
        in_r("quantreg", "rq(y ~ X)", "coef(summary(f, se = 'rank'))[, 2:3]"),
        500,
    )
)


def in_a_study(names, reps=2000):
    """Time the fits too, as a study must. Ours also draws its data, so the answers are not compared."""

    def experiment(key):
        draws = je.random.normal(key, (6, 500))
        fits = Fits(draws[1:].T, draws[1] - draws[2], draws[0])
        return [CALLS[name][0](fits) for name in names]

    def peer():
        X, index, rng = regressors(500, 5)
        fits = Fits(X, index, rng.normal(size=len(X)))
        for name in names:
            CALLS[name][1](fits)["statsmodels"].call()
        return []

    return Workload(
        lambda: jax.tree.leaves(je.simulate(experiment, reps).draws)[0],
        {"statsmodels": Python("statsmodels", peer, split=True)},
        units=reps,
    )


case("After a fit: OLS with five tests, batched, 500 x 6", 5)(
    functools.partial(in_a_study, ["wald", "breusch_pagan", "white", "breusch_godfrey", "jarque_bera"])
)
case("After a fit: logit with effects and predictions, batched, 500 x 6", 5)(
    functools.partial(in_a_study, ["margins", "predict", "classification", "score_test"])
)
