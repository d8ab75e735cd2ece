import json
import re
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import specdec
from specdec.report.replays import replay_table


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def test_a_replayed_sweep_gives_the_live_runs_rounds(cli, relative, native_path, tmp_path):
    words = ["drafter=model", f"drafter.path={relative}", "data.limit=2", "max_tokens=20"]
    assert cli("trace", *words, "output_dir=t").status == 0
    assert "hypothetical" in cli("run", *words, "costs=1-or-64", "output_dir=live").out
    sweep = ["-m", "trace=t", "gate=cost,reference", "costs=1-or-64,m1-max", "output_dir=r"]
    done = cli("replay", *sweep, defaults=False)
    assert done.out.count("(hypothetical)") == 4
    columns = ["prompt_id", "width", "rows", "accepted", "context", "gate.acceptance"]
    live, replayed = (
        pq.read_table(tmp_path / f / "rounds.parquet").select(columns) for f in ("live", "r/0")
    )
    assert live == replayed
    assert summary(tmp_path / "r/0")["exact"]
    assert 0 < summary(tmp_path / "r/3")["share_of_oracle"] <= 1
    assert cli("report", "runs=r", defaults=False).status == 0
    last = (tmp_path / "r/report/replays.csv").read_text().splitlines()[-1].split(",")
    assert last[1] == "m1-max (hypothetical)"
    assert last[-1].startswith(f"{summary(tmp_path / 'r/3')['speedup']:.2f}")
    assert "holds a trace" in cli("trace", *words, "output_dir=t").err


def test_a_traces_folder_is_skipped_by_its_sweep_and_safe_from_tune(cli, native_path, tmp_path):
    sweep = ["trace", "-m", "drafter.min_n=1,2", "data.limit=1", "output_dir=t"]
    assert cli(*sweep).status == 0
    before = (tmp_path / "t/0/costs.json").read_bytes()
    shutil.rmtree(tmp_path / "t/1")
    again = cli(*sweep)
    assert (again.status, again.out.count("skipped"), again.out.count("Traced")) == (0, 1, 1)
    assert "other options: seed=0 there, and 1 here" in cli(*sweep, "seed=1").err
    assert "another kind of job" in cli("run", *sweep[1:]).err
    assert "another kind of job" in cli("tune", "output_dir=t/0").err
    assert (tmp_path / "t/0/costs.json").read_bytes() == before

    trace = specdec.load_trace("t/0")
    trace.save("copy")
    replayed = specdec.replay(
        specdec.load_trace("copy"), specdec.CostGate(), Path("t/0/costs.json")
    )
    assert replayed.oracle_speedup == specdec.replay(trace, specdec.CostGate()).oracle_speedup


def test_a_sweep_traces_edited_prompts_again(cli, native_path):
    for name, skipped in [("a", False), ("a", True), ("b", False)]:
        Path("p.jsonl").write_text(json.dumps({"id": name, "prompt": "ab ab"}))
        assert ("skipped" in cli("trace", "-m", "data.path=p.jsonl", "output_dir=t").out) == skipped
    traces = map(specdec.load_trace, ["t/0", "t/0/earlier-1"])
    assert [trace.outputs[0].prompt_id for trace in traces] == ["b", "a"]


def test_check_takes_a_prompt_and_labels_a_hypothetical_table(cli, native_path, tmp_path):
    done = cli("check", "drafter=synthetic", "costs=m1-max", "prompt=hi", "output_dir=c")
    assert "hypothetical" in done.out
    assert "1 of 1 outputs" in done.out
    assert json.loads((tmp_path / "c/check.json").read_text())["costs"] != "measured"


@pytest.mark.parametrize("command", ["generate", "run", "tune", "trace", "quantize", "check"])
def test_a_file_as_output_dir_is_refused_before_the_work(cli, tmp_path, command):
    (tmp_path / "notes").write_text("mine")
    done = cli(command, "prompt=hi", "output_dir=notes")
    assert (done.status, done.out, (tmp_path / "notes").read_text()) == (1, "", "mine")
    assert done.err == "specdec: notes is a file. Choose a folder for output_dir.\n"


def test_a_mix_is_calibrated_on_its_trace_and_replayed(cli, relative, native_path):
    words = ["drafter=mix", "drafter@drafter.parts.second=model", "data.limit=6", "max_tokens=24"]
    words += [f"drafter.parts.second.path={relative}", "drafter.parts.first.min_n=1"]
    assert cli("trace", *words, "output_dir=first").status == 0
    words += ["drafter.enough=0.1"]
    fitted = cli("trace", *words, "drafter.calibration=first", "output_dir=a").err
    cli("trace", *words, re.search(r"drafter\.calibration=\S+", fitted)[0], "output_dir=b")
    frame = specdec.load_trace("a").frame()
    assert frame.equals(specdec.load_trace("b").frame())
    assert 0 < frame.spared.notna().mean() < 1
    assert cli("replay", "trace=a", "output_dir=replay", defaults=False).status == 0


