"""A config file is data: it calls only drafters, gates and rules, and its text stays text."""

import sys
from pathlib import Path

import pytest
import yaml

from specdec import Drafter, SpecdecError
from specdec.cli.classes import check_named_classes, make
from specdec.cli.config_files import FileConfigSource, read_options
from specdec.options.config import saved_options
from specdec.options.saved import read_saved_config, write_config
from specdec.text.parsers import parse_yaml

MARKS = "open('marker', 'w').close()\n"
NGRAM = {"_target_": "drafters.NgramDrafter"}


@pytest.fixture
def composed(cli, monkeypatch):
    """The config that a command line gives to `run`."""

    def compose(*words):
        seen = []
        monkeypatch.setattr(
            "specdec.cli.commands.run.main", lambda config, job: seen.append(config)
        )
        done = cli("run", *words, defaults=False)
        assert done.status == 0, done.err
        return seen[0]

    return compose


@pytest.fixture
def modules(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    (tmp_path / "lab").mkdir()
    for name, source in {
        "chores.py": f"from specdec import Drafter\nclass Tidy: pass\n{MARKS}",
        "circle.py": f"from circle import A\nclass A(A): pass\n{MARKS}",
        "lab/__init__.py": "from .deep import *",
        "lab/base.py": "import drafters as d\nclass Base(d.NgramDrafter): pass",
        "lab/deep.py": "from . import base\nfrom .base import Base as B\nclass Own(B): pass",
    }.items():
        (tmp_path / name).write_text(source)
    yield
    for name in ("lab", "lab.base", "lab.deep"):
        sys.modules.pop(name, None)


def bomb(leaf, levels):
    for _ in range(levels):
        leaf = [leaf] * 9
    return yaml.safe_dump({"stop": leaf})  # which writes the repeats as aliases


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("prompt: a ${oc.env:HOME}", "only to other options"),
        (r"prompt: \\${oc.env:HOME}", "only to other options"),
        ("prompt: ${stop.${oc.env:HOME}}", "only to other options"),
        ('prompt: "\\x24{oc.env:HOME}"', "only to other options"),
        ("prompt: ${now:%F}", "only to other options"),
        ("prompt: " + "${seed}" * 13, "over 12 times"),
        ("hydra: {callbacks: {a: {_target_: a.B}}}", "hydra.callbacks"),
        ("<<: {hydra: {job: {env_copy: [HOME]}}}", "hydra.job"),
        ("hydra: {sweeper: {_target_: a.B}}", "but its params"),
        ("hydra: {searchpath: [pkg://chores]}", "searchpath"),
        ("hydra: {sweeper: {params: {+hydra.job.env_copy: '[HOME]'}}}", "own settings"),
        (r"hydra: {sweeper: {params: {stop: '\${oc.env:HOME}'}}}", r"hold a \$"),
        ("defaults: [{override hydra/launcher: submitit_local}]", "own settings"),
        ("defaults: [other@hydra.callbacks]", "own settings"),
        ("seed: !!python/object/apply:os.getpid []", "not plain data"),
        ("seed: 1\nseed: 2", "line 2 gives the key 'seed'"),
        ("seed: 010", "base 8"),
        ("seed: [", "not YAML"),
        ("- a", "no mapping"),
        (bomb("a", 9), "over 5,000 values"),
        (f"a: &a {'a' * 9999}\nb: [{'*a,' * 500}]", "4 MB of text"),
        ("stop: " + "[" * 40, "over 32 levels"),
        (f"a: &a {'[' * 20}{']' * 20}\nb: {'[' * 20}*a{']' * 20}", "over 32 levels"),
    ],
    ids=lambda value: value[:30],
)
def test_what_a_file_may_not_hold(text, cause):
    with pytest.raises(ValueError, match=cause):
        read_options(text)


def test_ordinary_yaml_reads_as_pyyaml_reads_it():
    text = "a: &a {x: 1, y: 0.5}\nb: {<<: &b {<<: *a, x: 2}, y: ~}\nc: [*b, *a, 0, '010', yes]"
    assert parse_yaml(text) == yaml.safe_load(text)


def test_text_stays_as_it_was_typed_and_numbers_are_hydras():
    options = read_options("prompt: 1e3\nstop: [no, 1.50, 007]\ndrafter: {a: 1e-3, b: '1e-3'}")
    drafter = {"a": 0.001, "b": "1e-3"}
    assert options == {"prompt": "1e3", "stop": ["no", "1.50", "007"], "drafter": drafter}


