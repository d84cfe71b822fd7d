"""Write levels and numbers as labels that tell them apart."""

import collections
import datetime
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jaxecon.runtime.control import is_traced


def distinct(names: Iterable[str]) -> tuple[str, ...]:
    """Number every name that occurs more than once, so that none of them answers to the bare name."""
    names = tuple(names)
    if len(set(names)) == len(names):
        return names
    counts, seen = collections.Counter(names), collections.Counter[str]()
    numbered = []
    for name in names:
        seen[name] += 1
        numbered.append(f"{name} ({seen[name]})" if counts[name] > 1 else name)
    return distinct(numbered)


def show(value: Any, digits: int = 6) -> str:
    """Write a level or a number. A whole number keeps all its digits, and a date has no time of midnight."""
    if is_traced(value):
        return "?"
    value = value.item() if getattr(value, "ndim", None) == 0 and value.dtype.kind in "fiub" else value
    if isinstance(value, float):
        return str(int(value)) if value.is_integer() and abs(value) < 1e16 else f"{value:.{digits}g}"
    return str(value).removesuffix(" 00:00:00") if isinstance(value, datetime.datetime) else str(value)


def show_all(values: Sequence[Any], digits: int = 6) -> tuple[str, ...]:
    """Write each value, with as many digits as it takes to tell different ones apart."""
    different = len({id(value) if is_traced(value) else repr(_plain(value)) for value in values})
    for places in range(digits, 18):
        if len(set(labels := [show(value, places) for value in values])) >= different:
            return tuple(labels)
    # Only their types differ, as with 1 and "1".
    return distinct(
        repr(value) if isinstance(value, str) else label for value, label in zip(values, labels, strict=True)
    )


def _plain(value: Any) -> Any:
    return value.item() if getattr(value, "ndim", None) == 0 and not is_traced(value) else value


def describe_settings(settings: Sequence[Mapping[str, Any]]) -> tuple[str, ...]:
    """Write each of several settings of the same variables, as in `age=30, wc=yes`."""
    shown = {name: show_all([setting[name] for setting in settings]) for name in settings[0]}
    return tuple(", ".join(f"{name}={labels[j]}" for name, labels in shown.items()) for j in range(len(settings)))
