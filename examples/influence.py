"""Each observation's influence on a coefficient is the coefficient's gradient in the weights."""

import jax
import numpy as np

import jaxecon as je

mroz = je.datasets.mroz()


def income_effect(weights):
    return je.logit("lfp ~ k5 + age + wc + inc", mroz, weights=weights).coef[-1]


ones = np.ones(len(mroz))
influence = np.asarray(jax.jit(jax.grad(income_effect))(ones))
top = np.argsort(-np.abs(influence))[:5]
exact = [float(income_effect(np.arange(len(mroz)) != row) - income_effect(ones)) for row in top]
print("Change in the income coefficient from deleting a row")
print(mroz.loc[top, ["lfp", "inc"]].assign(by_gradient=-influence[top], by_refitting=exact))
