import csv
import json
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from markdown_it import MarkdownIt
from support.made_up_runs import write_run

import specdec
from specdec.analysis import read_summary
from specdec.analysis.methods import find_methods
from specdec.analysis.metrics import peers_definitions
from specdec.analysis.statistics import infer_ratio
from specdec.cli.main import main
from specdec.report import figures
from specdec.report.latex import latex_table
from specdec.report.markup import Table
from specdec.report.styles import STYLES

TWICE = [(1, 2)] * 4
AWKWARD = r"=SUM(A1) a_b 5% & $\x$ #{y} ~^ <i>|*z* [w] -- é"


@pytest.fixture
def report(tmp_path, capsys, monkeypatch):
    def run(*words, draws=False):
        with monkeypatch.context() as patch:
            if not draws:
                patch.setattr(figures, "FIGURES", ())
            status = main(["report", f"runs={tmp_path / 'runs'}", *words])
        if status:
            return capsys.readouterr().err
        return pd.read_csv(tmp_path / "runs/report/results.csv").set_index(["method", "task"])

    return run


def test_repeats_are_pooled_by_conversation(tmp_path, report):
    seconds = np.random.default_rng(0).uniform(1, 2, (12, 2)) * [1, 3]
    write_run(tmp_path / "runs/0", seconds)
    alone = report().loc["d, fixed 2", "All"]
    for seed in (1, 2):  # exact copies add no evidence
        write_run(tmp_path / f"runs/{seed}", seconds, config={"seed": seed})
    pooled = report().loc["d, fixed 2", "All"]
    assert (pooled.outputs, pooled.conversations, pooled.tokens_per_round) == (36, 12, 2)
    assert pooled.speedup == pytest.approx(seconds[:, 1].sum() / seconds[:, 0].sum(), rel=1e-5)
    assert pooled.speedup_low == alone.speedup_low < alone.speedup < pooled.speedup_high
    assert (pooled.timed_units, pooled.p) == (12, alone.p)


def test_any_run_can_be_the_baseline(tmp_path, report):
    write_run(tmp_path / "runs/slow", [(4, 5), (8, 5)], drafter="slow")
    write_run(tmp_path / "runs/fast", [(1, 5), (4, 5)], drafter="fast")
    for name in ("slow", tmp_path / "runs/slow", "slow, fixed 2"):
        found = report(f"baseline={name}").speedup
        assert list(found["fast, fixed 2"]) == [4, 2, 2.4]
        assert list(found["slow, fixed 2"]) == [1, 1, 1]
    assert "such as: fast, slow" in report("baseline=medium")


def test_a_slower_machine_makes_no_difference_between_methods(tmp_path, report):
    seconds = np.random.default_rng(0).normal([1, 1.5], 0.02, (2, 12, 2))
    write_run(tmp_path / "runs/0", seconds[0])
    write_run(tmp_path / "runs/1", seconds[1] * 1.2, width=3)
    write_run(tmp_path / "runs/2", seconds[1] * [0.6, 1.2], width=4)
    write_run(tmp_path / "runs/3", seconds[1] / 2, weights="q4")
    itself, alike, faster, unlike = report("baseline=0").query("pooled").itertuples()
    assert (alike.speedup, faster.speedup) == pytest.approx((1, 2), rel=0.02)
    assert (alike.speedup_low < 1 < alike.speedup_high, alike.p > 0.05) == (True, True)
    assert (1.5 < faster.speedup_low < 2 < faster.speedup_high, faster.p < 1e-6) == (True, True)
    assert unlike.speedup == pytest.approx(2, rel=0.02)
    assert np.isnan([itself.speedup_low, itself.p, unlike.speedup_low, unlike.p]).all()


