"""Read the results in a checkpoint of format 1, which described models and covariances by their display text."""

import re
from typing import Any

import numpy as np

from jaxecon.results.info import Capability, VcovInfo

_FAMILIES = {
    "least squares": Capability.LEAST_SQUARES,
    "likelihood": Capability.LIKELIHOOD,
    "quantile": Capability.QUANTILES,
}


def migrate(kind: str, fields: dict[str, Any]) -> dict[str, Any]:
    """Return a stored object's fields as format 2 has them."""
    if "vcov_name" in fields:
        name = fields.pop("vcov_name")
        trusts_model = name.startswith(("classical", "expected", "outer"))
        own_df = name.startswith("CR2") and " and " not in name
        fields["covariance"] = VcovInfo(name, name == "classical", trusts_model, name.startswith("CR"), own_df)
    if kind == "Info":
        fields["capabilities"] = _FAMILIES.get(fields.pop("family"), Capability.NONE)
        fields["weights"] = tuple(filter(None, fields.pop("weighting").split(" and ")))
        fields["counted"] = "Groups" if fields["title"] == "Conditional logit" else "Observations"
    return fields


def revised(old: dict[str, Any], new: dict[str, Any]) -> set[str]:
    """Name the stored arrays that the same experiment no longer gives, since Wald tests changed their distribution."""
    freedoms = {name for name in old if re.search(r"\.df(\[\d\])?$", name)}
    changed = {name for name in freedoms if name not in new or not np.allclose(old[name], new[name], equal_nan=True)}
    tests = {name.rpartition(".df")[0] + ".stat" for name in changed}
    return changed | tests | {name for name in old if re.search(r"\.stats\['overall(_df)?'\]$", name)}
