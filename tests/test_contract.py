"""What every estimator promises. A new estimator joins by adding a line to ESTIMATORS."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec
from support import close, same_fit

import jaxecon as je

N = 120
rng = np.random.default_rng(3)
X = rng.normal(size=(N, 2)) + [0.0, 1.0]
LATENT = X @ [0.8, -0.5] + 0.6 + rng.logistic(size=(2, N))
BINARY, LEVELS = 1.0 * (LATENT > 0), np.digitize(LATENT, [-0.7, 0.9]) * 1.0
COUNTS = rng.negative_binomial(2, 2 / (2 + np.exp(1.5 + 0.4 * X[:, 0])), (2, N)) * (LATENT > -1.2) * 1.0
REPEATS = rng.integers(1, 4, N)


def own(estimator, function):
    return lambda X, y, **options: estimator(function, np.zeros(3), X, y, **options)


def choices(X, y, **options):
    """Make each row a group of three alternatives, with the outcome's sign and size picking one."""
    alternatives = (X[:, None] * np.array([[0, 0], [1, 0.2], [0.5, 1]])).reshape(-1, 2)
    chosen = ((1 * (y > 0) + (y > 1))[:, None] == np.arange(3)) + 0 * y[:, None]
    weights = {name: np.repeat(values, 3) for name, values in options.items()}
    return je.conditional_logit(alternatives, chosen.ravel(), group=np.arange(3 * len(y)) // 3, **weights)


class Estimator(NamedTuple):
    fit: Callable
    outcomes: np.ndarray
    slopes: tuple = (1, 2)  # where the two regressors' coefficients are
    weighted: bool = True
    shifts: bool = True  # a shifted regressor leaves its slope alone
    rescales: bool = True


ESTIMATORS = {
    "ols": Estimator(functools.partial(je.ols, vcov="HC3"), LATENT),
    "constrained": Estimator(functools.partial(je.ols, constraints="x1 + x2 = 0.2"), LATENT, rescales=False),
    "fgls": Estimator(je.fgls, LATENT),
    "fgls_ar1": Estimator(functools.partial(je.fgls, errors="ar1"), LATENT, weighted=False),
    "nls": Estimator(own(je.nls, lambda b, X: jnp.sinh(b[0] + X @ b[1:])), LATENT, shifts=False),
    "mestimate": Estimator(own(je.mestimate, lambda b, x, y: jnp.hypot(1, y - b[0] - x @ b[1:])), LATENT),
    "mle": Estimator(own(je.mle, lambda b, x, y: -je.losses.logit(b[0] + x @ b[1:], y)), BINARY),
    "lpm": Estimator(je.lpm, BINARY),
    "logit": Estimator(je.logit, BINARY),
    "probit": Estimator(functools.partial(je.probit, vcov="HC1"), BINARY),
    "cloglog": Estimator(je.cloglog, BINARY),
    "loglog": Estimator(je.loglog, BINARY),
    "quantile": Estimator(functools.partial(je.quantile, tau=0.31), LATENT),
    "lasso": Estimator(functools.partial(je.lasso, lam=0.05), LATENT),
    "ridge": Estimator(functools.partial(je.ridge, lam=0.3), LATENT),
    "elastic_net": Estimator(functools.partial(je.elastic_net, lam=0.02, family="binomial"), BINARY),
    "ordered_logit": Estimator(functools.partial(je.ordered_logit, levels=3), LEVELS, (0, 1)),
    "ordered_probit": Estimator(functools.partial(je.ordered_probit, levels=3), LEVELS, (0, 1)),
    "multinomial_logit": Estimator(functools.partial(je.multinomial_logit, levels=3), LEVELS),
    "conditional_logit": Estimator(choices, LATENT, (0, 1), shifts=False),
    "poisson": Estimator(je.poisson, COUNTS),
    "negbin": Estimator(je.negbin, COUNTS),
    "zero_inflated": Estimator(je.zero_inflated, COUNTS),
    "hurdle": Estimator(je.hurdle, COUNTS),
    "tobit": Estimator(je.tobit, np.maximum(LATENT, 0)),
    "truncated": Estimator(functools.partial(je.truncated, left=0), np.abs(LATENT + 2)),
    "interval": Estimator(lambda X, y, **options: je.interval(X, y, upper=y + 1, **options), np.floor(LATENT)),
}


@pytest.fixture(params=ESTIMATORS)
def model(request):
    return ESTIMATORS[request.param]


def numbers(fit):
    return jnp.concatenate([fit.coef, fit.se]) if hasattr(fit, "se") else fit.coef


def test_jit_and_vmap_equal_a_loop_and_trace_once(model):
    traces = []

    @jax.jit
    @functools.partial(jax.vmap, in_axes=(None, 0))
    def batched(X, y):
        traces.append(1)
        return model.fit(X, y)

    spoiled = np.where(np.arange(N) == 5, np.nan, model.outcomes[0])
    batch = batched(X, np.stack([*model.outcomes, spoiled]))
    for lane, y in enumerate(model.outcomes):
        same_fit(jax.tree.map(lambda leaf, lane=lane: leaf[lane], batch), model.fit(X, y), 1e-7)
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
