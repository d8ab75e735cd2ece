import gc
import json
import re
from pathlib import Path

import mlx.core as mx
import pyarrow.parquet as pq
import pytest
import yaml
from omegaconf import OmegaConf

import specdec
from specdec.analysis import summarise
from specdec.checks import speed as checks
from specdec.cli import build

AWKWARD = """Café, "quotes", it's ${HOME} \\${x} = [1, 2] {a: b} 100% #tag.yaml"""


def read_json(path):
    return json.loads(Path(path).read_text())


def read_generations(folder):
    lines = Path(folder, "generations.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def counters(folder):
    columns = ["prompt_id", "width", "drafted", "accepted", "context"]
    return pq.read_table(Path(folder, "rounds.parquet"), columns=columns).to_pylist()


def test_generate_prints_the_text_for_any_prompt_and_leaves_no_files(cli, llama, tmp_path):
    done = cli("generate", f"prompt={AWKWARD}")
    expected = specdec.generate(specdec.load_target(llama), AWKWARD, max_tokens=12)
    assert (done.status, done.out) == (0, expected.text + "\n")
    assert [path.name for path in tmp_path.iterdir()] == ["cache"]


def test_run_leaves_the_contracts_files(cli, relative, path):
    options = ["drafter=model", f"drafter.path={relative}", f"target.kernels={path}"]
    done = cli("run", *options, "data.limit=5", "output_dir=my runs, é/1")
    assert done.status == 0
    folder = Path("my runs, é/1")

    generations, summary = read_generations(folder), read_json(folder / "summary.json")
    assert len({g["category"] for g in generations}) == 5
    assert all(g["tokens"] == g["baseline_tokens"] and "text" in g for g in generations)
    rounds = pq.read_table(folder / "rounds.parquet").to_pylist()
    assert sum(r["emitted"] for r in rounds) == sum(len(g["tokens"]) - 1 for g in generations)
    assert summarise(generations, rounds).items() <= summary.items()
    assert summary["identical"] == 1
    assert summary["speedup_ci"][0] <= summary["speedup"] <= summary["speedup_ci"][1]
    assert f"{summary['speedup']:.2f}x" in done.out

    manifest = read_json(folder / "manifest.json")
    assert (manifest["format_version"], manifest["kernels"]) == (1, path)
    assert manifest.keys() >= {"versions", "commit", "hardware", "model_revision", "prompt_hash"}
    assert read_json(folder / "costs.json")["verify_ms"]["128"]["32"] > 0


def test_a_saved_config_reruns_the_job(cli):
    cli("run", f"prompt={AWKWARD}", "sampling.temperature=0.5", "max_tokens=60", "output_dir=a")
    for words in (["a/config.yaml"], ["--config-path", "a", "--config-name", "config"]):
        done = cli("run", *words, "costs=a/costs.json", "output_dir=b", defaults=False)
        assert done.status == 0
        assert counters("a") == counters("b")
        assert (
            read_json("a/manifest.json")["prompt_hash"]
            == read_json("b/manifest.json")["prompt_hash"]
        )
        assert read_generations("a")[0]["tokens"] == read_generations("b")[0]["tokens"]


def test_a_folder_never_loses_a_run(cli):
    cli("run", "data.limit=2", "output_dir=a")
    first = read_generations("a")
    for command in (["run", "data.limit=3"], ["tune"]):
        refused = cli(*command, "output_dir=a")
        assert refused.status == 1
        assert "another output_dir" in refused.err
    assert cli("run", "data.limit=2", "output_dir=a").status == 0
    assert read_generations("a/earlier-1") == first
    assert len(read_generations("a")) == 2


def test_an_interrupted_run_keeps_what_was_done(cli, monkeypatch):
    def fail_on_the_second(target, plain, other, calls=iter(range(9))):  # noqa: B008
        if next(calls) == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr("specdec.runs.compare.find_divergence", fail_on_the_second)
    assert cli("run", "output_dir=a").status == 130
    (kept,) = read_generations("a")
    assert {row["prompt_id"] for row in counters("a")} == {kept["prompt_id"]}
    assert not Path("a/summary.json").exists()


def test_a_sweep_puts_each_job_in_its_own_folder(cli):
    options = ["drafter=synthetic", "drafter.acceptance=0,1", "gate=fixed", "gate.width=2"]
    done = cli("run", "-m", *options, "data.limit=2", "output_dir=sweep")
    never, always = (read_json(f"sweep/{job}/summary.json") for job in (0, 1))
    assert never["tokens_per_round"] == 1
    assert [position["acceptance"] for position in always["acceptance_by_position"]] == [1, 1]
    assert "drafter.acceptance=1" in done.out
    assert done.out.count("not a real drafter") == 2


def test_the_quick_experiment_compares_two_drafters_with_one_baseline(cli, llama, relative):
    options = [f"target.path={llama}", f"drafter.path={relative}", "data.limit=2", "max_tokens=5"]
    assert cli("run", "experiment=quick", *options, defaults=False).status == 0
    (folder,) = Path("outputs").iterdir()
    model, ngram = (read_json(path / "summary.json") for path in (folder, folder / "ngram"))
    assert ngram["drafter"] == "ngram" != model["drafter"]
    assert model["baseline_tokens_per_second"] == ngram["baseline_tokens_per_second"]
    assert yaml.safe_load((folder / "ngram/config.yaml").read_text())["max_tokens"] == 5


def test_tune_saves_a_table_that_later_runs_use(cli):
    done = cli("tune", "output_dir=tuned")
    assert "context 128" in done.out
    cli("run", "data.limit=1", "output_dir=run")
    assert read_json("run/costs.json") == read_json("tuned/costs.json")


def test_a_batched_run_gives_the_single_runs_tokens(cli):
    for size in (1, 3):
        options = ["sampling.temperature=1", "data.limit=14", "gate=fixed"]
        assert cli("run", *options, f"batch_size={size}", f"output_dir={size}").status == 0
    single, batched = ([(g["prompt_id"], g["tokens"]) for g in read_generations(f)] for f in "13")
    assert single == batched


def test_check_passes_on_either_path(cli, path):
    options = [f"target.kernels={path}", "target.weights=f32", "drafter=synthetic"]
    done = cli("check", *options, "output_dir=a")
    assert done.status == 0
    for text in ("context 128", "3 of 3 outputs", "mlx-lm:", "The check passed."):
        assert text in done.out
    assert read_json("a/check.json")["mlx_lm_tokens_per_second"] > 0
    report = Path("a/check.md").read_text()
    assert ("target.exact=true: 3 of 3" in report) == (path == "stock")
    assert f"mlx {mx.__version__}" in report


def test_check_holds_one_copy_at_a_time_if_two_would_not_fit(cli, monkeypatch):
    def alive():
        return sum(isinstance(own, specdec.Target) for own in gc.get_objects())

    build.unload_target()
    before, seen, load = alive(), [], checks.load_with_mlx_lm
    monkeypatch.setattr(checks, "load_with_mlx_lm", lambda *a: seen.append(alive()) or load(*a))
    for size in (1, 10**12):
        monkeypatch.setattr(checks, "memory_size", lambda size=size: size)
        assert cli("check", "drafter=synthetic", "data.limit=1").status == 0
    assert seen == [before, before + 1]


def test_check_fails_when_rollback_is_broken(cli, path, monkeypatch):
    commit = specdec.Cache.commit
    monkeypatch.setattr(specdec.Cache, "commit", lambda cache, keep=None: commit(cache))
    done = cli("check", f"target.kernels={path}", "drafter=synthetic", "drafter.acceptance=0.3")
    assert done.status == 1
    assert "first differs at token" in done.out
    assert "The check failed" in done.err


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_a_run_too_short_to_time_still_finishes(cli, max_tokens):
    assert cli("run", "drafter=none", f"max_tokens={max_tokens}", "output_dir=a").status == 0
    assert read_json("a/summary.json")["speedup"] is None


@pytest.mark.parametrize("stop", ["true", "1.50", "a, b", "\n\n", "${x}", "[INST", "it's \\"])
def test_a_stop_string_is_taken_as_typed(cli, stop):
    assert cli("run", f"stop={stop}", "prompt=hi", "output_dir=a").status == 0
    assert OmegaConf.to_object(OmegaConf.load("a/config.yaml"))["stop"] == [stop]


def test_only_a_named_target_is_quantised_by_default(cli):
    assert "stored weights" in cli("generate", "prompt=hi").err
    assert "q8 weights" in cli("generate", "prompt=hi", "target=smollm2-360m").err


def test_generate_colours_only_a_terminal(cli, monkeypatch):
    words = "generate", "prompt=hi", "drafter=synthetic", "drafter.wrong_from=1", "gate=fixed"
    monkeypatch.delenv("NO_COLOR", raising=False)
    plain = cli(*words).out
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    coloured = cli(*words).out
    assert set(re.findall(r"\x1b\[(\d+)m", coloured)) == {"33", "36", "39"}
    assert re.sub(r"\x1b\[\d+m", "", coloured) == plain


def test_a_quantised_model_is_saved_and_run(cli):
    assert cli("quantize", "target.weights=lut4+layers.0:q8", "output_dir=m").status == 0
    words = "target.path=m", "target.kernels=stock", "target.kv_bits=8", "data.limit=1"
    assert "expanded" in cli("run", *words, "output_dir=a").out
    manifest = read_json("a/manifest.json")
    assert (manifest["weights_expanded"], manifest["kv_bits"]) == (True, 8)
