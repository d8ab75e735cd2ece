import json
import shlex
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest
import yaml

from specdec.cli.commands import recommend
from specdec.engine import Round
from specdec.runs import race

SYNTHETIC = "drafter=synthetic drafter.acceptance={}"


@pytest.fixture
def fixed_times(monkeypatch):
    """A round takes a millisecond, and a tenth more for each further row."""

    def timed(**fields):
        jitter = fields["context"] % 7 / 1000
        times = {"verify_ms": 0.9 + 0.1 * fields["rows"] + jitter, "draft_ms": 0, "other_ms": 0}
        return replace(Round(**fields), **times)

    monkeypatch.setattr("specdec.engine.round.Round", timed)


def test_it_names_the_fastest_and_its_command_and_config_run(cli, llama, monkeypatch, fixed_times):
    listed = ["drafter=dflash2", *map(SYNTHETIC.format, (0, 1, 0.4))]  # the first does not fit
    monkeypatch.setattr(recommend, "WEIGHTLESS", [])
    words = (f"target.path={llama}", "gate=fixed", "max_tokens=16", "data.limit=10", "output_dir=r")
    done = cli("recommend", *words, f"target.drafters={listed}", defaults=False)
    assert done.status == 0 and "95% interval" in done.out, done.err
    assert f"The best is {SYNTHETIC.format(1)}:" in done.out
    record = json.loads(Path("r/recommendation.json").read_text())
    assert (next(iter(record["tried"])), len(record["tried"])) == (SYNTHETIC.format(1), 4)
    assert record["best"]["prompts"] == 5  # the half that the race did not use
    assert yaml.safe_load(Path("r/config.yaml").read_text())["drafter"]["acceptance"] == 1
    for again in (shlex.split(record["command"])[1:], ["generate", "r/config.yaml"]):
        assert "synthetic" in cli(*again, "prompt=hi", defaults=False).err


def test_it_says_when_nothing_pays(cli, monkeypatch, fixed_times):
    monkeypatch.setattr(recommend, "_candidates", lambda config: [])
    done = cli(
        "recommend", *SYNTHETIC.format(0).split(), "gate=fixed", "data.limit=4", "output_dir=r"
    )
    assert "Nothing clearly pays" in done.out and "drafter=none" in done.out
    assert not yaml.safe_load(Path("r/config.yaml").read_text())["drafter"]["_target_"]


def test_it_keeps_to_its_time(cli, monkeypatch):
    ticks = iter(range(0, 10**9, 100))
    for module in ("cli.commands.recommend", "runs.race"):
        monkeypatch.setattr(f"specdec.{module}.monotonic", lambda: next(ticks))
    done = cli("recommend", "recommend.seconds=50", "output_dir=r")
    record = json.loads(Path("r/recommendation.json").read_text())
    assert (list(record["tried"]), record["best"]["prompts"]) == (["drafter=ngram"], 1)
    assert "no time for every drafter" in done.err


def test_every_candidate_is_a_config(cli):
    for words in (*recommend.UNLISTED, *recommend.WEIGHTLESS):
        assert cli("run", "--cfg=job", *words.split(), defaults=False).status == 0


@pytest.mark.parametrize(("raced", "shares"), [(6, [1, 0.9, 0.5]), (0, [None] * 3)])
def test_a_share_is_of_the_winners_speed_on_the_same_prompts(monkeypatch, raced, shares):
    """The third drops out while the second leads."""
    arms = [Mock(engine=Mock(drafter=None, gate=None)) for _ in range(3)]
    seconds = iter([[1, 0.9, 2]] * 2 + [[1, 1 + 13 / 60, 2]] * (raced - 2) if raced else [])

    def decode(left, *_):
        timed = zip(arms, next(seconds, ()), strict=False)
        return {arm: (10, took) for arm, took in timed if arm in left}

    monkeypatch.setattr(race, "_decode", decode)
    monkeypatch.setattr(race, "warm_up", Mock())
    found = race.race(arms, [None] * 6, 0)
    assert (list(found), list(found.values())) == (arms, pytest.approx(shares))
