"""The examples in the docs of 0.1.0, from their frozen copies."""

import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from released.checks import NO_TUNING, SHORT, lossless, plain_text
from released.home import (
    counters,
    outputs_of,
    read_json,
    read_lines,
    rounds_of,
    write_lines,
)
from released.releases import SMALL, TARGET, V0_1
from support.tiny import write_checkpoint

import drafters
import specdec

INFERRED = ["speedup_low", "speedup_high", "p", "adjusted_p"]
EXAMPLES, STORED, commands = V0_1.examples, V0_1.stored, V0_1.commands


def test_readme_commands(shell, blank_figures):
    generate, sweep, report = commands("readme")
    large = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
    expected = plain_text(large, "q4-calibrated", "Why is the sky blue?")
    assert shell(generate, SHORT, NO_TUNING) == expected
    shell(sweep, SHORT)
    runs = specdec.load_runs("sweep").runs
    assert runs[["run", "drafter", "identical"]].to_numpy().tolist() == [
        ["0", "ngram", 1],
        ["1", "mtp", 1],
    ]
    shell(report)
    assert re.search(r"(?s)ngram, cost.*mtp, cost", Path("sweep/report/speedup.md").read_text())


def test_generating_in_python(python):
    names = python("readme_1")
    target, result = names["target"], names["result"]
    assert names["printed"] == result.text + "\n"
    assert result.tokens == specdec.generate(target, "Why is the sky blue?", max_tokens=64).tokens

    names = python("python_1")
    first = (
        f"{result.text} {len(result.tokens)} {len(names['result'].rounds)} {result.finish_reason}"
    )
    sampled = specdec.generate(target, "Name three rivers.", temperature=0.7, seed=1)
    assert names["printed"] == f"{first}\n{sampled.text}"

    results = python("python_2", specdec=specdec, target=target)["results"]
    alone = [specdec.generate(target, p) for p in ("Why do cats purr?", "Name a river.")]
    assert [r.tokens for r in results] == [r.tokens for r in alone]


def test_the_pass(python, tmp_path):
    target = specdec.load_target(write_checkpoint(tmp_path / "deep", num_hidden_layers=11))
    names = python("python_3", specdec=specdec, target=target)
    assert names["printed"] == "(3, 64) (3, 64)\n"
    assert names["shown"][0].shape == (3, 64)
    whole, cache = np.array(target.logits([1, 2, 3, 4, 6, 7])), names["cache"]
    assert np.array(names["output"].logits[2]) == pytest.approx(whole[-2], abs=1e-3)

    target.forward([specdec.Rows(cache, [8, 9])])
    cache.rollback()
    (output,) = target.forward([specdec.Rows(cache, [7])], taps=[-1])
    assert np.array(output.logits[0]) == pytest.approx(whole[-1], abs=1e-3)
    assert output.taps[-1].tolist() == target.embed([7]).tolist()


def test_a_drafter_with_no_weights(shell, python):
    names = python("your-own-drafter_2")
    result, prompt = names["result"], "List the multiplication table of 3."
    assert result.tokens == specdec.generate(names["target"], prompt).tokens
    shell(
        commands("your-own-drafter")[0], "max_tokens=32", "gate=fixed", NO_TUNING, "output_dir=out"
    )
    run, rounds = lossless("out")
    assert (run.drafter, run["config.drafter.min_count"]) == ("PairDrafter", 2)
    assert rounds.drafted.any()


def test_a_learned_drafter(shell):
    _, train, run = commands("your-own-drafter")
    options = "max_tokens=24", "train.batch_tokens=64", "train.epochs=4", "train.learning_rate=0.03"
    trained = shell(train, *options)
    hinted = re.search(r"(\+*drafter\S*=\S+\s*)+$", trained)[0]
    shell(f"specdec run target=smollm2-135m data.limit=1 {hinted}", SHORT, "output_dir=hinted")
    assert lossless("hinted")[0]["config.drafter.path"] == "cell"
    record = read_json("cell/training.json")
    assert record["evaluations"][-1]["by_position"][0] > 0.08  # chance is 1 in 64
    assert shell("specdec train cell/config.yaml output_dir=cell") == trained
    shell(run, SHORT, "output_dir=out")
    assert lossless("out")[0].drafter == "CellDrafter"

    cell, target = sys.modules["cell"].CellDrafter, specdec.load_target(SMALL)
    specdec.check_drafter(cell("cell"), target)
    prompts = [line["prompt"] for line in read_lines("prompts.jsonl")[:8]]
    specdec.train(fresh := cell(), target, prompts, "again", max_tokens=12, epochs=4)
    first, second = (
        specdec.generate(target, "abc", drafter=d, gate=specdec.FixedGate(2), max_tokens=16)
        for d in (fresh, cell("again"))
    )
    assert counters(first.rounds) == counters(second.rounds)
    assert first.rounds[0].drafted == 2


