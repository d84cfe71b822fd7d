import os
from importlib.metadata import version

import jax
import matplotlib
import pytest
from support import sample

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
def d():
    return sample()
