"""A derivative is right, or it raises."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import close

import jaxecon as je

rng = np.random.default_rng(1)
(X, V), NOISE = rng.normal(size=(2, 96, 2)), rng.logistic(size=96)
Y, CLUSTERS = X[:, 0] + NOISE, np.arange(96) // 8
STATISTICS = {
    "CR2 limits": lambda X: je.ols(X, Y, vcov=je.Cluster(CLUSTERS, kind="CR2")).confint()[1, 1],
    "CR2 p-value": lambda X: je.ols(X, Y, vcov=je.Cluster(CLUSTERS, kind="CR2")).pvalue[2],
    "CR3": lambda X: je.logit(X, Y > 0, vcov=je.Cluster(CLUSTERS, kind="CR3")).se[1],
    "two-way": lambda X: je.ols(X, Y, vcov=je.Cluster(CLUSTERS, np.arange(96) % 8)).se[1],
    "Durbin-Watson": lambda X: je.durbin_watson(je.ols(X, Y)).pvalue,
    "bootstrap": lambda X: je.bootstrap(je.ols(X, Y), 19).confint(0.8, "studentized")[1, 0],
    "cross-validation": lambda X: je.lasso(X, Y, lam=[0.2, 0.05], cv=3).cv.error[1],
    "leave-one-out": lambda X: je.ridge(X, Y, lam=[0.2], cv="loo").cv.error[0],
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "Durbin-Watson" else pytest.mark.slow) for name in STATISTICS]
)
def test_reverse_derivatives_equal_finite_differences(name):
    def at(t):
        return STATISTICS[name](X + t * V)

    close(jax.jit(jax.grad(at))(0.0), (at(1e-6) - at(-1e-6)) / 2e-6, 1e-5)


@pytest.mark.slow
def test_the_third_derivative_inside_a_scan():
    def slope(t):
        return je.logit(X[:, 0] + t * V[:, 0], Y > 0).coef[1]

    def scanned(t):
        return jax.lax.scan(lambda total, step: (total + slope(t * step), None), 0.0, jnp.ones(2))[0] / 2

    h = 5e-3
    want = (slope(2 * h) - 2 * slope(h) + 2 * slope(-h) - slope(-2 * h)) / (2 * h**3)
    close(jax.jit(jax.grad(jax.grad(jax.grad(scanned))))(0.0), want, 1e-3)


def test_a_gradient_without_jit_in_a_penalty():
    x = X[:, 0]
    slope = jax.grad(lambda lam: je.ridge(x, Y, lam=lam, standardize=False).coef[1])(1.0)
    close(slope, -np.cov(x, Y, bias=True)[0, 1] / (x.var() + 1) ** 2)


def test_a_rank_interval_refuses():
    with pytest.raises(je.InputError, match="no derivative"):
        jax.make_jaxpr(jax.grad(lambda t: je.lad(X + t * V, Y).confint(method="rank")[1, 0]))(0.0)
