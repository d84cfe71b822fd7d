"""`jax.jit`, but with the code for concrete arguments taken from the store where that has it."""

import inspect
import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxecon.runtime import platform, store
from jaxecon.runtime.collector import without_collecting

_contexts = itertools.count()
with jax.core.eval_context():
    _OUTSIDE = core.get_opaque_trace_state()


def inside_a_trace() -> bool:
    """Say whether a JAX transformation is under way, which may stage even operations on concrete values."""
    return core.get_opaque_trace_state() != _OUTSIDE


@jax.jit
def _context() -> int:
    """Return a number that changes with any setting under which JAX would trace again."""
    return next(_contexts)


def _type_of(leaf: Any) -> Any:
    """Return what compiled code depends on in an argument, or None if it is traced or bound to some devices."""
    if isinstance(leaf, (np.ndarray, np.generic)):
        return leaf.shape, leaf.dtype, False
    if isinstance(leaf, (int, float)):
        return type(leaf)
    if isinstance(leaf, jax.core.Tracer) or getattr(leaf, "committed", True):
        return None
    return (aval := leaf.aval).shape, aval.dtype, aval.weak_type


class StoredJit:
    """A jitted function with some `static` arguments."""

    def __init__(self, function: Callable[..., Any], static: tuple[str, ...], options: dict[str, Any] | None) -> None:
        settings: dict[str, Any] = {"static_argnames": static, "compiler_options": options}
        self._jitted: Any = jax.jit(function, **settings)
        self._for_the_store: Any = jax.jit(function, keep_unused=True, **settings)
        self._options = options
        self._places = [j for j, name in enumerate(inspect.signature(function).parameters) if name in static]
        self._compilers: dict[Any, Callable[[], Any]] = {}

    def clear_cache(self) -> None:
        self._compilers.clear()
        self._jitted.clear_cache()
        self._for_the_store.clear_cache()

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if kwargs or inside_a_trace() or not store.is_in_use():
            return self._jitted(*args, **kwargs)
        arrays = [value for j, value in enumerate(args) if j not in self._places] if self._places else args
        leaves, structure = jax.tree_util.tree_flatten(arrays)
        types = tuple(map(_type_of, leaves))
        if None in types or jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            return self._jitted(*args)
        key = (_context().item(), structure, types, *(args[j] for j in self._places if j < len(args)))
        if (compile := self._compilers.get(key)) is None:
            with without_collecting():
                compile = store.compiler(self._for_the_store.trace(*args), self._options, platform.device_of())
            compile = self._compilers.setdefault(key, compile)
        return compile()(*arrays)
