"""Data for the benchmarks."""

import numpy as np
import pandas as pd


def regressors(n, k, seed=0):
    """Return correlated columns, with an index and a random generator to go with them."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, k)) + 0.6 * rng.normal(size=(n, 1))
    return X, X @ (np.resize([1.0, -0.6, 0.3], k) / np.sqrt(k)), rng


def frame(X, **columns):
    """Return a data frame, and the right side of a formula for `X`'s columns."""
    return pd.DataFrame(X).add_prefix("x").assign(**columns), " + ".join(f"x{j}" for j in range(X.shape[1]))


def with_ones(X):
    return np.column_stack([np.ones(len(X)), X])


def sm():
    import statsmodels.api

    return statsmodels.api


def after_se(fit):
    """Return a fit's coefficients, having also made it compute its standard errors."""
    np.asarray(fit.bse if hasattr(fit, "bse") else fit.se)
    return np.asarray(fit.params if hasattr(fit, "bse") else fit.coef)
