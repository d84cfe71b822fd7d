"""No composition of batched fits hangs or crashes. Each runs in a process of its own, which has a time limit."""

import pytest
from support import output

START = """
import jax, jax.numpy as jnp, numpy as np, jaxecon as je
from concurrent.futures import ThreadPoolExecutor
rng = np.random.default_rng(0)
def run(function, lanes, n, k, threads=1):
    X, y = rng.normal(size=(lanes, n, k)), rng.normal(size=(lanes, n))
    batched = jax.jit(jax.vmap(function))
    with ThreadPoolExecutor(threads) as pool:
        for found in pool.map(lambda _: jax.block_until_ready(batched(X, y)), range(6)):
            assert all(np.isfinite(part).mean() > 0.9 for part in found)
    print("finished")
"""
slow = pytest.mark.slow
CASES = {
    "two fits": "run(lambda X, y: (je.ols(X, y).se, je.ols(X[:, 1:], y).se), 10_000, 50, 5, 2)",
    "many columns": "run(lambda X, y: (je.ols(X, y).se, je.ols(X[:, 1:], y).se), 2000, 80, 40, 2)",
    "two links": "run(lambda X, y: (je.logit(X, y > 0).se, je.probit(X, y > 0).se), 5000, 80, 5)",
    "eigenvalues": """
cr2 = je.Cluster(np.arange(40) // 4, kind="CR2")
run(lambda X, y: (je.ols(X, y, vcov=cr2).se, je.ridge(X, y, lam=[1, 0.1]).coef, je.ridge(X[1:], y[1:], lam=1).coef),
    3000, 40, 5, 2)""",
    "spectra": """
hac = je.HAC(3, "quadratic_spectral")
run(lambda X, y: (je.ols(X, y, vcov=hac).se, je.ols(X[:, 1:], y, vcov=hac).se), 3000, 60, 3, 2)""",
    "vertices": "run(lambda X, y: (je.lad(X, y).coef, je.quantile(X, y, tau=0.3).coef), 3000, 41, 5, 2)",
    "own likelihood": """
def loglik(p, y):
    root = jnp.linalg.cholesky(jnp.diag(jnp.exp(p)) + 0.1 * jnp.outer(y, y))
    return -jnp.sum(jnp.linalg.solve(root, y) ** 2) / 2 - jnp.log(jnp.diag(root)).sum() - p @ p
for _ in range(5):
    assert je.mle(loglik, np.zeros(6), rng.normal(size=(20_000, 6))).converged
print("finished")""",
    "a large batch": """
def experiment(key):
    Z = je.random.normal(key, (60, 21))
    return je.ols(Z[:, 1:], Z[:, 0]), je.ols(Z[:, 2:], Z[:, 0]), jnp.linalg.inv(Z.T @ Z), jnp.linalg.eigh(Z.T @ Z)[0]
je.simulate(experiment, 6000, batch_size=1000)
print("finished")""",
}


@pytest.mark.parametrize("case", [pytest.param(name, marks=() if name == "two fits" else slow) for name in CASES])
def test_batched_factorizations_finish(case):
    assert output(START + CASES[case], JAX_NUM_CPU_DEVICES="1") == "finished\n"


@slow
def test_a_long_grid_stays_under_the_limit_on_memory_maps(tmp_path):
    """The limit is lowered, so that a few points would pass it."""
    (tmp_path / "limit").write_text("4000")
    code = f"""
import pathlib, warnings, jaxecon as je
from jaxecon.runtime import compiling
warnings.simplefilter("error", je.EstimationWarning)
compiling._LIMIT, compiling._SECONDS_BETWEEN_CHECKS = pathlib.Path({str(tmp_path / "limit")!r}), 0.1
je.simulate(lambda key, n: je.ols(*je.random.normal(key, (2, n))), 20, grid={{"n": range(10, 34)}})
print(compiling._share_in_use())
"""
    assert float(output(code, XLA_FLAGS="")) < 1
