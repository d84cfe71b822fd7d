"""The result of an estimator."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

import jax.numpy as jnp
from jax import Array

from jaxecon.errors import InputError, Status, UndefinedError
from jaxecon.results.display import HoldsData, derived, pytree, report, static, transient
from jaxecon.results.estimates import Estimates, Inference
from jaxecon.results.info import MODELS_WITH, Capability, Info, Predicts, Solutions, VcovInfo
from jaxecon.results.test import Test
from jaxecon.runtime.control import namespace

if TYPE_CHECKING:
    from jaxecon.core.state import FitState
    from jaxecon.covariance.sandwich import Freedom
    from jaxecon.index.prediction import Predictor
    from jaxecon.linear.state import LinearState
    from jaxecon.quantiles.state import QuantileState


@pytree
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Fit(Inference, HoldsData["FitState"]):
    """An estimated model. It is a pytree: after `vmap`, every field and property has the batch axes in front.

    What needs the data, such as `resid` and `with_vcov`, works on a concrete fit and inside a transformed
    function. A fit that has crossed a transformation's boundary carries its estimates only.
    """

    coef: Array
    vcov: Array
    df: Array | None
    nobs: Array
    n_dropped: Array
    df_resid: Array
    objective: Array
    status: Array
    n_iter: Array
    stats: dict[str, Array]
    info: Info = static()
    solutions: Solutions | None = None
    learned: tuple[Any, ...] = ()  # the traced numbers that a formula's terms hold
    _state: "FitState | None" = transient()

    @property
    def names(self) -> tuple[str, ...]:  # type: ignore[override]
        """The coefficients' names."""
        return self.info.names

    @property
    @derived
    def se(self) -> Array:
        """Standard errors."""
        xp, vcov = namespace(self.vcov)
        variance = xp.diagonal(vcov, axis1=-2, axis2=-1)
        # A coefficient fixed by a constraint must not put an infinite slope into the others' derivatives.
        return xp.where(variance <= 0, 0, xp.sqrt(xp.where(variance <= 0, 1, variance)))

    @property
    @derived
    def stat(self) -> Array:
        """The t or z statistics; NaN for a coefficient that is fixed, or zero to rounding in a perfect fit."""
        xp, coef, se, noise = namespace(self.coef, self.se, self.stats.get("noise", -1.0))
        empty = (xp.abs(coef) <= noise) & (noise > 0) | (se == 0) & (noise <= 0)
        return xp.where(empty, xp.nan, coef / xp.where(empty, 1, se))

    @property
    @derived
    def converged(self) -> Array:
        """Whether `status` is `OK`."""
        return namespace(self.status)[1] == int(Status.OK)

    @property
    def vcov_info(self) -> VcovInfo:  # type: ignore[override]
        return self.info.vcov

    @property
    def description(self) -> Info:
        return self.info

    def factored_vcov(self) -> tuple[Any, Any]:
        if self._state is not None:
            return self._state.optimum.to_coef, self._state.applied.working_vcov
        xp, vcov = namespace(self.vcov)
        return None, xp.nan_to_num(vcov)

    def freedom(self) -> "Callable[[], Freedom] | None":
        return self._state.freedom if self.info.vcov.own_df and self._state is not None else None

    def can(self, capability: Capability) -> bool:
        return capability in self.info.capabilities

    def require(self, capability: Capability, wanted: str) -> None:
        """Refuse what does not apply to this model."""
        if not self.can(capability):
            raise UndefinedError(
                f"{wanted} applies to {MODELS_WITH[capability]}, not to this model ({self.info.title})."
            )

    @property
    def params(self) -> Any:
        """The coefficients in the shape and structure of the `start` given to `nls`, `mle` or `mestimate`."""
        if self.info.structure is None:
            return self.coef
        return self.info.structure.unflatten(jnp.asarray(self.coef))

    def _stat(self, name: str, wanted: str | None = None) -> Array:
        if name not in self.stats:
            raise UndefinedError(f"{wanted or name} is not defined for this model ({self.info.title}).")
        return self.stats[name]

    def _on_host(self, wanted: str, *names: str) -> tuple[Any, ...]:
        return namespace(self.nobs, *(self._stat(name, wanted) for name in names))

    @property
    def loglik(self) -> Array:
        """The maximized log-likelihood."""
        return self._stat("loglik")

    @property
    def loglik_null(self) -> Array:
        """The log-likelihood with all slopes zero."""
        return self._stat("loglik_null")

    @property
    @derived
    def aic(self) -> Array:
        """`-2 loglik + 2 k`."""
        _, _, loglik, k = self._on_host("aic", "loglik", "n_params")
        return 2 * (k - loglik)

    @property
    @derived
    def bic(self) -> Array:
        """`-2 loglik + k log n`."""
        xp, n, loglik, k = self._on_host("bic", "loglik", "n_params")
        return k * xp.log(n) - 2 * loglik

    @property
    @derived
    def hqic(self) -> Array:
        """`-2 loglik + 2 k log log n`."""
        xp, n, loglik, k = self._on_host("hqic", "loglik", "n_params")
        return 2 * (k * xp.log(xp.log(n)) - loglik)

    @property
    @derived
    def r2_mcfadden(self) -> Array:
        """`1 - loglik / loglik_null`, in a likelihood model."""
        _, _, loglik, null, _ = self._on_host("r2_mcfadden", "loglik", "loglik_null", "n_slopes")
        self.require(Capability.LIKELIHOOD, "r2_mcfadden")
        return 1 - loglik / null

    @property
    @derived
    def r2_cox_snell(self) -> Array:
        """`1 - exp(2 (loglik_null - loglik) / n)`, with `n` the total weight."""
        xp, _, loglik, null, weight = self._on_host("r2_cox_snell", "loglik", "loglik_null", "total_weight")
        return -xp.expm1(2 * (null - loglik) / weight)

    @property
    @derived
    def r2(self) -> Array:
        """`1 - RSS / TSS`; uncentered without an intercept."""
        xp, _, rss, tss = self._on_host("r2", "rss", "tss")
        return xp.where(tss > 0, 1 - rss / xp.where(tss > 0, tss, 1), xp.nan)

    @property
    @derived
    def r2_adj(self) -> Array:
        """R² adjusted for the degrees of freedom."""
        xp, r2, df_total, df_resid = namespace(self.r2, self._stat("df_total", "r2_adj"), self.df_resid)
        return xp.where(df_resid > 0, 1 - (1 - r2) * df_total / df_resid, xp.nan)

    @property
    @derived
    def sigma(self) -> Array:
        """The residual standard error."""
        xp, rss, df_resid = namespace(self._stat("rss", "sigma"), self.df_resid)
        return xp.where(df_resid > 0, xp.sqrt(rss / df_resid), xp.nan)

    @property
    def r2_pseudo(self) -> Array:
        """Koenker and Machado's `1 - objective / objective without regressors`, in quantile regression."""
        return self._stat("r2_pseudo")

    @property
    def n_outside(self) -> Array:
        """The number of fitted values outside [0, 1], in a linear probability model."""
        return self._stat("n_outside")

    @property
    @derived
    def dispersion(self) -> Array:
        """Pearson's chi-square over the residual degrees of freedom, which a Poisson model takes to be one."""
        xp, n, pearson, weight = self._on_host("dispersion", "pearson", "total_weight")
        df_resid = xp.asarray(self.df_resid)
        return xp.where(df_resid > 0, pearson * n / weight / df_resid, xp.nan)

    @property
    def rho(self) -> Array:
        """The errors' autocorrelation, in `fgls` with AR(1) errors."""
        return self._stat("rho")

    @property
    def tau(self) -> Array:
        """The quantile that was fitted."""
        return self._stat("tau")

    @property
    def overall(self) -> Test:
        """The test that all slopes are zero."""
        spare: Array | None
        if "overall_unscaled" in self.stats:
            stat, spare = self.state("Under CR2, the overall test of many coefficients").overall(self)
        else:
            stat, spare = self._stat("overall"), self.stats.get("overall_df")
        df = self.stats["n_slopes"]
        if spare is not None:
            return Test(stat, (df, spare), "F test that all slopes are zero", symbol="F")
        kind = "LR" if self.info.vcov.classical else "Wald"
        return Test(stat, df, f"{kind} test that all slopes are zero", symbol=f"{kind} chi2")

    @property
    def fitted(self) -> Array:
        """The predicted response for each row used."""
        self.state("fitted")
        return self.predict()

    @property
    def resid(self) -> Array:
        """The outcome less the predicted response, for each row used."""
        return self.state("resid").resid(self)

    @property
    def influence(self) -> Array:
        """Each observation's first-order effect on `coef`, shape `(n, k)`. Its cross product is the HC0 covariance."""
        return self.state("influence").influence()

    @property
    def leverage(self) -> Array:
        """Each observation's diagonal entry of the hat matrix, on the working weights outside least squares."""
        return self.state("leverage").leverage()

    @property
    def used(self) -> Any:
        """For each row given, whether it is among those of `fitted` and `resid`."""
        return self.state("used").sample.used()

    def augment(self) -> Any:
        """Return `fitted` and `resid` as a pandas frame with a row for each row given, NaN where that was dropped.

        It has the data's index, so `data.join(fit.augment())` puts them beside the data.
        """
        return report().augment(self)

    def predict(self, new: Any = None, kind: str = "response", **options: Any) -> Array:
        """Predict for each row of `new`, or for the rows used. A row with a missing value gives NaN.

        `kind` is `"response"`, `"index"` or one that the model adds. A fit with an offset takes `offset=`.
        """
        if new is None:
            self.state("predict() without new data")
        return self.predictor("predict").predict(self, new, kind, **options)

    def predictions(self, new: Any = None, kind: str = "response", **options: Any) -> Estimates:
        """Predict with standard errors and intervals.

        `at={"age": [30, 40]}` replaces `new` by a grid with all else at its mean. With `average=True` it imposes
        those values on every row and averages, as Stata's `margins` does, and `by=` averages within groups. In least
        squares, `interval="prediction"` covers a new outcome and not only its mean.
        """
        return self.predictor("predictions").predictions(self, new, kind, **options)

    def predictor(self, wanted: str) -> Predicts:
        if self.info.predictor is None:
            raise InputError(f"{wanted} is not defined for this model ({self.info.title}): it has no mean function.")
        return self.info.predictor

    def regression(self, wanted: str) -> "Predictor":
        """Return the predictor of a model that has a linear index."""
        if (found := self.predictor(wanted).regression()) is None:
            raise InputError(f"{wanted} is not defined for this model ({self.info.title}): it has no linear index.")
        return found

    def with_vcov(self, vcov: Any) -> "Fit":
        """Return the same estimates with another covariance, without refitting."""
        return self.state("with_vcov").with_vcov(self, vcov)

    def confint(self, level: float = 0.95, method: str = "wald") -> Array:
        """Return lower and upper confidence limits, shape `(k, 2)`. Quantile fits also take `method="rank"`."""
        if method == "wald":
            return super().confint(level)
        if method != "rank" or not self.can(Capability.QUANTILES):
            raise InputError(f"method={method!r} is not available: it is 'wald', or 'rank' for a quantile fit.")
        return cast("QuantileState", self.state("A rank interval")).rank_interval(self, level)

    def anova(self) -> Any:
        """Return the sequential analysis of variance, a row for each term, as a pandas frame."""
        self.require(Capability.OWN_COLUMNS, "anova")
        return report().frame(*cast("LinearState", self.state("anova")).anova(self))
