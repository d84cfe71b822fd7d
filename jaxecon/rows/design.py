"""The linear map from coefficients to indices, and the chain rule back through it.

A design is `(k, rows)`, and each of its `width` indices has k coefficients of its own; or it is
`(width, k, rows)`, and its indices share k coefficients.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxecon.numerics.linalg import column_pairs, crossprod, from_triangle, gram


class Part(NamedTuple):
    design: Array
    indices: slice
    coefficients: slice
    pairs: Array | None

    def spread(self, values: Array) -> Array:
        """Take `(..., width, rows)` derivatives in the indices to each row's derivatives in the coefficients."""
        products = values[..., None, :] * self.design
        return products.sum(-3) if self.design.ndim == 3 else products.reshape(*values.shape[:-2], -1, values.shape[-1])

    def collect(self, values: Array) -> Array:
        """Return `spread(values)` summed over rows, as one matrix product."""
        if self.design.ndim == 3:
            return jax.vmap(crossprod, (0, -2))(self.design, values).sum(0)
        return crossprod(self.design, values).reshape(*values.shape[:-2], -1)

    def hessian(self, curvatures: Array) -> Array:
        """Return the Hessian in the part's own coefficients."""
        if self.design.ndim == 3:
            return self.collect(self.spread(curvatures).swapaxes(0, 1))
        width = len(curvatures)
        if width == 1:
            return gram(self.design, curvatures[0, 0], self.pairs)
        blocks = from_triangle(gram(self.design, curvatures[np.triu_indices(width)], self.pairs).T, width)
        return blocks.transpose(2, 0, 3, 1).reshape(width * len(self.design), -1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Design:
    """One block's designs, as a linear operator."""

    designs: tuple[Array, ...]
    widths: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    pairs: tuple[Array | None, ...] = ()

    def for_reuse(self) -> "Design":
        """Do now the work that every Hessian would repeat."""
        return dataclasses.replace(self, pairs=tuple(map(column_pairs, self.designs)))

    def parts(self) -> Iterator[Part]:
        index = coefficient = 0
        for design, width, pairs in itertools.zip_longest(self.designs, self.widths, self.pairs):
            size = design.shape[-2] * (1 if design.ndim == 3 else width)
            yield Part(design, slice(index, index + width), slice(coefficient, coefficient + size), pairs)
            index, coefficient = index + width, coefficient + size

    def size(self) -> int:
        return list(self.parts())[-1].coefficients.stop

    def at(self, theta: Array) -> Array:
        """Return the indices, `(m, rows)`."""
        found = []
        for part, width in zip(self.parts(), self.widths, strict=True):
            own = theta[part.coefficients]
            own = own if part.design.ndim == 3 or width == 1 else own.reshape(width, len(part.design))
            found.append(jnp.atleast_2d(own @ part.design))
        return jnp.concatenate(found)

    def _estimated(self) -> list[Part]:
        return [part for part in self.parts() if part.design.shape[-2]]

    def scores(self, gradients: Array) -> Array:
        """Return each row's gradient, `(..., p, rows)`, from `(..., m, rows)` derivatives in the indices."""
        return jnp.concatenate([part.spread(gradients[..., part.indices, :]) for part in self._estimated()], -2)

    def gradient(self, gradients: Array) -> Array:
        return jnp.concatenate([part.collect(gradients[part.indices]) for part in self._estimated()])

    def hessian(self, curvatures: Array) -> Array:
        """Return the Hessian from `(m, m, rows)` second derivatives in the indices."""
        parts = self._estimated()
        blocks = {(i, i): part.hessian(curvatures[part.indices, part.indices]) for i, part in enumerate(parts)}
        for (i, first), (j, second) in itertools.combinations(enumerate(parts), 2):
            blocks[j, i] = first.collect(second.spread(curvatures[first.indices, second.indices]).swapaxes(0, 1))
        order = range(len(parts))
        return jnp.block([[blocks[i, j] if i >= j else blocks[j, i].T for j in order] for i in order])

    def stacked(self) -> Array | None:
        """Return the design if it is the only one and its indices share their coefficients."""
        return self.designs[0] if len(self.designs) == 1 and self.designs[0].ndim == 3 else None

    def dense(self) -> Array:
        """Return the map as an array, `(m, p, rows)`."""
        if (design := self.stacked()) is not None:
            return design
        count, rows = sum(self.widths), self.designs[0].shape[-1]
        identity = jnp.eye(count, dtype=self.designs[0].dtype)
        return self.scores(jnp.broadcast_to(identity[:, :, None], (count, count, rows)))
