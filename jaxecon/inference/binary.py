"""What is reported after a binary model: classification and goodness of fit."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxecon.core.delta import require_fit
from jaxecon.covariance.sandwich import Scorer
from jaxecon.errors import InputError, whole_number
from jaxecon.linear.least_squares import least_squares
from jaxecon.numerics.elementwise import safe_divide
from jaxecon.results.diagnostics import ROC, Classification, OutcomeSummary
from jaxecon.results.fit import Fit
from jaxecon.results.info import Capability
from jaxecon.results.test import Test
from jaxecon.rows.blocks import Rows
from jaxecon.rows.reduction import map_rows
from jaxecon.runtime.compiling import compiled
from jaxecon.runtime.control import is_traced, namespace

MAX_GROUPS = 1000


def _predictions(fit: Fit, wanted: str) -> tuple[Any, ...]:
    """Return an array module, and each row's probability, outcome and weight."""
    require_fit(fit, wanted, Capability.BINARY)
    state = fit.state(wanted)
    unpack = state.sample.layout.unpack
    xp, p, y, weights, counts = namespace(
        fit.fitted, *map(unpack, (state.rows.y, state.rows.weights, state.rows.counts))
    )
    # Sampling weights are scaled to the number of observations, so that tables read as counts.
    return xp, p, y, weights * (counts.sum() / weights.sum())


def classification(fit: Fit, cutoff: float = 0.5) -> Classification:
    """Cross predictions, 1 where the probability is above `cutoff`, with the outcomes.

    >>> round(float(je.classification(je.logit("lfp ~ k5 + age + wc", je.datasets.mroz())).accuracy), 3)
    0.659
    """
    if not is_traced(cutoff) and not (isinstance(cutoff, (int, float, np.floating)) and 0 <= cutoff <= 1):
        raise InputError(f"cutoff must be a probability, not {cutoff!r}.")
    _, *parts = _predictions(fit, "classification")
    xp, (p, y, weights), cutoff = namespace(parts, cutoff)
    observed = xp.stack([1 - y, y], 1) * weights[:, None]
    above = xp.where(xp.isnan(p), xp.nan, p > cutoff)
    return Classification(
        xp.stack([1 - above, above]) @ observed, xp.stack([1 - p, p]) @ observed, cutoff, fit.info.outcome
    )


def _ranked(xp: Any, p: Any, *values: Any) -> tuple[Any, ...]:
    """Return the sorting order of `p`, and for each vector its cumulative sums before and through each run of ties."""
    order = xp.argsort(p)
    places = xp.arange(len(p))
    # Probabilities from equal rows can differ in their last digits, and are still ties.
    opens = xp.concatenate([xp.ones(1, bool), xp.diff(p[order]) > 1e-14 * xp.abs(p[order][1:])])
    closes = xp.concatenate([opens[1:], xp.ones(1, bool)])
    running = np.maximum.accumulate if xp is np else jax.lax.cummax
    first, last = (
        running(xp.where(opens, places, 0)),
        len(p) - running(xp.where(closes[::-1], places, 0))[::-1],
    )
    totals = (xp.concatenate([xp.zeros(1), xp.cumsum(value[order])]) for value in values)
    return order, *((total[first], total[last]) for total in totals)


def risk_groups(fit: Fit, groups: int, wanted: str) -> tuple[Any, ...]:
    """Return an array module, each row's group, `ceil(groups * rank / n)` less one, and the table of the groups."""
    xp, p, y, weights = _predictions(fit, wanted)
    if not fit.can(Capability.LIKELIHOOD):
        raise InputError(f"{wanted} needs fitted probabilities, which the linear probability model does not give.")
    if "weights" in fit.info.weights:
        raise InputError(f"{wanted} has no chi-square distribution under sampling weights.")
    if whole_number("groups", groups, 3) > MAX_GROUPS:
        raise InputError(f"groups must be at most {MAX_GROUPS}.")
    order, (before, through) = _ranked(xp, p, weights)
    sorted_group = xp.clip(xp.ceil(groups * (before + 1 + through) / (2 * weights.sum()) - 1e-9) - 1, 0, groups - 1)
    group = sorted_group[xp.argsort(order)].astype(int)

    def total(values: Any) -> Any:
        return np.bincount(group, values, groups) if xp is np else jnp.bincount(group, values, length=groups)

    size, ones, expected = total(weights), total(weights * y), total(weights * p)
    table = (np.arange(1, groups + 1), size, size - ones, total(weights * (1 - p)), ones, expected)
    return xp, group, table


