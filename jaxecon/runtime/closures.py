"""What a user's Python function can reach: its closure, its defaults and the globals that it names."""

import copy
import enum
import functools
import itertools
import os
import sysconfig
import types
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxecon.errors import PACKAGE
from jaxecon.runtime.digests import digest, hashed

_LIBRARIES = (PACKAGE, *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")), "<frozen")


def _is_users(value: Any) -> bool:
    return isinstance(value, types.FunctionType) and not value.__code__.co_filename.startswith(_LIBRARIES)


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


def _names(function: types.FunctionType) -> list[str]:
    return list(dict.fromkeys(name for code in _codes(function.__code__) for name in code.co_names))


def _globals(function: types.FunctionType) -> dict[str, Any]:
    return {name: function.__globals__[name] for name in _names(function) if name in function.__globals__}


def _cells(function: types.FunctionType) -> Iterator[tuple[int, Any]]:
    for place, cell in enumerate(function.__closure__ or ()):
        if cell != types.CellType():  # it is empty until its variable is assigned
            yield place, cell.cell_contents


def _parts(value: Any) -> list[Any]:
    if _is_users(value):
        named = _globals(value).values()
        modules = [vars(module) for module in named if _is_users_module(module)]
        attributes = [module[name] for module in modules for name in _names(value) if name in module]
        held = [*_codes(value.__code__), value.__defaults__, value.__kwdefaults__]
        return [*held, *(content for _, content in _cells(value)), *named, *attributes]
    if isinstance(value, types.FunctionType):  # a library's wrapper may hold the user's function
        return [content for _, content in _cells(value) if callable(content)]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, Mapping):
        return [part for pair in value.items() for part in pair]
    if isinstance(value, (list, tuple)):
        return list(value)
    if isinstance(value, type):
        return [member for member in vars(value).values() if _is_users(member)]
    if isinstance(value, types.ModuleType) or hasattr(type(value), "__array__"):
        return []
    return [type(value), *getattr(value, "__dict__", {}).values()]


def _is_users_module(value: Any) -> bool:
    return isinstance(value, types.ModuleType) and not (getattr(value, "__file__", None) or PACKAGE).startswith(
        _LIBRARIES
    )


def reachable(root: Any) -> Iterator[Any]:
    """Yield everything that `root` leads to, in a fixed order. Libraries' code is not entered."""
    seen: dict[int, Any] = {}
    pending = [root]
    while pending:
        value = pending.pop()
        if value is None or isinstance(value, (str, bytes, int, float)):
            yield value
        elif id(value) not in seen:
            seen[id(value)] = value
            yield value
            pending += _parts(value)


def snapshot(value: Any, copies: dict[int, Any] | None = None) -> Any:
    """Copy a function with the variables, containers and NumPy arrays that it reads, so that it stays as it is now."""
    copies = {} if copies is None else copies
    if id(value) in copies:
        return copies[id(value)]
    if _is_users(value):
        cells = tuple(types.CellType() for _ in value.__closure__ or ())
        scope = {name: value.__globals__.get(name) for name in ("__name__", "__package__", "__builtins__")}
        twin = copies[id(value)] = types.FunctionType(value.__code__, scope, value.__name__, None, cells)
        scope.update({name: snapshot(named, copies) for name, named in _globals(value).items()})
        for place, content in _cells(value):
            cells[place].cell_contents = snapshot(content, copies)
        twin.__defaults__, twin.__kwdefaults__ = snapshot((value.__defaults__, value.__kwdefaults__), copies)
        twin.__dict__.update(value.__dict__)
        return twin
    if isinstance(value, functools.partial):
        function, args, keywords = snapshot((value.func, value.args, value.keywords), copies)
        return functools.partial(function, *args, **keywords)
    if type(value) is tuple:
        return tuple(snapshot(item, copies) for item in value)
    if type(value) in (list, dict):
        twin = copies[id(value)] = copy.copy(value)
        for key in range(len(value)) if isinstance(value, list) else value:
            twin[key] = snapshot(value[key], copies)
        return twin
    return copies.setdefault(id(value), value.copy()) if isinstance(value, np.ndarray) else value


def source_hash(*roots: Any) -> str:
    """Hash the user's code and data that these functions and values lead to."""
    return hashed(*map(_describe, reachable(roots)))


def _describe(value: Any) -> str | bytes:
    if value is None or isinstance(value, (str, bytes, int, float, complex, range, enum.Enum)):
        return repr(value)
    if isinstance(value, types.CodeType):
        constants = (_describe(c) if isinstance(c, frozenset) else repr(c) for c in value.co_consts)
        return hashed(value.co_code, *value.co_names, *itertools.filterfalse(lambda c: "<code" in c, constants))
    if isinstance(value, (set, frozenset)):
        return repr(sorted(map(_describe, value)))
    if hasattr(type(value), "__array__") and not isinstance(value, jax.core.Tracer):
        array = value if isinstance(value, jax.Array) else np.asarray(value)
        return repr(array.tolist()) if array.dtype == object else digest(array).exact
    named = isinstance(value, (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, np.ufunc))
    return value.__name__ if named else type(value).__name__
