"""Gather rows, one for each alternative, into choice sets."""

from typing import Any, NamedTuple

import numpy as np

from jaxecon.data.sample import Sample
from jaxecon.data.table import Table
from jaxecon.errors import InputError
from jaxecon.rows.blocks import Rows
from jaxecon.rows.groups import members_of
from jaxecon.rows.layout import Layout, check_size
from jaxecon.runtime.control import is_traced, namespace


class Alternatives(NamedTuple):
    """A group's outcome, by alternative."""

    chosen: Any
    exists: Any
    offset: Any


class ChoiceSets(NamedTuple):
    """Which rows make up each group. Every group has room for as many alternatives as the largest."""

    members: np.ndarray
    labels: Any
    layout: Layout

    @staticmethod
    def of(sample: Sample) -> "ChoiceSets":
        group = sample.vectors.get("group")
        if group is None or is_traced(group):
            raise InputError("group must be concrete labels, since it sets shapes. Build them with NumPy.")
        group = group.remove_unused_categories()
        sizes, regressors = np.bincount(group.codes), len(sample.codings[0].names) - 1
        if regressors == 0:
            raise InputError("A conditional logit needs a regressor that varies within groups.")
        culprit = f" Every group takes the room of the largest, which has {sizes.max():,} rows."
        check_size(int(sizes.max()) * len(sizes), 4 * regressors, wide=True, culprit=culprit)
        layout = Layout.choose(len(sizes), int(sizes.max()) * regressors, sample.layout.padded, sample.designs)
        return ChoiceSets(members_of(group.codes.astype(np.intp), np.arange(sample.n)), group.categories, layout)

    def spread(self, values: Any, absent: Any) -> Any:
        """Turn `(..., n)` values into `(..., alternatives, groups)`."""
        xp, values = namespace(values)
        return xp.where(self.members >= 0, values[..., self.members], absent)

    def shared(self, values: Any, name: str) -> Any:
        """Return for each group a value that all its rows must have."""
        plain, first = getattr(values, "codes", values), values[self.members[0]]
        if (
            not is_traced(values)
            and (varies := (self.spread(plain, plain[self.members[0]]) != plain[self.members[0]]).any(0)).any()
        ):
            raise InputError(
                f"{name} must be constant within each group, but varies in {self.labels[varies.argmax()]!r}."
            )
        return first

    def sample(self, vectors: dict[str, Any], given: Any) -> Sample:
        """Return the groups as a sample of their own, with these per-row vectors."""
        shared = {name: self.shared(values, name) for name, values in vectors.items()}
        return Sample(self.layout, (), (), None, "", shared, Table(n=self.layout.n), given)

    def rows(self, sample: Sample, chosen: Any) -> tuple[Rows, tuple[str, ...]]:
        """Pack the groups. One in which nothing was chosen carries no information and gets no weight."""
        weights: dict[str, Any] = {
            name: sample.vectors[name] for name in ("weights", "freq_weights") if name in sample.vectors
        }
        groups, choices, notes = self.sample(weights, {}), self.spread(chosen, 0), ()
        count = choices.sum(0)
        if not is_traced(count):
            if (groups.observed(count) > 1).any():
                raise InputError(
                    f"Each group must have one choice, but {self.labels[count.argmax()]!r} has {count.max():g}."
                )
            if empty := int((groups.observed(count) == 0).sum()):
                notes = (f"Left out {empty:,} group{'s' * (empty > 1)} in which nothing was chosen.",)  # type: ignore[assignment]
        groups.vectors["freq_weights"] = groups.vectors.get("freq_weights", 1.0) * (count != 0)

        design = sample.layout.unpack(sample.exact_designs(sample.layout.pack(sample.total_weights()))[0])[1:]
        first = design[:, None, self.members[0]]
        # Only differences matter. Taking them here makes a column that is constant within groups exactly zero.
        differences = (self.spread(design, first) - first).swapaxes(0, 1)
        offset = self.spread(sample.vectors.get("offset", np.zeros(sample.n)), 0)
        rows = groups.rows(Alternatives(choices, 1.0 * (self.members >= 0), offset))
        return rows._replace(X=(self.layout.pack(differences),)), notes
