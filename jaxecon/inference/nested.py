"""Likelihood-ratio and score tests, which compare a model with a special case of it."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxecon.core.delta import require_fit
from jaxecon.core.state import FitState
from jaxecon.errors import InputError, Status, listing
from jaxecon.linear.least_squares import least_squares
from jaxecon.numerics.distributions import chi2_tail
from jaxecon.numerics.elementwise import safe_divide
from jaxecon.results.fit import Fit
from jaxecon.results.info import Capability
from jaxecon.results.test import Test
from jaxecon.rows.blocks import Rows, mean
from jaxecon.runtime.compiling import compiled
from jaxecon.runtime.control import is_traced, namespace, rarely
from jaxecon.runtime.derivatives import frozen
from jaxecon.runtime.precision import tolerance


def lr_test(restricted: Fit, full: Fit) -> Test:
    """Compare two nested fits on the same rows: `2 (loglik of full - loglik of restricted)` is chi-square.

    If only the full model has a dispersion `alpha`, it is an equal mixture of that and one with a degree less.

    >>> mroz = je.datasets.mroz()
    >>> je.lr_test(je.logit("lfp ~ k5", mroz), je.logit("lfp ~ k5 + age + wc", mroz)).df.item()
    2
    """
    df, comparable = _comparable(restricted, full, "lr_test")
    xp, low, high, comparable = namespace(restricted.loglik, full.loglik, comparable)
    ordered = high - low >= -tolerance(1e-9) * (1 + xp.abs(low))
    if xp is np and np.ndim(ordered) == 0 and not ordered:
        raise _not_nested("the restricted fit has the higher likelihood")
    stat = xp.where(comparable & ordered, xp.maximum(2 * (high - low), 0), xp.nan)
    if "at_boundary" not in full.stats or "at_boundary" in restricted.stats:
        return Test(stat, df, "Likelihood-ratio test")
    # Under the null the dispersion is estimated at zero half of the time (Self and Liang).
    inside = xp.where(df > 1, chi2_tail(stat, xp.maximum(df - 1, 1)), 0)
    pvalue = xp.where(stat <= tolerance(1e-12) * xp.abs(low), 1, (inside + chi2_tail(stat, df)) / 2)
    return Test(stat, df, "Likelihood-ratio test, with alpha = 0 on its boundary", pvalue, "chibar2")


def score_test(restricted: Fit, full: Fit) -> Test:
    """Test a restriction by the full model's score and observed information at the restricted estimate.

    The full model must reproduce the restricted one: by its columns for a regression, and by coefficient names,
    the absent ones being zero, for `nls` and `mle`.

    >>> mroz = je.datasets.mroz()
    >>> test = je.score_test(je.logit("lfp ~ k5", mroz), je.logit("lfp ~ k5 + age + wc", mroz))
    """
    df, comparable = _comparable(restricted, full, "score_test")
    found = full.state("score_test").score_statistic(full, restricted)
    xp, (stat, value), target, comparable = namespace(found, restricted.objective, comparable)
    reproduced = xp.abs(value - target) <= tolerance(1e-7) * xp.abs(target)
    if xp is np and not reproduced:
        raise _not_nested("the full model cannot reproduce the restricted fit")
    return Test(xp.where(comparable & reproduced, stat, xp.nan), df, "Score test")


def _not_nested(reason: str) -> InputError:
    return InputError(f"The models are not nested: {reason}.")


def _comparable(restricted: Fit, full: Fit, test: str) -> tuple[Any, Any]:
    """Return the number of restrictions, and whether the two fits can be compared."""
    for fit in (restricted, full):
        require_fit(fit, test)
        if not hasattr(fit, "loglik"):
            raise InputError(
                f"{test} needs a likelihood, which this model ({fit.info.title}) does not have. Use je.wald."
            )
    _require_special_case(restricted, full)
    xp, nobs, sizes, statuses = namespace(
        *zip(*((fit.nobs, fit.stats["n_params"], fit.status) for fit in (restricted, full)), strict=True)
    )
    df, same = sizes[1] - sizes[0], nobs[0] == nobs[1]
    small, large = restricted._state, full._state
    if small is not None and large is not None:
        same = same & _same_rows(small, large)
    if not is_traced(same) and not np.all(same):
        raise InputError(
            f"{test} needs two fits of the same outcome on the same rows with the same weights; these have "
            f"{np.max(nobs[0])} and {np.max(nobs[1])} observations. Drop rows with missing values beforehand."
        )
    if xp is np and np.any(df <= 0):
        raise _not_nested(f"{test} takes the restricted fit first, and it must have fewer free parameters")
    ended = [(status == int(Status.OK)) | (status == int(Status.SEPARATED)) for status in statuses]
    if xp is np and np.ndim(df) == 0 and not all(ended):
        raise InputError(f"{test} needs two fits that converged.")
    _refuse_pseudo_likelihood(full, test)
    if small is not None and large is not None:
        same = same & _is_spanned(restricted, small, full, large)
    return df, same & (df > 0) & ended[0] & ended[1]


def _require_special_case(restricted: Fit, full: Fit) -> None:
    """Refuse what the models alone rule out. Only its author knows what a user's own function nests."""
    small, large = (fit.info.predictor and fit.info.predictor.regression() for fit in (restricted, full))
    if restricted.can(Capability.LIKELIHOOD) != full.can(Capability.LIKELIHOOD) or (
        small and large and not large.model.nests(small.model)
    ):
        raise _not_nested(f"{restricted.info.title} is no special case of {full.info.title}")


