"""The shape of an experiment's result as JSON, so that stored draws can be read without the experiment.

The names in `KINDS` are the checkpoint format's own. A class may rename an attribute, but a stored name never changes.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from jaxecon.data.parameters import Structure
from jaxecon.results.bootstrap import Bootstrap
from jaxecon.results.diagnostics import ROC, Classification, OutcomeSummary
from jaxecon.results.estimates import Estimates
from jaxecon.results.fit import Fit
from jaxecon.results.info import Capability, Info, Solutions, VcovInfo
from jaxecon.results.path import CrossValidation, Path
from jaxecon.results.test import Test


class Kind(NamedTuple):
    """A class, and the attribute that each of its stored fields is read from."""

    cls: type
    attributes: dict[str, str]


def _kind(cls: type, same: str, **renamed: str) -> Kind:
    return Kind(cls, {name: name for name in same.split()} | renamed)


_ESTIMATES = "coef loading inner df nobs names title outcome latent link extra_variance tested notes tau status"
KINDS = {
    "Fit": _kind(
        Fit, "coef vcov df nobs n_dropped df_resid objective status n_iter info solutions learned", facts="stats"
    ),
    "Info": _kind(Info, "title outcome names capabilities structure remarks counted weights", covariance="vcov"),
    "Covariance": _kind(VcovInfo, "name classical trusts_model clustered own_df"),
    "Solutions": _kind(Solutions, "coef null noise"),
    "Structure": _kind(Structure, "shape children"),
    "Estimates": _kind(Estimates, _ESTIMATES, covariance="vcov_info"),
    "Bootstrap": _kind(Bootstrap, f"{_ESTIMATES} samples process", covariance="vcov_info"),
    "Test": _kind(Test, "stat df name own_pvalue symbol columns headings"),
    "Path": _kind(Path, "lam coef status nobs n_dropped cv info single learned"),
    "CrossValidation": _kind(CrossValidation, "lam error se measure"),
    "Classification": _kind(Classification, "table expected cutoff outcome"),
    "ROC": _kind(ROC, "auc fpr tpr thresholds outcome"),
    "OutcomeSummary": _kind(OutcomeSummary, "counts means sds names outcome"),
}
CAPABILITIES = {
    "likelihood": Capability.LIKELIHOOD,
    "least squares": Capability.LEAST_SQUARES,
    "linear residuals": Capability.LINEAR_RESIDUALS,
    "own columns": Capability.OWN_COLUMNS,
    "own rows": Capability.OWN_ROWS,
    "new outcomes": Capability.NEW_OUTCOMES,
    "binary": Capability.BINARY,
    "quantiles": Capability.QUANTILES,
}
_NAMES = {kind.cls: name for name, kind in KINDS.items()}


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
    if isinstance(node, Capability):
        return {"capabilities": [name for name, flag in CAPABILITIES.items() if flag in node]}
    if type(node) in (tuple, list):
        return {type(node).__name__: [_encode(item) for item in node]}
    if (name := _NAMES.get(type(node))) is not None:
        fields = {field: _encode(getattr(node, attribute)) for field, attribute in KINDS[name].attributes.items()}
        return {"class": name, "fields": fields}
    if not isinstance(node, dict):
        children = jax.tree_util.tree_flatten_with_path(node, lambda child: child is not node)[0]
        node = {jax.tree_util.keystr(path, simple=True): child for path, child in children}
    keys = (key if isinstance(key, (str, int, float)) else repr(key) for key in node)
    return {"dict": [[key, _encode(value)] for key, value in zip(keys, node.values(), strict=True)]}


def decode(
    schema: Any, arrays: Sequence[Any], migrate: Callable[[str, dict[str, Any]], dict[str, Any]] | None = None
) -> Any:
    """Rebuild a result from its description and its arrays. `migrate` brings an older kind's fields up to date."""

    def rebuilt(schema: Any) -> Any:
        match schema:
            case {"array": position}:
                return arrays[position]
            case {"range": length}:
                return range(length)
            case {"capabilities": names}:
                return Capability(sum(CAPABILITIES[name].value for name in names))
            case {"tuple": items}:
                return tuple(map(rebuilt, items))
            case {"list": items}:
                return list(map(rebuilt, items))
            case {"dict": pairs}:
                return {key: rebuilt(value) for key, value in pairs}
            case {"class": name, "fields": stored}:
                fields = {field: rebuilt(value) for field, value in stored.items()}
                fields = fields if migrate is None else migrate(name, fields)
                return KINDS[name].cls(**{KINDS[name].attributes[field]: value for field, value in fields.items()})
        return schema

    return rebuilt(schema)