def test_gates(shell, python):
    tree, streak = commands("gates")
    shell(tree, SHORT, NO_TUNING, "data.limit=2", "target.weights=q4", "output_dir=tree")
    _, rounds = lossless("tree")
    assert (rounds.width.max(), rounds.rows.max()) == (4, 25)

    assert issubclass(python("gates_2")["StreakGate"], specdec.Gate)
    shell(streak, "max_tokens=32", NO_TUNING, "output_dir=streak")
    run, rounds = lossless("streak")
    assert run.gate == "StreakGate"
    assert list(rounds["gate.streak"] > 0) == list(rounds.accepted > 0)
    assert rounds.width.max() > 1


def test_trace_and_replay(shell, python):
    trace, replay, report = commands("replay")
    shell(trace, SHORT)
    shell(replay)
    replays = specdec.load_runs("replays").replays
    assert list(replays.gate) == [g for g in ("cost", "reference", "heuristic") for _ in range(3)]
    assert list(replays.costs[:3]) == ["measured", "published", "written"]
    shell(report)
    table = pd.read_csv("replays/report/replays.csv")
    assert (len(table), {"cost", "reference", "heuristic"} - set(table)) == (3, set())

    names = python("replay_1")
    assert names["result"].oracle_speedup == pytest.approx(replays.oracle_speedup[1])
    assert names["result"].summary()["tokens_per_round"] == replays.tokens_per_round[1]
    assert names["frame"].prompt_id.nunique() == 8
    assert float(names["printed"].split()[-1]) > 0


def test_reports_of_stored_runs_give_the_released_figures(shell, request):
    shutil.copytree(STORED / "run", "experiments/records/drafters")
    shutil.copytree(STORED / "replay", "experiments/records/drafters/replay")
    against_plain, against_mtp = commands("reports")
    shell(against_plain)
    for file in (STORED / "report").iterdir():
        stored, found = pd.read_csv(file), pd.read_csv(f"report/{file.name}")
        # The release's intervals and tests did not keep their level, and are worked out anew.
        # Printed tables now have short names, while results.csv keeps the released ones.
        assert set(stored) <= set(found)
        stored = stored.drop(columns=[*INFERRED, "Method", "Drafter"], errors="ignore")
        pd.testing.assert_frame_equal(found[list(stored)], stored, rtol=1e-4)
    tables = "speedup tokens_per_round overview significance acceptance definitions replays"
    figures = "verify_cost round_time acceptance_by_position gate_width"
    files = {f"{name}.{kind}" for name in tables.split() for kind in ("tex", "md", "csv")}
    files |= {f"{name}.{kind}" for name in figures.split() for kind in ("pdf", "png")}
    assert files | {"report.md", "report.tex"} <= {file.name for file in Path("report").iterdir()}

    request.getfixturevalue("blank_figures")
    shell(against_mtp)
    ngram, mtp = (read_json(STORED / run / "summary.json") for run in ("run", "run/mtp"))
    ratio = ngram["tokens_per_second"] / mtp["tokens_per_second"]
    assert f"{ratio:.2f} (" in Path("against-mtp/speedup.md").read_text()


def test_a_sweep_and_its_analysis(shell, python, blank_figures, tmp_path, monkeypatch):
    sweep, report, rerun, _ = commands("sweeps")
    shell(sweep)
    shell(report)
    assert {"speedup_by_depth", "depth_by_acceptance"} <= {
        file.stem for file in Path("depths/report").glob("*.png")
    }
    shell(rerun, "output_dir=again")
    assert (outputs_of("again"), rounds_of("again")) == (
        outputs_of("depths/0"),
        rounds_of("depths/0"),
    )

    shutil.copytree("depths", "experiments/records/depth")
    runs = python("reports_1")["records"].runs
    rates = runs.set_index(["config.drafter.acceptance", "config.gate.width"]).tokens_per_round
    assert rates[0.5, 1] < rates[0.9, 1] < rates[0.9, 2] < rates[0.9, 4]

    monkeypatch.chdir(tmp_path / "depths")
    names = python("notebook_sweep")
    assert names["speedups"].to_numpy().ravel().tolist() == list(runs.speedup)
    assert len(names["predicted"]) == 8
    assert list(names["shown"][-1].index) == [1, 2, 3, 4, 5]  # the counts of rows


def test_the_slurm_options_compose(shell):
    *_, slurm = commands("sweeps")
    printed = shell(slurm.replace("-m", "--cfg hydra", 1).replace("cost,reference", "cost"))
    assert "SlurmLauncher" in printed
    assert {"cpus_per_task: 8", "timeout_min: 120"} <= {
        line.strip() for line in printed.split("\n")
    }


@pytest.fixture
def notebook(python, tmp_path, monkeypatch):
    """Runs one from `notebooks/`, with the stored run and trace in place of the paper's."""
    shutil.copytree(STORED / "run", "experiments/records/drafters")
    shutil.copytree(STORED / "trace", "experiments/records/gates/mtp-trace")
    (folder := tmp_path / "notebooks").mkdir()
    (folder / "HuggingFaceTB").symlink_to(tmp_path / "HuggingFaceTB")
    monkeypatch.chdir(folder)
    return python


