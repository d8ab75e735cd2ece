import importlib
import shlex

import pytest

from specdec.cli.arguments import option_names
from specdec.cli.help import COMMANDS, EVERY_COMMAND, OPTIONS


@pytest.mark.parametrize("name", COMMANDS)
def test_a_commands_help_has_its_own_options_and_examples_that_parse(cli, name):
    reads = importlib.import_module(f"specdec.cli.{name}").READS
    shown = cli(name, "--help", defaults=False).out
    listed = {option for option in OPTIONS if f"\n  {option}=" in shown} - {*EVERY_COMMAND.split()}
    assert listed and listed <= option_names()
    assert {option.partition(".")[0] for option in listed} <= set(reads)
    for example in COMMANDS[name].examples:
        if "-m" not in (words := shlex.split(example, comments=True)):
            assert cli(name, "--cfg=job", *words, defaults=False).status == 0


@pytest.mark.parametrize(
    ("words", "meant"),
    [(["serv"], "serve"), (["serve", "prot=1"], "port"), (["run", "load.rat=1"], "load.rate")],
)
def test_a_slip_gets_the_nearest_name(cli, words, meant):
    assert f"Did you mean {meant!r}?" in cli(*words, defaults=False).err
