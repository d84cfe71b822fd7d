"""Pure losses of one row, elementwise in the index `x'b`. A likelihood's loss is its negative log.

>>> round(float(je.losses.logit(0.0, 1.0)), 6)
0.693147
"""

from jaxecon.losses.binary import cloglog, logit, loglog, probit
from jaxecon.losses.censored import normal, tobit
from jaxecon.losses.count import hurdle, negbin, poisson, zero_inflated
from jaxecon.losses.discrete import choice, logistic_interval, normal_interval
from jaxecon.losses.regression import check, squared

__all__ = [
    "check",
    "choice",
    "cloglog",
    "hurdle",
    "logistic_interval",
    "logit",
    "loglog",
    "negbin",
    "normal",
    "normal_interval",
    "poisson",
    "probit",
    "squared",
    "tobit",
    "zero_inflated",
]
