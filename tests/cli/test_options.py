import importlib
import json
import re
from dataclasses import fields
from pathlib import Path

import pytest
from hydra import compose, initialize_config_module

from specdec.cli.arguments import split_arguments
from specdec.cli.config import Config, read_config
from specdec.cli.launch import ALWAYS_READ
from specdec.cli.main import COMMANDS

OWN_RULE = """
from specdec import AcceptRule

class Lenient(AcceptRule):
    when_greedy = True

    def __init__(self, name, lossy=True):
        self.name, self.lossy = name, lossy

    def accept(self, p, q, draft, rng):
        return [*draft, rng.pick(p[-1])]
"""


@pytest.mark.parametrize(
    ("line", "arguments"),
    [
        ("gate._target_=my.Own", {"width": 8}),
        ("gate._target_=my.Own +gate.nodes=0 gate.width=2", {"width": 2, "nodes": 0}),
        ("gate=fixed gate._target_=my.Own", {"width": 3}),
        ("gate=fixed gate._target_=my.Own gate.nodes=0", {"width": 3, "nodes": 0}),
        ("gate=fixed +gate.nodes=24", {"width": 3, "nodes": 24, "beam": 4}),
        ("drafter._target_=my.Own", {}),
        ("drafter=none drafter._target_=my.Own +drafter.count=2", {"count": 2}),
        ("drafter=model drafter._target_=my.Own drafter.path=m", {"path": "m", "weights": "q8"}),
        ("accept._target_=my.Own +accept.bias=0.5", {"bias": 0.5}),
        ("accept=ratio accept._target_=my.Own", {}),
    ],
)
def test_a_class_gets_only_its_own_arguments(line, arguments):
    given = split_arguments(line.split())
    with initialize_config_module("specdec.configs", version_base="1.3"):
        config = read_config(compose("config", given.overrides), given.names)
    node = getattr(config, line.replace("=", ".").partition(".")[0])
    assert node.pop("_target_") == ("my.Own" if "my.Own" in line else "specdec.FixedGate")
    assert node == arguments


def test_a_rule_of_ones_own_runs_and_reruns(cli):
    Path("own_rule.py").write_text(OWN_RULE)
    words = "accept._target_=own_rule.Lenient", "+accept.name=easy", "prompt=hi hi hi"
    assert cli("run", *words, "output_dir=a").status == 0
    assert cli("run", "a/config.yaml", "output_dir=b", defaults=False).status == 0
    summary = json.loads(Path("b/summary.json").read_text())
    assert (summary["accept"], summary["lossy"]) == ("easy", True)
    assert (summary["identical"], summary["departure"]) == (None, None)
    assert "moves the chance" in cli("run", *words, "+accept.lossy=false").err
    assert "cannot be replayed" in cli("trace", *words).err


@pytest.mark.parametrize("regex", ["[a-c]{2,3}[0-4]", r"'?(\$\{)?a\d\\?"])
def test_a_regex_is_taken_as_typed_and_reruns(cli, regex):
    done = cli("generate", f"grammar.regex={regex}", "prompt=hi", "gate=fixed")
    assert re.fullmatch(regex, done.out.strip()), done.err
    assert cli("run", f"grammar.regex={regex}", "prompt=hi", "output_dir=a").status == 0
    assert cli("run", "a/config.yaml", "output_dir=b", defaults=False).status == 0
    assert json.loads(Path("b/generations.jsonl").read_text())["text"] == done.out.strip()


def test_an_edited_schema_is_another_job_and_a_bad_one_gets_a_line(cli):
    words = "grammar.json_schema=s.json", "prompt=hi", "output_dir=a", "skip_finished=true"
    for value in (12, 12, 345):
        Path("s.json").write_text(json.dumps({"const": value}), encoding="utf-8-sig")
        assert cli("run", *words).status == 0
        assert json.loads(Path("a/generations.jsonl").read_text())["text"] == str(value)
    assert [path.name for path in Path("a").glob("earlier-*")] == ["earlier-1"]
    assert "cannot be replayed" in cli("trace", *words[:2]).err
    for text, fault in [
        ('{"type": "nmber"}', "nmber"),
        ('{"type": ', "not JSON"),
        ("[]", "object"),
        ('{"type": "string", "type": "integer"}', "'type' twice"),
    ]:
        Path("s.json").write_text(text)
        done = cli("generate", *words[:2])
        assert (done.status, done.err.count("\n"), fault in done.err) == (1, 1, True)


def test_a_command_warns_once_of_the_options_that_it_does_not_read(cli):
    done = cli("generate", "-m", "prompt=hi", "seed=0,1", "data.limit=2", "+drafter@also.b=ngram")
    warning = "`specdec generate` does not read data.limit, also.b, so that had no effect."
    assert (done.status, done.err.count(warning)) == (0, 1)
    assert "does not read" not in cli("generate", "prompt=hi", "gate=fixed").err


def test_every_option_is_read_by_some_command():
    modules = [importlib.import_module(f"specdec.cli.{command}") for command in COMMANDS]
    read = {name for module in modules for name in module.READS} | set(ALWAYS_READ)
    assert read - {"experiment", "hydra"} == {field.name for field in fields(Config)}


@pytest.mark.parametrize("command", ["run", "trace", "tune"])
def test_a_table_that_somebody_wrote_is_never_replaced(cli, command):
    table = '{"verify_ms": {"1": 5}}'
    Path("costs.json").write_text(table)
    assert "other files, such as costs.json" in cli(command, "output_dir=.").err
    assert Path("costs.json").read_text() == table
