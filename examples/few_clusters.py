"""With ten unequal clusters, three of them treated, how often do tests reject a true null, and a false one?"""

import jax
import numpy as np

import jaxecon as je

cluster = np.repeat(np.arange(10), [5, 10, 40, 8, 12, 15, 20, 25, 30, 35])
treated = cluster < 3


def experiment(key, effect):
    own, shared = (
        je.random.normal(k, shape) for k, shape in zip(jax.random.split(key), [len(cluster), 10], strict=True)
    )
    fit = je.ols(treated, effect * treated + own + 0.4 * shared[cluster], vcov=je.Cluster(cluster))
    tests = {kind: je.wald(fit.with_vcov(je.Cluster(cluster, kind=kind)), "x1 = 0") for kind in ("CR1", "CR2", "CR3")}
    return tests | {"wild bootstrap": je.wild_test(fit, "x1 = 0")}


study = je.simulate(experiment, reps=4000, grid={"effect": np.linspace(0, 2, 6)})
print("Size of 5% tests")
print(study.at(effect=0).performance()[["estimator", "rejection", "rejection_mcse"]].round(3).to_string(index=False))
study.plot("power").figure.savefig("few_clusters.png")
