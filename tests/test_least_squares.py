from fractions import Fraction

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import R, agrees, close, same_fit, seeded

import jaxecon as je

pytestmark = pytest.mark.accuracy

MODEL = "y ~ x + z + f"


def test_agrees_with_r(d):
    fit = je.ols(MODEL, d)
    agrees(fit, "ols")
    agrees(fit.overall, "ols_overall")
    agrees(fit.with_vcov("HC3").overall, "ols_overall_hc3")
    agrees(je.ols(MODEL, d, weights="w", offset="o"), "ols_weighted")
    agrees(je.ols("y ~ 0 + x + z", d), "ols_origin")
    close(fit.fitted + fit.resid, d.y, atol=1e-12)


def test_anova(d):
    table = je.ols(MODEL, d).anova()
    assert list(table.index) == ["x", "z", "f", "Residuals"]
    for name, want in R["anova"].items():
        close(table[name].dropna(), want)


def test_confidence_and_prediction_intervals(d):
    close(je.ols(MODEL, d).predictions(d[:3]).confint(), R["intervals"]["confidence"])
    weighted = je.ols(MODEL, d, weights="w", offset="o")
    close(
        weighted.predictions(d[:3], interval="prediction", weights="w").confint(),
        R["intervals"]["prediction"],
    )
    with pytest.raises(je.InputError, match="weights="):
        weighted.predictions(d[:3], interval="prediction")


def exact_solution(X, y):
    """Solve the normal equations in rational arithmetic."""
    data = np.vectorize(Fraction)(np.column_stack([np.ones(len(y)), X, y]))
    table = data[:, :-1].T @ data
    for j in range(len(table)):
        table[j] /= table[j, j]
        table -= np.outer(table[:, j] * (np.arange(len(table)) != j), table[j])
    return table[:, -1].astype(float)


@seeded
@given(st.integers(0, 10**6), st.integers(1, 6), st.sampled_from([0.0, 1e-6, 1.0, 1e4]))
def test_ill_conditioned_polynomials_are_solved_to_eleven_digits(seed, degree, noise):
    rng = np.random.default_rng(seed)
    X = rng.uniform(3, 9, 40)[:, None] ** np.arange(1, degree + 1)
    y = 1 + X @ rng.uniform(1, 2, degree) + noise * rng.normal(size=40)
    close(je.ols(X, y).coef, exact_solution(X, y), 1e-11)


def test_collinear_columns_under_vmap(d):
    X = np.column_stack([d.x, d.z, d.w])
    lanes = np.stack([X, np.column_stack([d.x, d.z, 0.1 * d.x - d.z / 3]), np.column_stack([d.x, 0 * d.x + 0.1, d.z])])
    batch = jax.jit(jax.vmap(lambda X: je.ols(X, d.y, vcov="HC1")))(lanes)
    assert batch.converged.all()
    close(batch.se[0], je.ols(X, d.y, vcov="HC1").se)
    without = je.ols(X[:, :2], d.y, vcov="HC1")
    close(batch.se[1], [*without.se, np.nan], nan=True)
    close(batch.coef[2], np.insert(np.asarray(without.coef), 2, np.nan), nan=True)
    close(batch.predict(lanes[1])[1], without.fitted, atol=1e-12)


def test_dummy_trap(d):
    dummies = d.assign(a=d.f == "a", b=d.f == "b", c=d.f == "c")
    with pytest.warns(je.EstimationWarning, match="collinear.*: c"):
        fit = je.ols("y ~ a + b + c + x", dummies, weights="w")
    without = je.ols("y ~ a + b + x", dummies, weights="w")
    close(np.delete(np.asarray(fit.se), 3), without.se)
    close([fit.aic, fit.overall.stat], [without.aic, without.overall.stat])


@pytest.mark.parametrize("vcov", ["classical", "HC3", je.Cluster("g")])
def test_rounding_noise_is_never_significant(d, vcov):
    perfect = je.ols("y ~ x + z", d.assign(y=0.1 + d.x / 3), vcov=vcov)
    close(perfect.coef, [0.1, 1 / 3, 0], atol=1e-15)
    assert np.isnan(perfect.pvalue[2]) and perfect.pvalue[1] < 1e-100 and (perfect.se < 1e-14).all()
    assert np.isnan(je.wald(perfect, "z = 0").pvalue) and je.wald(perfect, "x = 0").pvalue == 0
    constant = je.ols("y ~ x + z", d.assign(y=0.1), vcov=vcov)
    assert np.isnan([*constant.pvalue[1:], constant.r2, constant.overall.pvalue]).all()


