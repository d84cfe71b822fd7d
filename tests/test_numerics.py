import itertools

import jax
import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from support import close, seeded

import jaxecon as je
from jaxecon.numerics import distributions
from jaxecon.numerics.linalg import inverse
from jaxecon.numerics.logarithm import log, log1p
from jaxecon.numerics.normal import mean_excess, normal_cdf
from jaxecon.runtime import compiling

pytestmark = pytest.mark.accuracy

EXACT = {
    "logit": lambda x: mpmath.log1p(mpmath.exp(-x)),
    "probit": lambda x: -mpmath.log(mpmath.ncdf(x)),
    "cloglog": lambda x: -mpmath.log(-mpmath.expm1(-mpmath.exp(x))),
    "loglog": lambda x: mpmath.exp(-x),
}


@pytest.mark.parametrize("name", EXACT)
def test_losses_and_their_derivatives_in_the_tails(name):
    points = np.array(
        [
            -300,
            -40,
            -20,
            -6.01,
            -5.99,
            -3.01,
            -2.99,
            -0.4,
            0,
            0.5,
            3,
            5,
            *([] if name == "cloglog" else [9, 30]),
        ]
    )
    function = lambda x: getattr(je.losses, name)(x, 1.0)  # noqa: E731
    for order in range(3):
        with mpmath.workdps(300):
            want = [float(mpmath.diff(EXACT[name], mpmath.mpf(x), order)) for x in points]
        close(jax.jit(jax.vmap(function))(points), want, 1e-12)
        function = jax.grad(function)


@seeded
@given(st.floats(1e-300, 1e300), st.floats(-0.99, 3))
def test_logarithms(x, small):
    close([jax.jit(log)(x), jax.jit(log1p)(small)], [np.log(x), np.log1p(small)], 7e-16, 1e-300)


def test_logarithm_at_the_edges():
    close(log(np.array([0, np.inf, -1, np.nan, 1])), [-np.inf, np.inf, np.nan, np.nan, 0], nan=True)


def test_traced_distributions_match_scipy():
    df, t = np.meshgrid([1, 2.5, 30, 1e4, 1e6], [0, 1e-5, 0.7, 2, 12])
    close(jax.jit(distributions.two_sided)(t, df), 2 * stats.t.sf(t, df), 1e-8)
    close(jax.jit(distributions.f_tail)(t, 40.0, df), stats.f.sf(t, 40, df), 1e-8)
    for level in (0.1, 0.95, 0.9999):
        close(jax.jit(distributions.critical_value)(level, df[0]), stats.t.isf((1 - level) / 2, df[0]), 1e-8)


def test_normal_interval_in_the_tails():
    ends = [-np.inf, -300, -38, -30.01, -29.99, -7, -0.2, 0, 0.3, 9, 29.99, 30.01, 45, np.inf]
    pairs = [pair for pair in itertools.combinations(ends, 2) if np.isfinite(pair).any()]
    value, slopes = jax.jit(jax.vmap(jax.value_and_grad(je.losses.normal_interval, (0, 1))))(*np.array(pairs).T)
    with mpmath.workdps(600):
        mass = [mpmath.ncdf(b) - mpmath.ncdf(a) if a < 0 else mpmath.ncdf(-a) - mpmath.ncdf(-b) for a, b in pairs]
        want = [
            (-mpmath.log(p), mpmath.npdf(a) / p, -mpmath.npdf(b) / p) for (a, b), p in zip(pairs, mass, strict=True)
        ]
    close(np.c_[value, *slopes], np.array(want, float), 1e-10, 1e-300)


def test_normal_draws_on_a_hundred_million():
    """Check the distribution to the far tail, and independence within a pair and between neighbors."""
    edges, cuts = (
        stats.norm.ppf(np.r_[1e-6, 1e-5, 1e-4, np.arange(1, 200) / 200, 1 - 1e-4, 1 - 1e-5, 1 - 1e-6]),
        np.array([-2, -1, 0, 1, 2]),
    )
    marginal, pairs = 0, 0
    for key in jax.random.split(jax.random.key(0), 50):
        z = np.asarray(je.random.normal(key, (2_000_000,)))
        marginal += np.diff(np.searchsorted(np.sort(z), np.r_[-7.16, edges, 7.16]))
        cell = sum((z > cut).view(np.int8) for cut in cuts)
        pairs += np.stack(
            [np.bincount(6 * a + b, minlength=36) for a, b in (cell.reshape(2, -1), cell.reshape(-1, 2).T)]
        )
    assert stats.chisquare(marginal, 1e8 * np.diff(stats.norm.cdf(np.r_[-np.inf, edges, np.inf]))).pvalue > 1e-3
    shares = np.diff(stats.norm.cdf(np.r_[-np.inf, cuts, np.inf]))
    assert (stats.chisquare(pairs, 5e7 * np.outer(shares, shares).ravel(), axis=1).pvalue > 1e-3).all()


@pytest.mark.slow
def test_releasing_compiled_code_in_the_middle_of_a_fit_is_harmless(d, monkeypatch):
    before = je.logit("b ~ x", d).coef
    jax.clear_caches()
    releases = []
    monkeypatch.setattr(compiling, "make_room_to_compile", lambda: releases.append(compiling.release_above(0)))
    close(jax.jit(lambda x: je.logit(x, d.b).coef)(d.x.to_numpy()), before)
    assert releases


def test_the_normal_mean_excess_over_its_whole_range():
    points = np.concatenate([np.linspace(0, 12, 241), np.geomspace(12, 1e6, 40)])
    with mpmath.workdps(60):
        want = [float(mpmath.npdf(x) / mpmath.ncdf(-x) - x) for x in map(mpmath.mpf, points)]
    close(mean_excess(points), want, 1e-15)
    close(normal_cdf(np.array([-np.inf, 0, np.inf])), [0, 0.5, 1], 5e-16)


@pytest.mark.parametrize("size", [32, 101])
def test_inverse_by_panels(size):
    rng = np.random.default_rng(size)
    design = (rng.normal(size=(300, size)) + 5) * 10.0 ** rng.integers(-6, 6, size)
    matrix = design.T @ design
    close(jax.jit(inverse)(matrix), np.linalg.inv(matrix), 1e-6)
    matrix[3, 3] *= -1
    assert np.isnan(jax.jit(inverse)(matrix)).all()
