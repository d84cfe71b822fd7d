"""Keep users' numbers out of compiled code, and mark the programs for which that cannot be done."""

import os
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxecon.errors import PACKAGE
from jaxecon.runtime import steps

PRIVATE = "jaxecon.private"  # the name that such a program gives its results
_LIBRARIES = (PACKAGE, os.path.join(os.path.dirname(jax.__file__), "_src", ""))


def _may_be_data(atom: Any, spare_round: bool) -> bool:
    """Say whether this is a literal number. Code is made of small round ones, and compiles better with them."""
    dtype = getattr(atom.aval, "dtype", bool)
    if not isinstance(atom, core.Literal) or not jax.dtypes.issubdtype(dtype, np.number):
        return False
    value = np.asarray(atom.val)
    if value.ndim or not np.isfinite(value):
        return value.ndim > 0
    is_round = abs(value) <= 4096 and np.real(64.0 * value) % 1 == 0
    return not (is_round and (spare_round or value.dtype.kind in "iu"))


def with_literals_as_inputs(jaxpr: Any, spare_round: bool) -> tuple[Any, list[Any]]:
    """Return a program that takes its outermost steps' literals first, and their values."""
    inputs, values = [], []

    def named(atom: Any, spare: bool = spare_round) -> Any:
        if not _may_be_data(atom, spare):
            return atom
        inputs.append(core.Var(atom.aval))
        values.append(np.asarray(atom.val, atom.aval.dtype))
        return inputs[-1]

    # A power is far slower if its exponent is not known.
    found = [
        step.replace(invars=[named(atom, spare_round or step.primitive.name == "pow") for atom in step.invars])
        for step in jaxpr.eqns
    ]
    outputs = list(map(named, jaxpr.outvars))
    return jaxpr.replace(invars=[*inputs, *jaxpr.invars], outvars=outputs, eqns=found), values


def _programs_in(step: Any) -> Iterator[Any]:
    for value in step.params.values():
        for part in value if isinstance(value, tuple) else (value,):
            if isinstance(part, (core.Jaxpr, core.ClosedJaxpr)):
                yield part


def _is_librarys(step: Any) -> bool:
    """Say whether a step is a call of a library's function, or one of our loops."""
    if (called := steps.called_by(step)) is not None:
        return (called.jaxpr.debug_info.func_filename or "").startswith(_LIBRARIES)
    return bool(steps.kind_of_loop(step))


def holds_numbers(jaxpr: Any) -> bool:
    """Say whether a user's inner function, such as the body of a `scan`, holds what may be data."""
    for part in (part for step in jaxpr.eqns if not _is_librarys(step) for part in _programs_in(step)):
        inner = getattr(part, "jaxpr", part)
        atoms = [*inner.outvars, *(atom for step in inner.eqns for atom in step.invars)]
        if len(getattr(part, "consts", ())) or any(_may_be_data(atom, True) for atom in atoms) or holds_numbers(inner):
            return True
    return False


def is_private(jaxpr: Any) -> bool:
    """Say whether any part of a program has been marked."""
    names = (step for outer in jaxpr.eqns for step in steps.every_step(outer) if step.primitive.name == "name")
    return any(step.params["name"] == PRIVATE for step in names)
