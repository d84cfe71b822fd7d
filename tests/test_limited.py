import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import R, agrees, close, same_fit

import jaxecon as je


def brackets(d):
    lower = np.where(d.y < -1, -np.inf, np.minimum(np.floor(d.y), 2))
    return d.assign(lower=lower, upper=np.where(d.y >= 2, np.inf, np.maximum(np.floor(d.y) + 1, -1)))


FITS = {
    "poisson": lambda d, **o: je.poisson("count ~ x + z + f", d, offset="o", **o),
    "negbin": lambda d, **o: je.negbin("count ~ x + z + f", d, **o),
    "ordered_logit": lambda d, **o: je.ordered_logit("level ~ x + z + f", d, **o),
    "ordered_probit": lambda d, **o: je.ordered_probit("level ~ 0 + x + z + f", d, **o),
    "multinomial": lambda d, **o: je.multinomial_logit("level ~ x + z", d, **o),
    "conditional": lambda d, **o: je.conditional_logit("chosen ~ x + z + f", d, group="case", **o),
    "tobit": lambda d, **o: je.tobit("y ~ x + z", d.assign(y=d.y.clip(0, 2)), right=2, **o),
    "interval": lambda d, **o: je.interval("lower ~ x + z", brackets(d), upper="upper", **o),
}


@pytest.mark.filterwarnings("ignore:The counts vary")
@pytest.mark.parametrize("name", FITS)
def test_agrees_with_r(d, name):
    agrees(FITS[name](d), name, 1e-5 if name == "multinomial" else 1e-7)


@pytest.mark.parametrize("dist", ["poisson", "negbin"])
@pytest.mark.parametrize("name", ["zero_inflated", "hurdle"])
def test_two_part_models_agree_with_pscl(d, name, dist):
    fit, want = getattr(je, name)("count ~ x + z", d, zero="x", dist=dist), R[f"{name}_{dist}"]
    close([*fit.coef, fit.loglik, *fit.predict(d[:3])], [*want["coef"], *want["loglik"], *want["fitted"]], 2e-5)
    probabilities = fit.predict(d[:3], kind="probability", max_count=400)
    close([*probabilities.sum(1), *probabilities @ np.arange(401)], [1, 1, 1, *fit.fitted[:3]])


def test_negbin_and_truncated_against_their_textbook_likelihoods(d):
    def negbin(b, x, y):
        return jax.scipy.stats.nbinom.logpmf(y, 1 / b[2], 1 / (1 + b[2] * jnp.exp(b[0] + b[1] * x)))

    def truncated(b, x, y):
        index, norm = b[0] + b[1] * x, jax.scipy.stats.norm
        return norm.logpdf(y, index, b[2]) - jnp.log(norm.cdf(4, index, b[2]) - norm.cdf(-1, index, b[2]))

    kept = d[d.y.between(-1, 4)]
    for fit, loglik, data in (
        (je.negbin(d.x, d["count"]), negbin, (d.x, d["count"])),
        (je.truncated(kept.x, kept.y, left=-1, right=4), truncated, (kept.x, kept.y)),
    ):
        own = je.mle(loglik, np.asarray(fit.coef) * 0.9, *data, vcov="HC1")
        close([*fit.coef, *fit.with_vcov("HC1").se, fit.loglik], [*own.coef, *own.se, own.loglik], 1e-6)


@pytest.mark.parametrize("name", ["negbin", "ordered_probit", "multinomial", "conditional", "tobit"])
def test_effects_are_derivatives_of_predictions(d, name):
    fit = FITS[name](d, vcov=je.Cluster(d.case % 20, kind="CR2"))
    # In a conditional logit one row of each group moves at a time.
    step = 1e-6 * (~d.case.duplicated() if name == "conditional" else np.ones(len(d), bool))
    moved = np.asarray(step > 0)
    slopes = (fit.predict(d.assign(x=d.x + step)) - fit.predict(d.assign(x=d.x - step))) / 2e-6
    effects = je.margins(fit, "x")
    close(effects.individual[moved], slopes[moved], 1e-6, 1e-9)
    assert (effects.se > 0).all() and "x" in str(fit)


