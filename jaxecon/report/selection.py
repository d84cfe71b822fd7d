"""Choose the terms to show."""

import contextlib
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxecon.errors import InputError, listing


def shown(names: Sequence[Any], keep: Any = None, drop: Any = None) -> np.ndarray:
    """Return the positions of the names that `keep` matches, or of all, less those that `drop` does."""
    if keep is None and drop is None:
        return np.arange(len(names))
    texts = list(map(str, names))
    wanted = np.ones(len(texts), bool) if keep is None else _matches(texts, keep, "keep")
    wanted &= True if drop is None else ~_matches(texts, drop, "drop")
    if not wanted.any():
        raise InputError("keep and drop leave nothing to show.")
    return np.flatnonzero(wanted)


def _matches(names: list[str], patterns: Any, argument: str) -> np.ndarray:
    """A pattern is a name, or a term such as `C(year)` in any equation, or failing both a regular expression."""
    bare = [re.sub(r"\[[^\]]*\]", "", name) for name in names]
    forms = [
        {
            name,
            term,
            term.partition(": ")[2],
            name.partition(": ")[2],
            name.partition(" | ")[0],
            term.partition(" | ")[0],
        }
        for name, term in zip(names, bare, strict=True)
    ]
    found = np.zeros(len(names), bool)
    for pattern in [patterns] if isinstance(patterns, (str, re.Pattern)) else patterns:
        own = np.array([pattern in form for form in forms])
        if not own.any():
            with contextlib.suppress(re.error, TypeError):
                own = np.array([bool(re.search(pattern, name)) for name in names])
        if not own.any():
            raise InputError(f"{argument} has {pattern!r}, which matches no term. The terms are {listing(names)}.")
        found |= own
    return found
