"""A study runs the usual route, and the complete one for just the replications that need it."""

import jax
import jax.numpy as jnp
import numpy as np
from support import close

import jaxecon as je
from jaxecon.runtime.control import rarely


def folded(key):
    """Return the absolute value of a normal draw, by a rare route if it is negative."""
    draw = je.random.normal(key)
    return rarely(draw < 0, jnp.negative, draw, draw)


def test_collinear_replications_equal_fits_made_one_at_a_time():
    def experiment(key):
        x, noise, z = je.random.normal(key, (3, 12))
        return je.ols(jnp.stack([x, z > 1], 1), x + noise)

    study = je.simulate(experiment, 600)
    alone = jax.lax.map(lambda i: experiment(study.key(i)), jnp.arange(600))
    assert 30 < np.isnan(study.draws.coef[:, 2]).sum() < 150
    close(study.draws.coef, alone.coef, 1e-8, 1e-12, nan=True)
    close(study.draws.se, alone.se, nan=True)


def test_rare_routes_within_jit_and_vmap():
    study = je.simulate(lambda key: jax.jit(jax.vmap(folded))(jax.random.split(key, 2)), 5000)
    keys = jax.vmap(lambda i: jax.random.split(study.key(i), 2))(jnp.arange(5000))
    close(study.draws, abs(jax.vmap(jax.vmap(je.random.normal))(keys)), 1e-13)


def test_a_route_that_no_replication_needs_is_never_compiled(monkeypatch):
    monkeypatch.setenv("JAXECON_CACHE_DIR", "off")
    compiled = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, _, fun_name="", **__: compiled.append("backend_compile" in event and "_chunk" in fun_name)
    )

    def experiment(key, edge):
        return rarely(je.random.normal(key) > edge, jnp.cos, edge, edge)

    assert (je.simulate(experiment, 100, grid={"edge": [9.0]}).at(edge=9).draws == 9).all()
    assert sum(compiled) == jax.local_device_count()
    close(np.unique(je.simulate(experiment, 100, grid={"edge": [0.0]}).at(edge=0).draws), [0, 1])
    assert sum(compiled) > jax.local_device_count()


def test_a_users_loop_never_sees_the_value_of_a_skipped_route():
    def experiment(key):  # which would not end on a negative number
        return jax.lax.while_loop(lambda size: size < 10, lambda size: 2 * size, folded(key))

    assert (je.simulate(experiment, 200).draws >= 10).all()


def test_a_callback_never_sees_the_value_of_a_skipped_route():
    seen = []

    def experiment(key):
        jax.debug.callback(seen.append, value := folded(key))
        return value

    je.simulate(experiment, 50)
    jax.effects_barrier()
    assert min(seen) > 0
