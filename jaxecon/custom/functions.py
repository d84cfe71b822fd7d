"""A user's function, staged for compiled code and kept for later."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxecon.data.parameters import Structure
from jaxecon.errors import InputError
from jaxecon.runtime.control import is_traced
from jaxecon.runtime.digests import digest
from jaxecon.runtime.kept import Kept
from jaxecon.runtime.precision import real
from jaxecon.runtime.staging import Staged, stage_loss

Stage = Callable[..., tuple[Staged, bool]]


def _stage_on(
    function: Callable[..., Any], size: int, arrays: Any, leading: tuple[int, ...], like: Any
) -> tuple[Staged, bool]:
    """Stage on floats, which cannot overflow; on integers only if the function needs them, as it does to index."""

    def attempt(integers: bool) -> tuple[Staged, bool]:
        def example(array: Any) -> Any:
            dtype = jax.dtypes.canonicalize_dtype(int) if integers and array.dtype.kind in "iu" else real()
            return np.broadcast_to(np.zeros((), dtype), (*leading, *array.shape[1:]))

        examples = (np.zeros(size, real()), jax.tree.map(example, arrays))
        return stage_loss(function, examples, (arrays, like)), integers

    try:
        return attempt(False)
    except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError) as error:
        raise InputError(
            "The function must be written with jax.numpy and jnp.where, not NumPy, math or `if`."
        ) from error
    except (TypeError, IndexError):
        if not any(leaf.dtype.kind in "iu" for leaf in jax.tree.leaves(arrays)):
            raise
        return attempt(True)


def stage_curve(f: Callable[..., Any], structure: Structure, X: Any, like: Any = ()) -> tuple[Staged, bool]:
    """Stage a function of all the rows. Also say whether it needs its integers as such."""
    n = jax.tree.leaves(X)[0].shape[0]

    def function(theta: Array, X: tuple[Any]) -> Array:
        values = jnp.asarray(f(structure.unflatten(theta), X[0]), real())
        if values.shape not in ((), (n,), (n, 1)):
            raise InputError("f(params, X) must return one value for each row of X.")
        return jnp.broadcast_to(values.reshape(-1), (n,))

    return _stage_on(function, structure.size, (X,), (n,), like)


def stage_row_loss(
    f: Callable[..., Any], structure: Structure, arrays: Any, like: Any = (), *, sign: int = 1
) -> tuple[Staged, bool]:
    """Stage a function of one row, as `stage_curve` does one of all."""

    def loss(theta: Array, row: tuple[Any, ...]) -> Array:
        value = jnp.asarray(f(structure.unflatten(theta), *row), real())
        if value.size != 1:
            raise InputError(f"The function must return one number for one row, but returned shape {value.shape}.")
        return sign * value.reshape(())

    return _stage_on(loss, structure.size, arrays, (), like)


stage_log_likelihood = functools.partial(stage_row_loss, sign=-1)


def _identity(staged: Staged) -> str:
    """Hash what a function computes, but for the values that it closes over while they are traced."""
    return digest([staged.program.jaxpr, [None if is_traced(value) else value for value in staged.constants]]).exact


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How to stage a function again. It is equal to any other that computed the same, and it can be pickled."""

    kept: Kept = dataclasses.field(compare=False)
    stage: Stage = dataclasses.field(compare=False)
    examples: Any = dataclasses.field(compare=False)  # the shapes and types of the data
    structure: Structure
    identity: str

    @staticmethod
    def of(f: Callable[..., Any], stage: Stage, structure: Structure, arrays: Any, staged: Staged) -> "Recipe":
        examples = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), arrays)
        return Recipe(Kept(f), stage, examples, structure, _identity(staged))

    def staged(self, arrays: Any = None) -> tuple[Staged, bool]:
        """Stage the function on the fit's data, or on other data."""
        f = self.kept.function("The model's function")
        again = self.stage(f, self.structure, self.examples)
        if self.identity != _identity(again[0]):
            raise InputError("The model's function no longer computes what it did at the fit. Fit it again.")
        return again if arrays is None else self.stage(f, self.structure, arrays)