def _same_rows(first: FitState, second: FitState) -> Any:
    samples = first.sample, second.sample
    if samples[0].n != samples[1].n:
        return False
    masks = [sample.kept for sample in samples if sample.kept is not None]
    if len(masks) == 2 and len(masks[0]) == len(masks[1]) and not np.array_equal(masks[0], masks[1]):
        return False

    def identity(state: FitState) -> list[Any]:
        vectors = [state.sample.vectors.get(name, 1.0) for name in ("weights", "freq_weights")]
        return [*vectors, getattr(state.sample.y, "codes", state.sample.y)]

    pairs = [(a, b) for a, b in zip(identity(first), identity(second), strict=True) if a is not None and b is not None]
    xp, pairs = namespace(pairs)
    return xp.all(xp.stack([xp.all(a == b) for a, b in pairs]))


def _refuse_pseudo_likelihood(fit: Fit, test: str) -> None:
    if fit.can(Capability.LIKELIHOOD) and "weights" in fit.info.weights:
        raise InputError(f"{test} is not valid under sampling weights. Use je.wald.")
    if not fit.info.vcov.trusts_model:
        raise InputError(
            f"{test} assumes the likelihood is right, but the fit's covariance is {fit.info.vcov.name}. "
            "Use je.wald, or compare fits with vcov='classical'."
        )


def _is_spanned(restricted: Fit, small: FitState, full: Fit, large: FitState) -> Any:
    """Say whether the full model can give every index that the restricted one can, all else being the same."""
    inner, outer = small.nesting(restricted), large.nesting(full)
    if inner is None or outer is None:
        return True
    if stray := inner.extras - outer.extras:
        raise _not_nested(f"only the restricted one has {listing(sorted(stray))}")
    holds = []
    for name in inner.fixed.keys() & outer.fixed.keys():
        xp, first, second = namespace(inner.fixed[name], outer.fixed[name])
        holds.append(xp.isclose(first, second, tolerance(1e-10), 0).all())
        if not is_traced(holds[-1]) and not holds[-1]:
            raise _not_nested(f"they differ in their {name}")
    layout = large.sample.layout

    def on_layout(packed: Any) -> Any:
        return (
            packed
            if packed is None or small.sample.layout == layout
            else layout.pack(small.sample.layout.unpack(packed))
        )

    def is_combination(held: tuple[Any, ...]) -> Any:
        few, many, *offsets = held
        weights = layout.pack(1.0 * (namespace(frozen(large.sample.total_weights()))[1] > 0))
        stats = least_squares(Rows((many,), _combination(few, *offsets, weights), weights, weights), False).stats
        _, rss, noise = namespace(stats["rss"], stats["noise"])
        return (rss <= tolerance(1e-10) * layout.n) | noise.any()

    for j, (few, many) in enumerate(zip(inner.designs, outer.designs, strict=True)):
        offsets = (on_layout(inner.offset), outer.offset) if j == 0 else (None, None)
        held = frozen((on_layout(few), many, *offsets))
        holds.append(rarely(~namespace(_is_among(*held))[1], is_combination, held, np.True_))
        if not is_traced(holds[-1]) and not holds[-1]:
            raise _not_nested("the restricted one's regressors or offset are no combination of the full one's")
    xp, holds = namespace(holds)
    return xp.all(xp.stack(holds))


@compiled()
def _is_among(few: Array, many: Array, offset: Array | None, other_offset: Array | None) -> Array:
    """Say whether each column is simply one of the others, as is usual, and the offsets are the same."""
    first, second = (design[0] @ jnp.cos(jnp.arange(design.shape[-1])) for design in (few, many))
    twins = jnp.abs(first[:, None] - second).argmin(1)
    same_offset = jnp.all(jnp.equal(*(0 if own is None else own for own in (offset, other_offset))))
    return same_offset & lax.map(lambda pair: (pair[0] == pair[1][twins]).all(), (few, many)).all()


@compiled()
def _combination(design: Array, offset: Array | None, other_offset: Array | None, weights: Array) -> Array:
    """Return an irregular combination of the columns and of the offsets' difference, each in its own spread."""
    rows = Rows((), None, weights, weights)
    if offset is not None or other_offset is not None:
        first, second = (0 if own is None else own for own in (offset, other_offset))
        difference = jnp.where(jnp.isclose(first, second, tolerance(1e-12), 0), 0, first - second)
        design = jnp.concatenate([design, difference[:, None]], 1)
    center = mean(rows, design)
    spread = jnp.sqrt(mean(rows, jnp.square(design - center[:, None])))
    spread = jnp.where(spread > tolerance(1e-12) * jnp.abs(center), spread, jnp.abs(center))
    return safe_divide(1.5 + jnp.cos(jnp.arange(len(spread))), spread) @ design
