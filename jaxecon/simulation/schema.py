"""The shape of an experiment's result as JSON, so that stored draws can be read without the experiment.

The names here, and the fields of the classes, are part of the checkpoint format.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import jax

from jaxecon.data.parameters import Structure
from jaxecon.results.bootstrap import Bootstrap
from jaxecon.results.diagnostics import ROC, Classification, OutcomeSummary
from jaxecon.results.estimates import Estimates
from jaxecon.results.fit import Fit, Info, Solutions
from jaxecon.results.path import CrossValidation, Path
from jaxecon.results.test import Test

_CLASSES = {
    cls.__name__: cls
    for cls in (
        Fit,
        Info,
        Solutions,
        Structure,
        Estimates,
        Bootstrap,
        Test,
        Path,
        CrossValidation,
        Classification,
        ROC,
        OutcomeSummary,
    )
}


@dataclasses.dataclass(frozen=True)
class _Slot:
    position: int


def encode(structure: Any) -> Any:
    """Describe a tree structure. Predictors are code, and are left out; a user's own node becomes a dict."""
    counter = itertools.count()
    return _encode(structure.unflatten([_Slot(next(counter)) for _ in range(structure.num_leaves)]))


def _encode(node: Any) -> Any:
    if node is None or isinstance(node, (str, int, float)):
        return node
    if isinstance(node, _Slot):
        return {"array": node.position}
    if isinstance(node, range):
        return {"range": len(node)}
    if type(node) in (tuple, list):
        return {type(node).__name__: [_encode(item) for item in node]}
    if _CLASSES.get(type(node).__name__) is type(node):
        kept = getattr(node, "_fields", None) or [
            f.name for f in dataclasses.fields(node) if not f.metadata.get("transient") and f.name != "predictor"
        ]
        return {"class": type(node).__name__, "fields": {name: _encode(getattr(node, name)) for name in kept}}
    if not isinstance(node, dict):
        children = jax.tree_util.tree_flatten_with_path(node, lambda child: child is not node)[0]
        node = {jax.tree_util.keystr(path, simple=True): child for path, child in children}
    return {
        "dict": [
            [key if isinstance(key, (str, int, float)) else repr(key), _encode(value)] for key, value in node.items()
        ]
    }


def decode(schema: Any, arrays: Sequence[Any]) -> Any:
    """Rebuild a result from its description and its arrays."""
    match schema:
        case {"array": position}:
            return arrays[position]
        case {"range": length}:
            return range(length)
        case {"tuple": items}:
            return tuple(decode(item, arrays) for item in items)
        case {"list": items}:
            return [decode(item, arrays) for item in items]
        case {"dict": pairs}:
            return {key: decode(value, arrays) for key, value in pairs}
        case {"class": name, "fields": fields}:
            return _CLASSES[name](**{field: decode(value, arrays) for field, value in fields.items()})
    return schema