def test_standard_errors_of_choice_probabilities(d):
    fit, first = FITS["conditional"](d), d[d.case == 1]
    design = np.c_[first.x, first.z, first.f == "b", first.f == "c"]
    close(fit.predictions(first).se, je.delta(fit, lambda b: jax.nn.softmax(design @ b)).se)
    assert fit.nobs == 70


def test_offsets_shift_their_own_coefficient(d):
    for estimator, y in ((je.ordered_logit, d.level), (je.tobit, d.y.clip(0)), (je.hurdle, d["count"])):
        plain, shifted = estimator(d.x, y), estimator(d.x, y, offset=0.5 * d.x)
        close(shifted.loglik, plain.loglik)
        close(shifted.predict(d.x[:5], offset=0.5 * d.x[:5]), plain.predict(d.x[:5]))


def test_tobit_means_with_limits_that_vary(d):
    limited = d.assign(floor=d.o, y=np.maximum(d.y, d.o))
    fit = je.tobit("y ~ x", limited, left="floor")
    index, sigma = np.asarray(fit.predict(limited, kind="latent")), float(fit.coef[-1])
    tail = stats.truncnorm((d.o - index) / sigma, np.inf, index, sigma)
    above = stats.norm.sf(d.o, index, sigma)
    close(fit.predict(limited, kind="truncated"), tail.mean())
    close(fit.fitted, above * tail.mean() + (1 - above) * d.o)
    close(fit.predict(kind="uncensored"), above)
    same_fit(je.interval("lower ~ x", d.assign(lower=d.y.mask(d.y <= d.o, -np.inf)), upper=limited.y), fit)


def test_negbin_at_its_boundary_is_poisson(d):
    with pytest.warns(je.EstimationWarning, match="alpha.*zero"):
        fit = je.negbin("level ~ x", d)
    poisson = je.poisson("level ~ x", d)
    close([*fit.coef, *fit.se, fit.loglik], [*poisson.coef, 0, *poisson.se, 0, poisson.loglik], 1e-7)
    assert fit.converged


def test_the_boundary_is_reached_exactly_when_the_score_says_so():
    rng = np.random.default_rng(0)
    x = rng.normal(size=80)
    counts = rng.poisson(np.exp(0.5 + x / 2), (150, 80)) * 1.0
    batch = jax.jit(jax.vmap(lambda y: je.negbin(x, y)))(counts)
    score = np.array([(np.square(je.poisson(x, y).resid) - y).sum() for y in counts])
    assert batch.converged.all() and ((batch.coef[:, -1] == 0) == (score <= 0)).all()


@pytest.mark.parametrize("alpha", [1e-12, 1e-4, 0.7, 300.0])
def test_negbin_loss_is_accurate(alpha):
    def exact(y, a):
        return (
            mpmath.loggamma(y + 1)
            + mpmath.loggamma(1 / a)
            - mpmath.loggamma(y + 1 / a)
            + (y + 1 / a) * mpmath.log1p(a * mpmath.e)
            - y * mpmath.log(a * mpmath.e)
        )

    counts = np.array([0, 1, 7, 5000.0])
    with mpmath.workdps(80):
        want = [
            [float(mpmath.diff(lambda a, y=y: exact(y, a), mpmath.mpf(alpha), order)) for y in counts]
            for order in (0, 1)
        ]
    close(jax.jvp(lambda a: je.losses.negbin(1.0, counts, a), (alpha,), (1.0,)), want, 1e-9, 1e-11)


def test_interval_losses_in_the_far_tail():
    close(
        je.losses.normal_interval(np.array([40.0, -np.inf]), np.array([41.0, -50])),
        -stats.norm.logsf([40, 50]),
    )
    close(je.losses.logistic_interval(500.0, 501.0), 500 - np.log1p(-np.exp(-1)))