@pytest.mark.parametrize(("batch_size", "units"), [(1, 40), (2, 5), (4, 3)])
def test_a_released_runs_interval_is_worked_out_again(tmp_path, batch_size, units):
    seconds = np.random.default_rng(0).uniform(1, 2, (40, 2))
    write_run(tmp_path / "a", seconds, batch_size=batch_size)
    stored = {"format_version": 1, "outputs": 40, "speedup_ci": [7, 8], "peak_memory_mb": 9}
    (tmp_path / "a/summary.json").write_text(json.dumps(stored))
    size = {1: 1, 2: 8, 4: 16}[batch_size]
    ours, plain = np.add.reduceat(seconds, range(0, 40, size)).T
    tokens = np.add.reduceat(np.full(40, 20), range(0, 40, size))
    found = infer_ratio(np.array([tokens, ours, tokens, plain]))
    for summary in (specdec.load_runs(tmp_path).runs.iloc[0], read_summary(tmp_path / "a")):
        assert (summary["timed_units"], summary["peak_memory_mb"]) == (units, 9)
        assert summary["speedup_ci"] == (pytest.approx(found[:2]) if units > 3 else None)


def test_the_peers_definitions_worked_by_hand(tmp_path):
    write_run(tmp_path / "a", [(1, 3), (3, 3)])
    generations = specdec.load_runs(tmp_path).generations
    found = peers_definitions(generations.assign(rounds=[5, 20]))
    assert list(found.values()) == pytest.approx(
        [(21 / 2 + 21 / 4) / (21 / 4 + 21 / 4), 40 / 25, 6 / 4, (4 + 1) / 2]
    )


@pytest.mark.parametrize("key", ["hardware", "model_revision", "prompt_hash", "kernel_version"])
@pytest.mark.parametrize("drafter", ["d", "other"])
def test_unlike_baselines_are_refused(tmp_path, report, key, drafter):
    write_run(tmp_path / "runs/0", TWICE)
    write_run(tmp_path / "runs/1", TWICE, drafter=drafter, **{key: "changed"})
    line = report()
    assert (line.count("\n"), key in line, "not comparable" in line) == (1, True, True)
    assert not (tmp_path / "runs/report").exists()


def test_unlike_baselines_can_be_reported_apart(tmp_path, monkeypatch):
    monkeypatch.setattr(figures, "FIGURES", ())
    for job in "01":
        write_run(tmp_path / job, TWICE, hardware=job)
    assert main(["report", f"runs={tmp_path}", "report.split=true"]) == 0
    assert len(list(tmp_path.glob("report/*/speedup.tex"))) == 2


def test_tasks_come_from_any_run_that_names_them_or_from_the_files(tmp_path, report):
    write_run(tmp_path / "runs/0", TWICE)
    write_run(tmp_path / "runs/1", TWICE, width=3, config={"data": {"tasks": {"A": ["a_1"]}}})
    assert list(report().loc["d, fixed 2"].index) == ["A", "b&c", "All"]

    shutil.rmtree(tmp_path / "runs")
    for name in ("x", "y"):
        options = {"prompt_hash": name, "config": {"data": {"path": f"data/{name}/p.txt"}}}
        write_run(tmp_path / "runs" / name, TWICE, categories=("", ""), **options)
    assert list(report().loc["d, fixed 2"].index) == ["x/p.txt", "y/p.txt", "All"]


def test_other_cost_tables_and_retrained_drafters_are_not_pooled(tmp_path):
    for job, (table, key) in enumerate(["ad", "bd", "be"]):
        options = {"costs": "foreign", "config": {"costs": f"t/{table}/costs.json"}}
        write_run(tmp_path / str(job), TWICE, drafter_key=key, **options)
    assert [m.setup[18:] for m in find_methods(specdec.load_runs(tmp_path))] == [
        "a/costs.json (hypothetical)",
        "b/costs.json (hypothetical) #1",
        "b/costs.json (hypothetical) #2",
    ]


