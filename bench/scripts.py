"""Whole scripts, from the start of the process to the printed table."""

import functools
import itertools
import os
import subprocess
import sys
import tempfile

import numpy as np

import jaxecon as je
from bench.data import after_se, sm, with_ones
from bench.harness import Python, Workload, case

MROZ = "lfp ~ k5 + k618 + age + wc + hc + lwg + inc"
SIZES, SLOPES, REPS = [30, 50, 100, 200, 500, 1000], [0.0, 0.5, 1.0], 5000
TABLE = f"""
import jax, jaxecon as je
def experiment(key, n, slope):
    regressors, errors = jax.random.split(key)
    X = je.random.normal(regressors, (n, 4))
    index = 0.2 + slope * X[:, 0] - 0.3 * X[:, 1] EDIT
    return FITS
table = je.simulate(experiment, {REPS}, grid={{"n": {SIZES}, "slope": {SLOPES}}}).performance()
print(table)
print(table.query("term == 'x1' and n == 1000")["mean"].mean())
"""
LOGIT = "je.logit(X, jax.random.uniform(errors, (n,)) < jax.nn.sigmoid(index))"
LINEAR = """{"ols": je.ols(X, y := index + je.random.normal(errors, (n,)), vcov="HC1"),
    "median": je.lad(X, y), "lasso": je.lasso(X, y, lam=0.01)}"""


def run(code, folder):
    environment = os.environ | {"JAXECON_CACHE_DIR": folder}
    return float(subprocess.check_output([sys.executable, "-c", code], text=True, env=environment).split()[-1])


def script(code, state):
    """Return a call that runs a script with an empty store, after a run of the same, or after one that differed."""
    kept, edits = tempfile.TemporaryDirectory(), itertools.count(1)

    def call():
        with tempfile.TemporaryDirectory() as empty:
            edit = " + 0 * X[:, 2]" * next(edits) if state == "after an edit" else ""
            return run(code.replace("EDIT", edit), empty if state == "cold" else kept.name)

    return call


def loop(fit, reps):
    """Time a part of the table in a plain loop, to be scaled up to the whole."""
    rng = np.random.default_rng(0)

    def one(n, slope):
        X = rng.standard_normal((n, 4))
        return fit(with_ones(X), 0.2 + slope * X[:, 0] - 0.3 * X[:, 1], rng)

    def table():
        return np.mean([[one(n, slope) for slope in SLOPES for _ in range(reps)] for n in SIZES][-1])

    return Python("statsmodels", table, True, reps / REPS)


def logit(X, index, rng):
    y = rng.random(len(X)) < 1 / (1 + np.exp(-index))
    try:
        return after_se(sm().Logit(y, X, check_rank=False).fit(disp=0))[1]
    except np.linalg.LinAlgError:
        return np.nan


def linear(X, index, rng):
    from sklearn.linear_model import Lasso

    y = index + rng.standard_normal(len(X))
    fits = sm().OLS(y, X, hasconst=True).fit(cov_type="HC1"), sm().QuantReg(y, X).fit(0.5)
    return np.mean([*(after_se(fit)[1] for fit in fits), Lasso(0.01).fit(X[:, 1:], y).coef_[0]])


def table(fits, peer, reps, state):
    ours = script(TABLE.replace("FITS", fits), state)
    if state != "cold":
        ours()
    return Workload(ours, {"statsmodels": loop(peer, reps)}, 0.1, once=True)


for state, floor, goal in (("cold", 2, 4), ("again", 3, 6), ("after an edit", 2.5, 5)):
    case(f"Script: a table of logits, {state}", floor, goal)(functools.partial(table, LOGIT, logit, 60, state))
    case(f"Script: a table of OLS, median and lasso, {state}")(functools.partial(table, LINEAR, linear, 10, state))


def mroz(state):
    ours = f"import jaxecon as je; fit = je.logit({MROZ!r}, je.datasets.mroz()); print(fit); print(float(fit.loglik))"
    peer = f"""import pandas as pd, statsmodels.formula.api as smf
d = pd.read_csv({je.datasets.__path__[0] + "/mroz.csv"!r})
fit = smf.logit({MROZ!r}, d.assign(lfp=1 * (d.lfp == "yes"))).fit(disp=0); print(fit.summary()); print(fit.llf)"""
    return Workload(script(ours, state), {"statsmodels": Python("statsmodels", script(peer, "cold"))})


case("Script: the Mroz logit, cold", 0.5, 0.7)(functools.partial(mroz, "cold"))
case("Script: the Mroz logit, again", 0.7, 1)(functools.partial(mroz, "again"))
