"""Run the code in the README, these pages, the docstrings and the examples."""

import doctest
import importlib
import pkgutil
import re
import runpy
from pathlib import Path

import jax
import matplotlib
import numpy as np
import pytest

import jaxecon as je

matplotlib.use("Agg")
ROOT = Path(__file__).resolve().parent.parent
BLOCK = re.compile(r"^```python\n(.*?)^```", re.M | re.S)
PAGES = [
    page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if BLOCK.search(page.read_text("utf-8"))
]
MODULES = [importlib.import_module(module.name) for module in pkgutil.walk_packages(je.__path__, "jaxecon.")]
NAMES = {"je": je, "np": np, "jax": jax, "jnp": jax.numpy}


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_runs(page):
    exec(
        compile("\n".join(BLOCK.findall(page.read_text("utf-8"))), str(page), "exec"),
        {"__name__": "page", **NAMES},
    )


@pytest.mark.parametrize(
    "module", [m for m in MODULES if ">>>" in Path(m.__file__).read_text("utf-8")], ids=lambda m: m.__name__
)
def test_docstrings(module):
    results = doctest.testmod(module, globs=dict(NAMES))
    assert results.attempted and not results.failed


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda script: script.name)
def test_example_runs(script, capsys):
    runpy.run_path(str(script), run_name="__main__")
    assert capsys.readouterr().out
