import itertools

import jax
import numpy as np
import pytest
from support import close

import jaxecon as je


@pytest.mark.parametrize(
    ("kind", "vcov"),
    [
        ("pairs", "HC1"),
        ("bayesian", "HC1"),
        ("wild", "HC0"),
        ("residual", "classical"),
        ("cluster", je.Cluster("case")),
    ],
)
def test_least_squares_is_near_its_sandwich(d, kind, vcov):
    fit = je.ols("y ~ x + o", d, weights="w", vcov=vcov)  # no row has much leverage
    found = je.bootstrap(fit, 3000, kind)
    close(found.se, fit.se, 0.08)
    for method in ("percentile", "basic", "studentized"):
        close((found.confint(method=method) - fit.confint()) / fit.se[:, None], np.zeros((3, 2)), atol=0.5)
    close(found.confint(0.9), np.quantile(found.draws, [0.05, 0.95], axis=0, method="weibull").T)


FITS = {
    "logit": lambda x, d, **o: je.logit(x, d.b, **o),
    "tobit": lambda x, d, **o: je.tobit(x, d.y.clip(0), **o),
    "quantile": lambda x, d, **o: je.quantile(x, d.y, tau=0.31, **o),
    "constrained": lambda x, d, **o: je.ols(np.c_[x, d.z], d.y, constraints="x1 - x2 = 1", **o),
    "fgls": lambda x, d, **o: je.fgls(x, d.y, **o),
    "nls": lambda x, d, **o: je.nls(lambda b, x: b[0] * jax.numpy.exp(b[1] * x), [1, 0], x, d.y + 6, **o),
    "mestimate": lambda x, d, **o: je.mestimate(lambda b, x, y: jax.numpy.hypot(1, y - b * x), 0.0, x, d.y, **o),
}


@pytest.mark.parametrize("name", FITS)
def test_every_draw_is_the_fit_on_a_resample(d, name):
    """With two clusters a resample is one of them twice, or both."""
    side = (d.g > 6).to_numpy()
    draws = je.bootstrap(FITS[name](d.x, d), 20, cluster=side).draws
    possible = np.array(
        [FITS[name](d.x, d, freq_weights=counts).coef for counts in (2 * side, 2 * ~side, 1 + 0 * side)]
    )
    distance = np.abs(np.asarray(draws)[:, None] - possible).max(-1)
    assert distance.min(1).max() < 1e-7 and len(set(distance.argmin(1))) == 3


def test_frequency_weights_draw_as_repeated_rows(d):
    repeats = d.h % 3
    draws = je.bootstrap(je.ols("y ~ x", d, freq_weights=repeats), 50).draws
    close(draws, je.bootstrap(je.ols("y ~ x", d.loc[d.index.repeat(repeats)]), 50).draws)


def test_failed_draws_are_counted_and_spoil_only_their_terms(d):
    with pytest.warns(je.EstimationWarning, match="draws gave no estimate"):
        found = je.bootstrap(je.ols("y ~ x + rare", d.assign(rare=d.index < 2)), 400)
    assert 30 < found.failed == np.isnan(found.draws[:, 2]).sum() < 85
    assert np.isfinite(found.draws[:, :2]).all() and np.isfinite(found.se).all()


def test_the_studentized_residual_bootstrap_is_near_the_exact_interval():
    Z = np.random.default_rng(2).normal(size=(16, 8))
    fit = je.ols(Z[:, 1:], Z[:, 0])
    close(np.diff(je.bootstrap(fit, 9999, "residual").confint(method="studentized")), np.diff(fit.confint()), 0.08)


def test_a_separated_fit_resamples_its_other_terms(d):
    with pytest.warns(je.EstimationWarning, match="separation"):
        fit = je.logit("b ~ x + rare", d.assign(rare=(d.index < 20) & (d.b == 1)), vcov="HC0")
    close(je.bootstrap(fit, 600).se, fit.se, 0.15, nan=True)


def test_the_wild_test_can_reject_with_five_clusters(d):
    def pvalue(labels):
        return je.wild_test(je.ols(d.x.to_numpy(), d.y.to_numpy(), vcov=je.Cluster(labels)), "x1 = 0").pvalue

    labels = np.arange(len(d)) % 5
    assert pvalue(labels) < 0.05
    close(jax.jit(pvalue)(labels), pvalue(labels))


def test_uniform_band(d):
    found = je.bootstrap(je.quantile("y ~ x", d, tau=[0.25, 0.5, 0.75]), 199)
    band = np.asarray(found.band(0.9))
    depth = np.minimum(found.draws - band[..., 0], band[..., 1] - found.draws).min(1)
    # The 180th draw is on the edge, where others can tie with it because resamples share vertices.
    close(np.sort(depth, 0)[-180], np.zeros(2), atol=1e-12)
    assert "tau = 0.75" in str(found) and found.plot().has_data()


def test_wild_test_equals_refitting_on_every_sign_pattern(d):
    groups = (d.g % 5).to_numpy()
    fit = je.ols("y ~ x + z", d, weights="w", vcov=je.Cluster(groups))
    null = je.ols("y ~ x + z", d, weights="w", constraints="x + z = 0.3")

    def t(y):
        found = je.delta(
            je.ols("y ~ x + z", d.assign(y=y), weights="w", vcov=je.Cluster(groups)),
            lambda b: b[1] + b[2] - 0.3,
        )
        return float(found.stat[0])

    stats = np.array(
        [t(null.fitted + np.array(signs)[groups] * null.resid) for signs in itertools.product([1, -1], repeat=5)]
    )
    test = je.wild_test(fit, "x + z = 0.3", weights="rademacher")
    close([test.stat, test.pvalue], [stats[0], np.mean(np.abs(stats) >= abs(stats[0]) * (1 - 1e-9))])


@pytest.mark.parametrize("weights", ["rademacher", "webb"])
def test_wild_test_with_many_clusters_is_near_the_t_test(d, weights):
    for fit in (je.ols("y ~ x + w", d, vcov="HC1"), je.ols("y ~ x + w", d, vcov=je.Cluster("case"))):
        test = je.wild_test(fit, "w = 0", weights=weights)
        close(test.stat, fit.stat[2])
        close(test.pvalue, fit.pvalue[2], atol=0.03)


def test_both_nest_in_a_simulation():
    def experiment(key):
        data, resampling = jax.random.split(key)
        x, y = je.random.normal(data, (2, 48))
        fit = je.ols(x, y, vcov=je.Cluster(jax.numpy.arange(48) // 6))
        return {"wild": je.wild_test(fit, "x1 = 0"), "cluster": je.bootstrap(fit, 49, seed=resampling)}

    study = je.simulate(experiment, 200)
    replayed = experiment(study.key(3))
    close(study.draws["wild"].pvalue[3], replayed["wild"].pvalue)
    close(study.draws["cluster"].se[3], replayed["cluster"].se)
    assert 0.01 < study.performance(truth=[0, 0]).rejection.iloc[-1] < 0.11


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda d: je.bootstrap(je.ols("y ~ x", d), kind="cluster"), "cluster="),
        (lambda d: je.bootstrap(je.logit("b ~ x", d), kind="wild"), "least squares"),
        (lambda d: je.bootstrap(je.ols("y ~ x", d, vcov=je.HAC())), "HAC"),
        (lambda d: je.wild_test(je.ols("y ~ x + z", d), "x = z = 0"), "one restriction"),
        (lambda d: je.wild_test(je.logit("b ~ x", d), "x = 0"), "least squares"),
    ],
)
def test_refusals(d, call, cause):
    with pytest.raises(je.InputError, match=cause):
        call(d)
