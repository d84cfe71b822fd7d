import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.ode import odeint
from support import agrees, close

import jaxecon as je


def curve(p, X):
    return p["a"] * jnp.exp(p["b"] * X["x"]) + p["c"] * X["z"]


def logit(b, x, y):
    return -je.losses.logit(b[0] + b[1] * x, y)


@pytest.mark.parametrize("method", ["lm", "newton", "bhhh", "bfgs"])
def test_nls_agrees_with_r(d, method):
    X = {"x": d.x, "z": d.z}
    fit = je.nls(curve, {"a": 1, "b": 0, "c": 0}, X, d.y + 6, weights=d.w, method=method)
    agrees(fit, "nls", 1e-6)
    agrees(fit.with_vcov("HC0"), "nls_HC0", 1e-6)
    close(fit.predict(X), curve(fit.params, {k: v.to_numpy() for k, v in X.items()}))


def test_linear_nls_is_ols(d):
    fit, want = je.nls(lambda b, x: b[0] + b[1] * x, [0, 0], d.x, d.y), je.ols(d.x, d.y)
    for spec in ("classical", "HC3", je.Cluster(d.g, kind="CR2"), je.HAC(3)):
        close(fit.with_vcov(spec).pvalue, want.with_vcov(spec).pvalue, 1e-7)
    close(*(f.predictions([0.5, 2], interval="prediction").confint() for f in (fit, want)))


def test_the_function_sees_exactly_the_rows_given(d):
    fit = je.nls(lambda b, x: b[0] + b[1] * (x - x.mean()), [0, 0], d.x, d.y)
    close(fit.coef[0], d.y.mean())
    small = je.nls(lambda b, x: b[0] + 0 * x, [0], d.x, d.y)
    close(je.score_test(small, fit).stat, len(d) * je.ols(d.x, d.y).r2)


def test_nls_names_what_is_not_identified(d):
    with pytest.warns(je.EstimationWarning, match=r"Not identified.*b\[0\], b\[1\]"):
        fit = je.nls(lambda b, x: b[0] * b[1] * x + b[2], np.ones(3), d.x, d.y)
    assert not fit.converged
    close(fit.coef, [np.nan, np.nan, je.ols(d.x, d.y).coef[0]], 1e-6, nan=True)


@pytest.mark.parametrize("method", ["newton", "bhhh", "bfgs"])
def test_mle_is_logit(d, method):
    fit, want = je.mle(logit, [0, 0], d.x, d.b, method=method), je.logit(d.x, d.b)
    close([*fit.coef, *fit.se, fit.aic], [*want.coef, *want.se, want.aic])


def test_mle_has_every_covariance_and_test(d):
    fit, want = je.mle(logit, [0, 0], d.x, d.b), je.logit(d.x, d.b)
    for spec in ("opg", "HC1", "HC3", je.Cluster(d.g, kind="CR3"), je.HAC(2)):
        close(fit.with_vcov(spec).se, want.with_vcov(spec).se)
    small = je.mle(lambda b, y: -je.losses.logit(b[0], y), [0], d.b)
    close(je.score_test(small, fit).stat, je.score_test(je.logit("b ~ 1", d), je.logit("b ~ x", d)).stat)


def test_dict_parameters_keep_their_order_and_integers_can_index(d):
    def loglik(p, g, y):
        return jax.scipy.stats.norm.logpdf(y, p["mean"][g], p["sd"])

    fit = je.mle(loglik, {"sd": 30.0, "mean": np.zeros(3)}, d.g % 3, d.y)
    assert fit.names == ("sd", "mean[0]", "mean[1]", "mean[2]")
    means = d.y.groupby(d.g % 3).mean()
    close(fit.params["mean"], means)
    close(abs(fit.params["sd"]), np.sqrt(np.mean((d.y - (d.g % 3).map(means)) ** 2)))


@pytest.mark.parametrize("unit", [1e-14, 1.0, 1e14])
def test_the_unit_of_a_loss_does_not_matter(d, unit):
    fit = je.mestimate(
        lambda b, x, y, u: u * jnp.exp(b @ jnp.array([1, x])) - u * y * (b[0] + b[1] * x),
        [0, 0],
        d.x,
        d.z,
        np.full(len(d), unit),
    )
    X = np.c_[np.ones(len(d)), d.x]
    close(X.T @ (np.exp(X @ fit.coef) - d.z), [0, 0], atol=1e-9)
    assert fit.converged and fit.vcov_info.name == "HC0"


def test_a_changed_closure_is_noticed(d):
    state = {"shift": 0.0}

    def loss(m, y):
        return (y + state["shift"] - m) ** 2

    close(je.mestimate(loss, 0.0, d.y).coef, d.y.mean())
    state["shift"] = 5.0
    close(je.mestimate(loss, 0.0, d.y).coef, d.y.mean() + 5)


def test_derivatives_in_what_the_function_closes_over(d):
    def slope(scale):
        return je.mle(lambda b, x, y: logit(b, scale * x, y), jnp.zeros(2), d.x, d.b).coef[1]

    close(jax.jit(jax.hessian(slope))(2.0), slope(1.0) / 4)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda d: je.mle(lambda b, y: jnp.log(b * y), 1.0, d.y), "not finite at start"),
        (lambda d: je.nls(lambda b, x: x / b, 0.0, d.x, d.y), "not finite at start"),
        (lambda d: je.mle(lambda b, y: b * y, np.ones(2), d.y), "one number"),
        (lambda d: je.mle(lambda b, y: np.log(b), 1.0, d.y), "jax.numpy"),
        (lambda d: je.mle(logit, [0, 0], d.x.to_numpy(), d.b.to_numpy()[1:]), "rows"),
        (lambda d: je.mestimate(logit, [0, 0], d.x, d.b, vcov="classical"), "not available"),
        (lambda d: je.nls(lambda b, x: b * x[1:], 1.0, d.x, d.y), "each row"),
    ],
)
def test_refusals(d, call, cause):
    with pytest.raises(je.InputError, match=cause):
        call(d)


@jax.custom_vjp
def grown(rate):
    return jnp.exp(rate)


grown.defvjp(lambda rate: (jnp.exp(rate),) * 2, lambda value, cotangent: (value * cotangent,))


def by_ode(b, t):
    return odeint(lambda level, _, rate: rate * level, b[0], jnp.append(0.0, t), b[1], rtol=1e-12, atol=1e-12)[1:]


@pytest.mark.parametrize("f", [lambda b, t: b[0] * grown(b[1] * t), pytest.param(by_ode, marks=pytest.mark.slow)])
def test_nls_of_a_function_with_only_a_reverse_derivative(f):
    t = np.linspace(0.1, 2, 12)
    y = 2 * np.exp(0.5 * t) + np.cos(9 * t) / 10
    fit, plain = je.nls(f, [1.0, 0.1], t, y), je.nls(lambda b, t: b[0] * jnp.exp(b[1] * t), [1.0, 0.1], t, y)
    close([*fit.coef, *fit.se], [*plain.coef, *plain.se], 1e-6)
