"""The OLS slope concentrates around its true value as the sample grows."""

import jax

import jaxecon as je


def experiment(key, n):
    regressor, error = jax.random.split(key)
    x = jax.random.uniform(regressor, (n,))
    return je.ols(x, 1 + 2 * x + je.random.normal(error, (n,)))


study = je.simulate(experiment, reps=50_000, grid={"n": [10, 100, 1000]})
print(study.performance(truth=[1, 2]).query("term == 'x1'")[["n", "bias", "sd", "mean_se", "coverage"]])
ax = study.plot("distribution", term="x1", truth=[1, 2])
ax.set(xlim=(-0.5, 4.5), xlabel="Estimated slope")
ax.figure.savefig("sampling_distribution.png")
