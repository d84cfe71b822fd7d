import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import R, agrees, close

import jaxecon as je

LINEAR, LOGIT = "y ~ x + z + f", "b ~ x + z + f"


@pytest.mark.parametrize("kind", ["HC0", "HC1", "HC2", "HC3"])
def test_heteroskedasticity(d, kind):
    agrees(je.ols(LINEAR, d, weights="w", offset="o", vcov=kind), f"ols_{kind}")
    agrees(je.logit(LOGIT, d).with_vcov(kind), f"logit_{kind}", 1e-7)


def test_clusters(d):
    weighted, plain = je.ols(LINEAR, d, weights="w", offset="o"), je.ols(LINEAR, d)
    for kind, fit in {"CR0": weighted, "CR1": weighted, "CR2": plain, "CR3": plain}.items():
        agrees(fit.with_vcov(je.Cluster("g", kind=kind)), f"ols_{kind}")
    agrees(je.ols("y ~ x", d, vcov=je.Cluster("g", d.case)), "ols_two_way")
    agrees(je.logit(LOGIT, d, vcov=je.Cluster("g")), "logit_CR1", 1e-7)


@pytest.mark.parametrize("kernel", ["Bartlett", "Parzen", "Quadratic Spectral"])
def test_hac(d, kernel):
    spec = je.HAC(4, kernel.lower().replace(" ", "_"))
    agrees(je.ols(LINEAR, d, vcov=spec), f"ols_{kernel}")
    agrees(je.logit(LOGIT, d, vcov=spec), f"logit_{kernel}", 1e-7)


@pytest.mark.parametrize("lags", [0, 3, 300])
def test_hac_counts_time_and_not_rows(d, lags):
    rng = np.random.default_rng(0)
    t, weights = rng.permutation(400)[: len(d)], d.w.mask(d.index % 9 == 0, 0)
    fit = je.ols(d[["x"]], d.y, weights=weights, vcov=je.HAC(lags, time=t))
    X = np.c_[np.ones(len(d)), d.x]
    influence = np.linalg.solve(X.T * weights.to_numpy() @ X, X.T * np.asarray(weights * fit.resid))
    close(fit.vcov, influence @ np.maximum(1 - np.abs(np.subtract.outer(t, t)) / (lags + 1), 0) @ influence.T)


def test_cr2_degrees_of_freedom_by_definition(d):
    fit = je.ols("y ~ x + z", d, vcov=je.Cluster("g", kind="CR2"))
    X = np.c_[np.ones(len(d)), d.x, d.z]
    annihilator, loadings = np.eye(len(d)) - X @ np.linalg.pinv(X), []
    for rows in d.groupby("g").indices.values():
        values, vectors = np.linalg.eigh(annihilator[np.ix_(rows, rows)])
        loadings.append(annihilator[:, rows] @ (vectors / np.sqrt(values)) @ vectors.T @ np.linalg.pinv(X).T[rows])
    P = np.einsum("gnk,hnk->kgh", loadings, loadings)
    close(fit.df, np.trace(P, axis1=1, axis2=2) ** 2 / (P**2).sum((1, 2)))
    close(je.wald(fit, "x = 0").pvalue, fit.pvalue[1])


def test_cr2_contrasts_have_their_own_degrees_of_freedom(d):
    fit = je.ols(LINEAR, d, vcov=je.Cluster("g", kind="CR2"))
    agrees(je.wald(fit, "f[T.b] = f[T.c]"), "CR2_contrast")
    agrees(je.wald(fit, "x + 2*z = 0, f[T.b] = f[T.c]"), "CR2_joint")
    agrees(fit.overall, "CR2_overall", 1e-7)
    difference = je.delta(fit, lambda b: b[3] - b[4])
    close([*difference.df, *difference.pvalue], [R["CR2_contrast"]["df"][1], *R["CR2_contrast"]["pvalue"]])
    agrees(je.wald(je.ols("y ~ x + z + C(g)", d, vcov=je.Cluster("g", kind="CR2")), "x = z = 0"), "CR2_dummies", 1e-7)


def test_the_overall_test_of_many_coefficients_is_made_when_it_is_read(d):
    fit = je.ols("y ~ x + z + C(h)", d, vcov=je.Cluster("case", kind="CR2"))
    wald = je.wald(fit, "x, z, C(h)")
    close([fit.overall.stat, *fit.overall.df], [wald.stat, *wald.df])
    with pytest.raises(je.InputError, match="needs the data"):
        _ = jax.tree.map(lambda leaf: leaf, fit).overall


def test_wald_and_overall_use_f_where_the_table_uses_t(d):
    fit = je.logit("b ~ z", d, vcov=je.Cluster("g"))
    close([je.wald(fit, "z = 0").pvalue, fit.overall.pvalue], [fit.pvalue[1]] * 2)
    close(fit.overall.df, [1, 11])


@pytest.mark.parametrize("kind", ["CR1", "CR2"])
def test_a_clustered_error_that_is_only_rounding_is_nan(d, kind):
    two = d.assign(state=d.g > 6, post=d.h > 4)
    with pytest.warns(je.EstimationWarning, match="zero but for rounding"):
        fit = je.ols("y ~ state * post", two, vcov=je.Cluster("state", kind=kind))
    assert np.isnan(fit.se).all() and np.isfinite(fit.coef).all() and fit.converged


