import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import agrees, close

import jaxecon as je

MODEL = "b ~ x + z + f"
MROZ = "lfp ~ k5 + k618 + age + wc + hc + lwg + inc"


@pytest.mark.parametrize("method", ["newton", "bhhh", "bfgs"])
@pytest.mark.parametrize("link", ["logit", "probit", "cloglog"])
def test_agrees_with_r(d, link, method):
    agrees(getattr(je, link)(MODEL, d, offset="o", vcov="expected", method=method), link, 1e-7)


def test_sampling_weights_default_to_hc1_whatever_their_scale(d):
    for scale in (1, 1e-12):
        agrees(je.logit(MODEL, d, weights=d.w * scale), "logit_weighted", 1e-7)


def test_loglog_mirrors_cloglog(d):
    close(je.loglog(MODEL, d).coef, -je.cloglog(MODEL, d.assign(b=1 - d.b)).coef)


def test_outer_product_covariance(d):
    fit = je.logit("b ~ x", d, vcov="opg")
    scores = np.c_[np.ones(len(d)), d.x] * np.asarray(fit.resid)[:, None]
    close(fit.vcov, np.linalg.inv(scores.T @ scores))


def test_a_misclassified_row_far_in_the_tail_keeps_its_pull(d):
    x, y = np.r_[d.x, -60], np.r_[d.b, 1]
    fit = je.probit(x, y, freq_weights=np.r_[np.full(len(d), 2000), 1])
    index = (2 * y - 1) * np.asarray(fit.predict(kind="index"))
    assert index[-1] < -24
    slopes = (2 * y - 1) * np.exp(stats.norm.logpdf(index) - stats.norm.logcdf(index))
    close(2000 * slopes[:-1] @ x[:-1], -slopes[-1] * x[-1])


def test_solver_options(d):
    want = je.logit(MODEL, d)
    close(je.logit(MODEL, d, start=[30, -40, 5, 0, 9]).coef, want.coef)
    assert je.logit(MODEL, d, tol=1e-2).n_iter < want.n_iter
    with pytest.warns(je.EstimationWarning, match="did not converge"):
        stopped = je.logit(MODEL, d, max_iter=1)
    assert stopped.status == je.Status.MAX_ITER and not stopped.converged


def test_second_derivatives_through_the_fit(d):
    def slope(scale):
        return je.logit(scale * d.x.to_numpy(), d.b.to_numpy()).coef[1]

    in_a_loop = jax.hessian(lambda scale: jax.lax.map(slope, scale * np.ones(2)).mean())
    close(jax.jit(in_a_loop)(2.0), slope(1.0) / 4)


def test_lpm(d):
    fit = je.lpm(MODEL, d)
    close(fit.se, je.ols(MODEL, d, vcov="HC1").se)
    assert fit.n_outside == ((fit.fitted < 0) | (fit.fitted > 1)).sum() > 0
    assert "outside" in str(fit)


def test_published_mroz_diagnostics():
    """The values that EViews prints."""
    fit = je.logit(MROZ, je.datasets.mroz())
    table = je.classification(fit)
    close(table.table, [[180, 86], [145, 342]])
    close(table.expected, [[168.80, 156.20], [156.20, 271.80]], atol=0.005)
    close([table.accuracy, table.total_gain, table.percent_gain], [0.6932, 0.1248, 0.2892], atol=5e-5)
    close([table.sensitivity, table.specificity], [342 / 428, 180 / 325])
    close([je.hosmer_lemeshow(fit).stat, je.andrews(fit).stat], [25.9163, 26.9485], atol=5e-5)
    close(
        [fit.aic / 753, fit.bic / 753, fit.hqic / 753, fit.r2_mcfadden],
        [1.223461, 1.272588, 1.242387, 0.120885],
        atol=1e-6,
    )


def diagnostics(fit):
    table = je.classification(fit, 0.4)
    return [
        je.hosmer_lemeshow(fit, 5).stat,
        je.andrews(fit, 5).stat,
        je.roc(fit).auc,
        table.percent_gain,
        table.expected[0, 0],
    ]


def test_diagnostics_with_ties_weights_and_tracing(d):
    X, y, repeats = d[["g", "h"]].to_numpy() % 4 * 1.0, d.b.to_numpy(), d.h.to_numpy() % 3
    want = diagnostics(je.logit(X.repeat(repeats, 0), y.repeat(repeats)))
    close(diagnostics(je.logit(X, y, freq_weights=repeats)), want)
    close(jax.jit(lambda y: diagnostics(je.logit(X, y, freq_weights=repeats)))(y), want)


def test_roc(d):
    curve = je.roc(je.logit(MODEL, d))
    agrees(curve, "auc")
    tied = je.roc(je.logit("b ~ f", d))
    close(np.trapezoid(tied.tpr, tied.fpr), tied.auc)


def test_odds_ratios_and_predictions_stay_in_range(d):
    fit = je.logit(MODEL, d)
    odds = je.odds_ratios(fit)
    close([*odds.confint().ravel(), *odds.pvalue], [*np.exp(fit.confint()).ravel(), *fit.pvalue])
    close(odds.se, np.exp(fit.coef) * fit.se)
    grid = fit.predictions(at={"x": [-9, 0, 9]})
    assert (grid.confint() > 0).all() and (grid.confint() < 1).all()
    at_means = [1, 0, d.z.mean(), (d.f == "b").mean(), (d.f == "c").mean()]
    close(grid.coef[1], 1 / (1 + np.exp(-fit.coef @ np.array(at_means))))


def test_outcome_summary(d):
    found = je.outcome_summary(je.logit("b ~ x + z", d))
    grouped = d.groupby("b")[["x", "z"]]
    close(found.means[:, :2], grouped.mean().T)
    close(found.sds, pd.concat([grouped.std().T, d[["x", "z"]].std()], axis=1))


@pytest.mark.parametrize("diagnostic", [je.classification, je.hosmer_lemeshow, je.andrews, je.roc, je.odds_ratios])
def test_diagnostics_refuse_other_models(d, diagnostic):
    with pytest.raises(je.InputError, match="Least squares"):
        diagnostic(je.ols(MODEL, d))
