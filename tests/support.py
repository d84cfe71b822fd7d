"""Helpers that the tests share."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from hypothesis import HealthCheck, settings

import jaxecon as je

ROOT = Path(__file__).parent.parent
R = json.loads((ROOT / "tests/reference/results.json").read_text())
seeded = settings(
    max_examples=40, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)


def sample():
    return pd.read_csv(ROOT / "tests/reference/sample.csv")


def close(got, want, rtol=1e-8, atol=0.0, nan=False):
    """Compare numbers. Two NaN are equal only if `nan` says that some are expected."""
    got, want = np.ravel(np.asarray(got, float)), np.ravel(np.asarray(want, float))
    assert got.shape == want.shape
    assert not nan or 0 < np.isnan(want).sum() < want.size
    np.testing.assert_allclose(got, want, rtol=rtol, atol=atol, equal_nan=nan)


def lane(batch, index):
    return jax.tree.map(lambda leaf: leaf[index], batch)


def agrees(result, case, rtol=1e-8):
    """Compare a result's attributes with those that R gave."""
    for name, want in R[case].items():
        close(getattr(result, name), want, rtol, rtol * 0.01 * np.median(np.abs(want)))


def same_fit(first, second, rtol=1e-8):
    for name in ("coef", "se", "pvalue", "nobs", "df_resid", "objective", "bic", "r2_adj", "loglik_null"):
        if hasattr(second, name) and (name != "bic" or isinstance(second, je.Fit)):
            close(getattr(first, name), getattr(second, name), rtol, 1e-11)


def python(code, **environment):
    """Start a fresh interpreter that can import the package."""
    path = str(Path(je.__file__).parent.parent)
    env = {**os.environ, "PYTHONPATH": path, **environment}
    return subprocess.Popen(
        [sys.executable, "-c", code], env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )


def output(code, **environment):
    process = python(code, **environment)
    out, errors = process.communicate(timeout=300)
    assert process.returncode == 0, errors
    return out
