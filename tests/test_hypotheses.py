import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import R, agrees, close

import jaxecon as je

MODEL = "y ~ x + z + f"


def test_wald_in_every_form(d):
    fit = je.ols(MODEL, d, vcov="HC1")
    matrix = np.array([[0, 1, 2, 0, 0], [0, 0, 0, 1, -1]])
    for form in (
        "x + 2*z = 0.1, f[T.b] = f[T.c]",
        ["(x - 1e-1) / 2 == -z", "`f[T.b]` - f[T.c]"],
        (matrix, [0.1, 0]),
        lambda b: jnp.array([b[1] + 2 * b[2] - 0.1, b[3] - b[4]]),
    ):
        agrees(je.wald(fit, form), "wald")


def test_restrictions_on_awkward_names(d):
    fit = je.ols("y ~ x + I(x**2) + x:z + x1 + e", d.assign(x1=d.z, e=d.w))
    for text, j in {"I(x**2) = 0": 2, "x:z": 5, "x1 = 0": 3, "1e-3*e = 0": 4, "x = 0": 1}.items():
        close(je.wald(fit, text).pvalue, fit.pvalue[j])


def test_wald_on_an_ill_conditioned_fit(d):
    raw = je.ols("y ~ t + I(t**2) + I(t**3)", d.assign(t=2000 + d.g))
    close(je.wald(raw, "t = I(t**2) = I(t**3) = 0").stat, je.ols("y ~ poly(g, 3)", d).overall.stat, 1e-5)


def test_delta_lr_and_score(d):
    small, large = je.logit("b ~ x", d), je.logit("b ~ x + z + f", d)
    agrees(je.delta(large, lambda b: b[1] / b[2]), "delta", 1e-7)
    agrees(je.lr_test(small, large), "lr")
    agrees(je.score_test(small, large), "score", 1e-6)


def test_score_test_in_least_squares_is_n_r_squared(d):
    small, large = je.ols(MODEL, d, constraints="x = 1, z = 0"), je.ols(MODEL, d)
    close(je.score_test(small, large).stat, len(d) * (1 - large.objective / small.objective))


@pytest.mark.parametrize("test", [je.lr_test, je.score_test])
def test_models_that_are_not_nested_are_refused(d, test):
    full = je.logit("b ~ x + z", d)
    others = je.logit("b ~ w", d), je.probit("b ~ x", d), je.logit("b ~ x", d, offset="o"), je.logit("b ~ log(z)", d)
    for restricted in others:
        with pytest.raises(je.InputError, match="not nested"):
            test(restricted, full)
    for restricted in (je.logit("b ~ I(x - 3 * z)", d), je.logit("b ~ x", d, offset=d.z / 2)):
        assert test(restricted, full).df == 1

    X, y = d[["x", "z"]].to_numpy(), d.b.to_numpy()
    traced = jax.vmap(lambda x: test(je.logit(x, y), je.logit(X, y)).stat)(np.stack([d.x, d.w]))
    close(traced, [test(je.logit("b ~ x", d), full).stat, np.nan], nan=True)


def test_residual_tests(d):
    fit = je.ols(MODEL, d)
    for name in ("breusch_pagan", "white", "durbin_watson", "reset"):
        agrees(getattr(je, name)(fit), name)
    agrees(je.breusch_pagan(fit, studentize=False), "breusch_pagan_original")
    agrees(je.breusch_godfrey(fit, 3), "breusch_godfrey")
    agrees(je.durbin_watson(je.ols("x ~ z", d[:60])), "durbin_watson_exact", 2e-3)
    close(je.jarque_bera(fit).stat, stats.jarque_bera(np.asarray(fit.resid)).statistic)
    close(je.vif(je.ols("y ~ x + z + I(z**2)", d)), R["vif"]["value"])
    shuffled = je.ols(MODEL, d.assign(t=d.index).sample(frac=1, random_state=0))
    agrees(je.breusch_godfrey(shuffled, 3, time="t"), "breusch_godfrey")


def test_every_test_batches(d):
    X = d[["x", "z"]].to_numpy()

    def pvalues(y):
        small, fit = je.ols(X[:, 0], y), je.ols(X, y)
        tests = [
            je.wald(fit, "x1 = -x2"),
            je.wald(fit, lambda b: b[1] * b[2]),
            je.lr_test(small, fit),
            je.score_test(small, fit),
        ]
        tests += [
            test(fit)
            for test in (
                je.breusch_pagan,
                je.white,
                je.breusch_godfrey,
                je.durbin_watson,
                je.reset,
                je.jarque_bera,
            )
        ]
        return jnp.array([*(test.pvalue for test in tests), *je.vif(fit)])

    outcomes = np.stack([d.y, d.w])
    close(jax.jit(jax.vmap(pvalues))(outcomes), list(map(pvalues, outcomes)), 1e-6)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda d: je.wald(je.ols(MODEL, d), "x = 1, 2*x = 3"), "contradictory"),
        (lambda d: je.ols(MODEL, d, constraints="x = z, z = x"), "rank-deficient"),
        (lambda d: je.wald(je.ols(MODEL, d), "xx = 0"), "'xx'"),
        (lambda d: je.wald(je.ols(MODEL, d), "x * z = 0"), "not linear"),
        (lambda d: je.wald(je.ols(MODEL, d), (np.eye(3), 0)), "5 columns"),
        (lambda d: je.wald(je.ols(MODEL, d, vcov=je.Cluster(d.g % 2)), "x = z = 0"), "clusters"),
        (lambda d: je.lr_test(je.ols("y ~ x", d[1:]), je.ols(MODEL, d[:-1])), "same rows"),
        (lambda d: je.lr_test(je.ols(MODEL, d), je.ols("y ~ x", d)), "restricted fit first"),
        (lambda d: je.lr_test(je.ols("y ~ x", d), je.ols(MODEL, d, vcov="HC1")), "je.wald"),
        (lambda d: je.score_test(je.logit("b ~ w", d), je.logit("b ~ x + z", d)), "not nested"),
        (lambda d: je.white(je.logit("b ~ x", d)), "Logit"),
    ],
)
def test_refusals(d, call, cause):
    with pytest.raises(je.InputError, match=cause):
        call(d)


def test_breusch_godfrey_counts_a_residual_in_a_gap_as_zero(d):
    gapped = d.assign(t=d.index)[d.index % 7 != 0]
    fit = je.ols("y ~ x", gapped)
    resid = pd.Series(np.asarray(fit.resid), gapped.t)
    lagged = [resid.reindex(gapped.t - lag, fill_value=0) for lag in (1, 2)]
    auxiliary = je.ols(np.column_stack([gapped.x, *lagged]), resid.to_numpy())
    close(je.breusch_godfrey(fit, 2, time="t").stat, len(gapped) * auxiliary.r2)


def test_lr_test_of_overdispersion_allows_for_the_boundary(d):
    with pytest.warns(je.EstimationWarning, match="counts vary"):
        constant, poisson = je.poisson("count ~ 1", d), je.poisson("count ~ x", d)
    negbin = je.negbin("count ~ x", d)
    test = je.lr_test(poisson, negbin)
    close(test.pvalue, stats.chi2.sf(test.stat, 1) / 2)
    joint = je.lr_test(constant, negbin)
    close(joint.pvalue, stats.chi2.sf(joint.stat, [1, 2]).mean())
    assert "boundary" in str(test)
