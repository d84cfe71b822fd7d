"""Tune one ridge penalty for each feature by gradient descent on validation loss."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxecon as je

rng = np.random.default_rng(0)
X = rng.normal(size=(2260, 30))
y = X[:, :4].sum(1) + 2 * rng.normal(size=len(X))
train, valid, test = slice(60), slice(60, 260), slice(260, None)


def loss(log_penalties, rows):
    path = je.ridge(X[train], y[train], lam=1.0, penalty_factor=jnp.exp(log_penalties))
    return jnp.mean((path.predict(X[rows]) - y[rows]) ** 2)


optimizer = optax.adam(0.1)


@jax.jit
def step(log_penalties, state):
    update, state = optimizer.update(jax.grad(loss)(log_penalties, valid), state)
    return log_penalties + update, state


start = tuned = jnp.zeros(30)
state = optimizer.init(start)
for _ in range(60):
    tuned, state = step(tuned, state)
print(f"Test error: {loss(start, test):.2f} with equal penalties, {loss(tuned, test):.2f} with tuned ones")
penalties = np.exp(tuned)
print(f"Median penalty: {np.median(penalties[:4]):.2f} on true features, {np.median(penalties[4:]):.1f} on the rest")
