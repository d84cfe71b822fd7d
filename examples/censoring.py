"""Censoring biases OLS toward zero, and tobit undoes it."""

import jax.numpy as jnp

import jaxecon as je


def experiment(key, limit):
    x, error = je.random.normal(key, (2, 200))
    y = jnp.maximum(x + error, limit)
    return {"OLS": je.ols(x, y), "tobit": je.tobit(x, y, left=limit)}


study = je.simulate(experiment, reps=5000, grid={"limit": [-3.0, -1.0, 0.0, 1.0]})
table = study.performance(truth={"x1": 1}).query("term == 'x1'")
print(table[["limit", "estimator", "bias", "rmse", "coverage", "failed"]].round(3).to_string(index=False))
study.plot("coverage", truth={"x1": 1}).figure.savefig("censoring.png")