def test_unlike_settings_get_rows_of_their_own(tmp_path):
    hot = {"sampling": {"temperature": 0.7}}
    write_run(tmp_path / "0", TWICE, config={"sampling": {"temperature": 0.0}})
    write_run(tmp_path / "1", TWICE, config=hot, accept="typical", lossy=True)
    write_run(tmp_path / "2", TWICE, config=hot, weights="q4", drafter="s", synthetic=True)
    assert [method.setup for method in find_methods(specdec.load_runs(tmp_path))] == [
        "d, fixed 2, temperature=0, weights=q8",
        "d, fixed 2, typical, temperature=0.7, weights=q8 (lossy)",
        "s, fixed 2, temperature=0.7, weights=q4 (not a real drafter)",
    ]


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("generations.jsonl", lambda data: data[:-9], "line 4 of generations.jsonl"),
        ("generations.jsonl", lambda data: data.split(b"\n", 1)[1], "should have 4 lines"),
        ("rounds.parquet", lambda data: data[:-9], "Parquet"),
        ("manifest.json", lambda data: data.replace(b": 1,", b": 9,", 1), "newer specdec"),
        ("config.yaml", lambda data: b"!!python/object/apply:os.getpid []", "python/object"),
    ],
)
def test_a_damaged_run_is_named(tmp_path, report, name, damage, cause):
    write_run(tmp_path / "runs/7", TWICE)
    file = tmp_path / "runs/7" / name
    file.write_bytes(damage(file.read_bytes()))
    line = report()
    assert (line.count("\n"), "runs/7" in line, cause in line) == (1, True, True)


def test_a_label_stays_text():
    table = Table("t", "c", ["Method", "x"], [[AWKWARD, "-0.5"], ["[b]", "-"]])
    cells = [t for t in MarkdownIt().enable("table").parse(table.markdown()) if t.type == "inline"]
    assert [(part.type, part.content) for part in cells[3].children] == [("text", AWKWARD)]
    latex = latex_table(table, STYLES["acl"])
    assert r"a\_b 5\% \& \$\textbackslash{}x\$ \#\{y\}" in latex
    assert "{[}b{]} & - \\\\ \\bottomrule" in " ".join(latex.split())


def test_a_whole_report(tmp_path, report):
    for job, (rate, width) in enumerate((r, w) for r in (0.5, 1) for w in (1, 3)):
        options = {"width": width, "config": {"drafter": {"acceptance": rate}}}
        write_run(tmp_path / f"runs/{job}", TWICE, drafter=AWKWARD, synthetic=True, **options)
    report("report.seen=b&c", draws=True)
    folder = tmp_path / "runs/report"
    assert len(list(folder.glob("*.png"))) == len(list(folder.glob("*.pdf"))) == 6
    header, first, *_ = csv.reader((folder / "speedup.csv").read_text().splitlines())
    assert header == ["Method", "a_1", "b&c†", "All"]
    assert first[0] == f"'{AWKWARD}, fixed 1, acceptance=0.5 (not a real drafter)"

    lines = specdec.load_runs(tmp_path / "runs").figure("speedup_by_depth").axes[0].lines
    _, perfect = (line.get_ydata() for line in lines if line.get_linestyle() == "--")
    assert list(perfect) == pytest.approx([20 / 12, 30 / 14, 40 / 16])


def test_report_does_not_load_mlx(tmp_path):
    write_run(tmp_path / "a", TWICE)
    code = "import sys, specdec.cli.main as m; print(m.main(sys.argv[1:]), 'mlx' in sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", code, "report", f"runs={tmp_path}"])
    assert output.endswith(b"\n0 False\n")


def test_unfinished_and_earlier_runs_are_left_out(tmp_path):
    for name in ("10", "2", "2/earlier-1", "3"):
        write_run(tmp_path / name, TWICE)
    (tmp_path / "3/summary.json").unlink()
    runs = specdec.load_runs(tmp_path)
    assert list(runs.runs.run) == ["2", "10"]
    assert (len(runs.generations), len(runs.rounds)) == (8, 80)
    first = json.loads((tmp_path / "2/generations.jsonl").read_text().split("\n")[0])
    assert runs.generations.tokens[0] == first["tokens"]
