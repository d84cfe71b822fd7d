"""A formula's term means after the fit what it meant in it."""

import pickle
import warnings

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special
from support import close, lane, sample, seeded

import jaxecon as je

SMOOTH = [
    "{}",
    "I({}**2)",
    "np.log1p({})",
    "I({0} - {0}.mean())",
    "I(({0} / np.std({0})) ** 3)",
    "np.exp(-{0} / {0}.max())",
    "I(np.sqrt({0} + {0}.median()))",
    "center({})",
    "scale(log({} + 1))",
    "poly({}, 3)",
    "cr({}, df=3, constraints='center')",
    "np.where({0} > 1.01, {0}, 0)",
    "np.maximum({0}, np.quantile({0}, 0.301))",
    "special.erf({})",
    "squashed({})",
]
DISCRETE = ["f", "C(f, Sum)", "C(h % 3)", "I(z > 1.01)", "np.floor(w / 0.9901)"]
smooth_terms = st.builds(str.format, st.sampled_from(SMOOTH), st.sampled_from(["z", "w"]))
terms = smooth_terms | st.builds("{}:{}".format, smooth_terms, smooth_terms | st.sampled_from(DISCRETE))


def squashed(values):
    return np.array([value / (1 + value) for value in values])


@settings(seeded, max_examples=30)
@given(st.lists(terms | st.sampled_from(DISCRETE), max_size=2), smooth_terms, st.integers(0, 99))
def test_random_formulas_predict_their_fitted_values_and_have_true_slopes(others, first, seed):
    d = sample()
    with warnings.catch_warnings(action="ignore", category=je.EstimationWarning):  # some are collinear
        fit = je.ols(f"y ~ {' + '.join([first, *others])}", d)
    rows = np.random.default_rng(seed).choice(len(d), seed % 9 + 1)
    close(fit.predict(d.iloc[rows]), np.asarray(fit.fitted)[rows], 1e-8, 1e-9)
    name = "z" if "z" in first.replace("np.maximum", "") else "w"
    up, down = (fit.predict(d.assign(**{name: d[name] + step})) for step in (1e-6, -1e-6))
    effects = je.margins(fit, name)
    close(effects.individual, (up - down) / 2e-6, 1e-4, 1e-5)
    close(effects.coef, np.mean(effects.individual), 1e-9, 1e-12)


def test_special_functions_have_exact_slopes(d):
    fit = je.ols("y ~ special.erf(x)", d)
    close(je.margins(fit).coef, fit.coef[1] * np.mean(2 / np.sqrt(np.pi) * np.exp(-(d.x**2))), 1e-12)
    close(fit.coef, je.ols(special.erf(d.x), d.y).coef)


def test_a_step_has_no_slope(d):
    d["tenure"] = d.g % 5
    fit = je.ols("y ~ tenure + I(tenure == 0) + I(x > 0)", d)
    effects = je.margins(fit)
    assert effects.names == ("tenure",) and "held fixed in: tenure" in str(effects) and "only through" in str(effects)
    close([*effects.coef, *effects.se], [fit.coef[1], fit.se[1]], 1e-12)
    with pytest.raises(je.InputError, match="x enters the model only through steps"):
        je.margins(fit, "x")


def test_an_effect_runs_through_the_offset(d):
    fit = je.poisson("count ~ z", d, offset="log(z)", vcov="HC1")
    close(je.margins(fit).coef, np.mean((fit.coef[1] + 1 / d.z.to_numpy()) * fit.fitted))


def test_a_term_that_reads_other_rows_keeps_its_fit_and_refuses_the_rest(d):
    fit = je.ols("y ~ x.rank() + z", d)
    close(fit.fitted, je.ols(np.c_[d.x.rank(), d.z], d.y).fitted)
    for call in (lambda: fit.predict(d[:3]), lambda: je.margins(fit, "x")):
        with pytest.raises(je.InputError, match=r"x\.rank\(\)"):
            call()


def test_a_helper_keeps_what_it_read_at_the_fit(d):
    table = {"power": 2}

    def raised(values):
        return [value ** table["power"] for value in values]

    fit = je.ols("y ~ raised(z)", d)
    table["power"] = 3
    close(fit.predict(d[:3]), fit.fitted[:3])
    close(pickle.loads(pickle.dumps(fit)).predict(d[:3]), fit.fitted[:3])


