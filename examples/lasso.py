"""A cross-validated lasso path, and how often it recovers the true support."""

import matplotlib.pyplot as plt
import numpy as np

import jaxecon as je

path = je.lasso("lfp ~ (k5 + k618 + age + wc + hc + lwg + inc) ** 2", je.datasets.mroz(), family="binomial", cv=10)
print(path, path.at("1se"), sep="\n\n")
figure, (left, right) = plt.subplots(1, 2, figsize=(13, 4.5), layout="constrained")
path.plot(left)
path.cv.plot(right)
figure.savefig("lasso.png")

true = np.arange(20) < 3


def experiment(key, signal):
    draws = je.random.normal(key, (21, 100))
    X = draws[1:].T
    path = je.lasso(X, signal * X @ true + draws[0], cv=10)
    return {rule: ((path.at(rule).coef[1:] != 0) == true).all() for rule in ("min", "1se")}


study = je.simulate(experiment, reps=1000, grid={"signal": [0.25, 0.5, 1.0]})
print("\nShare of samples in which exactly the true terms are selected")
print(study.performance().pivot(index="signal", columns="estimator", values="mean"))
