"""Covariances and predictions for a model whose rows are groups of the user's rows."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxecon.core.delta import usable_coef
from jaxecon.covariance.cluster import Cluster
from jaxecon.covariance.requests import Request
from jaxecon.data import columns
from jaxecon.data.sample import PerRow, Sample
from jaxecon.data.table import Table
from jaxecon.errors import InputError
from jaxecon.index.loss import LIMIT
from jaxecon.index.model import Model
from jaxecon.index.prediction import Predictor
from jaxecon.index.responses import Points
from jaxecon.numerics.elementwise import safe_divide
from jaxecon.numerics.special import sigmoid
from jaxecon.results.fit import Fit
from jaxecon.results.info import Solutions
from jaxecon.rows.blocks import unblock
from jaxecon.rows.layout import Layout
from jaxecon.runtime.compiling import compiled
from jaxecon.runtime.control import is_traced, namespace


@dataclasses.dataclass(frozen=True)
class GroupRequest(Request):
    """A covariance over groups, from labels given by row."""

    classes: tuple[type, ...] = (Cluster,)
    sets: Any = None

    def layout(self, sample: Sample) -> Layout:
        return self.sets.layout

    def resolve(self, sample: Sample) -> tuple[Any, str]:
        groups = self.sets.sample(self.vectors(sample), self.per_row())
        return Request.resolve(dataclasses.replace(self, read=None), groups)


class ChoiceShare(Model):
    """One row's probability as a logit against the rest of its group, so that effects are on its own probability.

    The rest's inclusive value is given to first order in the coefficients, which is all the delta method reads.
    """

    absorbs_intercept, log_scales = True, ("odds",)

    def origins(self, designs: tuple[Array, ...], setting: Any) -> tuple[Array, ...]:
        return (designs[0].at[1:].set(setting["rest_design"]),)

    def predict(self, kind: str, indices: Array, coef: Array, setting: Any) -> Array:
        return sigmoid(indices[0] - setting["rest"] - coef @ setting["rest_design"])


@compiled("layout")
def _with_rest(rows: Points, coef: Array, codes: Array, layout: Layout) -> Points:
    design, length = unblock(rows.X[0])[1:], codes.size
    index = coef @ design + (0 if rows.offset is None else unblock(rows.offset))
    codes = unblock(codes)

    def softened(index: Array) -> tuple[Array, Array, Array]:
        top = jax.lax.stop_gradient(jnp.maximum(jax.ops.segment_max(index, codes, length), -1e30))[codes]
        terms = jnp.exp(index - top) * jnp.concatenate([jnp.ones_like(design[:1]), design])
        return top, terms, jax.ops.segment_sum(terms.T, codes, length)[codes].T

    # Subtracting a row from its group's total is accurate for all but the best row, whose rest is summed anew.
    top, terms, totals = softened(index)
    places = jnp.arange(length)
    best = places == jax.ops.segment_min(jnp.where(index == top, places, length), codes, length)[codes]
    second, _, others = softened(jnp.where(best, -jnp.inf, index))
    rest = jnp.where(best, others, totals - terms)
    value = jnp.where(
        rest[0] == 0,
        index - LIMIT,
        jnp.where(best, second, top) + jnp.log(jnp.where(rest[0] == 0, 1, rest[0])),
    )
    average = jnp.where(rest[0] == 0, design, safe_divide(rest[1:], rest[0]))
    full = layout._replace(n=length)
    return rows._replace(setting={"rest": full.pack(value - coef @ average), "rest_design": full.pack(average)})


@dataclasses.dataclass(frozen=True)
class ChoicePredictor(Predictor):
    """Predicts each row's share of its group. New data needs the group's column, or `group=`."""

    group: str | None = None

    def _grouped(self, fit: Fit, layout: Layout, rows: Points, group: Any) -> tuple[Layout, Points]:
        if is_traced(group):
            raise InputError("group must be concrete labels.")
        columns.require_finite(group, "group")
        padding = np.arange(layout.n, layout.blocks * layout.size)
        codes = np.concatenate([group.remove_unused_categories().codes, padding]).reshape(layout.blocks, -1)
        return layout, _with_rest(rows, usable_coef(fit), codes.astype(np.int32), layout._replace(n=0))

    def sample_points(self, fit: Fit, options: dict[str, Any]) -> tuple[Layout, Points]:
        layout, rows = super().sample_points(fit, options)
        return self._grouped(fit, layout, rows._replace(limits=None), fit.state("predict").sample.vectors["group"])

    def new_points(self, fit: Fit, new: Any, options: dict[str, Any]) -> tuple[Layout, Points]:
        group = options.pop("group", self.group)
        if group is None:
            raise InputError("The fit's group was a vector, so predicting on new data needs group= too.")
        layout, rows = super().new_points(fit, new, options)
        table = Table.beside(new, layout.n)
        return self._grouped(fit, layout, rows, PerRow(group, "label").read(table, "group"))

    def rows_depend_on(self, fit: Any) -> bool:
        return True

    def solutions(self, coef: Any, null: Any, sample: Sample) -> Solutions:
        xp, null = namespace(null)
        return super().solutions(coef, xp.pad(null, ((1, 0), (0, 0))), sample)

    def points_at_means(self, *_: Any, **__: Any) -> tuple[Layout, Points]:
        raise InputError(
            "A conditional logit has no prediction at the means, which would leave nothing to choose between."
        )

    def imposable(self, settings: list[dict[str, Any]]) -> list[dict[str, Any]]:
        raise InputError(
            "A value imposed on every alternative leaves nothing to choose between. Pass new rows instead."
        )
