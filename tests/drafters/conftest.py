import pytest
from support.drafter_files import write_target

import specdec


@pytest.fixture(scope="session")
def deep_llama(tmp_path_factory):
    return write_target(tmp_path_factory.mktemp("deep"))


@pytest.fixture(scope="session")
def deep(deep_llama, path):
    """The target that the parity fixtures were made for."""
    return specdec.load_target(deep_llama, weights="f32", kernels=path)


@pytest.fixture(scope="session")
def any_deep(deep_llama):
    return specdec.load_target(deep_llama, weights="f32")
