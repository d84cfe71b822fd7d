"""Every other model: alone at n = 100,000, and batched at n = 500. Only our batches pay for drawing their data."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxecon as je
from bench.data import after_se, sm, with_ones
from bench.harness import Python, R, Workload, case


class Model(NamedTuple):
    outcome: Callable  # of the index and of two normal vectors
    ours: Callable
    in_r: dict  # by package, code that leaves a fit in f, or that returns the coefficients
    statsmodels: Callable | None = None
    rtol: float = 2e-3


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


def groups(y):
    return np.arange(len(y)) // 4


def clusters(y):
    return np.arange(len(y)) % 25


def ols_with(vcov, name, **options):
    def statsmodels(X, y):
        return (
            sm()
            .OLS(y, X, hasconst=True)
            .fit(cov_type=name, cov_kwds={k: v(y) if callable(v) else v for k, v in options.items()})
        )

    return Model(linear, lambda X, y: je.ols(X, y, vcov=vcov(y)), {}, statsmodels)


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

MODELS = {
    "Probit": Model(
        binary,
        je.probit,
        {"stats": glm("binomial('probit')")},
        lambda X, y: sm().Probit(y, X, check_rank=False).fit(disp=0),
    ),
    "Cloglog": Model(binary, je.cloglog, {"stats": glm("binomial('cloglog')")}),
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
        lambda X, y: je.interval(X, y, upper=y + 1),
        {"survival": errors("survreg(Surv(y, y + 1, type = 'interval2') ~ X, dist = 'gaussian')")},
    ),
    "Truncated regression": Model(
        lambda *a: jnp.abs(1 + linear(*a)), functools.partial(je.truncated, left=0), {"stats": TRUNCATED}
    ),
    "nls": Model(
        lambda index, u, v: jnp.exp(index / 2) + u / 2,
        lambda X, y: je.nls(lambda b, X: jnp.exp(X @ b), np.zeros(X.shape[1]), X, y),
        {"stats": errors("nls(y ~ exp(drop(X %*% b)), start = list(b = rep(0.01, ncol(X))))")},
    ),
    "mle": Model(
        binary,
        lambda X, y: je.mle(lambda b, x, y: -je.losses.logit(b[0] + x @ b[1:], y), np.zeros(X.shape[1] + 1), X, y),
        {"stats": by_optim(*LOGIT_LOSS)},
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


for name, model in MODELS.items():
    if not name.startswith("OLS"):
        case(f"{name}, alone, 1e5 x 10", 2, 5)(functools.partial(workload, model, 10**5, 9, 1))
    case(f"{name}, batched, 500 x 6", 5, 20)(functools.partial(workload, model, 500, 5, 3000))
