import signal
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import close, output, python

import jaxecon as je


def regression(key, n=25, slope=2.0):
    x, noise = je.random.normal(key, (2, n))
    return je.ols(x, 1 + slope * x + noise)


def draw(key, scale=1.0):
    return scale * je.random.normal(key, (2,))


def test_performance_matches_theory():
    def experiment(key, slope):
        fit = regression(key, 25, slope)
        return {"ols": fit, "test": je.wald(fit, "x1 = 0")}

    study = je.simulate(experiment, 20_000, grid={"slope": [0, 0.5]})
    table = study.performance(truth=lambda slope: {"ols": [1, slope]}).set_index(["slope", "estimator", "term"])
    null = table.loc[0, "ols", "x1"]
    for name, want in {
        "bias": 0,
        "sd": 22**-0.5,
        "rmse": 22**-0.5,
        "coverage": 0.95,
        "rejection": 0.05,
    }.items():
        assert abs(null[name] - want) < 4 * null[f"{name}_mcse"] < 0.01
    assert table.loc[(0.5, "test", ""), "rejection"] == table.loc[(0.5, "ols", "x1"), "rejection"] > 0.5
    replayed = regression(study.key(12_345), 25, 0.5)
    close(study.at(slope=0.5).draws["ols"].coef[12_345], replayed.coef)
    frame = study.tidy().query("slope == 0.5 and estimator == 'ols' and rep == 12345")
    close(frame.se, replayed.se)
    for kind in ("distribution", "coverage", "power"):
        assert study.plot(kind, truth=lambda slope: {"ols": [1, slope]}).has_data()


def test_draws_do_not_depend_on_batching_or_on_reps():
    whole = je.simulate(draw, 3001, seed=4).draws
    close(je.simulate(draw, 1000, seed=4, batch_size=7).draws, whole[:1000], 1e-13)
    close(whole[3000], draw(jax.random.fold_in(jax.random.key(4), 3000)), 1e-13)


def test_failures_are_counted_and_left_out():
    fit = je.ols([0.0, 1, 2, 3], [1.0, 2, 2, 4])

    def experiment(key):
        noise = je.random.normal(key)
        return jax.tree_util.tree_map_with_path(
            lambda path, leaf: {"coef": leaf + noise, "status": jnp.where(noise > 1, 1, 0)}.get(path[0].name, leaf),
            fit,
        )

    study = je.simulate(experiment, 500)
    noise = study.draws.coef[:, 0] - float(fit.coef[0])
    row = study.performance(truth=fit.coef).iloc[0]
    assert row.failed == (noise > 1).sum() > 0
    close(row.bias, noise[noise <= 1].mean())


def test_compiles_once_for_each_shape_and_sees_changed_globals():
    traces, compiles, state = [], [], {"shift": 0.0}

    def experiment(key, n, scale):
        traces.append(n)
        return scale * je.random.normal(key, (n,)).sum() + state["shift"]

    grid = {"n": [2, 3], "scale": [0.5, 1, 2.0]}
    first = je.simulate(experiment, 50, grid=grid).at(n=3, scale=2).draws
    assert traces == [2, 2, 3, 3]  # twice, which shows up any randomness but the key's
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: compiles.append("backend_compile" in event)
    )
    je.simulate(experiment, 70_000, grid=grid, seed=9)
    assert not any(compiles)
    state["shift"] = 10.0
    close(je.simulate(experiment, 50, grid=grid).at(n=3, scale=2).draws, first + 10)


def test_large_factorizations_in_many_threads_finish():
    code = """
import jax.numpy as jnp, jaxecon as je
for size in (None, 64):
    experiment = lambda key: jnp.linalg.qr(je.random.normal(key, (300, 20)), mode="r")[0, 0] ** 2
    print(je.simulate(experiment, 5000, batch_size=size).draws.mean())
"""
    close(output(code, JAX_NUM_CPU_DEVICES="1").split(), [300, 300], 0.01)


def test_progress_bar(capsys):
    je.simulate(draw, 100, progress=True)
    assert "100%" in capsys.readouterr().err


def test_ctrl_c_stops_a_long_study():
    process = python("""
import signal, jaxecon as je
signal.signal(signal.SIGINT, signal.default_int_handler)
experiment = lambda key: je.random.normal(key, (100_000,)).mean()
je.simulate(experiment, 1)
print("running", flush=True)
je.simulate(experiment, 10**8)
""")
    try:
        assert process.stdout.readline() == "running\n"
        time.sleep(0.5)
        process.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in process.communicate(timeout=60)[1]
    finally:
        process.kill()


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: je.simulate(draw, 0), "reps"),
        (lambda: je.simulate(draw, 10, grid={"n": [1]}), "'n'"),
        (lambda: je.simulate(draw, 10, grid={"scale": 1.0}), "list of values"),
        (
            lambda: je.simulate(lambda key, scale: 1.0 if scale > 0 else 0.0, 10, grid={"scale": [0.5]}),
            "scale",
        ),
        (lambda: je.simulate(lambda key: np.random.normal(), 10), "numpy.random"),
        (lambda: je.simulate(lambda key: jnp.zeros(10**6), 10**9), "GiB"),
        (lambda: je.simulate(draw, 10, grid={"scale": [1.0, 2.0]}).draws, r"at\(scale=1.0\)"),
        (lambda: je.simulate(draw, 10, grid={"scale": [1.0]}).at(scale=3), "scale=3"),
        (lambda: je.simulate(draw, 10).performance(truth={"typo": 1}), "typo"),
    ],
)
def test_refusals(call, cause):
    with pytest.raises(je.InputError, match=cause):
        call()


def test_finite_estimates_of_separated_fits_count():
    def experiment(key):
        x, noise = je.random.normal(key, (2, 80))
        rare = np.arange(80) < 3
        return je.logit(jnp.c_[x, rare], (x + noise > 0) | rare)

    study = je.simulate(experiment, 200)
    table = study.performance(truth={"x1": 1}).set_index("term")
    close([*table.failed[["x1", "x2"]], table.bias["x1"]], [0, 200, np.mean(study.draws.coef[:, 1]) - 1])


def test_a_term_that_the_lasso_leaves_out_is_zero_and_its_missing_interval_no_miss():
    def experiment(key):
        Z = je.random.normal(key, (30, 3))
        return je.lasso(Z[:, :2], 0.3 * Z[:, 0] + Z[:, 2], lam=0.3).refit()

    study = je.simulate(experiment, 300)
    row, slope = study.performance(truth=[0, 0.3, 0]).iloc[1], study.draws.coef[:, 1]
    lower, upper = np.asarray(study.draws.confint())[np.isfinite(slope), 1].T
    close([row.failed, row.no_se, row.bias], [0, np.isnan(slope).sum(), np.nan_to_num(slope).mean() - 0.3])
    close(row.coverage, np.mean((lower <= 0.3) & (upper >= 0.3)))
