"""A column keeps its meaning in any container, and a fit owns what it used."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from support import close

import jaxecon as je

CONTAINERS = {
    "pandas": lambda table: table.to_pandas(types_mapper={pa.int64(): pd.Int64Dtype()}.get),
    "pandas on arrow": lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
    "pyarrow": lambda table: table,
    "polars": pl.from_arrow,
}


@pytest.fixture(params=CONTAINERS)
def held(request):
    return CONTAINERS[request.param]


def test_long_identifiers_stay_distinct(d, held):
    table = held(pa.table({"y": d.y, "x": d.x, "id": [None, *(10**17 + int(g) for g in d.g[1:])]}))
    close(je.ols("y ~ x", table, vcov=je.Cluster("id")).se, je.ols("y ~ x", d[1:], vcov=je.Cluster("g")).se)
    assert len(set(je.ols("y ~ C(id)", table).names)) == d.g.nunique()


@pytest.mark.parametrize("container", ["pandas on arrow", "pyarrow"])
def test_a_dictionary_keeps_its_order(d, container):
    d["b"] = pd.Categorical(np.where(d.b, "employed", "jobless"), ["jobless", "employed"], ordered=True)
    table = CONTAINERS[container](pa.Table.from_pandas(d))
    close(je.logit("b ~ x", table).coef, je.logit(d.x, d.b == "employed").coef)


def test_booleans_and_dates_keep_their_types_inside_a_term(d, held):
    d = d.assign(p=d.x > 0, q=d.z > 1, day=pd.date_range("2020-01-01", periods=len(d)))
    fit = je.ols("y ~ I(p & ~q) + C(day.dt.month)", held(pa.Table.from_pandas(d)))
    close(fit.fitted, je.ols("y ~ both + C(month)", d.assign(both=d.p & ~d.q, month=d.day.dt.month)).fitted)


def test_periods_of_several_months_count_as_one(d):
    d["t"] = pd.period_range("1990-01", periods=len(d), freq="3M")
    close(je.ols("y ~ x", d[::-1], vcov=je.HAC(3, time="t")).se, je.ols("y ~ x", d, vcov=je.HAC(3)).se)


def test_a_series_is_matched_by_its_labels(d):
    row = pd.Series({"z": 2.0, "x": -1.0})
    for fit in (je.ols("y ~ x + z", d), je.ols(d[["x", "z"]], d.y)):
        close(fit.predict(row), fit.coef @ np.array([1, -1, 2]))


def test_distinct_levels_and_columns_get_distinct_names(d):
    d["near"] = 1 + 1e-13 * (d.h % 3)
    assert len(set(je.ols("y ~ C(near)", d).names)) == 3
    fit = je.ols(pd.DataFrame({"a": d.x, "b": d.z, "a-b": d.w}), d.y)
    with pytest.raises(je.InputError, match="ambiguous"):
        je.wald(fit, "a-b = 0")
    close(je.wald(fit, "`a-b` = 0").pvalue, fit.pvalue[3])


def test_editing_the_data_afterwards_changes_nothing(d):
    columns = {name: d[name].to_numpy().copy() for name in ("y", "z", "g", "w")}
    frame = pd.DataFrame(columns, copy=False)
    fits = [je.ols("y ~ np.log(z)", data, weights="w", vcov=je.Cluster("g")) for data in (columns, frame)]
    before = je.margins(fits[0]).se, fits[0].with_vcov(je.Cluster("g", kind="CR3")).se, fits[0].resid
    for values in columns.values():
        values[:] = values[::-1].copy()
    for fit in fits:
        after = je.margins(fit).se, fit.with_vcov(je.Cluster("g", kind="CR3")).se, fit.resid
        close(np.concatenate(after), np.concatenate(before), 1e-13)


def test_with_vcov_reads_the_labels_it_is_given(d):
    ids = d.g.to_numpy().copy()
    fit = je.ols("y ~ x", d, vcov=je.Cluster(ids))
    ids %= 7
    close(fit.with_vcov(je.Cluster(ids)).se, je.ols("y ~ x", d, vcov=je.Cluster(d.g % 7)).se)


def test_a_pickle_holds_only_what_was_used(d):
    secret = d.assign(note="SECRET", salary=123456.789).set_index("SECRET" + d.index.astype(str))
    fit = je.logit("b ~ center(x) + f", secret, weights=secret.w, vcov=je.Cluster(secret.g))
    path = je.lasso("y ~ x + z", secret, lam=0.1)
    for result in (fit, path, je.margins(fit), je.bootstrap(fit, 5), fit.predictions()):
        saved = pickle.dumps(result)
        assert b"SECRET" not in saved and np.float64(123456.789).tobytes() not in saved
        close(pickle.loads(saved).coef, result.coef, 0)
