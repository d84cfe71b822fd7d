"""Write a small study with every kind of result, as a sample of the current checkpoint format."""

from pathlib import Path

import jaxecon as je
from jaxecon.simulation.storage import FORMAT


def experiment(key, n):
    x, noise = je.random.normal(key, (2, n))
    ols, logit = je.ols(x, x + noise), je.logit(x, x + noise > 0)
    return {
        "ols": ols,
        "wald": je.wald(ols, "x1 = 0"),
        "odds": je.odds_ratios(logit),
        "bootstrap": je.bootstrap(ols, 5),
        "lasso": je.lasso(x, x + noise, cv=3, n_lam=4),
        "own": je.mestimate(lambda p, y: (y - p["mean"]) ** 2, {"mean": 0.0}, x),
        "binary": [je.classification(logit), je.roc(logit), je.outcome_summary(logit)],
    }


if __name__ == "__main__":
    je.simulate(experiment, 3, grid={"n": [30]}, checkpoint=Path(__file__).parent / f"checkpoint-{FORMAT}")
