"""The kinds of file that 0.2.0 was the first to store open whole, and are used."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from released.checks import NO_TUNING, SHORT, assert_holds, lossless
from released.home import (
    counters,
    edit,
    files_in,
    outputs_of,
    read_json,
    read_lines,
    rounds_of,
    write_lines,
)
from released.releases import TARGET, V0_1, V0_2

import drafters
import specdec

STORED, COPY = V0_2.stored, Path(V0_2.copy)


def drafting(target, drafter):
    result = specdec.generate(
        target, "abc", drafter=drafter, gate=specdec.FixedGate(3), max_tokens=24
    )
    assert sum(round.accepted for round in result.rounds) >= 4
    return result


def assert_same_figures(report, name):
    """Printed tables now have short names, while results.csv keeps the released ones."""
    stored = pd.read_csv(STORED / "report" / name)
    found = pd.read_csv(Path(report, name))
    assert set(stored) <= set(found)
    stored = stored.drop(columns="Method", errors="ignore")
    pd.testing.assert_frame_equal(found[list(stored)], stored, rtol=1e-4)


def test_a_report_gives_the_released_figures_and_knows_its_own_files(shell, blank_figures):
    for name in ("served.csv", "rejections.csv"):  # which are of other reports
        (COPY / "report" / name).unlink()
    edited = COPY / "report/acceptance.csv"
    edited.write_text("my own figures\n")
    shell(f"specdec report runs={COPY}/run output_dir={COPY}/report")
    for name in ("results.csv", "acceptance.csv"):
        assert_same_figures(COPY / "report", name)
    (kept,) = (COPY / "report/earlier-1").iterdir()
    assert (kept.name, kept.read_text()) == (edited.name, "my own figures\n")


@pytest.mark.parametrize(("job", "table"), [("served", "served"), ("compared", "rejections")])
def test_traffic_and_rejections_give_the_released_figures(shell, blank_figures, job, table):
    shell(f"specdec report runs={COPY / job} output_dir=out")
    assert_same_figures("out", f"{table}.csv")


def test_a_compared_arm_reruns_alone(shell):
    shell(f"specdec run {COPY}/compared/1/config.yaml output_dir=again")
    assert outputs_of("again") == outputs_of(COPY / "compared/1")
    assert rounds_of("again") == rounds_of(COPY / "compared/1")


def contents(folder):
    return {file.name: file.read_bytes() for file in Path(folder).iterdir() if file.is_file()}


@pytest.mark.parametrize("job", ["run", "compared/0", "trace", "rotated"])
def test_the_same_command_loses_nothing_of_its_job(shell, job):
    """A job starts again if the source of its drafter has changed since the release."""
    command = V0_2.command(job.removesuffix("/0"))
    shell(command, *([] if job == "rotated" else ["skip_finished=true"]))
    kept = contents(earlier if (earlier := COPY / job / "earlier-1").exists() else COPY / job)
    assert kept.items() >= contents(STORED / job).items()


def test_checksums_show_an_edited_file(shell):
    edit(COPY / "pairs-trace/trace.json", drafter="edited")
    shell(V0_2.command("pairs-trace"), "skip_finished=true")
    assert read_json(COPY / "pairs-trace/earlier-1/trace.json")["drafter"] == "edited"


def test_the_digests_of_inputs_show_changed_prompts(shell):
    rows = read_lines("few.jsonl")
    write_lines(Path("few.jsonl"), [row | {"turns": [row["turns"][0] * 2]} for row in rows])
    shell(V0_2.command("pairs-trace"), "skip_finished=true")
    moved = contents(COPY / "pairs-trace/earlier-1")
    assert moved.items() >= contents(STORED / "pairs-trace").items()


def test_a_trained_small_model_drafts_and_its_answers_train_another(shell, hub, tiny, monkeypatch):
    monkeypatch.setenv("HOME", str(hub))  # its config names the small model's folder from ~
    drafting(tiny, drafters.ModelDrafter(COPY / "model"))
    before = files_in(answers := COPY / "model/answers")
    options = f"data.path=prompts.jsonl data.limit=10 max_tokens=12 train.answers={answers}"
    shell(f"specdec train target.path={TARGET} drafter=mtp {options} output_dir=new")
    assert files_in(answers) == before
    assert (
        read_json("new/training.json")["data"] == read_json(STORED / "model/training.json")["data"]
    )


def test_a_trace_gives_a_gate_the_text_and_the_entropies():
    seen = []

    class Reading(specdec.Gate):
        def plan(self, situation):
            (candidate,) = situation.candidates
            seen.append((list(candidate.tokens), candidate.entropy))
            return [0]

    specdec.replay(specdec.load_trace(STORED / "trace"), Reading(1))
    first = read_json(STORED / "trace/trace.json")["outputs"][0]
    assert (first["prompt"] + first["tokens"][:1], pytest.approx(first["entropy"][0])) in seen


def test_a_mixs_trace_opens_and_calibrates_a_mix(shell):
    frame = specdec.load_trace(STORED / "mix-trace").frame()
    assert_holds(frame, pd.read_parquet(STORED / "mix-trace/trace.parquet"))
    mix = f"drafter=mix drafter@drafter.parts.second=model drafter.calibration={COPY}/mix-trace"
    shell(f"specdec run target.path={TARGET} {mix} data.limit=1 output_dir=out", SHORT, NO_TUNING)
    assert lossless("out")[1].accepted.any()


def test_a_recommendation_runs_by_its_command_and_by_its_config(shell):
    command = read_json(STORED / "recommended/recommendation.json")["command"]
    text = shell(command, "prompt=abc", NO_TUNING)
    assert shell(f"specdec generate {COPY}/recommended/config.yaml prompt=abc", NO_TUNING) == text
    assert text.strip()


@pytest.mark.slow
def test_a_new_recommendation_replaces_a_stored_one(shell):
    shell(V0_2.command("recommended"), "recommend.seconds=1")
    stored, new = (read_json(f / "recommended/recommendation.json") for f in (STORED, COPY))
    assert new.keys() >= stored.keys()
    assert new["best"].keys() >= stored["best"].keys()
    assert new != stored


def test_an_export_drafts_and_is_known_to_its_command(shell, tiny):
    before = drafting(tiny, drafters.Eagle3Drafter(COPY / "exported"))
    shell(V0_2.command("exported"))
    after = drafting(tiny, drafters.Eagle3Drafter(COPY / "exported"))
    assert counters(after.rounds) == counters(before.rounds)


def test_a_graph_gives_its_models_logits(shell):
    graph, model = (specdec.load_target(folder) for folder in (COPY / "graph", "narrow-model"))
    expected = np.array(model.logits([1, 2, 3, 4]))
    assert np.array(graph.logits([1, 2, 3, 4])) == pytest.approx(expected, abs=0.01)
    shell(V0_2.command("graph"))


def test_a_rotated_model_gives_its_logits_and_takes_the_originals_drafter(path):
    target = specdec.load_target(STORED / "rotated", kernels=path)
    stored = read_json(STORED / "rotated_logits.json")
    assert target.logits([1, 2, 3, 4])[-1].tolist() == pytest.approx(stored, abs=0.1)
    drafting(target, drafters.MtpDrafter(V0_1.stored / "mtp"))


@pytest.mark.cpu_only("a GPU rounds some weights the other way")
def test_cached_statistics_calibrate_a_model(shell, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    cached = shutil.copytree(STORED / "calibration", tmp_path / "cache/specdec/calibration")
    before = files_in(cached)
    logits = specdec.load_target(TARGET, weights="q4-calibrated").logits([1, 2, 3, 4])[-1]
    assert files_in(cached) == before
    assert logits.tolist() == pytest.approx(read_json(STORED / "calibrated_logits.json"), abs=0.1)
