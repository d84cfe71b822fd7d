"""What a smooth model tells the engine."""

import dataclasses
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxecon.numerics.elementwise import weigh
from jaxecon.results.info import Capability
from jaxecon.rows.blocks import Rows
from jaxecon.runtime.closures import source_hash


@dataclasses.dataclass(frozen=True)
class Model:
    """A loss of linear indices. All arrays have rows on their last axis.

    Each design gives one or more *indices*, `x'b`. An ancillary parameter is an index whose design is a constant.
    The loss reads them through its *margins*: linear combinations, by default the indices themselves, such that
    perfect prediction means some margin going to infinity. *Raw* coefficients are those the indices are linear in.
    """

    title: ClassVar[str] = ""
    capabilities: ClassVar[Capability] = Capability.LIKELIHOOD
    counted: ClassVar[str] = "Observations"
    quadratic: ClassVar[bool] = False  # the loss is half the squared error
    convex: ClassVar[bool] = True
    multimodal: ClassVar[bool] = False  # several peaks are common, so `other_starts` are always tried
    null_is_start: ClassVar[bool] = True  # `start` maximizes the model without slopes, unless there is an offset
    absorbs_intercept: ClassVar[bool] = False  # the intercept is reported as part of the ancillary parameters
    boundary_margin: ClassVar[int | None] = None  # a margin whose limit is a valid estimate and not separation
    link: ClassVar[str] = ""  # if the response's range is bounded, names the function that it is of `link_kind`
    link_kind: ClassVar[str] = "index"
    kinds: ClassVar[tuple[str, ...]] = ("response", "index")
    log_scales: ClassVar[tuple[str, ...]] = ()  # for each design, what its index is the log of: "odds" or "rate"
    linear_kinds: ClassVar[tuple[str, ...]] = ("index",)  # the predictions that are linear in the indices
    margins_are_indices: ClassVar[bool] = True  # so that the limit of a separated row's margin gives its prediction

    def __init_subclass__(cls) -> None:
        # Compiled code is reused for equal models, so equality covers every attribute, not only a dataclass's fields.
        cls.__eq__, cls.__hash__ = Model._equals, Model._hash  # type: ignore[method-assign, assignment]

    def _identity(self) -> tuple[Any, ...]:
        plain = (bool, int, float, str)
        return type(self), *((name, v if type(v) in plain else source_hash(v)) for name, v in vars(self).items())

    def _equals(self, other: object) -> bool:
        return self is other or (isinstance(other, Model) and self._identity() == other._identity())

    def _hash(self) -> int:
        return hash(self._identity())

    def nests(self, other: "Model") -> bool:
        """Say whether the other distribution is a special case of this one."""
        return self == other

    def doubts(self, stats: dict[str, Any], df_resid: Any) -> list[str]:
        """Say what in a concrete fit's statistics tells against the model's own covariance."""
        return []

    def loss(self, margins: Array, y: Any) -> Array:
        """Return each row's negative log-likelihood."""
        raise NotImplementedError

    def start(self, rows: Rows) -> tuple[Array, ...]:
        """Return the intercepts to start from, an array for each design, and then the raw ancillary parameters."""
        raise NotImplementedError

    def other_starts(self, rows: Rows) -> tuple[tuple[Array, ...], ...]:
        """Return starts that may lead to other peaks of a likelihood that is not concave."""
        return ()

    def predict(self, kind: str, indices: Array, coef: Array, setting: Any) -> Array:
        """Return a prediction other than the index: `(rows,)`, or `(outcomes, rows)`."""
        raise NotImplementedError

    def origins(self, designs: tuple[Array, ...], setting: Any) -> tuple[Array, ...] | None:
        """Return the designs that a prediction is relative to, if it depends only on differences."""
        return None

    def statistics(self, margins: Array, y: Any) -> dict[str, Array]:
        """Return by name values for each row, whose weighted sums the fit reports."""
        return {}

    def constant(self, y: Any) -> Array | None:
        """Return the part of each row's loss that `loss` leaves out because no parameter affects it."""
        return None

    def summed_constant(self, rows: Rows) -> Array | float:
        constant = self.constant(rows.y)
        return 0.0 if constant is None else weigh(rows.weights, constant).sum()

    def curvature_scale(self, rows: Rows) -> Array:
        """Return the scale of the summed loss's curvature, against which convergence is judged."""
        return rows.weights.sum()

    def offset_loading(self) -> np.ndarray:
        """Return how much of the offset each index gets."""
        return np.eye(sum(self.widths()))[0]

    def curvature_bound(self, gradients: Array) -> Array | None:
        """Bound the curvature in each margin, which spares a model with many margins their whole Hessian."""
        return None

    def least_loss(self, y: Any) -> Array | float:
        """Return each row's loss under a perfect fit, which a deviance is measured from."""
        return 0.0

    def supports(self, y: Any) -> Array:
        """Say for each row whether its outcome is possible."""
        return jnp.isfinite(y)

    def recession_direction(self, margins: Array, y: Any) -> Array:
        """Return for each margin the direction, +1 or -1, in which the loss falls forever; 0 if there is none."""
        return jnp.zeros_like(margins)

    def moot(self, limits: Array, y: Any) -> Array | bool:
        """Mark the margins that no longer affect the loss, because others in their row are at their `limits`."""
        return False

    def widths(self) -> tuple[int, ...]:
        """Return the number of indices of each design, then of each ancillary design."""
        return (1,)

    def margins(self, indices: Array, y: Any) -> Array:
        """Combine the indices, linearly."""
        return indices

    def ancillary_names(self) -> tuple[str, ...]:
        return ()

    def ancillary_designs(self, y: Any, ones: Array) -> tuple[Array, ...]:
        return (ones[None],) if self.ancillary_names() else ()

    def constrain(self, raw: Array, scale: Any) -> Array:
        """Turn raw coefficients into reported ones. `scale` is what the model removed from the outcome."""
        return raw

    def unconstrain(self, coef: Array, scale: Any) -> Array:
        """Invert `constrain`."""
        return coef

    def names(self, columns: tuple[tuple[str, ...], ...]) -> tuple[str, ...]:
        """Name the coefficients, given each design's column names."""
        return columns[0][self.absorbs_intercept :] + self.ancillary_names()

    def remarks(self) -> tuple[tuple[str, str], ...]:
        """Return labelled values for the head of the summary."""
        return ()

    def outcomes(self) -> tuple[str, ...]:
        """Name the columns of the response, if it has several."""
        return ()

    def expected_curvature(self, margins: Array, y: Any) -> Array | None:
        """Return the loss's expected Hessian in the margins, `(margins, margins, rows)`, if the model knows it."""
        return None
