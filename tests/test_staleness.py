"""Code that a user has changed never runs as it was, and a study's draws come from its key alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import close

import jaxecon as je

SETTINGS = {"rho": 0.0}


def autoregress(last, shock):
    return (SETTINGS["rho"] * last + shock,) * 2


def test_a_global_read_inside_a_scan(monkeypatch):
    for rho in (0.0, 0.8):
        monkeypatch.setitem(SETTINGS, "rho", rho)
        study = je.simulate(lambda key: jax.lax.scan(autoregress, 0.0, je.random.normal(key, 60))[0], 4000)
        close(np.var(study.draws), 1 / (1 - rho**2), 0.1)


def with_forward_rule(shift):
    rho = jax.custom_jvp(lambda r: r**2 / 2)
    rho.defjvp(lambda p, t: (rho(p[0]), (p[0] - shift) * t[0]))
    return rho


def with_reverse_rule(shift):
    rho = jax.custom_vjp(lambda r: r**2 / 2)
    rho.defvjp(lambda r: (rho(r), r), lambda r, t: ((r - shift) * t,))
    return rho


@pytest.mark.parametrize("with_rule", [with_forward_rule, with_reverse_rule])
def test_a_changed_derivative_rule(d, with_rule):
    for shift in (1e-9, 0.0):
        rho = with_rule(shift)
        close(je.mestimate(lambda p, y, rho=rho: rho(y - p[0]), [0.0], d.y).coef, d.y.mean() - shift, 1e-11)
        close(je.simulate(lambda key, rho=rho: jax.grad(rho)(jnp.zeros(())), 2).draws, [-shift] * 2)


def test_a_callbacks_data():
    for value in (1.0, 2.0):
        table = np.array([value])

        def experiment(key, table=table):
            shape = jax.ShapeDtypeStruct((), float)
            return jax.pure_callback(
                lambda z: 0 * z + table[0], shape, je.random.normal(key), vmap_method="expand_dims"
            )

        close(je.simulate(experiment, 3).draws, [value] * 3)


def test_jaxs_settings_for_random_bits():
    def experiment(key):
        return jax.random.uniform(key, (3,))

    for partitionable in (True, False):
        with jax.threefry_partitionable(partitionable):
            study = je.simulate(experiment, 4)
            close(study.draws[3], experiment(study.key(3)), 1e-15)
    with jax.default_prng_impl("rbg"):
        other = je.simulate(experiment, 4).draws
    close(other, je.simulate(experiment, 4).draws, 0)


def test_a_numpy_generator_is_refused():
    held = np.random.default_rng(0)
    for experiment in (lambda key: held.normal(), lambda key: np.random.default_rng().normal(size=3)):
        with pytest.raises(je.InputError, match="same draw"):
            je.simulate(experiment, 10)
    assert np.ptp(je.simulate(lambda key: np.random.default_rng(0).normal() + je.random.normal(key), 10).draws) > 0


def test_each_fit_predicts_with_its_own_function(d):
    forecast = jax.jit(lambda fit, x: fit.predict(x))
    for power in (1.5, 3.0):
        fit = je.nls(lambda p, x, power=power: p[0] * x**power, [1.0], d.z, d.y)
        close(forecast(fit, d.z.to_numpy()), fit.fitted)
    counts = jax.jit(lambda fit: fit.predict([0.0], kind="probability"))
    for top in (3, 5):
        assert counts(je.poisson(d.x, np.minimum(d["count"], top), vcov="HC0")).shape == (1, top + 1)
