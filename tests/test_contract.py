"""What every estimator promises of its fit."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from estimators import ESTIMATORS, REPEATS, N, X, cases
from jax.sharding import Mesh, PartitionSpec
from support import close, lane, same_fit

import jaxecon as je

ONE_OF_EACH_FAMILY = ("ols", "fgls", "nls", "mle", "logit", "quantile", "lasso", "ridge", "poisson", "tobit")


@pytest.fixture(params=ESTIMATORS)
def model(request):
    return ESTIMATORS[request.param]


def numbers(fit):
    return jnp.concatenate([fit.coef, fit.se]) if hasattr(fit, "se") else fit.coef


@pytest.mark.parametrize("name", cases(ESTIMATORS, ONE_OF_EACH_FAMILY))
def test_jit_and_vmap_equal_a_loop_and_trace_once(name):
    model, traces = ESTIMATORS[name], []

    @jax.jit
    @functools.partial(jax.vmap, in_axes=(None, 0))
    def batched(X, y):
        traces.append(1)
        return model.fit(X, y)

    spoiled = np.where(np.arange(N) == 5, np.nan, model.outcomes[0])
    batch = batched(X, np.stack([*model.outcomes, spoiled]))
    for j, y in enumerate(model.outcomes):
        same_fit(lane(batch, j), model.fit(X, y), 1e-7)
    assert np.asarray(batch.status).tolist() == [je.Status.OK, je.Status.OK, je.Status.BAD_INPUT]
    assert np.isnan(batch.coef[2]).all()
    assert max(leaf[0].size for leaf in jax.tree.leaves(batch)) < N
    batched(X + 1, np.stack([*model.outcomes, spoiled]))
    assert len(traces) == 1


@pytest.mark.slow
def test_sharded_gradients_equal_finite_differences(model):
    direction = np.random.default_rng(1).normal(size=X.shape)
    mix = np.random.default_rng(2).normal(size=len(numbers(model.fit(X, model.outcomes[0]))))

    def statistic(t, y):
        return numbers(model.fit(X + t * direction, y)) @ mix

    def on_shard(t, y):
        value, slope = jax.value_and_grad(statistic)(t[0], y[0])
        return value[None], slope[None]

    spec = PartitionSpec("lanes")
    sharded = jax.shard_map(on_shard, mesh=Mesh(jax.devices()[:2], ("lanes",)), in_specs=spec, out_specs=spec)
    values, slopes = jax.jit(sharded)(np.zeros(2), model.outcomes)
    close(values, [statistic(0.0, y) for y in model.outcomes], 1e-7)
    close(slopes, [(statistic(1e-6, y) - statistic(-1e-6, y)) / 2e-6 for y in model.outcomes], 2e-4, 1e-5)


def test_frequency_weights_are_repeated_rows(model):
    y = model.outcomes[0]
    if not model.weighted:
        with pytest.raises(je.InputError, match="freq_weights"):
            model.fit(X, y, freq_weights=REPEATS)
        return
    same_fit(model.fit(X, y, freq_weights=REPEATS), model.fit(X.repeat(REPEATS, 0), y.repeat(REPEATS)), 1e-7)


def test_a_zero_weight_is_a_deleted_row(model):
    y, weights = model.outcomes[0], np.where(np.arange(N) % 7 == 0, 0, REPEATS / 2)
    if not model.weighted:
        with pytest.raises(je.InputError, match="weights"):
            model.fit(X, y, weights=weights)
        return
    live = weights > 0
    wild = np.where(live[:, None], X, 9999.0)
    same_fit(model.fit(wild, y, weights=weights), model.fit(X[live], y[live], weights=weights[live]), 1e-7)


def test_units_origin_and_order_change_nothing(model):
    y, slopes = model.outcomes[0], list(model.slopes)
    order = np.random.default_rng(4).permutation(N) if model.weighted else np.arange(N)
    scale = np.array([1e9, 1e-9]) if model.rescales else np.ones(2)
    shift = np.array([50.0, -300.0]) * model.shifts
    plain, moved = model.fit(X, y), model.fit(((X + shift) * scale)[order], y[order])
    close(np.asarray(moved.coef)[slopes] * scale, np.asarray(plain.coef)[slopes], 1e-7)
    if hasattr(plain, "se"):
        close(np.asarray(moved.se)[slopes] * scale, np.asarray(plain.se)[slopes], 1e-6)
