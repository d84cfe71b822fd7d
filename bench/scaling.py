"""What ten times the rows cost in time and memory. Run `python -m bench.scaling`."""

import subprocess
import sys

import jax
import numpy as np

import jaxecon as je
from bench.harness import best_time, peak_bytes
from bench.models import MODELS, Model, binary, draw, linear

SHOWN = ("OLS", "OLS with CR1", "OLS with HAC", "Feasible GLS with AR(1)", "Logit", "Tobit", "Ordered logit")
SHOWN += ("Multinomial logit", "Conditional logit", "Median", "nls", "mle")
FITS = {name: MODELS[name] for name in SHOWN} | {
    "10-fold lasso": Model(linear, lambda X, y: je.lasso(X, y, cv=10), {}),
    "Binomial lasso path": Model(binary, lambda X, y: je.lasso(X, y, family="binomial", n_lam=10), {}),
}


def cost(model, n):
    X, y = map(np.array, draw(model, jax.random.key(2), n, 9))

    def fit():
        return np.asarray(model.ours(X, y).coef)

    fit()
    return best_time(fit)[0], peak_bytes(fit) / (8 * 10 * n)


def main(names):
    if names:
        (few, _), (many, memory) = (cost(FITS[names[0]], n) for n in (200_000, 2_000_000))
        print(f"| {names[0]} | {few * 1e3:.0f} ms | {many * 1e3:.0f} ms | {many / few:.1f}x | {memory:.1f}x |")
        return
    print("| Fit | 2e5 x 10 | 2e6 x 10 | Ratio | Memory over the design at 2e6 |\n" + "|---" * 5 + "|", flush=True)
    for name in FITS:
        subprocess.run([sys.executable, "-m", "bench.scaling", name], check=True)


main(sys.argv[1:])
