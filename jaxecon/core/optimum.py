"""What every solver route hands to inference."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from jaxecon.covariance.sandwich import Scorer


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Optimum:
    """An estimate in working coordinates, and its map to the reported coefficients."""

    scorer: Scorer
    theta: Array
    bread: Array  # `(p, q)`: minus the derivative of `theta` in the summed scores
    keep: Array  # the working coordinates in use
    coef: Array  # finite even where no estimate exists: one of the equivalent solutions
    to_coef: Array  # the Jacobian of `coef` in `theta`
    collinear: Array
    unbounded: Array
    rank: Array
    objective: Array
    status: Array
    n_iter: Array
    stats: dict[str, Array]
    metric: Array | None = None  # the inverse Hessian, if the bread is something else
    independent: Any = None  # marks the raw coefficients that are not collinear
    null: Any = None  # the raw directions in which the loss is flat, as columns
    tested: Array | None = None  # marks what the overall test is about, in `to_tested @ theta`
    to_tested: Array | None = None
    # The errors' variance is estimated by `stats["rss"]`, and small samples are corrected for as in a regression.
    least_squares: bool = dataclasses.field(default=False, metadata={"static": True})

    @staticmethod
    def mapped(
        constrain: Callable[[Array], Array], raw: Array, to_raw: Array, collinear: Array, unbounded: Array, **rest: Any
    ) -> "Optimum":
        """Report `constrain(raw)`. A coefficient has no estimate if it depends on a raw one that has none."""
        jacobian = jax.jacfwd(constrain)(raw)
        depends = jax.lax.stop_gradient(jacobian) != 0
        lost = {"collinear": (depends & collinear).any(1), "unbounded": (depends & unbounded).any(1)}
        return Optimum(coef=constrain(raw), to_coef=jacobian @ to_raw, **lost, **rest)
