import dataclasses
import os
from importlib.metadata import version

import jax
import matplotlib
import pytest
from support import sample

from jaxecon.runtime import platform

matplotlib.use("Agg")


def pytest_configure(config):
    """Set up XLA before its first use. Compiling takes most of the suite's time, so it is done cheaply by default."""
    if not config.getoption("optimized"):
        os.environ["XLA_FLAGS"] = " ".join(
            [os.environ.get("XLA_FLAGS", ""), "--xla_backend_optimization_level=0"]
            + ["--xla_cpu_use_fusion_emitters=false"] * version("jaxlib").startswith("0.10.")
        )
    jax.config.update("jax_num_cpu_devices", 2)


@pytest.fixture
def as_on_a_gpu():
    """Make an accelerator's choices, with sizes so small that the tests' arrays count as large."""
    with platform.chosen(
        dataclasses.replace(platform.ACCELERATOR, host_entries=100, block_entries=2**14, least_chunk=2**14)
    ):
        yield


@pytest.fixture(autouse=True)
def on_the_chosen_platform(request):
    if request.config.getoption("accelerator"):
        request.getfixturevalue("as_on_a_gpu")


@pytest.fixture
def d():
    return sample()
