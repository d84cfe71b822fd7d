"""Bootstraps of 1,000 rows and 6 columns, and the wild cluster test."""

import functools

import numpy as np

import jaxecon as je
from bench.data import regressors, sm, with_ones
from bench.harness import Python, R, Workload, case

REPS = 1999


def bootstrap(estimator, binary, peers):
    X, index, rng = regressors(1000, 5)
    y = index + rng.logistic(size=len(X))
    y = 1.0 * (y > 0) if binary else y
    fit = estimator(X, y)
    in_r = {
        name: R(package, f"Z <- cbind(1, X); {code}", {"X": X, "y": y}, True, 499)
        for name, (package, code) in peers.items()
    }
    return Workload(lambda: je.bootstrap(fit, REPS).se, in_r, 0.2, REPS)


def boot(refit):
    return "boot", f"apply(boot(seq_along(y), function(rows, i) {refit}$coefficients, 499)$t, 2, sd)"


def sandwich(fit):
    return "sandwich", f"sqrt(diag(vcovBS({fit}, R = 499)))"


PEERS = {
    "OLS": (je.ols, False, {"boot": boot(".lm.fit(Z[i, ], y[i])"), "sandwich": sandwich("lm(y ~ X)")}),
    "logit": (
        je.logit,
        True,
        {
            "boot": boot("glm.fit(Z[i, ], y[i], family = binomial())"),
            "sandwich": sandwich("glm(y ~ X, binomial)"),
        },
    ),
    "quantile": (je.lad, False, {"boot.rq": ("quantreg", "apply(boot.rq(Z, y, 0.5, R = 499)$B, 2, sd)")}),
}
for name, arguments in PEERS.items():
    case(f"Bootstrap of {name}, 1,000 x 6", 5)(functools.partial(bootstrap, *arguments))


@case("Wild cluster test, 10,000 x 6, 50 clusters", 2)
def _():
    X, index, rng = regressors(10_000, 5)
    y, groups = index - X[:, 0] / np.sqrt(5) + rng.normal(size=len(X)), rng.integers(0, 50, len(X))
    fit, ones = je.ols(X, y, vcov=je.Cluster(groups)), with_ones(X)

    def peer():
        from wildboottest.wildboottest import wildboottest

        return wildboottest(sm().OLS(y, ones), B=9999, cluster=groups, param="x1", show=False).to_numpy()[0, :2]

    def ours():
        test = je.wild_test(fit, "x1 = 0")
        return [test.stat, test.pvalue]

    return Workload(ours, {"wildboottest": Python("wildboottest", peer)}, 0.05)
