"""Train a feature map with optax through a logit fit, which is solved exactly at every step."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxecon as je

rng = np.random.default_rng(0)
X = rng.normal(size=(2000, 2))
y = 2 * X[:, 0] * X[:, 1] + rng.logistic(size=len(X)) > 0


def loss(layer):
    features = jnp.tanh(X @ layer["weights"] + layer["bias"])
    fit = je.logit(features[:1000], y[:1000])
    return je.losses.logit(fit.predict(features[1000:], kind="index"), y[1000:]).mean()


optimizer = optax.adam(0.05)


@jax.jit
def step(layer, state):
    value, gradient = jax.value_and_grad(loss)(layer)
    update, state = optimizer.update(gradient, state)
    return optax.apply_updates(layer, update), state, value


layer = {"weights": rng.normal(size=(2, 4)), "bias": rng.normal(size=4)}
state = optimizer.init(layer)
for number in range(101):
    layer, state, value = step(layer, state)
    if number % 25 == 0:
        print(f"step {number:3d}: validation loss {value:.4f}")
