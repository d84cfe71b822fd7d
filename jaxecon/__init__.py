"""Econometric estimation on JAX."""

from jaxecon import datasets, losses, plots, random
from jaxecon.covariance.cluster import Cluster
from jaxecon.covariance.hac import HAC
from jaxecon.errors import EstimationWarning, InputError, Status
from jaxecon.inference.binary import (
    andrews,
    classification,
    hosmer_lemeshow,
    odds_ratios,
    outcome_summary,
    roc,
)
from jaxecon.inference.hypotheses import delta, lr_test, score_test, wald
from jaxecon.inference.margins import margins
from jaxecon.inference.residual_tests import (
    breusch_godfrey,
    breusch_pagan,
    durbin_watson,
    jarque_bera,
    reset,
    vif,
    white,
)
from jaxecon.models.binary import cloglog, logit, loglog, probit
from jaxecon.models.custom import mestimate, mle, nls
from jaxecon.models.gls import fgls, gls
from jaxecon.models.linear import lpm, ols
from jaxecon.numerics.precision import enable_x64
from jaxecon.results.estimates import Estimates
from jaxecon.results.fit import Fit
from jaxecon.results.test import Test
from jaxecon.simulation.simulate import simulate
from jaxecon.simulation.study import Study

__version__ = "0.1.0.dev0"
__all__ = [
    "HAC",
    "Cluster",
    "Estimates",
    "EstimationWarning",
    "Fit",
    "InputError",
    "Status",
    "Study",
    "Test",
    "andrews",
    "breusch_godfrey",
    "breusch_pagan",
    "classification",
    "cloglog",
    "datasets",
    "delta",
    "durbin_watson",
    "fgls",
    "gls",
    "hosmer_lemeshow",
    "jarque_bera",
    "logit",
    "loglog",
    "losses",
    "lpm",
    "lr_test",
    "margins",
    "mestimate",
    "mle",
    "nls",
    "odds_ratios",
    "ols",
    "outcome_summary",
    "plots",
    "probit",
    "random",
    "reset",
    "roc",
    "score_test",
    "simulate",
    "vif",
    "wald",
    "white",
]

enable_x64()
