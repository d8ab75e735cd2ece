import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from scipy import stats

import specdec
from specdec.analysis.latency import latencies
from specdec.runs.arrivals import Traffic, decode_in_turns, poisson_arrivals


def test_the_gaps_between_arrivals_are_exponential():
    gaps = np.diff(poisson_arrivals(2000, 4.0, [0, 0]))
    assert stats.kstest(gaps, "expon", (0, 1 / 4)).pvalue > 0.01


def test_a_request_waits_for_a_place_and_idle_time_is_skipped(llama, monkeypatch):
    ticks = iter(range(10**6))  # so that each step takes a second
    monkeypatch.setattr("specdec.runs.arrivals.TURN_SECONDS", 100)
    monkeypatch.setattr("specdec.runs.arrivals.perf_counter", lambda: next(ticks))
    engine = specdec.Engine(specdec.load_target(llama), batch_size=1)
    requests = [specdec.Request([5], 3, end_tokens=())] * 3
    decode_in_turns({engine: (traffic := Traffic(engine, requests, [0, 0.5, 1000]))})
    assert [own.token_seconds for own in traffic.results] == [[1, 2, 3], [3.5, 4.5, 5.5], [1, 2, 3]]


def test_an_arms_times_leave_out_the_turns_of_the_others(llama, monkeypatch):
    now, order = [0.0], []
    for module in ("runs.arrivals", "engine.timing"):
        monkeypatch.setattr(f"specdec.{module}.perf_counter", lambda: now[0])

    def taking(seconds):
        def processor(tokens, logits):
            now[0] += seconds
            order.append(seconds)
            return logits

        engine = specdec.Engine(target)
        request = specdec.Request([5], 3, end_tokens=(), logits_processors=[processor])
        return engine, Traffic(engine, [request], [0])

    target = specdec.load_target(llama)
    decode_in_turns(loads := dict(map(taking, (1, 10))))
    (fast,), (slow,) = (own.results for own in loads.values())
    assert (fast.token_seconds, slow.token_seconds) == ([1, 2, 3], [10, 20, 30])
    assert (fast.result.decode_seconds, slow.result.decode_seconds) == (2, 20)
    assert order == [1, 10] * 3


def test_a_chunks_tokens_share_its_wait():
    times = [[1.0, 1.4, 1.4, 1.4, 1.4], [3.0, 4.0], []]
    found = latencies(pd.DataFrame({"arrival_seconds": [0, 10, 20], "token_seconds": times}))
    assert (found["throughput"], found["time_to_last_token"]) == pytest.approx((7 / 14, 2.7))
    names = ("time_to_first_token", "time_between_tokens", "time_between_chunks")
    assert [found[name]["median"] for name in names] == pytest.approx([2, 0.1, 0.7])


def test_a_run_under_load_reports_the_waits_beside_plain_decodings(cli):
    done = cli(
        "run", "--compare", "load.rate=1,1000", "data.limit=6", "costs=m1-max", "output_dir=r"
    )
    assert done.status == 0 and "Poisson" in done.out, done.err
    slow, fast = (json.loads(Path(f"r/{n}/summary.json").read_text()) for n in (0, 1))
    assert slow["identical"] == fast["identical"] == 1
    assert json.loads(Path("r/0/manifest.json").read_text())["batch_size"] == 32
    lines = pd.read_json("r/0/generations.jsonl", lines=True)
    assert list(lines.token_seconds.map(len)) == list(lines.tokens.map(len))
    first = np.median([own[0] for own in lines.baseline_token_seconds])
    assert slow["baseline_load"]["time_to_first_token"]["median"] == pytest.approx(first)
    assert cli("report", "runs=r", defaults=False).status == 0
    assert Path("r/report/gain_by_load.png").exists()
    assert "load.rate must be" in cli("run", "load.rate=0").err


@pytest.mark.parametrize(
    ("options", "batch_size"),
    [({}, 1), ({"rate": 1000}, 32), ({"rate": 1000, "batch_size": 1}, 1)],
)
def test_a_load_gets_a_servers_batch_from_a_file_and_from_python(cli, llama, options, batch_size):
    Path("prompts.txt").write_text("abc")
    target, prompts = specdec.load_target(llama), specdec.read_prompts("prompts.txt")
    arms = [specdec.Arm(costs="m1-max")]
    records = specdec.run_experiment(target, prompts, arms, "python", max_tokens=2, **options)
    assert list(records.runs.batch_size) == [batch_size]

    config = yaml.safe_load(Path("python/0/config.yaml").read_text())
    if "batch_size" not in options:
        del config["batch_size"]
    Path("mine.yaml").write_text(yaml.safe_dump(config))
    done = cli("run", "mine.yaml", "output_dir=file", defaults=False)
    assert done.status == 0, done.err
    assert list(specdec.load_runs("file").runs.batch_size) == [batch_size]
