"""Named estimates with a covariance."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxecon.errors import InputError, UndefinedError
from jaxecon.numerics.distributions import critical_value, two_sided
from jaxecon.numerics.special import INVERSE_LINKS
from jaxecon.results.display import Displayed, derived, pytree, report, static, transient
from jaxecon.results.info import VcovInfo
from jaxecon.runtime.control import is_traced, namespace

if TYPE_CHECKING:
    from jaxecon.covariance.sandwich import Freedom


def check_level(level: Any) -> None:
    """Refuse a confidence level that is not a fraction."""
    if not is_traced(level) and not (np.ndim(level) == 0 and not isinstance(level, str) and 0 < level < 1):
        raise InputError(f"level must be between 0 and 1, such as 0.95, not {level!r}.")


class Inference(Displayed):
    """Tests, intervals and tables for anything that has `coef`, `se` and a reference distribution."""

    coef: Any
    df: Any  # t degrees of freedom for each estimate, or None for the normal
    names: Sequence[Any]
    se: Any
    stat: Any
    vcov_info: VcovInfo

    @property
    def description(self) -> Any:
        """What has the result's `title` and `outcome`."""
        raise NotImplementedError

    def factored_vcov(self) -> tuple[Any, Any]:
        """Return `L`, or None for the identity, and `V`, with no NaN in it, such that the covariance is `L V L'`."""
        raise NotImplementedError

    def freedom(self) -> "Callable[[], Freedom] | None":
        """Return a function that gives the `Freedom` of contrasts in `V`, if they have their own and it is known."""
        raise NotImplementedError

    @property
    @derived
    def pvalue(self) -> Any:
        """Two-sided p-values of `stat`."""
        _, stat, df = namespace(self.stat, self.df)
        return two_sided(stat, df)

    @derived
    def confint(self, level: float = 0.95) -> Any:
        """Return lower and upper confidence limits, shape `(k, 2)`."""
        return self._limits(self.coef, self.se, level)

    def _limits(self, center: Any, se: Any, level: float) -> Any:
        check_level(level)
        xp, center, se, df, level = namespace(center, se, self.df, level)
        half = critical_value(level, df) * se
        return xp.stack([center - half, center + half], -1)

    def summary(self, level: float = 0.95, *, keep: Any = None, drop: Any = None) -> Any:
        """Return the result as a table: a string that a notebook shows as HTML.

        `keep` and `drop` choose its rows, by names, by whole terms such as `"C(year)"`, or by regular expressions.
        """
        return report().summarize(self, level, keep=keep, drop=drop)

    def tidy(self, level: float = 0.95, *, keep: Any = None, drop: Any = None) -> Any:
        """Return a pandas frame with a row for each term. `keep` and `drop` are as in `summary`."""
        return report().tidy(self, level, keep, drop)

    def plot(self, ax: Any = None, **options: Any) -> Any:
        """Plot the estimates with their intervals, and return the axes."""
        return report().plot(self, ax=ax, **options)

    def __getitem__(self, index: Any) -> Any:
        """Pick from a batch of results."""
        if np.ndim(self.coef) == 1:
            raise TypeError(
                "Only a batch of results can be indexed. For a term by name, use .tidy().set_index('term')."
            )
        if isinstance(index, int) and not -len(self.coef) <= index < len(self.coef):
            raise IndexError(f"Index {index} is outside a batch of {len(self.coef)}.")
        state = getattr(self, "_state", None)
        return jax.tree.map(lambda leaf: leaf[index], self) if state is None else state.pick(self, index)

    def to_list(self) -> list[Any]:
        """Return the result's columns in a publication table. maketables calls this."""
        return report().publication.columns_of(self)

    @property
    def __maketables_coef_table__(self) -> Any:
        return report().publication.coefficient_frame(self)

    @property
    def __maketables_var_labels__(self) -> dict[str, str]:
        return report().publication.variable_labels(self)

    @property
    def __maketables_depvar__(self) -> str:
        return self.description.outcome

    def __maketables_stat__(self, key: str) -> Any:
        return report().publication.statistic(self, key)


@pytree
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Estimates(Inference):
    """Quantities derived from a fit, with delta-method standard errors.

    Their covariance is `loading @ inner @ loading.T`. It is formed only when `vcov` is read, so a million
    predictions need no million by million matrix.
    """

    coef: Any
    loading: Any
    inner: Any
    df: Any
    nobs: Any
    names: Sequence[Any] = static()
    title: str = static()
    outcome: str = static(default="")
    vcov_info: VcovInfo = static(default=VcovInfo())
    # Where a range is bounded, inference is done on an unbounded scale and mapped back through `link`.
    latent: tuple[Any, Any] | None = None
    link: str = static(default="")
    extra_variance: Any = None  # of a new outcome about its mean
    tested: bool = static(default=True)
    notes: tuple[str, ...] = static(default=())
    tau: Any = None  # the quantile of the fit
    status: Any = None  # of the fit
    details: Any = transient()
    _freedom: Any = transient()

    def freedom(self) -> Any:
        return self._freedom

    @property
    def description(self) -> "Estimates":
        return self

    def factored_vcov(self) -> tuple[Any, Any]:
        if self.extra_variance is None:
            return self.loading, self.inner
        xp, vcov = namespace(self.vcov)
        return None, xp.nan_to_num(vcov)

    @property
    @derived
    def vcov(self) -> Any:
        """The covariance matrix."""
        xp, loading, inner, extra = namespace(self.loading, self.inner, self.extra_variance)
        matrix = loading @ inner @ xp.swapaxes(loading, -1, -2)
        return matrix if extra is None else matrix + extra[..., None] * xp.eye(extra.shape[-1])

    @property
    @derived
    def se(self) -> Any:
        """Standard errors."""
        xp, loading, inner, extra = namespace(self.loading, self.inner, self.extra_variance)
        variance = ((loading @ inner) * loading).sum(-1)
        return xp.sqrt(xp.maximum(variance if extra is None else variance + extra, 0))

    @property
    @derived
    def stat(self) -> Any:
        """Each estimate over its standard error; for odds ratios, on the log scale."""
        xp, (value, se) = namespace(self.latent or (self.coef, self.se))
        return xp.where(se > 0, value / xp.where(se > 0, se, 1), xp.nan)

    @derived
    def confint(self, level: float = 0.95) -> Any:
        """Return lower and upper confidence limits, shape `(k, 2)`."""
        if self.latent is None:
            return self._limits(self.coef, self.se, level)
        return INVERSE_LINKS[self.link](self._limits(*self.latent, level))

    @property
    def individual(self) -> Any:
        """Each row's marginal effects, shape `(n, effects)`."""
        if self.details is None or not hasattr(self.details, "individual"):
            raise UndefinedError(
                "Individual effects belong to the result of je.margins, and do not leave a JAX transformation "
                "with it. Read them inside the transformed function."
            )
        return self.details.individual
