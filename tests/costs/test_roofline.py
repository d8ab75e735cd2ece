"""Rooflines against sums done by hand, and what a replay says of its parts."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import specdec
from specdec import CostTable, SpecdecError

ROOT = Path(__file__).parents[2]
# A layer has 100 * (2 * 150 + 3 * 200) = 90,000 weights, and the head has 100,000.
MODEL = {"hidden_size": 100, "intermediate_size": 200, "num_hidden_layers": 9, "vocab_size": 1000}
MODEL |= {"num_attention_heads": 2, "num_key_value_heads": 1}
CACHE = 128 * 2 * 50 * 2  # a layer's bytes, at a context of 128


def load(folder, beside=(), **options):
    section = {"model": MODEL, "bandwidth_gb_s": 1, "tflops": 1e3, "bits": 8} | options
    (folder / "t.json").write_text(json.dumps({"roofline": section, **dict(beside)}))
    return CostTable.load(folder / "t.json")


def test_a_head_pays_for_each_token_and_for_its_share_of_the_overhead(tmp_path):
    table = load(tmp_path, overhead_ms=5, drafter={"layers": 1, "vocabulary": 100})
    table.save(tmp_path / "saved.json")
    assert CostTable.load(tmp_path / "saved.json") == table
    prices = table.prices("mtp")
    assert prices.verify(4, 128) == pytest.approx(5 + (910_000 + 9 * CACHE) / 1e6)
    assert prices.draft(3, 128) == pytest.approx(3 * (1 + (100_000 + CACHE) / 1e6))
    assert prices.draft(3, 128, sequences=8) == pytest.approx(prices.draft(3, 128))


def test_a_block_takes_one_pass_and_a_prompt_costs_its_arithmetic(tmp_path):
    drafter = {"model": MODEL, "layers": 2, "bits": 16, "parallel": True, "overhead_ms": 0.5}
    prices = load(tmp_path, drafter=drafter).prices("dflash")
    assert prices.draft(7, 128) == pytest.approx(0.5 + (2 * 280_000 + 2 * CACHE) / 1e6)
    slow = load(tmp_path, drafter=drafter, bandwidth_gb_s=1e6, tflops=1e-3).prices("dflash")
    assert slow.catch_up(128) == pytest.approx(128 * (2 * 180_000 + 2 * 64 * 4 * 100) / 1e6)


def test_sliding_and_linear_layers_read_less_of_the_cache(tmp_path):
    kinds = ["full_attention", "sliding_attention", "linear_attention"] * 3
    table = load(tmp_path, model=MODEL | {"layer_types": kinds, "sliding_window": 128})
    assert table.verify_ms[2048][1] == pytest.approx((910_000 + 3 * 17 * CACHE) / 1e6)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"overhead": 1}, "unknown key 'overhead'"),
        ({"overhead_ms": -1}, "overhead_ms"),
        ({"model": 7}, "a hub name, a folder or a config"),
        ({"drafter": "mtp"}, "must be a mapping"),
        ({"drafter": {"bits": 4}}, "needs a model, or the layers"),
        ({"drafter": {"layers": 1.5}}, "layers"),
        ({"drafter": {"layers": 1, "parallel": "no"}}, "true or false"),
        ({"drafter": {"layers": 1}, "beside": {"draft_ms": {1: 1}}}, "Keep one"),
    ],
)
def test_a_bad_roofline_is_named(tmp_path, options, cause):
    with pytest.raises(SpecdecError, match=cause):
        load(tmp_path, **options)


def test_a_replay_says_what_was_measured_and_of_which_model(cli, llama, relative, tmp_path):
    assert cli("trace", "prompt=Hi", "output_dir=t").status == 0
    trace = specdec.load_trace("t")

    def said(costs):
        summary = specdec.replay(trace, specdec.FixedGate(2), costs).summary()
        starts = [source.replace(",", "").split()[0] for source in summary["sources"].values()]
        return " ".join(starts), summary["mismatch"]

    assert said(None) == ("measured measured measured", None)
    assert said("1-or-64") == ("measured as assumed", None)
    assert said(load(tmp_path, model=str(llama))) == ("measured estimated assumed", None)
    assert said(load(tmp_path, {"draft_ms": {1: 0}})) == ("measured estimated as", None)
    assert "Qwen3.8-27B" in said("m1-max")[1]
    parts, mismatch = said(load(tmp_path, model=str(relative), drafter={"layers": 1}))
    assert parts == "measured estimated estimated"
    assert f"are of different models: {llama.name} and {relative.name}." in mismatch

    assert mismatch in cli("replay", "trace=t", "costs=t.json", "output_dir=r", defaults=False).out
    assert mismatch in cli("report", "runs=r", defaults=False).out


@pytest.mark.slow
def test_the_docs_give_the_rooflines_error():
    command = [sys.executable, "-m", "experiments.benchmarks.roofline"]
    table = subprocess.check_output(command, cwd=ROOT, text=True).partition("\n\n")[2]
    assert table.count("%") > 30 and table in (ROOT / "docs/hardware.md").read_text()
