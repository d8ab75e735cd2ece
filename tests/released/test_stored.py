"""What every release stored opens whole, by the ways that its docs give."""

from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name

import pandas as pd
import pytest
import yaml
from released.checks import assert_holds
from released.home import counters, edit, files_in, outputs_of, read_json, read_lines, rounds_of
from released.releases import HERE, TARGET, V0_1, V0_2
from support.tiny import write_checkpoint

import specdec

MACHINE = ("hardware", "device", "mlx", "kernels", "threads")
SOFTWARE = ("versions", "kernel_version", "exact", "source_digest", "code_digest")
FINISHED_RUNS = {
    V0_1.version: ["run", "run/mtp"],
    V0_2.version: ["compared/0", "compared/1", "run", "run/mtp"],
}


def test_the_fixtures_are_small_and_name_no_local_path(release):
    files = files_in(release.stored)
    assert sum(len(data) for _, data in files.values()) < 600_000
    for file, (_, data) in files.items():
        for place in (b"/home/", b"/Users/", b"/root/", b"/tmp/", bytes(HERE)):
            assert place not in data, file


@pytest.mark.parametrize(
    ("release", "job", "version"),
    [(V0_1, "run", 1), (V0_1, "replay", 2), (V0_2, "run", 2)],
    ids=str,
)
def test_a_cost_table_gives_each_of_its_prices(release, job, version):
    stored = read_json(file := release.stored / job / "costs.json")
    assert stored["format_version"] == version
    table = specdec.CostTable.load(file)
    for drafter, curves in stored["draft_ms"].items():
        prices = table.prices(drafter)
        for price, points in [(prices.verify, stored["verify_ms"]), (prices.draft, curves)]:
            for context, curve in points.items():
                assert {size: price(int(size), int(context)) for size in curve} == curve
        context = int(min(curves))
        for sequences, factor in stored["draft_batch_factor"].get(drafter, {}).items():
            together = prices.draft(1, context, int(sequences))
            assert together == pytest.approx(factor * prices.draft(1, context))


def test_a_measured_table_serves_on_its_own_machine_alone(shell, release):
    shell(f"specdec tune target.path={TARGET} drafter=none output_dir=tuned")
    here, key = (
        read_json(f"{folder}/costs.json")["key"] for folder in ("tuned", f"{release.copy}/run")
    )
    assert here["model_revision"] == key["model_revision"]
    edit(f"{release.copy}/run/costs.json", key=key | {name: here[name] for name in MACHINE})
    run = f"{release.copy}/run"
    shell(f"specdec run {run}/config.yaml costs={run}/costs.json output_dir=again")
    assert read_json("again/manifest.json")["costs"] == "measured"
    assert rounds_of("again") == rounds_of(f"{release.copy}/run")

    edit(f"{release.copy}/run/costs.json", key=key | {"hardware": "another"})
    table, target = (
        specdec.CostTable.load(f"{release.copy}/run/costs.json"),
        specdec.load_target(TARGET),
    )
    with pytest.raises(specdec.SpecdecError, match="hardware"):
        specdec.generate(target, "abc", costs=table)
    assert specdec.generate(target, "abc", costs=table.as_foreign(), max_tokens=2).tokens


def test_load_runs_gives_all_that_the_files_hold(release):
    records = specdec.load_runs(release.stored)
    assert list(records.runs.run) == FINISHED_RUNS[release.version]  # and not the unfinished one
    assert list(records.replays.run) == ["replay"]
    for frame in (records.runs, records.replays):
        for _, row in frame.iterrows():
            folder = release.stored / row.run
            stored = {"config": yaml.safe_load((folder / "config.yaml").read_text())}
            for file in (folder / "summary.json", *folder.glob("manifest.json")):
                stored |= read_json(file)
            if release is V0_1 and "speedup_ci" in stored:
                too_narrow = stored.pop("speedup_ci")  # a bootstrap over five prompts
                assert row.speedup_ci[0] < too_narrow[0] < too_narrow[1] < row.speedup_ci[1]
            assert_holds(row.to_frame().T, pd.json_normalize(stored))
    for run in records.runs.run:
        generations = pd.DataFrame(read_lines(release.stored / run / "generations.jsonl"))
        assert_holds(records.generations[records.generations.run == run], generations)
        rounds = pd.read_parquet(release.stored / run / "rounds.parquet")
        assert_holds(records.rounds[records.rounds.run == run], rounds)
    assert {"task", "identical", "looped", "new_tokens", "rounds"} <= set(records.generations)
    assert not {"tokens", "text"} & set(
        specdec.load_runs(release.stored, outputs=False).generations
    )


