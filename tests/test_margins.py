import jax
import numpy as np
import pytest
from support import agrees, close

import jaxecon as je

MODEL = "b ~ x * f + z + I(z**2)"


def test_agrees_with_r(d):
    fit = je.logit(MODEL, d)
    assert je.margins(fit).names == ("x", "f[T.b]", "f[T.c]", "z")
    agrees(je.margins(fit, ["f", "x", "z"]), "margins", 1e-4)
    agrees(je.margins(fit, "x", by="f"), "margins_by", 1e-4)
    agrees(je.margins(fit, "z", kind="eyex"), "margins_eyex", 1e-5)
    agrees(je.margins(fit, "x", at={"z": 2}), "margins_at", 1e-4)


@pytest.mark.parametrize(
    "term",
    ["log(z)", "bs(z, df=5)", "poly(z, 3)", "center(z):x", "I(1 / z)", "cr(z, df=4, constraints='center')"],
)
def test_effects_pass_through_any_term(d, term):
    fit = je.probit(f"b ~ x + {term}", d, offset="o", weights="w")
    effect = je.margins(fit, "z")
    inside = ((d.z > d.z.min()) & (d.z < d.z.max())).to_numpy()
    slopes = (fit.predict(d[inside].assign(z=d.z + 1e-6)) - fit.predict(d[inside].assign(z=d.z - 1e-6))) / 2e-6
    close(effect.individual[inside, 0], slopes, 1e-6, 1e-8)
    close(effect.coef, np.average(effect.individual[:, 0], weights=d.w))


def test_log_of_a_variable_that_spans_magnitudes(d):
    wide = d.assign(v=np.exp(6 * d.x))
    fit = je.ols("y ~ log(v)", wide)
    close(je.margins(fit, kind="dyex").individual, np.full(len(d), fit.coef[1]), 1e-8)


def test_at_the_means(d):
    fit = je.logit("b ~ z + I(z**2) + f", d)
    z, shares = d.z.mean(), np.array([(d.f == "b").mean(), (d.f == "c").mean()])

    def effects(b):
        common = b[0] + b[1] * z + b[2] * z**2
        p = jax.nn.sigmoid(common + b[3:] @ shares)
        return {
            "z": p * (1 - p) * (b[1] + 2 * b[2] * z),
            "f": jax.nn.sigmoid(common + b[3:]) - jax.nn.sigmoid(common),
        }

    got, want = je.margins(fit, at="mean"), je.delta(fit, effects)
    close([*got.coef, *got.se], [*want.coef, *want.se])


def test_discrete_changes_and_their_base(d):
    data = d.assign(high=d.z > 1, k=d.h % 3)
    fit = je.ols("y ~ high + C(k, Treatment(2))", data)
    effects = je.margins(fit)
    assert effects.names == ("high", "k[T.0]", "k[T.1]")
    close([*effects.coef, *effects.se], [*fit.coef[1:], *fit.se[1:]])


def test_arrays_under_vmap(d):
    X = np.c_[d.x, d.z > 1]
    outcomes = np.stack([d.b, d.chosen]) * 1.0
    batch = jax.jit(jax.vmap(lambda y: je.margins(je.logit(X, y))))(outcomes)
    for lane, y in enumerate(outcomes):
        want = je.margins(je.logit("y ~ x + high", {"y": y, "x": X[:, 0], "high": X[:, 1]}))
        close([*batch.coef[lane], *batch.se[lane]], [*want.coef, *want.se])


def test_grids_and_groups_are_ordered_by_variable(d):
    effects = je.margins(je.logit("b ~ x + z", d), at={"z": [1, 2]}, by=d.h % 2)
    assert effects.names[:3] == ("x | z=1 | h=0", "x | z=1 | h=1", "x | z=2 | h=0")
    alone = je.margins(je.logit("b ~ x + z", d), "x", at={"z": 2})
    close(effects.coef[2], alone.individual[(d.h % 2 == 0).to_numpy()].mean())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"variables": ["w"]}, "'w'.*not a variable"),
        ({"at": {"q": 1}}, "'q'"),
        ({"at": {"f": "q"}}, "never saw"),
        ({"variables": "f", "kind": "eyex"}, "discrete"),
        ({"kind": "eydx"}, "not all positive"),
        ({"kind": "elasticity"}, "kind"),
    ],
)
def test_refusals(d, options, cause):
    with pytest.raises(je.InputError, match=cause):
        je.margins(je.ols("y ~ x + f", d), **options)