_HEADINGS = ("Group", "Size", "Observed 0", "Expected 0", "Observed 1", "Expected 1")


def hosmer_lemeshow(fit: Fit, groups: int = 10) -> Test:
    """Compare observed with expected counts in groups of equal size by predicted probability.

    Tied probabilities share a group, and a group that is left empty does not count toward the degrees of freedom.

    >>> je.hosmer_lemeshow(je.logit("lfp ~ k5 + age + inc", je.datasets.mroz())).df.item()
    8
    """
    xp, _, table = risk_groups(fit, groups, "hosmer_lemeshow")
    _, size, _, expected_zeros, ones, expected = table
    variance = expected * expected_zeros / xp.where(size > 0, size, 1)
    df = (size > 0).sum() - 2
    if not is_traced(df) and df < 1:
        raise InputError("hosmer_lemeshow needs at least three groups, and the fit has too few distinct probabilities.")
    stat = ((ones - expected) ** 2 / xp.where(variance == 0, 1, variance)).sum()
    return Test(xp.where(df > 0, stat, xp.nan), df, "Hosmer-Lemeshow test", columns=table, headings=_HEADINGS)


def andrews(fit: Fit, groups: int = 10) -> Test:
    """Andrews' chi-square test on the same groups as `hosmer_lemeshow`, allowing for the estimation of `coef`.

    >>> je.andrews(je.logit("lfp ~ k5 + age + inc", je.datasets.mroz())).df.item()
    10
    """
    _, group, table = risk_groups(fit, groups, "andrews")
    state = fit.state("andrews")
    pack = state.sample.layout.pack
    auxiliary = _andrews_regression(state.optimum.scorer, state.rows, pack(fit.resid), pack(group, np.int32), groups)
    _, stats, size = namespace(least_squares(auxiliary, False).stats, table[1])
    return Test(stats["tss"] - stats["rss"], (size > 0).sum(), "Andrews test", columns=table, headings=_HEADINGS)


@compiled("groups")
def _andrews_regression(scorer: Scorer, rows: Rows, resid: Array, group: Array, groups: int) -> Rows:
    scores = safe_divide(map_rows(scorer.scores, rows), rows.weights[:, None])
    indicators = (group[:, None] == jnp.arange(groups)[:, None]) * resid[:, None]
    return Rows((jnp.concatenate([indicators, scores], 1),), jnp.ones_like(resid), rows.weights, rows.counts)


def roc(fit: Fit) -> ROC:
    """Return the ROC curve, with a point for each row, and the area under it, in which ties count half.

    >>> round(float(je.roc(je.logit("lfp ~ k5 + age + wc", je.datasets.mroz())).auc), 3)
    0.695
    """
    xp, p, y, weights = _predictions(fit, "roc")
    ones, zeros = weights * y, weights * (1 - y)
    order, (ones_before, ones_through), (_, zeros_through) = _ranked(xp, -p, ones, zeros)
    area = zeros[order] @ (ones_before + ones_through) / (2 * ones.sum() * zeros.sum())
    curve = [xp.concatenate([xp.zeros(1), part / part[-1]]) for part in (zeros_through, ones_through)]
    thresholds = xp.concatenate([xp.full(1, xp.inf), p[order]])
    return ROC(area + 0 * p.sum(), curve[0], curve[1], thresholds, fit.info.outcome)


def outcome_summary(fit: Fit) -> OutcomeSummary:
    """Return the outcome's frequencies, and each regressor's mean and standard deviation by outcome and overall.

    >>> je.outcome_summary(je.logit("lfp ~ k5 + age", je.datasets.mroz())).counts.tolist()
    [325.0, 428.0]
    """
    _, _, y, weights = _predictions(fit, "outcome_summary")
    sample = fit.state("outcome_summary").sample
    coding = sample.codings[0]
    xp, design, y, weights = namespace(sample.layout.unpack(sample.designs[0]), y, weights)
    design, shares = design[int(coding.intercept) :], xp.stack([weights * (1 - y), weights * y, weights])
    counts = shares.sum(1)
    means = design @ shares.T / counts
    squares = xp.stack([(design - means[:, j, None]) ** 2 @ shares[j] for j in range(3)], 1)
    sds = xp.sqrt(squares / xp.where(counts > 1, counts - 1, xp.nan))
    return OutcomeSummary(counts[:2], means, sds, coding.names[int(coding.intercept) :], fit.info.outcome)