def test_the_tour_notebook(notebook):
    names = notebook("notebook_tour")
    result, rounds, runs, _ = names["shown"]
    assert "Identical: True" in names["printed"]
    assert "accepted" in result._repr_html_()
    assert list(rounds.accepted) == [round.accepted for round in result.rounds[:8]]
    assert list(runs.drafter) == ["ngram", "mtp"]
    assert names["times"].shape == (2, 3)


def test_the_gate_notebook(notebook):
    names = notebook("notebook_gate")
    halves = [set(names[half].frame().prompt_id) for half in ("design", "judge")]
    assert sorted(map(len, halves)) == [1, 2]
    assert halves[0].isdisjoint(halves[1])
    speedups = names["shown"][-1]
    assert list(speedups) == ["measured", "m1-max", "1-or-64"]
    assert list(speedups.index) == ["fixed 3", "reference", "cost", "chance"]
    assert (speedups > 0).all(axis=None)
    rates = [
        specdec.replay(names["design"], names["ChanceGate"](floor)).summary()["tokens_per_round"]
        for floor in (0.0, 1.0)
    ]
    assert rates[0] > rates[1] == 1


def test_written_cost_tables(shell):
    prices = specdec.CostTable.load(EXAMPLES / "costs_1.yaml").prices("ngram")
    assert [prices.verify(rows, 100) for rows in (1, 10, 32)] == [20, 42, 120]
    assert prices.draft(4, 100) == pytest.approx(8)
    expected = (1 + 0.6 + 0.6**2 + 0.6**3) * 20 / (6 + 24)
    assert specdec.expected_speedup(0.6, 3, prices) == pytest.approx(expected)

    shell("specdec replay trace=stored/trace output_dir=roof", f"costs={EXAMPLES}/costs_2.yaml")
    roofline = read_json("roof/costs.json")
    (curve, *_) = roofline["verify_ms"].values()
    assert roofline["kind"] == "estimate"
    assert 0 < curve["1"] < curve[max(curve, key=int)]


def test_learned_drafters(shell):
    generate, run = commands("drafters")
    text = shell(generate, SHORT, NO_TUNING, "output_dir=mtp")
    assert text == plain_text(TARGET, "q8", "What is 15% of 240?")
    assert any(round["drafted"] for round in read_json("mtp/generation.json")["rounds"])
    shell(run, SHORT, NO_TUNING, "data.limit=3", "output_dir=dflash")
    row, rounds = lossless("dflash")
    assert (row.drafter, row.weights) == ("dflash", "q4-calibrated")
    assert rounds.drafted.any()


def test_training(shell):
    train, run, *shipped = commands("training")
    shell(train, "max_tokens=12")
    shell(run, SHORT, NO_TUNING, "data.limit=2", "output_dir=out")
    assert lossless("out")[0].drafter == "mtp"
    written = {"mtp.safetensors", "config.json", "README.md", "training.json", "config.yaml"}
    assert written | {"answers"} <= {file.name for file in Path("my-mtp").iterdir()}

    write_lines(Path("prompts/train.jsonl"), read_lines("few.jsonl"))
    for line in shipped:
        shell(line, "max_tokens=8", "train.taps=[0]")  # the tiny model has two layers
    mtp, dflash2 = (read_json(f"{kind}/training.json") for kind in ("mtp", "dflash2"))
    assert mtp["data"] == dflash2["data"]
    assert [file.parent for file in Path().glob("outputs/*/answers.json")] == [
        Path("outputs/smollm2-360m-answers")
    ]
    target, gate = specdec.load_target(TARGET), specdec.FixedGate(2)
    for drafter in (drafters.MtpDrafter("mtp"), drafters.DFlash2Drafter("dflash2")):
        result = specdec.generate(target, "abc", drafter=drafter, gate=gate, max_tokens=4)
        assert result.rounds[0].drafted == 2


def test_weight_formats(shell):
    mixed, quantize, generate = commands("weights")
    assert shell(mixed, SHORT, NO_TUNING) == plain_text(SMALL, mixed.rpartition("=")[2], "Hi")
    shell(quantize)
    assert shell(generate, SHORT, NO_TUNING) == plain_text(SMALL, "lut4", "Hi")


@pytest.mark.parametrize("line", commands("targets"), ids=["default", "named"])
def test_checking_a_machine(shell, line):
    shell(line, "max_tokens=8", NO_TUNING, "output_dir=out")
    record = read_json("out/check.json")
    assert (record["weights"], record["identical"]) == ("q4-calibrated", 1)


def test_named_sets_of_prompts(shell):
    gsm8k, spec_bench = commands("prompts")
    write_lines(Path("test.jsonl"), [{"question": "ab" * n, "answer": "1"} for n in range(1, 23)])
    questions = [{"question_id": 7, "category": "rag", "turns": ["abc", "def"]}]
    write_lines(Path("question.jsonl"), questions)
    quick = "drafter=ngram", "max_tokens=2", NO_TUNING
    shell(gsm8k, *quick, "data.path=test.jsonl", "output_dir=sets/a")
    shell(spec_bench, *quick, "output_dir=sets/b")
    assert list(specdec.load_runs("sets").generations.task) == ["GSM8K"] * 20 + ["RAG"] * 2