def test_no_residual_freedom():
    with pytest.warns(je.EstimationWarning, match="degrees of freedom"):
        fit = je.ols([1.0, 3.0], [2.0, 6.0])
    close(fit.coef, [0, 2], atol=1e-14)
    assert fit.converged and np.isnan(fit.se).all()


def test_constraints_match_the_textbook_formula(d):
    free, R_, r = je.ols(MODEL, d), np.array([[0, 1, 2, 0, 0], [0, 0, 0, 1, -1.0]]), np.array([0.1, 0])
    bread = np.asarray(free.vcov / free.sigma**2)
    gain = bread @ R_.T @ np.linalg.inv(R_ @ bread @ R_.T)
    fit = je.ols(MODEL, d, constraints="x + 2*z = 1e-1, f[T.b] = f[T.c]")
    close(fit.coef, free.coef + gain @ (r - R_ @ free.coef))
    close(fit.vcov, fit.sigma**2 * (bread - gain @ R_ @ bread))
    assert fit.df_resid == free.df_resid + 2


def test_a_constraint_can_identify_or_fix_a_coefficient(d):
    dummies = d.assign(a=d.f == "a", b=d.f == "b", c=d.f == "c")
    fit = je.ols("y ~ a + b + c + x", dummies, constraints="a + b + c = 0, x = 0.5")
    means = (d.y - 0.5 * d.x).groupby(d.f).mean()
    close(fit.coef, [means.mean(), *(means - means.mean()), 0.5])
    assert fit.se[4] == 0 and np.isnan(fit.stat[4])


def test_gls(d):
    omega = 0.5 ** np.abs(np.subtract.outer(d.index, d.index)) * np.sqrt(np.outer(d.z, d.z))
    holes = d.assign(x=d.x.mask(d.index == 4))
    kept = holes.x.notna().to_numpy()
    X, y, inverse = np.c_[np.ones(len(d)), d.x][kept], d.y[kept], np.linalg.inv(omega[np.ix_(kept, kept)])
    coef = np.linalg.solve(X.T @ inverse @ X, X.T @ inverse @ y)
    fit = je.gls("y ~ x", holes, omega=7 * omega)
    close(fit.coef, coef)
    close(fit.resid, y - X @ coef)
    close(fit.vcov, np.linalg.inv(X.T @ inverse @ X) * (fit.resid @ inverse @ fit.resid) / (len(y) - 2))
    weighted = je.ols("y ~ x", d, weights=1 / d.z)
    same_fit(je.gls("y ~ x", d, omega=np.diag(d.z)), weighted)
    same_fit(je.gls("y ~ x", d, omega="z"), weighted)
    for bad in (np.ones((len(d), len(d))), np.triu(omega), -d.z):
        with pytest.raises(je.InputError, match="positive definite"):
            je.gls("y ~ x", d, omega=bad)


def test_fgls_for_heteroskedasticity(d):
    variance = je.ols("v ~ x + z", d.assign(v=np.log(je.ols("y ~ x + z", d).resid ** 2))).fitted
    same_fit(je.fgls("y ~ x + z", d), je.ols("y ~ x + z", d, weights=np.exp(-variance)))


def test_prais_winsten_is_gls_at_its_own_autocorrelation(d):
    gappy = d.assign(t=d.index).drop([10, 11, 50]).sample(frac=1, random_state=0)
    fit = je.fgls("y ~ x + z", gappy, errors="ar1", time="t")
    t, resid = gappy.t.to_numpy(), np.asarray(fit.resid)
    later, earlier = np.nonzero(np.subtract.outer(t, t) == 1)
    close(fit.rho, resid[later] @ resid[earlier] / (resid[earlier] @ resid[earlier]))
    known = je.gls("y ~ x + z", gappy, omega=float(fit.rho) ** np.abs(np.subtract.outer(t, t)))
    close([*fit.coef, *fit.se, fit.loglik], [*known.coef, *known.se, known.loglik])