def test_a_saved_config_reruns_on_any_machine(shell, release):
    costs = f"costs={release.copy}/run/costs.json foreign_costs=true"
    shell(f"specdec run {release.copy}/run/config.yaml {costs} output_dir=again")
    for part in (".", "mtp"):
        assert outputs_of(f"again/{part}") == outputs_of(f"{release.copy}/run/{part}")
        assert rounds_of(f"again/{part}") == rounds_of(f"{release.copy}/run/{part}")


@pytest.mark.parametrize(
    ("release", "job"),
    [(V0_1, job) for job in ("run", "trace", "mtp", "dflash2", "cell")]
    + [(V0_2, "pairs-trace")],  # the others name our own drafters' source, which may change
    ids=str,
)
def test_the_same_command_knows_its_finished_job(shell, job, release):
    before = files_in(folder := f"{release.copy}/{job}")
    skip = ["skip_finished=true"] if job in ("run", "trace", "pairs-trace") else []
    shell(release.command(job), *skip)
    after = files_in(folder)
    assert {file: data for file, (_, data) in after.items()} == {
        file: data for file, (_, data) in before.items()
    }
    assert all(after[file] == before[file] for file in before if file.suffix == ".safetensors")


def test_another_command_is_refused_a_stored_run(shell, cli, release):
    before = files_in(f"{release.copy}/run")
    done = cli(*release.command("run").split()[1:], "seed=1", defaults=False)
    assert (done.status, done.err.count("\n")) == (1, 1)
    assert files_in(f"{release.copy}/run") == before


def test_an_unfinished_run_resumes_from_its_journal(shell, release):
    folder = Path(f"{release.copy}/unfinished-run")
    shell(f"specdec run {folder}/config.yaml output_dir=whole")
    here = read_json("whole/manifest.json")  # only the same machine and versions may resume
    recorded = read_json(folder / "manifest.json").keys() & {*MACHINE, *SOFTWARE}
    edit(folder / "manifest.json", **{name: here[name] for name in recorded})
    shell(release.command("unfinished-run"))

    begun = release.stored / "unfinished-run"
    lines, rounds = (
        read_lines(begun / "generations.jsonl"),
        pd.read_parquet(begun / "rounds.parquet"),
    )
    records = specdec.load_runs(folder)
    assert 0 < len(lines) < len(records.generations)
    assert_holds(records.generations.head(len(lines)), pd.DataFrame(lines))  # with their times
    assert_holds(records.rounds.head(len(rounds)), rounds)
    assert rounds["gate.streak"].any()
    assert (outputs_of(folder), rounds_of(folder)) == (outputs_of("whole"), rounds_of("whole"))
    assert not {"journal.jsonl", "learned.safetensors"} & {file.name for file in folder.iterdir()}


def test_an_unfinished_run_from_another_machine_is_kept_aside(shell, release):
    folder = Path(f"{release.copy}/unfinished-run")
    edit(folder / "manifest.json", hardware="another")
    before = {file.name: file.read_bytes() for file in folder.iterdir()}
    shell(release.command("unfinished-run"))
    assert {name: (folder / "earlier-1" / name).read_bytes() for name in before} == before
    assert outputs_of(folder)[:3] == outputs_of(folder / "earlier-1")


def test_a_trace_opens_and_replays_to_the_stored_figures(release):
    trace, index = (
        specdec.load_trace(release.stored / "trace"),
        read_json(release.stored / "trace/trace.json"),
    )
    assert_holds(trace.frame(), pd.read_parquet(release.stored / "trace/trace.parquet"))
    assert trace.about.drafter_key == index["drafter_key"]
    assert len(trace.outputs) == len(index["outputs"])

    stored = read_json(release.stored / "replay/summary.json")
    table = specdec.CostTable.load(release.stored / "replay/costs.json")
    summary = specdec.replay(trace, specdec.CostGate(memory=0), table).summary()
    for name in ("exact", "doubts", "tokens_per_round", "width_zero_share", "tree_share", "gate"):
        assert summary[name] == stored[name]
    assert summary["oracle_speedup"] == pytest.approx(stored["oracle_speedup"])
    found, wanted = (s["speedup"] / (1 - s["gate_time_share"]) for s in (summary, stored))
    assert found == pytest.approx(wanted)  # without the gate's own time, which is measured


def test_the_configs_of_a_replay_and_a_trace_rerun(shell, release):
    shell(f"specdec replay {release.copy}/replay/config.yaml output_dir=again")
    assert rounds_of("again") == rounds_of(f"{release.copy}/replay")
    shell(f"specdec run {release.copy}/trace/config.yaml costs=written.yaml output_dir=live")
    traced = [
        output["tokens"] for output in read_json(f"{release.copy}/trace/trace.json")["outputs"]
    ]
    assert [line["tokens"] for line in read_lines("live/generations.jsonl")] == traced


