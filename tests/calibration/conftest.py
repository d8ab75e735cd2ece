import pytest


@pytest.fixture(autouse=True)
def little_text(monkeypatch):
    monkeypatch.setattr("specdec.calibration.text.ANSWER_TOKENS", 8)
    monkeypatch.setattr("specdec.calibration.text.MOST_TOKENS", 250)
