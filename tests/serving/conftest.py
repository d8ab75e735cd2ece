import pytest

pytest.importorskip("fastapi")

from support.servers import Script, serving, write_chat_model

import specdec
from drafters import NgramDrafter


@pytest.fixture(scope="session")
def chat_folder(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("chat"))


@pytest.fixture(scope="session")
def model(chat_folder):
    return specdec.load_target(chat_folder, weights="f32")


@pytest.fixture(scope="module")
def server(model):
    with serving(model, NgramDrafter()) as running:
        yield running


@pytest.fixture(scope="module")
def scripted(model):
    with serving(model, processors=[script := Script(model)]) as running:
        running.say = script.say
        yield running
