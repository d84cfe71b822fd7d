"""How results show themselves, and the one place where they reach the report layer."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import jax
import numpy as np

from jaxecon.errors import InputError
from jaxecon.runtime.control import is_traced, on_device, to_device

T = TypeVar("T")
_FEW = 64  # numbers; more may be one for each row, in a shape that never recurs


def report() -> Any:
    """Return the report package, which sits above the results and so is imported late."""
    from jaxecon import report

    return report


def derived(compute: Callable[..., Any]) -> Callable[..., Any]:
    """Return as a JAX array what `compute` may have worked out on the host."""

    @functools.wraps(compute)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with np.errstate(all="ignore"):
            value = compute(*args, **kwargs)
        return value if is_traced(value) or on_device(value) else to_device(np.asarray(value), np.size(value) <= _FEW)

    return wrapper


class Displayed:
    """A result that prints as its summary, in a terminal and in a notebook."""

    def summary(self, level: float = 0.95) -> Any:
        """Return the result as a table: a string that a notebook shows as HTML."""
        return report().summarize(self, level)

    def __repr__(self) -> str:
        return f"<traced {type(self).__name__}>" if is_traced(self) else str(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()


class HoldsData(Generic[T]):
    """A result that keeps its data until it crosses a JAX transformation."""

    _state: T | None

    def state(self, wanted: str) -> T:
        """Return the result's hold on its data, or say why it has none."""
        if self._state is None:
            kind = type(self).__name__.lower()
            raise InputError(
                f"{wanted} needs the data, and a {kind} carries only its estimates across a JAX transformation. "
                f"Use it inside the transformed function, or on a {kind} of concrete data."
            )
        return self._state


def static(**kwargs: Any) -> Any:
    """Declare a dataclass field that is part of a pytree's structure and not one of its leaves."""
    return dataclasses.field(metadata={"static": True}, **kwargs)


def transient() -> Any:
    """Declare a field that holds data, and so is left behind when its result crosses a JAX transformation."""
    return dataclasses.field(default=None, metadata={"transient": True})


def pytree(cls: type[T]) -> type[T]:
    """Register a dataclass whose fields may be `static` or `transient`."""
    fields = dataclasses.fields(cls)  # type: ignore[arg-type]
    leaves = [field.name for field in fields if not field.metadata]
    statics = [field.name for field in fields if field.metadata.get("static")]
    dropped = [field.name for field in fields if field.metadata.get("transient")]
    return jax.tree_util.register_dataclass(cls, leaves, statics, dropped)
