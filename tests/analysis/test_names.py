"""A method has the name that a person would write, and it says what ran."""

import pandas as pd
import pytest
from support.made_up_runs import write_run

import specdec
from specdec.analysis.methods import find_methods
from specdec.cli.main import main
from specdec.report import figures

TWICE = [(1, 2)] * 4
SMALL = {"_target_": "drafters.ModelDrafter", "path": "org/small"}


@pytest.fixture
def methods(tmp_path):
    def find(*runs, **options):
        for number, run in enumerate(runs):
            write_run(tmp_path / str(number), TWICE, **run)
        return find_methods(specdec.load_runs(tmp_path), **options)

    return find


def labels(methods):
    return [method.label for method in methods]


def test_a_name_has_only_what_tells_it_from_the_others(methods):
    mix = "ngram, or small-model q4-calibrated+embed_tokens:q8, reading 128"
    found = methods(
        {"drafter": mix, "config": {"drafter": {"parts": {"second": SMALL}}}},
        {"drafter": "mtp", "gate": "cost"},
        {"drafter": "medusa", "width": 4},
        {"drafter": "medusa", "gate": "cost", "width": 4},
        {"drafter": "eagle3", "gate": "cost", "width": 4},
        {"drafter": "eagle3", "gate": "cost", "width": 8},
        {"drafter": "small q8", "config": {"drafter": SMALL}},
        {"drafter": "tiny q8", "config": {"drafter": SMALL | {"path": "org/tiny"}}},
        {"drafter": "My own drafter"},
    )
    assert labels(found) == [
        *("N-gram + small model", "MTP", "Medusa, fixed 4", "Medusa, cost"),
        *("EAGLE-3, width=4", "EAGLE-3, width=8", "Small model, small", "Small model, tiny"),
        "My own drafter",
    ]
    assert found[0].setup == f"{mix}, fixed 2"


def test_targets_and_temperatures_are_groups_whose_methods_share_names(methods):
    runs = [
        {"drafter": "mtp", "model": f"org/{model}", "model_revision": model, "drafter_key": model}
        | {"config": {"sampling": {"temperature": heat}, "drafter": {"path": f"{model}-head"}}}
        for model in "AB"
        for heat in (0, 1)
    ]
    found = methods(*runs, names={"B": "Big"}, order=["Big"])
    assert labels(found) == ["MTP, Big, T=0", "MTP, Big, T=1", "MTP, A, T=0", "MTP, A, T=1"]
    assert {method.name for method in found} == {"MTP"}


def test_a_model_that_was_moved_is_one_target(methods):
    assert labels(methods({"model": "here/m"}, {"model": "there/n"})) == ["d"]


TREES = {"gate": "fixed 2, tree of 16", "config": {"gate": {"width": 2, "nodes": 16}}}


@pytest.mark.parametrize(
    ("run", "setup"),
    [
        (TREES | {"columns": {"rows": 17}}, "d, fixed 2, tree of 16"),
        (TREES | {"columns": {"rows": 6}}, "d, fixed 2, tree of 5"),
        (TREES, "d, fixed 2, as chains"),
        (TREES | {"columns": {"rows": 9, "scratch": 6.0}}, "d, fixed 2, as chains"),
        (TREES | {"gate": "eagle2"}, "d, eagle2, as chains"),
        (TREES | {"gate": "cost"}, "d, cost"),
        ({"columns": {"rows": 8}}, "d, fixed 2, tree of 7"),  # the drafter's own
        ({"width": 8, "columns": {"drafted": 3, "rows": 4}}, "d, fixed 8, at most 3 deep"),
        ({"accept": "typical", "lossy": True}, "d, fixed 2, typical, as match"),
        (
            {"accept": "mine", "lossy": True, "fields": {"comparable": False}},
            "d, fixed 2, mine (lossy)",
        ),
    ],
)
def test_a_setup_is_what_the_records_show(methods, run, setup):
    assert [method.setup for method in methods(run)] == [setup]


def test_a_batch_that_was_never_filled_says_so(methods):
    found = methods({"batch_size": 4}, {"batch_size": 32})
    assert [method.group for method in found] == ["batch_size=4", "batch_size=32 (filled to 4)"]


def test_names_and_order_from_the_command_line(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(figures, "FIGURES", ())
    for job, (drafter, width) in enumerate([("ngram", 2), ("ngram", 3), ("mtp", 2)]):
        write_run(tmp_path / str(job), TWICE, drafter=drafter, width=width)
    words = "report.names={ngram:Prompt lookup,a_1:Chat}", "report.names.mtp=Ours, v2"
    words += "report.order=[mtp,1,'b&c']", "report.seen=a_1", "baseline=mtp, fixed 2"
    assert main(["report", f"runs={tmp_path}", *words]) == 0
    table = pd.read_csv(tmp_path / "report/speedup.csv")
    assert list(table) == ["Method", "b&c", "Chat†", "All"]
    assert list(table.Method) == ["Ours, v2", "Prompt lookup, fixed 3", "Prompt lookup, fixed 2"]

    for word, cause in [
        ("report.order=Medusa", "Choose from: N-gram, fixed 2;"),
        ("report.names={medusa:M}", "'medusa', which is no method"),
        ("report.names={mtp:null}", "gives each old name a new one"),
        ("baseline=ngram", "names several"),
        ("report.style=cvpr", "Choose acl or icml or neurips"),
    ]:
        capsys.readouterr()
        assert main(["report", f"runs={tmp_path}", word]) == 1
        error = capsys.readouterr().err
        assert (cause in error, error.count("\n")) == (True, 1), error


def test_each_part_of_a_split_report_takes_the_names_that_it_has(tmp_path, monkeypatch):
    monkeypatch.setattr(figures, "FIGURES", ())
    for drafter in ("mtp", "ngram"):
        write_run(tmp_path / drafter, TWICE, drafter=drafter, hardware=drafter)
    reports = specdec.write_report(tmp_path, split=True, names={"mtp": "Ours"}, order=["Ours"])
    assert [report.tables[0].rows[1][0] for report in reports] == ["Ours", "N-gram"]
