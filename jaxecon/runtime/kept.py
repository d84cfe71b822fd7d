"""A user's function that a fit needs later."""

import contextlib
import pickle
from collections.abc import Callable
from typing import Any

from jaxecon.errors import InputError
from jaxecon.runtime.closures import reachable, snapshot


class Kept:
    """A function as it was at the fit. A pickle holds it by value, unless that would carry a frame along."""

    def __init__(self, function: Callable[..., Any] | None) -> None:
        self._function = snapshot(function)

    def function(self, name: str) -> Callable[..., Any]:
        if self._function is None:
            raise InputError(
                f"{name} was left out when the fit was pickled, because it refers to a frame or cannot be pickled."
            )
        return self._function

    def __deepcopy__(self, _: Any) -> "Kept":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        import cloudpickle

        if not any(hasattr(type(value), "columns") for value in reachable(self._function)):
            with contextlib.suppress(Exception):  # whatever the function holds may raise anything
                return _loaded, (cloudpickle.dumps(self._function),)
        return Kept, (None,)


def _loaded(pickled: bytes) -> Kept:
    return Kept(pickle.loads(pickled))
