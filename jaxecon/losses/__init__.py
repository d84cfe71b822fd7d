"""Pure losses of one row, elementwise in the index `x'b`. A likelihood's loss is its negative log.

>>> float(je.losses.logit(0.0, 1.0)) == float(np.log(2))
True
"""

from jaxecon.losses.binary import cloglog, logit, loglog, probit
from jaxecon.losses.regression import check, squared

__all__ = ["check", "cloglog", "logit", "loglog", "probit", "squared"]
