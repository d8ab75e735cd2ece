import json
import re
import sys
from dataclasses import asdict, fields
from pathlib import Path

import pytest

import specdec
from specdec.cli.arguments import split_arguments
from specdec.cli.classes import drop_inherited
from specdec.cli.launch import Task
from specdec.options.config import compose_config, saved_options
from specdec.options.schema import FIELDS, Config, SamplingConfig

CLASSES = """
import specdec

class Gate(specdec.FixedGate):
    def __init__(self, width, limit=2): ...

class Wide(specdec.FixedGate):
    pass

class Drafter(specdec.Drafter):
    def __init__(self, path=None, weights=None, count=0): ...

class Rule(specdec.AcceptRule):
    def __init__(self, bias=0): ...
"""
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
        ("gate._target_=my.Gate", {"width": 8}),
        ("gate._target_=my.Gate +gate.nodes=0 gate.width=2", {"width": 2, "nodes": 0}),
        ("gate=fixed gate._target_=my.Gate", {"width": 3}),
        ("gate=fixed gate._target_=my.Gate gate.nodes=0", {"width": 3, "nodes": 0}),
        ("gate=fixed gate._target_=my.Wide", {"width": 3, "nodes": 0, "beam": 4}),
        ("gate=fixed +gate.nodes=24", {"width": 3, "nodes": 24, "beam": 4}),
        ("drafter._target_=my.Drafter", {}),
        ("drafter=none drafter._target_=my.Drafter +drafter.count=2", {"count": 2}),
        (
            "drafter=model drafter._target_=my.Drafter drafter.path=m",
            {"path": "m", "weights": "q8"},
        ),
        ("accept._target_=my.Rule +accept.bias=0.5", {"bias": 0.5}),
        ("accept=ratio accept._target_=my.Rule", {}),
    ],
)
def test_a_class_gets_only_the_inherited_arguments_that_it_takes(configured, line, arguments):
    node = getattr(configured(*line.split()), line.replace("=", ".").partition(".")[0])
    assert node.pop("_target_").startswith("my." if "my." in line else "specdec.FixedGate")
    assert node == arguments


@pytest.fixture
def configured(tmp_path, monkeypatch):
    (tmp_path / "my.py").write_text(CLASSES)
    monkeypatch.syspath_prepend(tmp_path)

    def compose(*words):
        given = split_arguments(list(words))
        drop_inherited(config := compose_config(given.overrides), given.names)
        return config

    return compose


@pytest.mark.parametrize(
    ("kind", "typed", "value"),
    [
        ("model", "path=modèle (2), a=b", "modèle (2), a=b"),
        ("model", "path=2024", "2024"),
        ("model", "path=~/m", str(Path.home() / "m")),
        ("model", "draft_vocab=8192", 8192),
        ("model", "draft_vocab=é (1).json", "é (1).json"),
        ("mix", "calibration=[0.5,1]", [0.5, 1]),
        ("mix", "calibration=a,b (1)", "a,b (1)"),
        ("model", "recipe.rank=4", {"rank": 4}),
        ("model", "_target_=my.Drafter", "my.Drafter"),
    ],
)
def test_a_nested_drafters_arguments_behave_as_the_top_ones(configured, kind, typed, value):
    top = configured(f"drafter={kind}", f"drafter.{typed}").drafter
    assert top[re.split("[.=]", typed)[0]] == value
    nested = configured(
        "drafter=mix",
        f"drafter@drafter.parts.second={kind}",
        f"drafter.parts.second.{typed}",
        f"+drafter@also.b={kind}",
        f"also.b.{typed}",
    )
    assert nested.drafter["parts"]["second"] == nested.also["b"] == top


def test_the_sampling_options_are_the_librarys():
    assert asdict(SamplingConfig()) == asdict(specdec.Sampling())


def test_a_rerun_neither_uploads_nor_listens(configured):
    saved = saved_options(configured("logger=wandb", "host=0.0.0.0", "output_dir=a", "seed=3"))
    assert saved.keys().isdisjoint(["logger", "wandb", "host", "serve", "train"])
    assert (saved["output_dir"], saved["seed"]) == (None, 3)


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


@pytest.mark.parametrize(
    ("words", "refused"),
    [
        ("generate prompt=hi gate=fixed", ""),
        ("run prompt=hi gate=fixed", ""),
        ("tune", ""),
        ("check prompt=hi drafter=synthetic", ""),
        ("trace prompt=hi", "grammar also"),
        ("quantize target.weights=q8", ""),
    ],
)
def test_a_command_reads_the_options_that_are_declared_for_it(cli, monkeypatch, words, refused):
    command, read, read_config = words.split()[0], set(), Task._read

    class Watched(Config):
        def __getattribute__(self, name):
            if sys._getframe(1).f_code.co_filename.startswith(str(Path(specdec.__file__).parent)):
                read.add(name)
            return super().__getattribute__(name)

    monkeypatch.setattr(Task, "_read", lambda *given: Watched(**vars(read_config(*given))))
    monkeypatch.setattr("specdec.options.config.attrgetter", lambda name: lambda config: None)
    assert cli(*words.split()).status == 0
    names = {field.name for field in fields(Config)} - {"logger", "repeat", *refused.split()}
    declared = {name for name in names if command in FIELDS[name].commands}
    assert read & names <= declared
    assert declared - read <= {"name", "wandb", "foreign_costs"}  # which only other options consult


@pytest.mark.parametrize("command", ["run", "trace", "tune"])
def test_a_table_that_somebody_wrote_is_never_replaced(cli, command):
    table = '{"verify_ms": {"1": 5}}'
    Path("costs.json").write_text(table)
    assert "other files, such as costs.json" in cli(command, "output_dir=.").err
    assert Path("costs.json").read_text() == table
