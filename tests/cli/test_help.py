import shlex

import pytest

from specdec.cli.help import COMMANDS
from specdec.options.schema import ALL


def test_the_schema_knows_every_command():
    assert set(ALL) == set(COMMANDS)


@pytest.mark.parametrize(
    ("name", "shown", "hidden"),
    [
        ("run", ["max_tokens=128 ", "batch_size=VALUE", "data.path=PATH", "gate.width="], "port="),
        ("serve", ["max_tokens=4096 ", "batch_size=32 ", "port=8000"], "data.path="),
        ("quantize", ["target.weights=", "quantize.rotate=false"], "target.kv_bits="),
    ],
)
def test_a_commands_help_has_its_own_options_and_defaults(cli, name, shown, hidden):
    text = cli(name, "--help", defaults=False).out
    assert all(f"\n  {option}" in text for option in shown)
    assert f"\n  {hidden}" not in text


@pytest.mark.parametrize("name", COMMANDS)
def test_a_commands_examples_parse(cli, name):
    for example in COMMANDS[name].examples:
        if "-m" not in (words := shlex.split(example, comments=True)):
            assert cli(name, "--cfg=job", *words, defaults=False).status == 0


@pytest.mark.parametrize(
    ("words", "meant"),
    [(["serv"], "serve"), (["serve", "prot=1"], "port"), (["run", "load.rat=1"], "load.rate")],
)
def test_a_slip_gets_the_nearest_name(cli, words, meant):
    assert f"Did you mean {meant!r}?" in cli(*words, defaults=False).err