def test_generate_writes_the_record_that_it_did(shell, release):
    stored = read_json(f"{release.copy}/generate/generation.json")
    assert shell(release.command("generate"), "output_dir=again") == stored["text"] + "\n"
    again = read_json("again/generation.json")
    for name in stored.keys() - {"format_version", "rounds"}:
        assert again[name] > 0 if name.endswith("seconds") else again[name] == stored[name]
    old, new = ([specdec.Round(**round) for round in r["rounds"]] for r in (stored, again))
    assert counters(old) == counters(new)
    assert asdict(old[0]).items() >= stored["rounds"][0].items()


def test_check_writes_the_record_that_it_did(shell, release):
    shell(release.command("check"), "output_dir=again")
    stored, again = read_json(f"{release.copy}/check/check.json"), read_json("again/check.json")
    assert again.keys() >= stored.keys()
    for name in ("model_revision", "weights", "identical", "divergences", "costs", "verify_ms"):
        assert again[name] == stored[name]


@pytest.mark.parametrize(
    ("folder", "kind"),
    [
        ("stored/mtp", "drafters.MtpDrafter"),
        ("stored/dflash", "drafters.DFlashDrafter"),
        ("stored/dflash2", "drafters.DFlash2Drafter"),
        ("stored/cell", "cell.CellDrafter"),
        ("stored-0.2/eagle3", "drafters.Eagle3Drafter"),
        ("stored-0.2/dspark", "drafters.DSparkDrafter"),
    ],
)
def test_a_trained_drafter_drafts_for_its_own_target_alone(shell, tmp_path, folder, kind):
    drafter = resolve_name(kind)(folder)
    options = {"drafter": drafter, "gate": specdec.FixedGate(4), "max_tokens": 24}
    result = specdec.generate(specdec.load_target(TARGET, weights="q8"), "abc", **options)
    assert sum(round.accepted for round in result.rounds) >= 4

    another = specdec.load_target(write_checkpoint(tmp_path / "another", seed=5))
    with pytest.raises(
        specdec.SpecdecError, match="SmolLM2-360M-Instruct"
    ):  # the target that it names
        specdec.generate(another, "abc", **options)


def test_training_resumes_from_its_checkpoint(shell, monkeypatch, release):
    folder = Path(f"{release.copy}/unfinished-training")
    begun, answers = read_json(folder / "training.json"), files_in(folder / "answers")
    monkeypatch.setattr(import_module("narrow").NarrowDrafter, "hits", steps := [])
    shell(release.command("unfinished-training"))
    record = read_json(folder / "training.json")
    assert len(steps) == record["steps"] - begun["steps"] > 0
    assert all(0 <= share <= 1 for share in steps)
    assert record["evaluations"][:2] == begun["evaluations"]
    assert files_in(folder / "answers") == answers
    assert not (folder / "checkpoint.safetensors").exists()


def test_stored_answers_train_another_drafter(shell, release):
    before = files_in(answers := Path(f"{release.copy}/unfinished-training/answers"))
    options = f"data.path=few.jsonl max_tokens=16 train.answers={answers} train.taps=[0]"
    shell(f"specdec train target.path={TARGET} drafter=mtp {options} output_dir=new")
    after = files_in(answers)
    for files in (before, after):
        files.pop(answers / "checksums.json", None)
    assert after.items() >= before.items()
    assert after.keys() - before.keys() == {answers / "00000/tap_0.safetensors"}
    stored = read_json(f"{release.copy}/unfinished-training/training.json")
    assert read_json("new/training.json")["data"] == stored["data"]


def test_a_quantised_model_gives_its_logits(path):
    logits = specdec.load_target(V0_1.stored / "quantized", kernels=path).logits([1, 2, 3, 4])[-1]
    stored = read_json(V0_1.stored / "quantized_logits.json")
    # The native kernels round activations, and stock MLX does not.
    assert logits.tolist() == pytest.approx(stored, abs=0.1)


def test_a_quantised_model_is_checked_and_repaired(shell):
    shard = Path("stored/quantized/model-00004-of-00005.safetensors")
    shard.write_bytes(shard.read_bytes()[:-4] + bytes(4))
    with pytest.raises(specdec.SpecdecError, match=shard.name):
        specdec.load_target("stored/quantized")
    shell(V0_1.command("quantized"))
    for file in (V0_1.stored / "quantized").glob("*.safetensors"):
        assert (shard.parent / file.name).read_bytes() == file.read_bytes()
    shell("specdec generate target.path=stored/quantized drafter=none prompt=Hi output_dir=out")
    assert read_json("out/generation.json")["tokens"]
