"""Data as people hold it gives the result of clean data, or an error that names the cause."""

import decimal
import pickle

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from support import close, output, same_fit

import jaxecon as je

MODEL = "y ~ x + z + f"
FRAMES = {
    "polars": pl.from_pandas,
    "lazy": lambda d: pl.from_pandas(d).lazy(),
    "polars_nan": lambda d: pl.from_pandas(d).with_columns(
        pl.col("x").fill_null(np.nan), pl.col("f").cast(pl.Categorical)
    ),
    "pyarrow": pa.Table.from_pandas,
    "dict": lambda d: d.to_dict("list"),
    "nullable": lambda d: d.convert_dtypes(),
    "arrow_backed": lambda d: d.convert_dtypes(dtype_backend="pyarrow"),
    "objects": lambda d: d.astype(object),
    "decimals": lambda d: d.assign(z=d.z.map(lambda v: decimal.Decimal(str(v)))),
    "repeated_index": lambda d: d.set_index("g", drop=False),
}


@pytest.mark.parametrize("kind", FRAMES)
def test_any_frame_with_missing_values(d, kind):
    holes = d.assign(
        x=d.x.mask(d.index == 3),
        f=d.f.mask(d.index == 8),
        w=d.w.mask(d.index == 9),
        g=d.g.mask(d.index == 20),
    )
    fit = je.ols(MODEL, FRAMES[kind](holes), weights="w", vcov=je.Cluster("g"))
    same_fit(fit, je.ols(MODEL, holes.dropna(), weights="w", vcov=je.Cluster("g")))
    assert fit.n_dropped == 4 and "missing" in str(fit) and (~fit.used).nonzero()[0].tolist() == [3, 8, 9, 20]
    assert np.isnan(fit.predict(FRAMES[kind](holes))).nonzero()[0].tolist() == [3, 8]


def test_declared_level_order(d):
    order = ["c", "a", "b"]
    for frame in (
        d.assign(f=pd.Categorical(d.f, ["unused", *order])),
        pl.from_pandas(d).cast({"f": pl.Enum(order)}),
    ):
        assert je.ols("y ~ f", frame).names == ("Intercept", "f[T.a]", "f[T.b]")
    flipped = d.assign(b=pd.Categorical(d.b.map({0: "no", 1: "yes"}), ["yes", "no"]))
    close(je.logit("b ~ x", flipped).coef, -je.logit("b ~ x", d).coef)


def test_small_integers_booleans_and_times(d):
    close(je.ols("y ~ I(a**2)", d.assign(a=(d.g + 100).astype("int8"))).coef, je.ols((d.g + 100) ** 2, d.y).coef)
    flags = d.assign(p=d.x > 0, q=d.z > 1)
    close(je.ols("y ~ I(p + q)", flags).coef, je.ols(1 * flags.p + flags.q, d.y).coef)
    days = pd.Timestamp("2020-01-01") + pd.to_timedelta(d.g, "D")
    for when in (days, days.dt.tz_localize("UTC"), days.dt.date, days.astype("M8[s]")):
        close(je.logit("b ~ when", d.assign(when=when)).coef[1] * 86400, je.logit("b ~ g", d).coef[1])


def test_series_are_matched_by_index(d):
    shuffled = d.sample(frac=1, random_state=0)
    want = je.ols("y ~ x", d, weights="w")
    same_fit(je.ols("y ~ x", d, weights=shuffled.w), want)
    same_fit(je.ols(d[["x"]], shuffled.y, weights=shuffled.w[::-1]), want)
    same_fit(je.ols("y ~ x", d[5:], weights=d.w), je.ols("y ~ x", d[5:], weights="w"))
    close(je.ols(d[["x", "z"]], d.y).predict(d[["z", "w", "x"]]), je.ols("y ~ x + z", d).fitted)


