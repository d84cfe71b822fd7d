import pytest


def pytest_addoption(parser):
    parser.addoption("--optimized", action="store_true", help="compile as users do, and not cheaply")
    parser.addoption("--accelerator", action="store_true", help="arrange the work as on a GPU")


@pytest.fixture(autouse=True)
def few_memory_maps():
    """Release compiled code between tests, so that it never happens inside one that counts compilations."""
    yield
    from jaxecon.runtime.compiling import release_above

    release_above(0.45)
