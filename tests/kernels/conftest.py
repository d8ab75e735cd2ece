import pytest


@pytest.fixture(scope="module", autouse=True)
def in_parallel(on_every_core):
    """A race shows only if the kernels' threads really run at once."""
