import warnings

import jax
import numpy as np
import pytest
from scipy import sparse
from scipy.optimize import linprog
from support import R, agrees, close

import jaxecon as je

MODEL, TAUS = "y ~ x + z", [0.2, 0.5, 0.85]


@pytest.mark.parametrize(("vcov", "case"), [("kernel", "ker"), ("nid", "nid"), ("iid", "iid")])
def test_agrees_with_quantreg(d, vcov, case):
    agrees(je.quantile(MODEL, d, tau=TAUS).with_vcov(vcov), f"quantile_{case}", 1e-6)


def test_other_inference_agrees_with_quantreg(d):
    fit = je.quantile(MODEL, d, tau=0.3)
    close(fit.confint(0.9, method="rank"), R["quantile_rank"]["limits"], 1e-6)
    agrees(fit, "quantile_r2")
    agrees(je.quantile(MODEL, d, tau=0.3, weights="w"), "quantile_weighted")
    agrees(je.equal_slopes(je.quantile(MODEL, d, tau=TAUS)), "equal_slopes", 1e-5)


def least_loss(X, y, tau, weights):
    n, design = len(y), sparse.csr_array(np.c_[np.ones(len(y)), X])
    dual = linprog(-y, A_eq=design.T, b_eq=np.zeros(design.shape[1]), bounds=np.c_[(tau - 1) * weights, tau * weights])
    assert dual.success and len(dual.x) == n
    return -dual.fun


def awkward_problem(rng, n):
    X = np.column_stack(
        [
            rng.integers(0, 4, n),
            rng.random(n) < max(0.02, 2 / n),
            rng.normal(size=n).round(rng.integers(0, 3)),
        ]
    )
    X[:2, 1] = [0, 1]
    signal = X @ rng.integers(-1, 2, 3)
    outcomes = [
        rng.poisson(np.exp(signal / 3)),
        np.maximum(signal + rng.normal(size=n) - 1, 0),
        signal + rng.standard_cauchy(n) ** 3,
        signal + (rng.random(n) < 0.1),
        np.full(n, 0.1),
        rng.random(n) < 0.5,
    ]
    tau = rng.choice([1e-4, 0.05, 0.25, 0.5, 0.5, 0.9, 0.999])
    return X, 1.0 * outcomes[rng.integers(6)], tau, 1.0 + rng.integers(0, 4, n) * rng.integers(2)


@pytest.mark.parametrize(("n", "count"), [(40, 240), (5000, 48)])
def test_exact_on_degenerate_data(n, count):
    rng = np.random.default_rng(n)
    problems = [awkward_problem(rng, n) for _ in range(count)]
    batch = jax.jit(jax.vmap(lambda X, y, tau, w: je.quantile(X, y, tau=tau, weights=w)))(
        *map(np.stack, zip(*problems, strict=True))
    )
    assert batch.converged.all()
    for (X, y, tau, weights), coef, objective in zip(
        problems, np.asarray(batch.coef), np.asarray(batch.objective), strict=True
    ):
        own = je.losses.check(coef[0] + X @ coef[1:], y, tau) @ weights
        close([own, objective], [least_loss(X, y, tau, weights)] * 2, 1e-9, 1e-9)


def test_timestamps_and_an_enormous_outlier(d):
    plain = je.quantile(d[["g", "z"]], d.y, tau=0.3)
    top = d.y == d.y.max()
    fit = je.quantile(np.c_[1.7e9 + 60 * d.g, d.z], d.y.mask(top, 1e15), tau=0.3)
    close(fit.coef[1:] * np.array([60, 1]), plain.coef[1:])


def test_a_thin_sample_keeps_its_estimate(d):
    with pytest.warns(je.EstimationWarning, match="No standard error.*too few rows"):
        fit = je.lad(d.x, np.maximum(d.y - 3, 0))
    close(fit.coef, [0, 0], atol=1e-14)
    assert fit.converged and np.isnan(fit.se).all()


def test_collinear_column(d):
    with pytest.warns(je.EstimationWarning, match="collinear.*twice"):
        fit = je.quantile("y ~ x + twice + z", d.assign(twice=2 * d.x), tau=TAUS)
    without = je.quantile(MODEL, d, tau=TAUS)
    close(np.delete(np.asarray(fit.se), 2, 1), without.se)
    close(np.delete(np.asarray(fit.confint(method="rank")), 2, 1), without.confint(method="rank"), 1e-6)


def test_a_grid_is_its_single_fits(d):
    for vcov in ("kernel", je.Cluster("g")):
        grid, single = (je.quantile(MODEL, d, tau=tau, vcov=vcov) for tau in (TAUS, 0.5))
        close([*grid.se[1], *grid[1].resid], [*single.se, *single.resid], atol=1e-12)
        close(je.across_taus(grid).vcov[3:6, 3:6], single.vcov)
    close(je.margins(grid).coef, grid.coef[:, 1:])
    close(jax.jit(lambda taus: je.quantile(MODEL, d, tau=taus).coef)(np.array(TAUS)), grid.coef)
    assert "0.85" in str(grid) and list(grid.tidy().tau[:4]) == [0.2, 0.2, 0.2, 0.5] and len(grid.plot()) == 2


def test_rearranged_predictions_do_not_cross(d):
    fit, far = je.quantile(MODEL, d, tau=[0.9, 0.1, 0.5]), {"x": [0.0, 0.0], "z": [1.0, -30.0]}
    plain = np.asarray(fit.predict(far))
    assert plain[0, 1] < plain[1, 1]
    close(fit.predict(far, rearrange=True), np.sort(plain, 0)[[2, 0, 1]])


def test_clustered_intervals_cover():
    groups = np.arange(400) // 5

    def experiment(key):
        own, shared = je.random.normal(key, (2, 2, 400))
        x, error = own + shared[:, groups]
        return je.lad(x, x + error, vcov=je.Cluster(groups))

    with warnings.catch_warnings(action="error"):
        coverage = je.simulate(experiment, 600).performance(truth=[0, 1]).coverage
    assert coverage.between(0.925, 0.99).all()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tau": 0}, "between 0 and 1"),
        ({"tau": [0.5, 50]}, "50"),
        ({"vcov": "HC1"}, "not available"),
        ({"vcov": je.Cluster("g", kind="CR2")}, "CR2"),
    ],
)
def test_refusals(d, options, cause):
    with pytest.raises(je.InputError, match=cause):
        je.quantile(MODEL, d, **options)


def test_pseudo_r2_under_a_transformation(d):
    weights = np.r_[0, d.w[1:]]
    fit = je.quantile(d.x, d.y, tau=0.3, weights=weights)

    def traced(y):
        return je.quantile(d.x.to_numpy(), y, tau=0.3, weights=weights).r2_pseudo

    value, slopes = jax.jit(jax.value_and_grad(traced))(d.y.to_numpy())
    close(value, fit.r2_pseudo)
    assert abs(slopes.sum()) < 1e-12 < abs(slopes).max()  # a shift of the outcome changes nothing
