"""Every estimator, with data to fit. A new one joins the contract suite by a line in ESTIMATORS."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import pytest

import jaxecon as je

N = 120
rng = np.random.default_rng(3)
X = rng.normal(size=(N, 2)) + [0.0, 1.0]
LATENT = X @ [0.8, -0.5] + 0.6 + rng.logistic(size=(2, N))
BINARY, LEVELS = 1.0 * (LATENT > 0), np.digitize(LATENT, [-0.7, 0.9]) * 1.0
COUNTS = rng.negative_binomial(2, 2 / (2 + np.exp(1.5 + 0.4 * X[:, 0])), (2, N)) * (LATENT > -1.2) * 1.0
REPEATS = rng.integers(1, 4, N)


def own(estimator, function):
    return lambda X, y, **options: estimator(function, np.zeros(3), X, y, **options)


def choices(X, y, **options):
    """Make each row a group of three alternatives, with the outcome's sign and size picking one."""
    alternatives = (X[:, None] * np.array([[0, 0], [1, 0.2], [0.5, 1]])).reshape(-1, 2)
    chosen = ((1 * (y > 0) + (y > 1))[:, None] == np.arange(3)) + 0 * y[:, None]
    weights = {name: np.repeat(values, 3) for name, values in options.items()}
    return je.conditional_logit(alternatives, chosen.ravel(), group=np.arange(3 * len(y)) // 3, **weights)


class Estimator(NamedTuple):
    fit: Callable
    outcomes: np.ndarray
    slopes: tuple = (1, 2)  # where the two regressors' coefficients are
    weighted: bool = True
    shifts: bool = True  # a shifted regressor leaves its slope alone
    rescales: bool = True
    predicts: bool = True
    has_variables: bool = True
    least_squares: bool = False
    other_vcov: str = "HC2"


ESTIMATORS = {
    "ols": Estimator(functools.partial(je.ols, vcov="HC3"), LATENT, least_squares=True),
    "constrained": Estimator(
        functools.partial(je.ols, constraints="x1 + x2 = 0.2"), LATENT, rescales=False, least_squares=True
    ),
    "fgls": Estimator(je.fgls, LATENT, least_squares=True),
    "fgls_ar1": Estimator(functools.partial(je.fgls, errors="ar1"), LATENT, weighted=False, least_squares=True),
    "nls": Estimator(
        own(je.nls, lambda b, X: jnp.sinh(b[0] + X @ b[1:])),
        LATENT,
        shifts=False,
        has_variables=False,
        least_squares=True,
    ),
    "mestimate": Estimator(
        own(je.mestimate, lambda b, x, y: jnp.hypot(1, y - b[0] - x @ b[1:])),
        LATENT,
        predicts=False,
        has_variables=False,
    ),
    "mle": Estimator(
        own(je.mle, lambda b, x, y: -je.losses.logit(b[0] + x @ b[1:], y)), BINARY, predicts=False, has_variables=False
    ),
    "lpm": Estimator(je.lpm, BINARY, least_squares=True),
    "logit": Estimator(je.logit, BINARY),
    "probit": Estimator(functools.partial(je.probit, vcov="HC1"), BINARY),
    "cloglog": Estimator(je.cloglog, BINARY),
    "loglog": Estimator(je.loglog, BINARY),
    "quantile": Estimator(functools.partial(je.quantile, tau=0.31), LATENT, other_vcov="nid"),
    "lasso": Estimator(functools.partial(je.lasso, lam=0.05), LATENT),
    "ridge": Estimator(functools.partial(je.ridge, lam=0.3), LATENT),
    "elastic_net": Estimator(functools.partial(je.elastic_net, lam=0.02, family="binomial"), BINARY),
    "ordered_logit": Estimator(functools.partial(je.ordered_logit, levels=3), LEVELS, (0, 1)),
    "ordered_probit": Estimator(functools.partial(je.ordered_probit, levels=3), LEVELS, (0, 1)),
    "multinomial_logit": Estimator(functools.partial(je.multinomial_logit, levels=3), LEVELS),
    "conditional_logit": Estimator(choices, LATENT, (0, 1), shifts=False),
    "poisson": Estimator(functools.partial(je.poisson, vcov="HC0"), COUNTS),
    "negbin": Estimator(je.negbin, COUNTS),
    "zero_inflated": Estimator(je.zero_inflated, COUNTS),
    "hurdle": Estimator(je.hurdle, COUNTS),
    "tobit": Estimator(je.tobit, np.maximum(LATENT, 0)),
    "truncated": Estimator(functools.partial(je.truncated, left=0), np.abs(LATENT + 2)),
    "interval": Estimator(lambda X, y, **options: je.interval(X, y, upper=y + 1, **options), np.floor(LATENT)),
}
QUICK = ("ols", "logit")  # the others' dearest tests are marked slow
PATHS = ("lasso", "ridge", "elastic_net")


def cases(names, quick=QUICK):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]