@pytest.mark.parametrize(
    "estimator",
    [
        lambda terms, d: je.ols(f"y ~ {terms}", d),
        lambda terms, d: je.quantile(f"y ~ {terms}", d, tau=0.31),
        lambda terms, d: je.logit(f"b ~ {terms}", d),
        lambda terms, d: je.ordered_logit(f"I(np.digitize(y, [0, 2])) ~ {terms}", d),
    ],
    ids=["ols", "quantile", "logit", "ordered"],
)
def test_an_empty_cell_is_not_identified_under_any_order_of_levels(d, estimator):
    d = d.assign(high=np.where(d.z > 1, "yes", "no")).query("not (f == 'a' and high == 'yes')")
    new, found = {"f": ["a", "b", "a"], "high": ["no", "yes", "yes"]}, []
    for order in ("abc", "cba"):
        with pytest.warns(je.EstimationWarning, match="involves.*f:high"):
            fit = estimator("f * high", d.assign(f=pd.Categorical(d.f, list(order))))
        with pytest.warns(je.EstimationWarning, match="do not identify"):
            found.append(np.asarray(fit.predict(new)))
            assert np.isnan(je.margins(fit, "high").coef).all()
        assert np.isnan(found[-1][2]).all() and np.isfinite(found[-1][:2]).all()
    close(*found, nan=True)


def test_lags_within_units_follow_time(d):
    d = d.assign(unit=d.index // 10, t=d.index % 10).drop([7, 33]).sample(frac=1, random_state=0)
    before = d.merge(d[["unit", "t", "x", "f"]].assign(t=d.t + 2), on=["unit", "t"], suffixes=("", "_before"))
    fit = je.ols("y ~ lag(x, 2, by=unit, time=t) + lag(f, 2, by=unit, time=t)", d, vcov=je.Cluster("unit"))
    want = je.ols("y ~ x_before + f_before", before, vcov=je.Cluster("unit"))
    close([*fit.coef, *fit.se], [*want.coef, *want.se])
    close(fit.predict(d)[fit.used], fit.fitted)
    for term in ("lag(x)", "x.diff()"):
        with pytest.raises(je.InputError, match="by=unit"):
            je.ols(f"y ~ {term}", d, vcov=je.Cluster("unit"))
    assert je.ols("y ~ lag(x, by=None)", d, vcov=je.Cluster("unit")).n_dropped == 1


def test_the_formula_librarys_faults_stay_out(d):
    close(je.ols("y ~ exp10(x)", d).coef, je.ols(10**d.x, d.y).coef)
    assert je.ols("center(y) ~ .", d[["y", "x"]]).names == ("Intercept", "x")
    odd = pd.DataFrame({"y": d.y, "a b": d.x, "a-b": d.z + 5})
    close(je.ols("y ~ center(`a b`) + center(`a-b`)", odd).coef[0], d.y.mean())
    for power in ("x**2", "x^2", "x*x"):
        with pytest.raises(je.InputError, match=r"I\("):
            je.ols(f"y ~ {power}", d)


def test_traced_columns_learn_and_predict_as_concrete_ones(d):
    formula = "b ~ center(x) + poly(z, 2) + I(x / z.max()):f + lag(x) + high"

    def results(x, z, w):
        fit = je.logit(formula, {"b": d.b, "f": d.f, "x": x, "z": z, "high": z > 1}, weights=w)
        return fit, je.margins(fit), je.margins(fit, at="mean"), fit.predictions(at={"z": [1, 2]}, average=True)

    columns = [np.stack([d[name], d[name].to_numpy()[::-1]]) for name in "xzw"]
    with warnings.catch_warnings(action="ignore", category=je.EstimationWarning):  # the interaction holds x again
        want = results(*(column[1] for column in columns))
    got = lane(jax.jit(jax.vmap(results))(*columns), 1)
    for traced, concrete in zip(got[1:], want[1:], strict=True):
        close([*traced.coef, *traced.se], [*concrete.coef, *concrete.se], 1e-7)
    new = d[:5].assign(high=d.z > 1)
    close(got[0].predict(new), want[0].predict(new), nan=True)
