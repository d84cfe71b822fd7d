import os
from importlib.metadata import version

# Compiling takes most of the suite's time, so it is done cheaply. docs/test_manual.py uses the defaults.
os.environ["XLA_FLAGS"] = " ".join(
    [os.environ.get("XLA_FLAGS", ""), "--xla_backend_optimization_level=0"]
    + ["--xla_cpu_use_fusion_emitters=false"] * version("jaxlib").startswith("0.10.")
)

import jax
import matplotlib
import pytest

jax.config.update("jax_num_cpu_devices", 2)
matplotlib.use("Agg")

from support import sample  # noqa: E402


@pytest.fixture
def d():
    return sample()
