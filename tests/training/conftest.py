import pytest

import specdec


@pytest.fixture(scope="session")
def teacher(llama):
    return specdec.load_target(llama, weights="f32", threads=1)
