"""How bad input and failed fits are reported."""

import enum
import os
import sys
import warnings
from collections.abc import Iterable, Sequence
from types import FrameType

PACKAGE = os.path.dirname(__file__) + os.sep


class InputError(ValueError):
    """The input cannot be used. The message names the argument or column and the cause."""


class UndefinedError(InputError, AttributeError):
    """A result has no such statistic. Being an `AttributeError`, it lets `hasattr` answer."""


class EstimationWarning(UserWarning):
    """A result exists, but part of it is missing or needs care."""


class Status(enum.IntEnum):
    """How a fit ended. Under a JAX transformation this is the only report of failure."""

    OK = 0
    MAX_ITER = 1
    SEPARATED = 2
    BAD_INPUT = 3
    STALLED = 4
    SINGULAR = 5


def caller() -> tuple[FrameType, int]:
    """Return the nearest frame outside this package, and its `stacklevel` for the function asking."""
    frame, level = sys._getframe(1), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(PACKAGE):
        frame, level = frame.f_back, level + 1
    return frame, level


def warn(notes: Sequence[str]) -> None:
    """Give all the notes, if there are any, as one warning that points at the user's line."""
    if notes:
        warnings.warn(" ".join(notes), EstimationWarning, stacklevel=caller()[1])


def listing(items: Iterable[object], limit: int = 12) -> str:
    """Join items for a message, cutting a long list short."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest


def choose(argument: str, value: object, allowed: Iterable[str]) -> str:
    """Return `value` if it is one of the allowed words."""
    words = list(allowed)
    if not isinstance(value, str) or value not in words:
        raise InputError(f"{argument}={value!r} is not one of {listing(map(repr, words))}.")
    return value


def whole_number(argument: str, value: object, minimum: int) -> int:
    """Return `value` as an int if it is a whole number of at least `minimum`."""
    try:
        number = int(value)  # type: ignore[call-overload]
    except (TypeError, ValueError, OverflowError):
        number = None
    if number is None or isinstance(value, bool) or number != value or number < minimum:
        raise InputError(f"{argument} must be a whole number of at least {minimum}, not {value!r}.")
    return number
