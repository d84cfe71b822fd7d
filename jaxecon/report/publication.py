"""Results as the maketables package reads them.

maketables writes the same labels into every format, and escapes nothing for LaTeX. But it does translate the symbols
in its registry, format by format. So text that LaTeX would misread is put between invisible marks, and registered.
"""

import dataclasses
import re
import sys
from typing import Any

import numpy as np

from jaxecon.data.names import show
from jaxecon.errors import InputError
from jaxecon.report.frames import tidy
from jaxecon.report.summaries import describe_covariance, has_overall_test, is_process
from jaxecon.results.estimates import Inference
from jaxecon.results.fit import Fit

_STATISTICS = {
    "N": "nobs",
    "r2": "r2",
    "adj_r2": "r2_adj",
    "pseudo_r2": "r2_mcfadden",
    "ll": "loglik",
    "llnull": "loglik_null",
    "aic": "aic",
    "bic": "bic",
    "df_resid": "df_resid",
    "rmse": "sigma",
}
_COLUMNS = {"term": "Coefficient", "coef": "b", "stat": "t", "pvalue": "p", "lower": "ci95l", "upper": "ci95u"}
_NAMED = {"\\": "backslash", "~": "asciitilde", "^": "asciicircum", "<": "less", ">": "greater", "|": "bar"}
_LATEX = str.maketrans({c: f"\\{c}" for c in "_%&#${}"} | {c: f"\\text{name}{{}}" for c, name in _NAMED.items()})
_OPEN, _CLOSE = "\u2060", "\u200b"
# Brackets and colons stay outside, because maketables reads levels and interactions from them.
_RUN = re.compile(r"[ -9;-Z\\^-~]+")


def as_text(text: str) -> str:
    """Return text that stays text in every format."""

    def marked(run: re.Match[str]) -> str:
        plain, symbols = run[0], sys.modules.get("maketables.symbols")
        if symbols is None or (escaped := plain.translate(_LATEX)) == plain:
            return plain
        forms = dict.fromkeys(("html", "docx", "typst", "plain"), plain)
        symbols.SYMBOLS[_OPEN + plain + _CLOSE] = forms | {"tex": escaped}
        return _OPEN + plain + _CLOSE

    return _RUN.sub(marked, " ".join(text.splitlines()))


def _factors(name: Any) -> list[str]:
    """Split a name at its interactions. An equation's prefix goes in brackets, where it cannot be read as one."""
    name = re.sub(r"^([^:\[(]+): ", r"(\1) ", str(name))
    name = re.sub(r": (?=[^\[\]()]*$)", ", ", name)
    return re.split(r":(?![^\[]*\])(?![^(]*\))", name)


def _row_label(name: Any) -> str:
    """Protect the levels in a name. Its variables go through `variable_labels`, so that users can label them too."""

    def protected(factor: str) -> str:
        if level := re.fullmatch(r"(C\(.*\)\[(?:T\.)?|[^\[]+\[(?:T\.)?)(.+)\]", factor):
            return f"{level[1]}{as_text(level[2])}]"
        return as_text(factor) if re.search(r"C\(|\[|::", factor) else factor

    return ":".join(map(protected, _factors(name)))


def variable_labels(result: Inference) -> dict[str, str]:
    """Return a label for each variable that needs one to stay text."""
    factors = [factor for name in result.names for factor in _factors(name)]
    inner = [found[1] for factor in factors if (found := re.match(r"C\(([^,]+)(?:,[^\]]+)?\)\[", factor))]
    names = {result.description.outcome, *inner, *(factor.partition("[")[0] for factor in factors)}
    return {name: label for name in names if (label := as_text(name)) != name}


def coefficient_frame(result: Inference) -> Any:
    if np.ndim(result.coef) > 1:
        raise InputError("A table's column is one result. Index the batch: [fit[0], fit[1], ...].")
    frame = tidy(result, 0.95).rename(columns=_COLUMNS).set_index("Coefficient").rename(index=_row_label)
    frame[["ci90l", "ci90u"]] = np.asarray(result.confint(0.9))
    return frame


def statistic(result: Inference, key: str) -> Any:
    """Return the statistic that maketables asks for by `key`, or None if the result has none."""
    if key == "se_type":
        return as_text(describe_covariance(result) if isinstance(result, Fit) else result.vcov_info.name)
    if key == "n_clusters":
        return int(np.min(result.stats[key])) if key in getattr(result, "stats", ()) else None  # type: ignore[attr-defined]
    if key in ("fvalue", "f_pvalue"):
        test = result.overall if isinstance(result, Fit) and has_overall_test(result) else None
        return float(test.stat if key == "fvalue" else test.pvalue) if test and isinstance(test.df, tuple) else None
    name = "r2_pseudo" if key == "pseudo_r2" and hasattr(result, "r2_pseudo") else _STATISTICS.get(key, "")
    return np.asarray(getattr(result, name)).item() if hasattr(result, name) else None


@dataclasses.dataclass(frozen=True)
class _AtQuantile:
    """One quantile's result, with a heading that says which."""

    result: Any

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("__maketables"):
            raise AttributeError(name)
        return getattr(self.result, name)

    @property
    def __maketables_depvar__(self) -> str:
        return f"{as_text(self.result.description.outcome)}, tau = {show(float(self.result.tau), 10)}"


def columns_of(result: Any) -> list[Any]:
    """Return a table's columns for a result: one for each quantile, if it has several."""
    return [_AtQuantile(result[j]) for j in range(len(result.coef))] if is_process(result) else [result]
