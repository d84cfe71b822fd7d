"""The quantities, tables and plots that a paper reports after a fit."""

import re

import numpy as np
import pytest
from maketables import ETable
from scipy.special import expit
from support import close

import jaxecon as je


def test_average_predictions_impose_values_on_every_row(d):
    fit = je.logit("b ~ x * f + z", d, weights="w")
    found = fit.predictions(at={"x": [0, 1]}, by="f", average=True)
    want = [np.average(fit.predict(own.assign(x=x)), weights=own.w) for x in (0, 1) for _, own in d.groupby("f")]
    close(found.coef, want)
    assert "Average" in str(found) and "at its mean" in str(fit.predictions(at={"x": [0]}))
    plain = je.logit("b ~ z", d)
    by_hand = je.delta(plain, lambda b: (1 / (1 + np.e ** -(b[0] + b[1] * d.z.to_numpy()))).mean())
    close(plain.predictions(average=True).se, by_hand.se)


def test_effects_can_be_contrasted(d):
    fit = je.ols("y ~ x * f", d, vcov="HC1")
    effects = je.margins(fit, "x", by="f")
    close(je.wald(effects, "`x | f=b` = `x | f=a`").pvalue, fit.pvalue[fit.names.index("x:f[T.b]")])
    close(je.delta(effects, lambda e: e[2] - e[0]).se, fit.se[-1])


def test_a_whole_term_is_tested_at_once(d):
    fit = je.ols("y ~ x + C(h)", d)
    test, row = je.wald(fit, "C(h)"), fit.anova().loc["C(h)"]
    close([test.stat, test.pvalue, test.df[0]], [row.F, row.pvalue, row.df])


def test_named_parameters_reach_delta_by_name(d):
    fit = je.nls(lambda p, x: p["a"] + p["b"] * x, {"a": 0.0, "b": 0.0}, d.x, d.y)
    for function in (lambda p: p["a"] / p["b"], lambda b, a: a / b):
        close(je.delta(fit, function).se, je.delta(fit, lambda b: b[0] / b[1]).se)


def test_rows_are_kept_and_dropped(d):
    fit = je.ols("y ~ x + z + C(h)", d)
    assert fit.tidy(drop="C(h)").term.tolist() == ["Intercept", "x", "z"]
    assert fit.tidy(keep=["x", "^z"]).term.tolist() == ["x", "z"]
    assert "C(h)" not in fit.summary(drop="C(h)") and "more not shown" in fit.summary(keep="x")
    assert [label.get_text() for label in fit.plot(keep="z").get_yticklabels()] == ["z"]
    with pytest.raises(je.InputError, match="typo"):
        fit.tidy(keep="typo")


def test_an_event_study_has_its_base_at_zero(d):
    fit = je.ols("y ~ x + C(rel, Treatment(-1))", d.assign(rel=d.index % 5 - 2))
    points = next(line for line in je.plots.levels(fit, "rel").lines if len(line.get_xdata()) == 5)
    close(points.get_xdata(), [-2, -1, 0, 1, 2])
    close(points.get_ydata(), np.insert(fit.coef[2:], 1, 0))


def test_a_multinomial_base_only_relabels(d):
    first, last = je.multinomial_logit("f ~ x", d), je.multinomial_logit("f ~ x", d, base="c")
    assert last.names[0] == "a: Intercept" and re.search(r"Base outcome\s+c", str(last))
    close([*last.coef[:2], *last.se[:2]], [*-first.coef[2:], *first.se[2:]])
    close(last.predict(), first.predict())


def test_rate_ratios_and_effects_on_any_count(d):
    fit = je.hurdle("count ~ x", d, zero="x + z")
    close(je.rate_ratios(fit).confint(), np.exp(fit.confint()[:2]))
    want = je.margins(je.logit("I(count > 0) ~ x + z", d))
    got = je.margins(fit, predict="positive")
    close([*got.coef, *got.se], [*want.coef, *want.se], 1e-7)
    close(fit.predict(kind="positive"), expit(fit.predict(kind="index")[:, 1]))


def test_overdispersion_is_measured_and_warned_of(d):
    with pytest.warns(je.EstimationWarning, match="too small"):
        fit = je.poisson("count ~ x", d)
    close(fit.dispersion, np.sum(fit.resid**2 / fit.fitted) / fit.df_resid)
    assert "Pearson dispersion" in str(fit.with_vcov("HC1"))


def test_summaries_say_what_they_show(d):
    assert "uncentered" in str(je.ols("y ~ 0 + x", d)) and "uncentered" not in str(je.ols("y ~ x", d))
    fit = je.quantile("y ~ x", d, tau=[0.25, 0.75])
    assert "tau = 0.75" in str(je.margins(fit)) and f"{fit.coef[1, 1]:.3f}"[:4] in str(je.margins(fit))


def test_fitted_values_go_back_into_the_frame(d):
    d = d.set_index(d.index[::-1])
    d.loc[3, "x"] = np.nan
    joined = d.join(je.ols("y ~ x", d).augment())
    close(joined.fitted + joined.resid, d.y.where(d.x.notna()), nan=True)


def test_limits_that_are_partly_infinite_have_no_mean(d):
    d["top"] = np.where(d.h % 2, 3, np.inf)
    fit = je.tobit("y ~ x", d.assign(y=np.minimum(d.y, d.top)), left=None, right="top")
    with pytest.raises(je.InputError, match="infinite in only some rows"):
        je.margins(fit, at="mean")


def test_names_stay_text_in_latex(d):
    d = d.rename(columns={"x": "r_and_d", "z": "% share"}).assign(f=d.f.map({"a": "A", "b": "R&D", "c": "50%_x"}))
    fits = [je.quantile("y ~ r_and_d + `% share` + f", d, tau=[0.25, 0.75]), je.hurdle("count ~ r_and_d", d)]
    tex = ETable([*fits[0].to_list(), fits[1]]).make(type="tex")
    for text in (r"r\_and\_d", r"\% share", r"R\&D", "tau = 0.75", "(zero)"):
        assert text in tex
    assert r"\times" not in tex