def test_lags_are_taken_before_rows_are_dropped(d):
    holes = d.assign(y=d.y.mask(d.index == 5), x=d.x.mask(d.index == 30))
    same_fit(
        je.ols("y ~ lag(x) + I(z.diff())", holes),
        je.ols("y ~ a + c", holes.assign(a=holes.x.shift(), c=d.z.diff())),
    )


def test_learned_terms_respect_weights_and_missing_rows(d):
    model, repeats = "y ~ center(x) + bs(z, df=4) + f", (d.h % 3).mask(d.f == "a", 0)
    holes = d.assign(x=d.x.mask(d.index == 2))
    same_fit(je.ols(model, holes, freq_weights=repeats), je.ols(model, holes.loc[d.index.repeat(repeats)].dropna()))


def test_names_functions_and_constants_in_formulas(d):
    def squash(values):
        return np.tanh(values)

    knot = 1.0
    data = d.rename(columns={"x": "exp", "z": "my z"})
    fit = je.ols("y ~ exp + squash(exp) + np.maximum(`my z`, knot) + C(h)", data)
    close(fit.coef, je.ols("y ~ x + a + c + C(h)", d.assign(a=squash(d.x), c=np.maximum(d.z, knot))).coef)
    assert fit.names[4] == "C(h)[T.2]"
    close(je.ols("y ~ .", d[["x", "y", "z"]]).coef, je.ols("y ~ x + z", d).coef)
    assert je.ols("y ~ x", d, intercept=False).names == ("x",)


def test_later_changes_to_the_data_do_not_reach_the_fit(d):
    X, y, columns = (
        d[["x"]].to_numpy().copy(),
        d.y.to_numpy().copy(),
        {name: d[name].to_numpy().copy() for name in "xb"},
    )
    arrays, formula = je.ols(X, y), je.logit("b ~ I(x**3)", columns)
    before = np.array(arrays.resid), np.array(je.margins(formula).coef)
    X[:], y[:], columns["x"][:] = 0, 0, 0
    close(arrays.resid, before[0])
    close(je.margins(formula).coef, before[1])


def test_a_fit_pickles_and_leaves_its_data_behind_a_transformation(d):
    fit = je.logit("b ~ np.abs(x) + f", d)
    close(pickle.loads(pickle.dumps(fit)).predict(d), fit.fitted)
    bare = jax.jit(lambda fit: fit)(fit)
    close(bare.predictions(d[:4]).se, fit.predictions(d[:4]).se)
    with pytest.raises(je.InputError, match="transformed function"):
        bare.resid  # noqa: B018


def test_new_lengths_and_names_do_not_compile_again(d):
    compiled = []
    je.logit("b ~ x + z", d).summary()
    jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: compiled.append("compile" in event))
    fit = je.logit("b ~ w + o", d[:173])
    assert "Intercept" in fit.summary() and fit.names[1:] == ("w", "o") and not any(compiled)