def test_leverages(d):
    close(je.ols(LINEAR, d, weights="w", offset="o").leverage[:8], R["ols_rows"]["leverage"])
    close(je.logit(LOGIT, d).leverage[:8], R["logit_rows"]["leverage"], 1e-7)


def test_rows_as_clusters_give_hc2_and_hc3(d):
    fit = je.probit(LOGIT, d)
    close(fit.with_vcov(je.Cluster(d.index, kind="CR2")).se, fit.with_vcov("HC2").se)
    close(fit.with_vcov(je.Cluster(d.index, kind="CR3")).vcov * len(d) / (len(d) - 1), fit.with_vcov("HC3").vcov)


def test_labels_of_any_type(d):
    fit = je.ols("y ~ x", d)
    want = fit.with_vcov(je.Cluster("g")).se
    for labels in (
        d.g + 2**60,
        d.g.map("firm {}".format),
        d.g.astype("category"),
        list(d.g / 7),
        d.g.map(lambda g: (g, 1)),
    ):
        close(fit.with_vcov(je.Cluster(labels)).se, want)


def test_traced_labels_and_times_under_vmap(d):
    def errors(y, g, t):
        fit = je.ols(d.x.to_numpy(), y)
        specs = je.Cluster(g, kind="CR2"), je.Cluster(g, t % 11), je.HAC(time=t)
        return jnp.stack([fit.with_vcov(spec).pvalue for spec in specs])

    rng = np.random.default_rng(0)
    lanes = np.stack([d.y, d.y + d.z]), np.stack([d.g * 1000, -d.h]), np.stack([rng.permutation(len(d))] * 2)
    close(jax.jit(jax.vmap(errors))(*lanes), [errors(*lane) for lane in zip(*lanes, strict=True)], 1e-7)


def test_cr2_is_differentiable(d):
    def error(t):
        return je.ols(
            np.c_[d.x, d.w] + t * np.c_[d.z, d.o], d.y.to_numpy(), vcov=je.Cluster(d.index // 2, kind="CR2")
        ).se[1]

    close(jax.jit(jax.grad(error))(0.0), (error(1e-6) - error(-1e-6)) / 2e-6, 1e-5)


def test_clipping_ignores_units(d):
    few = d.assign(g=d.g % 3, h=d.h % 3)
    with pytest.warns(je.EstimationWarning, match="negative eigenvalues"):
        fits = [je.ols(LINEAR, few.assign(x=few.x * unit), vcov=je.Cluster("g", "h")) for unit in (1, 1e6)]
    close(fits[0].stat, fits[1].stat)
    assert np.linalg.eigvalsh(fits[0].vcov).min() > -1e-15


def test_leverage_of_one_spoils_only_its_own_term(d):
    with pytest.warns(je.EstimationWarning, match="lone.*leverage"):
        fit = je.ols("y ~ x + lone", d.assign(lone=d.index == 0), vcov="HC3")
    close(fit.se, [*je.ols("y ~ x", d[1:], vcov="HC3").se, np.nan], nan=True)
    assert fit.converged


def test_many_blocks_give_the_same_as_one(d):
    copies = 400
    long = d.loc[d.index.repeat(copies)].sample(frac=1, random_state=0)
    for estimator, model in ((je.ols, LINEAR), (je.logit, "b ~ x + z + f + C(g)")):
        blocked, single = estimator(model, long), estimator(model, d, freq_weights=np.full(len(d), copies))
        close(blocked.coef, single.coef)
        for spec in ("classical", "HC3", je.Cluster("h", kind="CR2")):
            close(blocked.with_vcov(spec).se, single.with_vcov(spec).se)
        close(blocked.with_vcov(je.HAC(0)).se, single.with_vcov("HC0").se)
        close(blocked.resid[:50], np.asarray(single.resid)[long.index[:50]])


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda d: je.ols(LINEAR, d, vcov="opg"), "not available"),
        (lambda d: je.ols(LINEAR, d, vcov=je.Cluster(np.ones(len(d)))), "single cluster"),
        (lambda d: je.ols(LINEAR, d, vcov=je.HAC(time="g")), "repeated"),
        (lambda d: je.ols(LINEAR, d, vcov=je.HAC(time=d.index / 2)), "whole periods"),
        (lambda d: je.ols(LINEAR, d, vcov=je.HAC(time=d.index.to_numpy().astype("M8[D]"))), "dates"),
        (lambda d: je.ols(LINEAR, d, vcov=je.HAC(), freq_weights="g"), "freq_weights"),
        (lambda d: je.ols(LINEAR, d).with_vcov(je.Cluster(d.g.mask(d.index == 1))), "missing"),
        (lambda d: je.Cluster("g", kind="CR4"), "CR4"),
        (lambda d: je.HAC(-1), "lags"),
    ],
)
def test_refusals(d, call, cause):
    with pytest.raises(je.InputError, match=cause):
        call(d)
