"""Every estimator: on few rows and on many, by formula, and batched. Only our batches pay for drawing their data."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from formulaic import model_matrix

import jaxecon as je
from bench.data import after_se, frame, sm, with_ones
from bench.harness import Python, R, Workload, case


class Model(NamedTuple):
    outcome: Callable  # of the index and of two normal vectors
    ours: Callable
    in_r: dict  # by package, code that leaves a fit in f, or that returns the coefficients
    statsmodels: Callable | None = None
    rtol: float = 2e-3
    forms: tuple = ("small", "large", "formula", "batched")


def binary(index, u, v):
    return 1.0 * (index + u > 0)


def linear(index, u, v):
    return 1 + index + u


def levels(index, u, v):
    return 1.0 * jnp.digitize(index + 1.5 * u, jnp.array([-1.0, 0, 1]))


def counts(index, u, v):
    return jnp.floor(jnp.exp(1 + index / 2 + 0.6 * u))


def with_zeros(index, u, v):
    return counts(index, u, v) * (v + index / 2 > -0.5)


def chosen(index, u, v):
    utility = (index + u).reshape(-1, 4)
    return 1.0 * (utility == utility.max(1, keepdims=True)).ravel()


def glm(family):
    return f"f <- glm.fit(cbind(1, X), y, family = {family}); sqrt(diag(chol2inv(f$R))); f$coefficients"


def errors(fit, read="coef(f)"):
    return f"f <- {fit}; sqrt(diag(vcov(f))); {read}"


def by_optim(loss, gradient, start, read="f$par"):
    return (
        f"Z <- cbind(1, X); k <- ncol(Z); f <- optim({start}, function(b) {{ {loss} }}, function(b) {{ {gradient} }}, "
        f"method = 'BFGS', hessian = TRUE, control = list(fnscale = nrow(Z), reltol = 1e-12)); solve(f$hessian); {read}"
    )


def groups(rows):
    return np.arange(len(rows)) // 4


def clusters(rows):
    return np.arange(len(rows)) % 25


def variances(rows):
    return 1.0 + np.arange(len(rows)) % 7


def ols_with(vcov, name, **options):
    def statsmodels(X, y):
        return (
            sm()
            .OLS(y, X, hasconst=True)
            .fit(cov_type=name, cov_kwds={k: v(y) if callable(v) else v for k, v in options.items()})
        )

    return Model(linear, lambda X, y: je.ols(X, y, vcov=vcov(y)), {}, statsmodels, forms=("small", "batched"))


TRUNCATED = by_optim(
    "m <- drop(Z %*% b[1:k]); s <- exp(b[k + 1]); -sum(dnorm(y, m, s, log = TRUE) - pnorm(m / s, log.p = TRUE))",
    "m <- drop(Z %*% b[1:k]); s <- exp(b[k + 1]); z <- (y - m) / s; h <- dnorm(m / s) / pnorm(m / s); "
    "-c(crossprod(Z, z - h) / s, sum(z^2 - 1 + h * m / s))",
    "c(.lm.fit(Z, y)$coefficients, 0)",
    "f$par[1:k]",
)
LOGIT_LOSS = (
    "-sum(plogis((2 * y - 1) * (Z %*% b), log.p = TRUE))",
    "crossprod(Z, plogis(Z %*% b) - y)",
    "numeric(k)",
)

LM = "f <- .lm.fit(Z, y); sqrt(diag(chol2inv(f$qr)) * sum(f$residuals^2) / (nrow(Z) - ncol(Z))); f$coefficients"
NO_FORMULA = ("small", "large", "batched")


def least_squares(X, y):
    return sm().OLS(y, X, hasconst=True).fit()


def reweighted(X, y):
    variance = np.exp(least_squares(X, np.log(least_squares(X, y).resid ** 2)).fittedvalues)
    return sm().WLS(y, X, 1 / variance, hasconst=True).fit()


def logit_loss(b, x, y):
    return je.losses.logit(b[0] + x @ b[1:], y)


MODELS = {
    "OLS": Model(linear, je.ols, {"stats": f"Z <- cbind(1, X); {LM}"}, least_squares, forms=("small", "formula")),
    "GLS": Model(
        linear,
        lambda X, y: je.gls(X, y, omega=variances(y)),
        {},
        lambda X, y: sm().WLS(y, X, 1 / variances(y), hasconst=True).fit(),
    ),
    "Feasible GLS": Model(linear, je.fgls, {}, reweighted),
    "Feasible GLS with AR(1)": Model(
        linear, functools.partial(je.fgls, errors="ar1"), {}, lambda X, y: sm().GLSAR(y, X, 1).iterative_fit(50), 0.02
    ),
    "Linear probability": Model(binary, je.lpm, {}, lambda X, y: sm().OLS(y, X, hasconst=True).fit(cov_type="HC1")),
    "Median": Model(
        linear,
        je.lad,
        {"quantreg": "coef(summary(rq(y ~ X, method = if (length(y) > 5000) 'fn' else 'br'), se = 'ker'))[, 1]"},
        forms=("small", "formula"),
    ),
    "Logit": Model(
        binary,
        je.logit,
        {"stats": glm("binomial()")},
        lambda X, y: sm().Logit(y, X, check_rank=False).fit(disp=0),
        forms=("small", "formula"),
    ),
    "Probit": Model(
        binary,
        je.probit,
        {"stats": glm("binomial('probit')")},
        lambda X, y: sm().Probit(y, X, check_rank=False).fit(disp=0),
    ),
    "Cloglog": Model(binary, je.cloglog, {"stats": glm("binomial('cloglog')")}),
    "Loglog": Model(binary, je.loglog, {"stats": "y <- 1 - y; -{" + glm("binomial('cloglog')") + "}"}),
    "Poisson": Model(
        counts,
        je.poisson,
        {"stats": glm("poisson()")},
        lambda X, y: sm().Poisson(y, X, check_rank=False).fit(disp=0),
    ),
    "Negative binomial": Model(
        counts,
        je.negbin,
        {
            "MASS": errors("glm.nb(y ~ X)"),
            "fixest": errors("fenegbin(y ~ X, data.frame(y, X = I(X)))", "head(coef(f), -1)"),
        },
        lambda X, y: sm().NegativeBinomial(y, X, check_rank=False).fit(disp=0, maxiter=200),
    ),
    "Zero-inflated Poisson": Model(with_zeros, je.zero_inflated, {"pscl": errors("zeroinfl(y ~ X)")}),
    "Poisson hurdle": Model(with_zeros, je.hurdle, {"pscl": errors("hurdle(y ~ X)")}),
    "Ordered logit": Model(
        levels,
        functools.partial(je.ordered_logit, levels=4),
        {"ordinal": errors("clm(factor(y) ~ X)", "f$beta")},
    ),
    "Ordered probit": Model(
        levels,
        functools.partial(je.ordered_probit, levels=4),
        {"ordinal": errors("clm(factor(y) ~ X, link = 'probit')", "f$beta")},
    ),
    "Multinomial logit": Model(
        levels,
        functools.partial(je.multinomial_logit, levels=4),
        {},
        lambda X, y: sm().MNLogit(y, X, check_rank=False).fit(disp=0),
    ),
    "Conditional logit": Model(
        chosen,
        lambda X, y: je.conditional_logit(X, y, group=groups(y)),
        {"survival": errors("clogit(y ~ X + strata((seq_along(y) - 1) %/% 4), method = 'breslow')")},
    ),
    "Tobit": Model(
        lambda *a: jnp.maximum(linear(*a), 0),
        je.tobit,
        {"survival": errors("survreg(Surv(y, y > 0, type = 'left') ~ X, dist = 'gaussian')")},
    ),
    "Interval regression": Model(
        lambda *a: jnp.floor(linear(*a)),
        lambda X, y: je.interval(X, y, upper=(y.y if isinstance(X, str) else y) + 1),
        {"survival": errors("survreg(Surv(y, y + 1, type = 'interval2') ~ X, dist = 'gaussian')")},
    ),
    "Truncated regression": Model(
        lambda *a: jnp.abs(1 + linear(*a)), functools.partial(je.truncated, left=0), {"stats": TRUNCATED}
    ),
    "nls": Model(
        lambda index, u, v: jnp.exp(index / 2) + u / 2,
        lambda X, y: je.nls(lambda b, X: jnp.exp(X @ b), np.zeros(X.shape[1]), X, y),
        {"stats": errors("nls(y ~ exp(drop(X %*% b)), start = list(b = rep(0.01, ncol(X))))")},
        forms=NO_FORMULA,
    ),
    "mle": Model(
        binary,
        lambda X, y: je.mle(lambda *row: -logit_loss(*row), np.zeros(X.shape[1] + 1), X, y),
        {"stats": by_optim(*LOGIT_LOSS)},
        forms=NO_FORMULA,
    ),
    "mestimate": Model(
        binary,
        lambda X, y: je.mestimate(logit_loss, np.zeros(X.shape[1] + 1), X, y),
        {"stats": by_optim(*LOGIT_LOSS)},
        forms=NO_FORMULA,
    ),
    "OLS with CR1": ols_with(lambda y: je.Cluster(clusters(y)), "cluster", groups=clusters),
    "OLS with HAC": ols_with(lambda y: je.HAC(5), "HAC", maxlags=5),
}


def draw(model, key, n, k):
    draws = je.random.normal(key, (k + 3, n))
    X = (draws[3:] + 0.6 * draws[2]).T
    return X, model.outcome(X @ (np.resize([1.0, -0.6, 0.3], k) / np.sqrt(k)), draws[0], draws[1])


def workload(model, n, k, reps):
    X, y = map(np.array, draw(model, jax.random.fold_in(jax.random.key(0), 0), n, k))
    ones, split = with_ones(X), reps > 1
    peers = {f"R {package}": R(package, code, {"X": X, "y": y}, split) for package, code in model.in_r.items()}
    if model.statsmodels:
        peers["statsmodels"] = Python("statsmodels", lambda: after_se(model.statsmodels(ones, y)).T, split)
    if not split:
        return Workload(lambda: after_se(model.ours(X, y)), peers, model.rtol)
    return Workload(
        lambda: je.simulate(lambda key: model.ours(*draw(model, key, n, k)), reps).draws.coef[0],
        peers,
        model.rtol,
        reps,
    )


def by_formula(model, n=20_000):
    """Columns in unlike units and a factor of 12 levels. Peers build their design from the frame too."""
    X, y = map(np.array, draw(model, jax.random.key(1), n, 4))
    X, level = X * [1e-2, 1, 30, 1e3] + [0, 0, 100, 0], np.random.default_rng(0).integers(0, 12, n)
    data, right = frame(X, y=y, g=np.array(list("abcdefghijkl"))[level])
    setup = "frame <- data.frame(X, g = letters[level + 1])"
    peers = {
        f"R {package}": R(
            package, f"X <- model.matrix(~ ., frame)[, -1]; {code}", {"X": X, "y": y, "level": level}, setup=setup
        )
        for package, code in model.in_r.items()
    }
    if model.statsmodels:
        peers["statsmodels"] = Python(
            "statsmodels", lambda: after_se(model.statsmodels(np.asarray(model_matrix(f"{right} + g", data)), y)).T
        )
    return Workload(lambda: after_se(model.ours(f"y ~ {right} + g", data)), peers, model.rtol)


for name, model in MODELS.items():
    forms = {
        "small": (case(f"{name}, alone, 500 x 6"), functools.partial(workload, model, 500, 5, 1)),
        "large": (case(f"{name}, alone, 1e5 x 10", 2, 5), functools.partial(workload, model, 10**5, 9, 1)),
        "formula": (case(f"{name}, by formula, 20,000 x 16"), functools.partial(by_formula, model)),
        "batched": (case(f"{name}, batched, 500 x 6", 5, 20), functools.partial(workload, model, 500, 5, 3000)),
    }
    for register, build in map(forms.get, model.forms):
        register(build)
