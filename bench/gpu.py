"""Float64 work on a GPU against its limit, hand-batched CuPy and the CPU. Run `python -m bench.gpu`.

The limit is the larger of the bytes that must be read over the measured bandwidth, and the operations of the
plain algorithm over the measured rate. `--check` runs everything small on any device, with NumPy for CuPy.
"""

import sys
import time

import jax
import jax.numpy as jnp
import numpy as np

import jaxecon as je
from bench.by_hand import batched_lasso, batched_logit, batched_ols, batched_quantile

CHECK = "--check" in sys.argv
REPS, ROWS = (64, 20_000) if CHECK else (16_384, 10**7)
CPU_SHARE = 1 if CHECK else 16  # the CPU does this part of the work, and its time is scaled up


def best(call):
    call()
    times = []
    for _ in range(3):
        began = time.perf_counter()
        answer = call()
        times.append(time.perf_counter() - began)
    return min(times), answer


def device_limits():
    side = 512 if CHECK else 8192
    matrix, product, total = jnp.ones((side, side)), jax.jit(lambda a: a @ a), jax.jit(jnp.sum)
    return matrix.nbytes / best(lambda: float(total(matrix)))[0], 2 * side**3 / best(
        lambda: product(matrix).block_until_ready()
    )[0]


def workloads():
    """Yield a name, our fit, the fit by hand, the data's shape, the outcome's form, and the passes over `X'WX`."""
    yield "OLS with HC1", lambda X, y: je.ols(X, y, vcov="HC1"), batched_ols, (REPS, 500, 5), False, 2
    yield "Logit", je.logit, batched_logit, (REPS, 500, 5), True, 6
    yield "Quantile", je.lad, batched_quantile, (REPS, 500, 5), False, 12
    yield (
        "Lasso",
        lambda X, y: je.lasso(X, y, lam=0.1, standardize=False),
        batched_lasso,
        (REPS, 100, 20),
        False,
        1,
    )
    yield "One large logit", je.logit, batched_logit, (1, ROWS, 29), True, 6


def main():
    xp = np if CHECK else __import__("cupy")
    bandwidth, rate = device_limits()
    print(f"{jax.devices()[0].device_kind}: {bandwidth / 1e9:.0f} GB/s, {rate / 1e9:.0f} GFLOP/s in float64")
    print(
        "| Workload | Time | Over the limit | By hand over ours | CPU over ours | Largest difference |\n"
        + "|---" * 6
        + "|"
    )
    for name, fit, by_hand, (reps, n, k), binary, passes in workloads():
        rng = np.random.default_rng(0)
        X = rng.standard_normal((reps, n, k))
        y = X[..., :3].sum(-1) / 2 + rng.logistic(size=(reps, n))
        y = 1.0 * (y > 0) if binary else y
        batched = jax.jit(jax.vmap(fit))

        def run(*data, device=None, batched=batched):
            data = jax.device_put(data, device)
            return best(lambda: jax.block_until_ready(batched(*data)))

        ours, result = run(X, y)
        part = (slice(reps // CPU_SHARE),) if reps > 1 else (slice(None), slice(n // CPU_SHARE))
        on_cpu = run(X[part], y[part], device=jax.devices("cpu")[0])[0] * CPU_SHARE
        inputs = xp.asarray(np.concatenate([np.ones((reps, 1, n)), X.swapaxes(1, 2)], 1)), xp.asarray(y)
        manual, coef = best(lambda by_hand=by_hand, inputs=inputs: np.array(by_hand(xp, *inputs)[0][:64].tolist()))
        limit = max((X.nbytes + y.nbytes) / bandwidth, passes * reps * n * (k + 1) * (k + 2) / rate)
        difference = np.abs(coef - np.asarray(result.coef[:64])).max()
        ratios = " | ".join(f"{ratio:.1f}x" for ratio in (ours / limit, manual / ours, on_cpu / ours))
        print(f"| {name} | {ours * 1e3:.1f} ms | {ratios} | {difference:.0e} |")


main()
