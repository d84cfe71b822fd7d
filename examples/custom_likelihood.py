"""A gamma regression for food expenditure, from one row's log-likelihood."""

import jax.numpy as jnp
from jax.scipy.stats import gamma

import jaxecon as je


def loglik(p, income, food):
    mean = jnp.exp(p["level"] + p["elasticity"] * jnp.log(income))
    return gamma.logpdf(food, p["shape"], scale=mean / p["shape"])


engel = je.datasets.engel()
fit = je.mle(loglik, {"level": 0.0, "elasticity": 1.0, "shape": 1.0}, engel.income, engel.foodexp, vcov="HC1")
print(fit, je.wald(fit, "elasticity = 1"), sep="\n\n")
