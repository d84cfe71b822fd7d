"""The result of a penalized regression."""

import dataclasses
from typing import TYPE_CHECKING, Any, cast

from jaxecon.errors import InputError, Status
from jaxecon.results.display import Displayed, HoldsData, derived, pytree, report, static, transient
from jaxecon.results.info import Info
from jaxecon.runtime.control import namespace

if TYPE_CHECKING:
    from jaxecon.penalized.state import PathPredictor, PathState


@pytree
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class CrossValidation(Displayed):
    """The held-out mean squared error or deviance at each lambda, with its standard error."""

    lam: Any
    error: Any
    se: Any
    measure: str = static()

    def _largest_within(self, multiple: float) -> Any:
        xp, lam, error, se = namespace(self.lam, self.error, self.se)
        error = xp.where(xp.isnan(error), xp.inf, error)
        least = error.min(-1, keepdims=True)
        best = xp.where(error == least, lam, -1).argmax(-1)[..., None]
        within = error <= least + multiple * xp.take_along_axis(se, best, -1)
        return xp.where(xp.isfinite(least[..., 0]), xp.where(within, lam, -1).max(-1), xp.nan)

    @property
    @derived
    def lam_min(self) -> Any:
        """The largest lambda with the least error."""
        return self._largest_within(0)

    @property
    @derived
    def lam_1se(self) -> Any:
        """The largest lambda whose error is within one standard error of the least."""
        return self._largest_within(1)

    def plot(self, ax: Any = None) -> Any:
        """Plot the error with its bars against lambda, and return the axes."""
        return report().plot(self, ax=ax)


@pytree
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Path(Displayed, HoldsData["PathState"]):
    """Coefficients, on the data's own scale, for one lambda or for each of several."""

    lam: Any
    coef: Any
    status: Any
    nobs: Any
    n_dropped: Any
    cv: CrossValidation | None
    info: Info = static()
    single: bool = static()  # there is no lambda axis
    learned: tuple[Any, ...] = ()  # the traced numbers that a formula's terms hold
    _state: "PathState | None" = transient()

    @property
    def names(self) -> tuple[str, ...]:
        """The coefficients' names."""
        return self.info.names

    @property
    @derived
    def converged(self) -> Any:
        """Whether the optimality conditions hold at each lambda, in every fold too."""
        return namespace(self.status)[1] == int(Status.OK)

    def at(self, lam: Any) -> "Path":
        """Return the path at one lambda, fitted anew if that is off the grid; or at `"min"` or `"1se"` of its `cv`."""
        if not isinstance(lam, str):
            return self.state("at(lam)").at(self, lam)
        if lam not in ("min", "1se") or self.cv is None:
            raise InputError(
                f"at({lam!r}) is not available: it takes a number, or 'min' or '1se' on a path fitted with cv=."
            )
        if self.single:
            return self
        _, grid, chosen = namespace(self.lam, self.cv.lam_min if lam == "min" else self.cv.lam_1se)
        return self.pick((grid == chosen[..., None]).argmax(-1))

    def pick(self, index: Any) -> "Path":
        """Return the path at a position of its grid."""
        xp, index, lam, coef, status = namespace(index, self.lam, self.coef, self.status)
        lam, status = (xp.take_along_axis(part, index[..., None], -1)[..., 0] for part in (lam, status))
        coef = xp.take_along_axis(coef, index[..., None, None], -2)[..., 0, :]
        state = None if self._state is None else self._state.pick(index)
        return dataclasses.replace(self, lam=lam, coef=coef, status=status, single=True, _state=state)

    def predict(self, new: Any = None, kind: str = "response", **options: Any) -> Any:
        """Predict for each row of `new`, or for the rows used: shape `(n,)`, or `(len(lam), n)`."""
        return cast("PathPredictor", self.info.predictor).predict_path(self, new, kind, **options)

    @property
    def df(self) -> Any:
        """The effective number of coefficients: for the lasso, those that are not zero."""
        return self.state("df").criteria(self)[0]

    @property
    def aic(self) -> Any:
        """`-2 loglik + 2 df`, counting the error variance of a Gaussian model too."""
        return self.state("aic").criteria(self)[1]

    @property
    def bic(self) -> Any:
        """`-2 loglik + df log n`, counting the error variance of a Gaussian model too."""
        return self.state("bic").criteria(self)[2]

    def refit(self, **options: Any) -> Any:
        """Fit the selected terms without a penalty. Its standard errors take no account of the selection."""
        if not self.single:
            raise InputError("refit needs one lambda. Choose it first, as in path.at('1se').refit().")
        return self.state("refit").refit(self, options)

    def tidy(self) -> Any:
        """Return a pandas frame with a row for each lambda and term."""
        return report().tidy_path(self)

    def plot(self, ax: Any = None) -> Any:
        """Plot the coefficients against lambda, and return the axes."""
        return report().plot(self, ax=ax)
