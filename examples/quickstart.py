"""Fit the Mroz logit from a formula, then run a study of 100,000 replications."""

import time

import jax

import jaxecon as je

print(je.logit("lfp ~ k5 + k618 + age + wc + hc + lwg + inc", je.datasets.mroz()))


def experiment(key):
    regressors, outcome = jax.random.split(key)
    X = je.random.normal(regressors, (500, 2))
    y = jax.random.bernoulli(outcome, jax.nn.sigmoid(0.2 + X[:, 0] - 0.5 * X[:, 1]))
    return je.logit(X, y)


began = time.perf_counter()
study = je.simulate(experiment, reps=100_000)
print(f"\n100,000 logits on 500 rows each took {time.perf_counter() - began:.1f} s, compiling included.\n")
table = study.performance(truth=[0.2, 1, -0.5])
print(
    table[["term", "truth", "bias", "bias_mcse", "sd", "mean_se", "coverage", "failed"]].round(4).to_string(index=False)
)
