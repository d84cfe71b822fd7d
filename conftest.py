import os
import shutil
import tempfile

import pytest


def pytest_addoption(parser):
    parser.addoption("--optimized", action="store_true", help="compile as users do, and not cheaply")
    parser.addoption("--accelerator", action="store_true", help="arrange the work as on a GPU")


def pytest_configure(config):
    """Keep compiled code in a folder that the workers share, and out of the user's own."""
    if "JAXECON_CACHE_DIR" not in os.environ:
        folder = os.environ["JAXECON_CACHE_DIR"] = tempfile.mkdtemp()
        config.add_cleanup(lambda: shutil.rmtree(folder))


@pytest.fixture(autouse=True)
def few_memory_maps():
    """Release compiled code between tests, so that it never happens inside one that counts compilations."""
    yield
    from jaxecon.runtime.compiling import release_above

    release_above(0.45)
