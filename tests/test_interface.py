"""What a new model gets by meeting the interfaces."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, stats
from support import close

import jaxecon as je
from jaxecon.core.finish import finish
from jaxecon.core.optimum import Optimum
from jaxecon.core.state import FitState
from jaxecon.linear.least_squares import linear_scorer
from jaxecon.models.binary import Binary
from jaxecon.models.linear import read_linear
from jaxecon.results.info import Info
from jaxecon.simulation.schema import KINDS


class Cauchit(Binary):
    title = "Cauchit"

    def cdf(self, index):
        return 0.5 + jnp.arctan(index) / jnp.pi


def test_a_new_binary_link_is_one_class(d):
    fit, X = Cauchit().fit("b ~ x + z", d, vcov="HC0"), np.c_[np.ones(len(d)), d.x, d.z]
    best = optimize.minimize(lambda b: -stats.cauchy.logcdf((2 * d.b - 1) * (X @ b)).sum(), np.zeros(3), tol=1e-9)
    close(fit.coef, best.x, 1e-4)
    index = X @ np.asarray(fit.coef)
    close(je.margins(fit).coef, fit.coef[1:] * stats.cauchy.pdf(index).mean())
    close(je.roc(fit).auc, (index[d.b == 1, None] > index[d.b == 0]).mean())
    close(je.bootstrap(fit, 300).se, fit.se, 0.35)
    limits = np.asarray(fit.predictions().confint())
    assert ((limits > 0) & (limits < 1)).all()


class Scaled(Binary):
    convex = True

    def __init__(self, scale):
        self.scale = scale

    def cdf(self, index):
        return jax.nn.sigmoid(self.scale * index)


def test_a_models_attributes_are_part_of_what_is_compiled(d):
    for scale in (2.0, np.array(4.0), np.array(5.0)):
        close(scale * Scaled(scale).fit("b ~ x", d).coef, je.logit("b ~ x", d).coef, 1e-7)


@pytest.mark.parametrize("vcov", ["HC0", je.Cluster("g", kind="CR0")], ids=["HC0", "CR0"])
def test_a_bread_that_is_not_square_gives_two_stage_least_squares_its_errors(d, vcov):
    sample, request = read_linear("y ~ x + z + w", d, {"vcov": vcov})
    Z, X = np.c_[np.ones(len(d)), d.x, d.z, d.w], np.c_[np.ones(len(d)), d.x + d.z + d.o]
    metric = np.linalg.inv(X.T @ Z @ np.linalg.pinv(Z) @ X)
    bread = metric @ (np.linalg.pinv(Z) @ X).T
    coef = bread @ Z.T @ d.y
    resid, none = d.y.to_numpy() - X @ coef, np.zeros(2, bool)
    numbers = {"rank": 2, "objective": 0.0, "status": 0, "n_iter": 0, "stats": {}, "metric": metric}
    optimum = Optimum(linear_scorer(4), coef, bread, ~none, coef, np.eye(2), none, none, **numbers)
    state = FitState(sample=sample, rows=sample.rows(resid), optimum=optimum, request=request, outcome=None)
    fit = finish(state, Info("Two stages", ("Intercept", "slope")))

    by_row = Z * resid[:, None] @ bread.T
    sums = by_row if vcov == "HC0" else np.eye(13)[d.g].T @ by_row
    close(fit.influence, by_row)
    close(fit.vcov, sums.T @ sums)
    with pytest.raises(je.InputError, match="linear least squares"):
        je.wild_test(fit, "slope = 0")
    with pytest.raises(je.InputError, match="bootstrap"):
        je.bootstrap(fit)


@pytest.mark.parametrize("kind", KINDS)
def test_a_checkpoint_has_a_name_for_every_field(kind):
    cls, attributes = KINDS[kind]
    held = getattr(cls, "_fields", None) or [f.name for f in dataclasses.fields(cls) if "transient" not in f.metadata]
    assert set(held) - {"predictor"} == set(attributes.values())