def test_a_replay_records_its_traces_options_or_none(cli, llama, native_path):
    ran = {"target.path": str(llama), "sampling.temperature": 0.5, "max_tokens": 7}
    cli("trace", *(f"{k}={v}" for k, v in ran.items()), "prompt=Hi", "output_dir=t")
    specdec.load_trace("t").save("bare")
    for name in ("t", "bare"):
        words = [f"trace={name}", "gate=fixed", "gate.width=2", "max_tokens=99"]
        for given in (words, [f"r/{name}/config.yaml"]):
            assert cli("replay", *given, f"output_dir=r/{name}", defaults=False).status == 0
    bare, whole = (row.dropna() for _, row in specdec.load_runs("r").replays.iterrows())
    assert {name: whole[f"config.{name}"] for name in ran} == ran
    assert not {f"config.{name}" for name in ran} & set(bare.index)
    assert bare["config.gate.width"] == whole["config.gate.width"] == 2

    # As the first release left them: the default options, and a beam that was not replayed.
    Path("r/t/checksums.json").unlink()
    config = Path("r/t/config.yaml")
    config.write_text(config.read_text().replace("max_tokens: 7", "max_tokens: 128"))
    doubts = {"exact": False, "doubts": ["the trace continues only the first choices"]}
    Path("r/t/summary.json").write_text(json.dumps(summary(Path("r/t")) | doubts))
    sound, void = replay_table(specdec.load_runs("r").replays).rows
    assert (" at " in sound[-2], void[-2:]) == (True, ["-", "not replayable"])
    assert cli("replay", str(config), "output_dir=r/t", defaults=False).status == 0
    assert "max_tokens: 7" in config.read_text()


def test_a_lossy_rule_says_so_everywhere(cli, relative, tmp_path):
    words = ["drafter=model", f"drafter.path={relative}", "gate=fixed", "sampling.temperature=1"]
    table = cli("run", *words, "accept=typical", "data.limit=2", "output_dir=lossy").out
    assert "typical (lossy)" in table
    lossy = summary(tmp_path / "lossy")
    assert (lossy["lossy"], lossy["identical"]) == (True, None)
    assert lossy["departure"] > 0.01
    assert "lossy" in cli("generate", *words, "accept=typical", "prompt=hi").err
    assert "lossy" not in cli("run", *words, "accept=block", "data.limit=2", "output_dir=b").out
    assert (summary(tmp_path / "b")["departure"], summary(tmp_path / "b")["identical"]) == (0, None)


def test_a_mix_takes_its_parts_from_the_command_line(cli):
    done = cli("run", "drafter=mix", "drafter@drafter.parts.second=synthetic", "data.limit=2")
    assert "ngram + synthetic (not a real drafter)" in done.out


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["replay"], "Give trace=DIR"),
        (["replay", "trace=absent"], "no finished trace"),
        (["replay", "trace=t", "accept=ratio"], "accept=match"),
        (["replay", "trace=t", "grammar.regex=a"], "grammar"),
        (["replay", "trace=t", "costs=m2"], "m1-max"),
        (["trace", "costs=m1-max"], "to `specdec replay`"),
        (["trace", "drafter=none"], "one drafter"),
        (["trace", "accept=block", "sampling.temperature=1"], "cannot be replayed"),
        (["run", "gate=threshold", "gate.threshold=2"], "gate.threshold"),
        (["run", "gate=reference", "gate.decay=-1"], "gate.decay"),
        (["run", "gate=fixed", "gate.nodes=999"], "gate.nodes"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_bad_options(cli, tmp_path, words, cause):
    done = cli(*words)
    assert (done.status, done.err.count("\n"), list(tmp_path.iterdir())) == (1, 1, [])
    assert cause in done.err


def test_a_run_that_verified_no_tree_is_named_for_its_chains(cli):
    words = "drafter=synthetic", "gate=fixed", "gate.nodes=16", "data.limit=1", "explain=0"
    printed = cli("run", *words, "output_dir=r").out
    assert "fixed 3, as chains" in printed and "tree of" not in printed
    assert summary(Path("r"))["gate"] == specdec.load_runs("r").runs.gate[0] == "fixed 3, as chains"
