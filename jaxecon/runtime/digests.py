"""Identify a traced program by its steps, in a way that is the same in every process."""

import enum
import functools
import hashlib
import os
import sys
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from jaxecon.errors import PACKAGE
from jaxecon.runtime import steps

_DESCRIBED = ("jax._src.mesh", "jax._src.numpy")  # whose objects can be called, but are told by their repr
_RULED = ("custom_jvp_call", "custom_vjp_call")
# Where JAX's special functions live, whose rules are fixed and close over nothing of the user's.
_FIXED_RULES = tuple(
    os.path.join(os.path.dirname(jax.__file__), "_src", part) for part in ("nn", "numpy", "scipy", "lax/other.py")
)


class Digest(NamedTuple):
    """Hashes of a program or of arrays, with and without the values of their finite floats."""

    exact: str
    outline: str
    floats: tuple[np.ndarray, ...]
    callbacks: tuple[Any, ...]  # Python code that the program holds, which no hash can identify


_known: weakref.WeakKeyDictionary[Any, Digest] = weakref.WeakKeyDictionary()


_shown = functools.lru_cache(maxsize=1024)(str)


def hashed(*parts: str | bytes) -> str:
    """Return one hash of texts and bytes."""
    return hashlib.sha256(b"\0".join(part.encode() if isinstance(part, str) else part for part in parts)).hexdigest()


class _Digester:
    def __init__(self) -> None:
        self.values: list[str | bytes] = []
        self.floats: list[np.ndarray] = []
        self.callbacks: list[Any] = []

    def finish(self, text: str) -> Digest:
        return Digest(hashed(text, *self.values), hashed(text), tuple(self.floats), tuple(self.callbacks))

    def text(self, value: Any) -> str:
        """Describe a value, setting aside its floats and callbacks."""
        if isinstance(value, (core.Jaxpr, core.ClosedJaxpr)):
            inner = _of_steps(getattr(value, "jaxpr", value))
            self.values.append(inner.exact)
            self.floats += inner.floats
            self.callbacks += inner.callbacks
            return inner.outline + self.text(list(getattr(value, "consts", ())))
        if isinstance(value, (tuple, list)):
            return f"({','.join(map(self.text, value))})"
        if isinstance(value, (str, enum.Enum, type)):
            return repr(value)
        if isinstance(value, float) or (hasattr(value, "shape") and hasattr(value, "__array__")):
            return self._array(value)
        is_code = callable(value) and not type(value).__module__.startswith(_DESCRIBED)
        if is_code or " at 0x" in (text := repr(value)):
            self.callbacks.append(value)
            return "callback"
        return text

    def _array(self, value: Any) -> str:
        if jax.dtypes.issubdtype(getattr(value, "dtype", float), jax.dtypes.prng_key):
            value = jax.random.key_data(value)
        array = np.asarray(value)
        if array.dtype.kind != "f":
            return f"{array.dtype}{array.shape}{hashed(array.tobytes())}"
        self.values.append(hashed(array.tobytes()))
        self.floats.append(array)
        finite = np.isfinite(array)
        special = "" if finite.all() else hashed(np.nan_to_num(np.where(finite, 0, array), nan=1).tobytes())
        return f"{array.dtype}{array.shape}{special}"

    def program(self, jaxpr: Any) -> str:
        numbers: dict[Any, str] = {}

        def name(atom: Any) -> str:
            if isinstance(atom, core.Literal):
                return self.text(atom.val) + _shown(atom.aval)
            return numbers.setdefault(atom, f"{len(numbers)}:{_shown(atom.aval)}")

        lines = [" ".join(map(name, [*jaxpr.constvars, *jaxpr.invars]))]
        for step in jaxpr.eqns:
            self.callbacks += [step.primitive] * _is_foreign(step.primitive)
            settings = {"call": step.params["call_jaxpr"]} if step.primitive.name in _RULED else step.params
            # A generator of random bits is a tuple of functions, and its name says which.
            parts = [f"{key}={self.text(v.name if key == 'impl' else v)}" for key, v in sorted(settings.items())]
            # The step's context holds settings of JAX, such as how it makes random bits.
            lines.append(
                " ".join([step.primitive.name, repr(step.ctx), *parts, *map(name, [*step.invars, *step.outvars])])
            )
        return "\n".join([*lines, " ".join(map(name, jaxpr.outvars))])


def _of_steps(jaxpr: Any) -> Digest:
    if jaxpr not in _known:
        digester = _Digester()
        _known[jaxpr] = digester.finish(digester.program(jaxpr))
    return _known[jaxpr]


def digest(value: Any) -> Digest:
    """Digest a program, an array, or a list of them. Custom derivative rules are left out."""
    digester = _Digester()
    return digester.finish(digester.text(value))


def own_rules(jaxpr: Any) -> Iterator[Any]:
    """Yield the steps whose custom derivative rule the user may have written."""
    for step in (inner for outer in jaxpr.eqns for inner in steps.every_step(outer)):
        if step.primitive.name in _RULED:
            source = step.params["call_jaxpr"].jaxpr.debug_info.func_filename or ""
            rule = getattr(getattr(step.params.get("jvp_jaxpr_fun"), "debug_info", None), "func_filename", None) or ""
            if not (source.startswith(_FIXED_RULES) and rule.startswith(os.path.dirname(jax.__file__))):
                yield step


@functools.lru_cache(maxsize=1)
def _primitives_in_libraries(_modules: int) -> frozenset[Any]:
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(("jax.", "jaxecon."))]
    return frozenset(v for module in modules for v in list(vars(module).values()) if isinstance(v, core.Primitive))


@functools.lru_cache(maxsize=1024)
def _is_foreign(primitive: Any) -> bool:
    """Say whether a primitive is neither JAX's nor ours, so that its name does not identify it."""
    return primitive not in _primitives_in_libraries(len(sys.modules))


@functools.cache
def package_hash(*patterns: str) -> str:
    """Hash some of this package's source files, which may change while its version does not."""
    return hashed(*(path.read_text("utf-8") for pattern in patterns for path in sorted(Path(PACKAGE).glob(pattern))))
