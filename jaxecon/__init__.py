"""Econometric estimation on JAX."""

from jaxecon.numerics.precision import enable_x64

__version__ = "0.1.0.dev0"

enable_x64()

from jaxecon import datasets, losses, random  # noqa: E402
from jaxecon.covariance.cluster import Cluster
from jaxecon.covariance.hac import HAC
from jaxecon.errors import EstimationWarning, InputError, Status
from jaxecon.models.binary import cloglog, logit, loglog, probit
from jaxecon.models.linear import lpm, ols
from jaxecon.results.estimates import Estimates
from jaxecon.results.fit import Fit
from jaxecon.results.test import Test
from jaxecon.simulation.simulate import simulate
from jaxecon.simulation.study import Study
