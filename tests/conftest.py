import jax
import matplotlib
import pytest

jax.config.update("jax_num_cpu_devices", 2)
matplotlib.use("Agg")

from support import sample  # noqa: E402


@pytest.fixture
def d():
    return sample()