def test_a_report_does_not_expand_aliases(tmp_path):
    (tmp_path / "config.yaml").write_text(bomb("a", 9))
    with pytest.raises(ValueError, match="aliases"):
        read_saved_config(tmp_path)


@pytest.mark.parametrize("text", ["???", "a\x85b\u2028 \r\n\\${oc.env:HOME} ${x \\"])
def test_text_survives_a_rerun(composed, text):
    first = composed("drafter=model", *(f"{n}={text}" for n in ("prompt", "stop", "grammar.regex")))
    assert (first.prompt, first.stop, first.grammar.regex) == (text, [text], text)
    first.drafter["weights"] = "1e3"
    write_config(Path(), saved_options(first))
    assert read_saved_config(Path()) == saved_options(first)
    assert saved_options(composed("config.yaml")) == saved_options(first)


def test_ones_own_files_compose_and_each_is_checked(composed, cli):
    Path("experiment").mkdir()
    Path("experiment/own.yaml").write_text(
        "# @package _global_\ndefaults: [override /drafter: ngram]\nseed: ${data.seed}"
    )
    config = composed("--config-dir", ".", "experiment=own", "data.seed=7")
    assert (config.seed, config.drafter["max_n"]) == (7, 4)

    write_config(Path(), saved_options(config))
    Path("own.yaml").write_text("defaults: [config, _self_, part]\nmax_tokens: 5")
    Path("part.yaml").write_text("batch_size: 2")
    config = composed("own.yaml")
    assert (config.seed, config.max_tokens, config.batch_size) == (7, 5, 2)
    for text, cause in [
        ("prompt: ${oc.env:HOME}", "part.yaml: prompt holds"),
        ("logger: wandb", "Confirm that with logger=wandb"),
        ("also: {a: {_target_: os.getpid}}", "no source here shows"),
    ]:
        Path("part.yaml").write_text(text)
        done = cli("run", "own.yaml", defaults=False)
        assert (done.status, done.err.count("\n"), cause in done.err) == (1, 1, True), done.err


@pytest.mark.parametrize(
    ("name", "text"), [("a", "# @package hydra.callbacks\n"), ("hydra/launcher/basic", "")]
)
def test_no_file_stands_in_for_hydras_own(tmp_path, name, text):
    (tmp_path / "hydra/launcher").mkdir(parents=True)
    (tmp_path / f"{name}.yaml").write_text(f"{text}_target_: a.B")
    with pytest.raises(SpecdecError, match="Hydra's own settings"):
        FileConfigSource("main", str(tmp_path)).load_config(name)


@pytest.mark.parametrize(
    "name", ["chores.Tidy", "chores.Drafter", "circle.A", "builtins.open", "specdec.__main__.main"]
)
def test_a_module_is_not_imported_unless_its_source_declares_the_class(modules, name):
    with pytest.raises(SpecdecError, match=name):
        check_named_classes(NGRAM | {"min_n": [{"_target_": name}]}, [])
    assert not Path("marker").exists()


@pytest.mark.parametrize("name", ["lab.Own", "lab.deep.Own", "lab.base.Base"])
def test_ones_own_class_is_made_at_any_depth(modules, name):
    node = {"_target_": "drafters.MixDrafter", "parts": [NGRAM, {"_target_": name, "max_n": 3}]}
    check_named_classes(node, [])
    assert "lab" not in sys.modules
    assert make(node, Drafter).name == " + ".join(make(p, Drafter).name for p in node["parts"])


@pytest.mark.parametrize(
    ("inner", "cause"),
    [
        ({"_target_": "builtins.open", "file": "marker", "mode": "w"}, "calls nothing else"),
        (
            {"_target_": "specdec.store.files.write_text", "path": "marker"},
            "nothing else",
        ),
        (NGRAM | {"_partial_": True}, "Remove _partial_"),
        (NGRAM | {"_args_": [1]}, "Remove _args_"),
        (NGRAM | {"min_n": "${oc.env:HOME}"}, r"not '\$\{oc.env:HOME\}'"),
    ],
)
def test_nothing_else_is_called_or_resolved(modules, inner, cause):
    with pytest.raises(SpecdecError, match=cause):
        make({"_target_": "drafters.MixDrafter", "parts": {"a": inner}}, Drafter)
    assert not Path("marker").exists()
