import pytest


@pytest.fixture(autouse=True)
def little_text(monkeypatch):
    monkeypatch.setattr("specdec.calibration.text.ANSWER_TOKENS", 8)
    monkeypatch.setattr("specdec.calibration.text.MAX_TOKENS", 250)
