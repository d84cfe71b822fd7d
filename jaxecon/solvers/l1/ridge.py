"""Ridge regression over a grid of lambdas from one decomposition."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxecon.numerics.elementwise import safe_divide
from jaxecon.numerics.factorizations import eigh, inverse_root
from jaxecon.numerics.linalg import mask_to_identity
from jaxecon.runtime.precision import tolerance


class Pencil(NamedTuple):
    """Directions in which both the Gram matrix and the penalty are diagonal."""

    vectors: Array
    fit: Array
    penalty: Array

    @staticmethod
    def of(gram: Array, factors: Array, usable: Array) -> "Pencil":
        # Each column's penalty is brought to the size of its Gram entry by one common multiple.
        multiple = jnp.exp(-safe_divide(jnp.log(jnp.where(factors > 0, factors, 1)).sum(), (factors > 0).sum()))
        both = gram + jnp.diag(multiple * factors + tolerance(1e-13) * jnp.diagonal(gram) * (factors == 0))
        root = inverse_root(mask_to_identity(both, usable)) * usable
        vectors = root @ eigh((root.T * (multiple * factors)) @ root)[1]
        return Pencil(vectors, ((gram @ vectors) * vectors).sum(0), factors @ jnp.square(vectors))

    def gains(self, lams: Array) -> Array:
        """Return the inverse's eigenvalues, `(lams, p)`; zero where nothing determines a direction."""
        total = self.fit + lams[:, None] * self.penalty
        return jnp.where(total > tolerance(1e-14), safe_divide(1, total), 0)

    def path(self, gram: Array, moments: Array, factors: Array, lams: Array) -> Array:
        """Return `inv(gram + lam diag(factors)) moments` for each lambda."""
        gains = self.gains(lams)
        coefs = (moments @ self.vectors * gains) @ self.vectors.T
        for _ in range(2):
            coefs += (
                (moments - coefs @ gram - lams[:, None] * factors * coefs) @ self.vectors * gains
            ) @ self.vectors.T
        return coefs
