import logging
from types import SimpleNamespace

import pytest

from specdec.cli.main import main


@pytest.fixture
def cli(llama, tmp_path, monkeypatch, capsys):
    """Runs a command on the tiny model, from an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("specdec.costs.measure.SWEEPS", 1)
    log = logging.getLogger("specdec")
    for setting in ("handlers", "propagate", "level"):
        monkeypatch.setattr(log, setting, getattr(log, setting))

    def run(command, *words, defaults=True):
        given = {word.partition("=")[0] for word in words}
        usual = {"target.path": llama, "drafter": "ngram", "max_tokens": 12} if defaults else {}
        flags = [word for word in words if word.startswith("-") and defaults]
        rest = [word for word in words if word not in flags]
        status = main(
            [command, *flags, *(f"{k}={v}" for k, v in usual.items() if k not in given), *rest]
        )
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run