@pytest.mark.filterwarnings("ignore:The counts vary")
@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("poisson", "count == 0"),
        ("negbin", "count == 0"),
        ("ordered_logit", "level == 3"),
        ("multinomial_logit", "level == 0"),
        ("tobit", "count == 0"),
    ],
)
def test_separation_leaves_the_limits(d, name, rows):
    estimator, outcome = getattr(je, name), rows.split()[0]
    flag = d.eval(rows) & (d.h < 4)
    with pytest.warns(je.EstimationWarning, match="separation.*flag"):
        fit = estimator(f"{outcome} ~ x + flag", d.assign(flag=flag))
    rest, own = estimator(f"{outcome} ~ x", d[~flag]), np.array(["flag" in name for name in fit.names])
    assert fit.status == je.Status.SEPARATED and np.isnan(fit.coef[own]).all()
    close([*fit.coef[~own], *fit.se[~own]], [*rest.coef, *rest.se], 1e-6)


def test_separation_in_choices_and_zero_parts(d):
    with pytest.warns(je.EstimationWarning, match="separation.*for flag"):
        je.conditional_logit("chosen ~ x + flag", d.assign(flag=(d.chosen == 0) & (d.h == 1)), group="case")
    for estimator in (je.hurdle, je.zero_inflated):
        with pytest.warns(je.EstimationWarning, match="separation.*for zero: flag"):
            estimator("count ~ x + z", d.assign(flag=(d["count"] > 0) & (d.h == 1)), zero="flag")


def test_the_order_of_levels(d):
    words = ["low", "middle", "high", "top"]
    text, want = d.assign(level=d.level.map(dict(enumerate(words)))), je.ordered_logit("level ~ x", d).coef
    declared = je.ordered_logit("level ~ x", text.assign(level=pd.Categorical(text.level, words, ordered=True)))
    close([declared.coef, je.ordered_logit("level ~ x", text, levels=words).coef], [want, want])
    assert declared.names[1] == "low|middle" and je.multinomial_logit("level ~ x", text).names[0] == "low: Intercept"
    with pytest.raises(je.InputError, match="ordered=True"):
        je.ordered_logit("level ~ x", text)
    close(je.ordered_logit("b ~ x", d).coef, je.logit("b ~ x", d).coef[::-1] * np.array([1, -1]))


def test_poisson_for_amounts_ignores_units(d):
    close(je.poisson(d.x, d.z * 1e-12, vcov="HC1").se, je.poisson(d.x, d.z * 1e9, vcov="HC1").se)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda d: je.poisson("z ~ x", d), "vcov="),
        (lambda d: je.negbin("z ~ x", d), "count"),
        (lambda d: je.poisson("y ~ x", d, vcov="HC1"), "at least zero"),
        (lambda d: je.hurdle("g ~ x", d), "no zeros"),
        (lambda d: je.tobit("y ~ x", d), "limits"),
        (lambda d: je.tobit("b ~ x", d, right=1), "censored in every row"),
        (lambda d: je.truncated("y ~ x", d), "left="),
        (lambda d: je.interval("y ~ x", d, upper="x"), "not above upper"),
        (lambda d: je.ordered_logit("y ~ x", d), "240 levels"),
        (lambda d: je.ordered_logit("level ~ x", d, levels=5), "differ by 4"),
        (lambda d: jax.jit(lambda y: je.ordered_logit(d.x, y))(d.level.to_numpy()), "levels="),
        (lambda d: je.conditional_logit("b ~ x", d, group="case"), "one choice"),
        (lambda d: je.conditional_logit("chosen ~ x", d, group="case", weights="w"), "constant within"),
    ],
)
def test_refusals(d, call, cause):
    with pytest.raises(je.InputError, match=cause):
        call(d)


@pytest.mark.slow
def test_a_traced_limit_gives_the_fit_at_that_limit(d):
    def fitted(limit):
        return je.tobit(d.x.to_numpy(), jnp.maximum(d.y.to_numpy(), limit), left=limit)

    study = je.simulate(lambda key, limit: fitted(limit), 1, grid={"limit": [0.5]})
    close(study.draws.coef, fitted(0.5).coef, 1e-7)
