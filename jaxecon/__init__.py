"""Econometric estimation on JAX."""

from jaxecon.runtime.collector import without_collecting

with without_collecting():
    from jaxecon import datasets, losses, plots, random
    from jaxecon.covariance.cluster import Cluster
    from jaxecon.covariance.hac import HAC
    from jaxecon.errors import EstimationWarning, InputError, Status
    from jaxecon.inference.binary import andrews, classification, hosmer_lemeshow, outcome_summary, roc
    from jaxecon.inference.bootstrap import bootstrap
    from jaxecon.inference.hypotheses import delta, wald
    from jaxecon.inference.margins import margins
    from jaxecon.inference.nested import lr_test, score_test
    from jaxecon.inference.quantile import across_taus, equal_slopes
    from jaxecon.inference.ratios import odds_ratios, rate_ratios
    from jaxecon.inference.residual_tests import (
        breusch_godfrey,
        breusch_pagan,
        durbin_watson,
        jarque_bera,
        reset,
        vif,
        white,
    )
    from jaxecon.inference.wild import wild_test
    from jaxecon.models.binary import cloglog, logit, loglog, probit
    from jaxecon.models.censored import interval, tobit, truncated
    from jaxecon.models.count import hurdle, negbin, poisson, zero_inflated
    from jaxecon.models.custom import mestimate, mle, nls
    from jaxecon.models.gls import fgls, gls
    from jaxecon.models.linear import lpm, ols
    from jaxecon.models.nominal import conditional_logit, multinomial_logit
    from jaxecon.models.ordered import ordered_logit, ordered_probit
    from jaxecon.models.penalized import elastic_net, lasso, ridge
    from jaxecon.models.quantile import lad, quantile
    from jaxecon.results.bootstrap import Bootstrap
    from jaxecon.results.estimates import Estimates
    from jaxecon.results.fit import Fit
    from jaxecon.results.path import Path
    from jaxecon.results.test import Test
    from jaxecon.runtime.precision import enable_x64
    from jaxecon.simulation.checkpoint import load_study
    from jaxecon.simulation.simulate import simulate
    from jaxecon.simulation.study import Study
    from jaxecon.version import __version__ as __version__

__all__ = [
    "HAC",
    "Bootstrap",
    "Cluster",
    "Estimates",
    "EstimationWarning",
    "Fit",
    "InputError",
    "Path",
    "Status",
    "Study",
    "Test",
    "across_taus",
    "andrews",
    "bootstrap",
    "breusch_godfrey",
    "breusch_pagan",
    "classification",
    "cloglog",
    "conditional_logit",
    "datasets",
    "delta",
    "durbin_watson",
    "elastic_net",
    "equal_slopes",
    "fgls",
    "gls",
    "hosmer_lemeshow",
    "hurdle",
    "interval",
    "jarque_bera",
    "lad",
    "lasso",
    "load_study",
    "logit",
    "loglog",
    "losses",
    "lpm",
    "lr_test",
    "margins",
    "mestimate",
    "mle",
    "multinomial_logit",
    "negbin",
    "nls",
    "odds_ratios",
    "ols",
    "ordered_logit",
    "ordered_probit",
    "outcome_summary",
    "plots",
    "poisson",
    "probit",
    "quantile",
    "random",
    "rate_ratios",
    "reset",
    "ridge",
    "roc",
    "score_test",
    "simulate",
    "tobit",
    "truncated",
    "vif",
    "wald",
    "white",
    "wild_test",
    "zero_inflated",
]

enable_x64()