def test_float32_mode_warns_once():
    code = """
import warnings, jaxecon as je
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    fits = [estimator("lfp ~ k5 + age", je.datasets.mroz()) for estimator in (je.logit, je.lpm)]
print(len(caught), fits[0].coef.dtype, int(fits[0].status), *(float(fit.coef[1]) for fit in fits))
"""
    count, dtype, status, *slopes = output(code, JAX_ENABLE_X64="0").split()
    assert (count, dtype, status) == ("1", "float32", "0")
    close(
        slopes,
        [estimator("lfp ~ k5 + age", je.datasets.mroz()).coef[1] for estimator in (je.logit, je.lpm)],
        1e-4,
    )


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda d: je.ols(MODEL, d.assign(z=d.z.mask(d.index == 1, np.inf))), "'z' is infinite"),
        (lambda d: je.ols("y ~ log(x)", d), r"log\(x\) is missing or undefined"),
        (lambda d: je.ols(np.c_[d.x, d.z.mask(d.index == 7)], d.y), "x2 is missing.*position 7"),
        (lambda d: je.ols(d.x, np.ma.masked_less(d.y.to_numpy(), 0)), "y is missing"),
        (lambda d: je.ols(MODEL, d, weights=d.x), "negative"),
        (lambda d: je.ols(MODEL, d, weights=0 * d.w), "No rows"),
        (lambda d: je.ols(MODEL, d, freq_weights="w"), "whole numbers"),
        (lambda d: je.ols(MODEL, d, weights=d.w[1:]), "index of weights"),
        (lambda d: je.ols(MODEL, d, offset=np.ones(3)), "offset has 3 rows"),
        (lambda d: je.ols(MODEL, d[:0]), "no rows"),
        (lambda d: je.ols(np.eye(3), np.ones(3)), "4 columns and 3 rows"),
        (lambda d: je.ols("y ~ nothing", d), "no column 'nothing'"),
        (lambda d: je.ols("y ~ log(nothing)", d), "nothing"),
        (lambda d: je.ols("y ~ I(x^2)", d), r"\*\*"),
        (lambda d: je.ols("y ~ x | g", d), r"\|"),
        (lambda d: je.ols("x + z", d), "outcome"),
        (lambda d: je.ols("f ~ x", d), "numeric"),
        (lambda d: je.ols(d[["x", "f"]], d.y), "'f' is not numeric"),
        (
            lambda d: je.ols("y ~ z", d.assign(z=d.z.round(1).astype(str).mask(d.index == 0, "n/a"))),
            "numbers as text",
        ),
        (lambda d: je.ols("y ~ z", d.assign(z=d.z.astype(object).mask(d.index == 0, "."))), "mixes"),
        (lambda d: je.ols("y ~ x", pd.concat([d, d.x], axis=1)), "2 columns named"),
        (lambda d: je.ols(MODEL, d, weight="w"), "no option weight"),
        (lambda d: je.logit("count ~ x", d), "0 or 1"),
        (lambda d: je.logit("f ~ x", d), "two values"),
        (lambda d: je.logit("b ~ x", d[d.b == 1]), "constant"),
        (lambda d: je.logit("b ~ x", d, start=[0]), "start has 1"),
        (lambda d: je.logit("b ~ x", d, method="irls"), "irls"),
        (lambda d: je.ols(MODEL, d).predict(d.assign(f="q")), "'q'"),
        (lambda d: je.ols("y ~ C(h)", d).predict(d.assign(h=99)), "99"),
        (lambda d: je.ols(MODEL, d, offset=d.o).predict(d), "offset="),
        (lambda d: je.ols(MODEL, d).confint(95), "level"),
        (lambda d: je.logit("b ~ x", d).r2, "not defined"),
    ],
)
def test_refusals(d, call, cause):
    with pytest.raises(je.InputError, match=cause):
        call(d)


@pytest.mark.parametrize("term", ["name", "C(person)", "C(person // 3)", "C(person % 900):C(person % 901)"])
def test_an_identifier_as_a_factor_is_refused_before_it_is_coded(term):
    person = np.arange(300_000)
    data = pd.DataFrame({"y": np.sin(person), "person": person, "name": pd.Series(person).map("p{}".format)})
    with pytest.raises(je.InputError) as refusal:
        je.ols(f"y ~ {term}", data)
    assert term in str(refusal.value)


def test_data_by_keyword(d):
    same_fit(je.ols("y ~ x", data=d), je.ols("y ~ x", d))


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda d: je.ols(d, "y ~ x"), "second argument"),
        (lambda d: je.ols(d.y, d[["x", "z"]]), "regressors first"),
        (lambda d: je.ols(d.x, d.y, data=d), "data="),
        (lambda d: je.ols("y ~ x", d, cluster="g"), "je.Cluster"),
        (lambda d: je.ols("y ~ x | g", d), r"C\(name\)"),
        (lambda d: je.logit("y > 0 ~ x", d), r"I\(\)"),
    ],
)
def test_habits_from_other_packages_get_advice(d, call, advice):
    with pytest.raises(je.InputError, match=advice):
        call(d)
