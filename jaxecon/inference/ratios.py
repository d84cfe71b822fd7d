"""Coefficients as ratios."""

import numpy as np

from jaxecon.core.delta import estimates, over_batch
from jaxecon.errors import InputError
from jaxecon.results.estimates import Estimates
from jaxecon.results.fit import Fit
from jaxecon.runtime.control import namespace


@over_batch
def odds_ratios(fit: Fit) -> Estimates:
    """Return `exp(coef)` of a logit. Tests are of a ratio of one, and intervals are the coefficients' mapped by `exp`.

    Of a two-part count model, it returns the zero part's.

    >>> round(float(je.odds_ratios(je.logit("lfp ~ k5", je.datasets.mroz())).coef[1]), 3)
    0.418
    """
    return _ratios(fit, "odds", "logit")


@over_batch
def rate_ratios(fit: Fit) -> Estimates:
    """Return `exp(coef)` of a count model, or of its count part, with tests and intervals as in `odds_ratios`.

    >>> je.rate_ratios(je.poisson("k5 ~ age", je.datasets.mroz())).names
    ('Intercept', 'age')
    """
    return _ratios(fit, "rate", "count")


def _ratios(fit: Fit, kind: str, family: str) -> Estimates:
    predictor = None if fit.info.predictor is None else fit.info.predictor.regression()
    if predictor is None or kind not in (model := predictor.model).log_scales:
        raise InputError(
            f"{kind}_ratios applies to {family} models; exp(coef) is no {kind} ratio in this one ({fit.info.title})."
        )
    sizes = [len(coding.names) * width for coding, width in zip(predictor.codings, model.widths(), strict=False)]
    chosen = np.flatnonzero(np.repeat([scale == kind for scale in model.log_scales], sizes)[model.absorbs_intercept :])
    xp, coef, se = namespace(fit.coef, fit.se)
    ratios = xp.exp(coef[chosen])
    jacobian = xp.where(chosen[:, None] == np.arange(len(coef)), ratios[:, None], 0)
    names, title = tuple(fit.names[j] for j in chosen), f"{kind.capitalize()} ratios"
    return estimates(fit, ratios, jacobian, names, title, latent=(coef[chosen], se[chosen]), link="log")
