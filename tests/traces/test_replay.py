import copy
import itertools
import time
from dataclasses import replace

import pandas as pd
import pytest
from support.drafter_files import load_case, write_target

import specdec
from drafters import MixDrafter, ModelDrafter, NgramDrafter, RecyclingDrafter, SyntheticDrafter
from specdec import CostGate, CostTable, Draft, FixedGate, SpecdecError, load_trace, replay
from specdec.engine import Engine, Request
from specdec.prompts import Conversation
from specdec.report.replays import replay_table
from specdec.runs.compare import LiveArm, compare
from specdec.sampling import Sampling
from specdec.traces.oracle import oracle_ms
from specdec.traces.tracer import make_trace

pytestmark = pytest.mark.slow_on_stock

CONVERSATIONS = [Conversation("a", "x", ("abab abab", "more")), Conversation("b", "y", ("hello",))]
TABLE = CostTable(
    {},
    {0: {1: 1.0, 4: 1.1, 32: 3.0}},
    {"any": {0: {1: 0.03, 8: 0.24}}},
    kind="written",
    catch_up_ms={"any": {10: 0.5}},
)


class Reader(specdec.Gate):
    """Its widths depend on all that a gate can read of the text."""

    needs_features = ("entropy",)

    def plan(self, situation):
        return [(sum(c.tokens) + int(7 * c.entropy)) % 4 for c in situation.candidates]

    def keep(self, state, drafted, features):
        return drafted - (sum(features["token"]) + int(7 * sum(features.get("entropy", ())))) % 2


GATES = [
    *(Reader(3), specdec.BanditGate()),
    *(FixedGate(3), FixedGate(4, nodes=9, beam=1), CostGate(), CostGate(nodes=0)),
    *(specdec.ReferenceGate(probe_depth=2), specdec.HeuristicGate(), specdec.ThresholdGate(8, 0.1)),
]


def shape(rounds):
    return [replace(r, draft_ms=0, verify_ms=0, other_ms=0) for r in rounds]


def trace_of(target, drafter, sampling=None, max_tokens=40):
    request = Request([], max_tokens, sampling or Sampling(), seed=3)
    return make_trace(target, drafter, CONVERSATIONS, request, 8, TABLE), request


@pytest.mark.parametrize(
    "kind",
    [
        "model",
        "sampled",
        "ngram",
        "synthetic",
        "mix",
        "enough",
        "mtp-llama",
        "dflash2",
        "dspark-gated",
    ],
)
def test_replay_gives_the_live_rounds(kind, llama, relative, native_path, tmp_path):
    drafter = {
        "model": ModelDrafter(relative),
        "sampled": ModelDrafter(relative),
        "ngram": NgramDrafter(1),
        "synthetic": SyntheticDrafter(0.4),
        "mix": MixDrafter([NgramDrafter(1), ModelDrafter(relative)]),
        "enough": MixDrafter(
            [NgramDrafter(1), ModelDrafter(relative, draft_vocab=24)],
            0.45,
            [0.3, 0.9, -1, 0, 1.2, -0.7, 0.4],
        ),
    }.get(kind)
    folder = llama if drafter else write_target(tmp_path / "m")
    drafter, target = (
        drafter or load_case(kind, tmp_path),
        specdec.load_target(folder, weights="f32", threads=1),
    )
    made, request = trace_of(target, drafter, Sampling(0.7) if kind == "sampled" else None)
    made.save(tmp_path / "trace")
    trace = load_trace(tmp_path / "trace")
    for table in (TABLE, CostTable.load("m1-max")):
        engines = [Engine(target, drafter, copy.deepcopy(g), table, batch_size=1) for g in GATES]
        live = {
            (p[0].conversation.prompt_id, p[0].turn): p
            for p in compare([LiveArm(engine, request) for engine in engines], CONVERSATIONS)
        }
        for i, gate in enumerate(GATES):
            result = replay(trace, gate, table)
            assert not result.doubts
            for output, rounds in zip(trace.outputs, result.rounds, strict=True):
                assert shape(rounds) == shape(live[output.prompt_id, output.turn][i].drafted.rounds)
            assert (
                "tree" in gate.name
                or gate.name == "cost"
                or result.speedup <= result.oracle_speedup
            )


@pytest.mark.parametrize("runs", [[2, 1, 0, 0, 3, 2], [0, 3, 2, 1, 0, 1], [0] * 6])
def test_the_oracle_equals_brute_force(runs):
    table = CostTable({}, {0: {1: 1.0, 2: 1.9, 3: 1.3, 4: 2.2}}, {"d": {0: {1: 0.1, 3: 0.3}}})
    prices = table.prices("d")

    def cost(widths):
        anchor = total = 0
        while anchor < len(runs):
            total += prices.verify(widths[anchor] + 1, 0) + prices.draft(widths[anchor], 0)
            anchor += min(widths[anchor], runs[anchor]) + 1
        return total

    assert oracle_ms(runs, [3] * 6, 0, prices) == pytest.approx(
        min(map(cost, itertools.product(range(4), repeat=6)))
    )


def test_a_fixed_width_comes_near_its_closed_form_and_a_slow_gate_pays(target):
    trace, _ = trace_of(target, SyntheticDrafter(0.7), max_tokens=250)
    trace.about.catch_up_ms = 0
    costs = replace(TABLE, verify_ms={0: {1: 100.0, 32: 300.0}})
    fast = replay(trace, FixedGate(3), costs)
    assert fast.speedup == pytest.approx(
        specdec.expected_speedup(0.7, 3, costs.prices("")), rel=0.12
    )

    class Slow(FixedGate):
        def observe(self, *_):
            time.sleep(0.002)

    assert replay(trace, Slow(3), costs).summary()["gate_time_share"] > 0.015


def test_a_frame_has_the_features_beside_the_labels(target, relative):
    trace, _ = trace_of(target, ModelDrafter(relative), max_tokens=24)
    frame = trace.frame()
    first = frame[frame.first_choice & (frame.depth == 1)]
    outputs = [o for o in trace.outputs for _ in o.drafts]
    assert list(first.accepted) == [
        t == o.tokens[a + 1] for t, a, o in zip(first.token, first.anchor, outputs, strict=True)
    ]
    assert (
        first[first.accepted].confidence.mean()
        > frame[frame.reached & ~frame.accepted].confidence.mean()
    )
    assert not (frame.accepted & ~frame.reached).any()


def test_what_cannot_be_exact_is_flagged_or_refused(llama, relative, native_path, tmp_path):
    class Fickle(NgramDrafter):
        def propose(self, state, width):
            return Draft([width] * width)

    class Bushy(NgramDrafter):
        def propose_trees(self, states, depths, beams):
            chains = self.propose_batch(states, depths)
            return [Draft([1, 2], parents=[-1, -1])] if beams[0] > 1 else chains

    target = specdec.load_target(llama)
    for model in (target, on_stock := specdec.load_target(llama, kernels="stock")):
        with pytest.raises(SpecdecError, match="depend on the width"):
            replay(trace_of(model, Fickle(), max_tokens=8)[0], FixedGate())
    learner = RecyclingDrafter()
    assert "learns" in replay(trace_of(target, learner)[0], FixedGate()).doubts[0]
    assert not learner.state_dict()["chances"].any()
    trace, _ = trace_of(target, ModelDrafter(relative), max_tokens=8)
    for branching in (trace, trace_of(target, Bushy(), max_tokens=4)[0]):
        with pytest.raises(SpecdecError, match="beam of 4"):
            replay(branching, FixedGate(3, nodes=9))
    assert not replay(trace_of(target, NgramDrafter(), max_tokens=4)[0], FixedGate(3, 9)).doubts
    stock, _ = trace_of(on_stock, NgramDrafter(), max_tokens=4)
    assert not replay(stock, FixedGate()).summary()["exact"]
    with pytest.raises(SpecdecError, match="8 tokens deep"):
        replay(trace, FixedGate(9))
    trace.save(tmp_path)
    (tmp_path / "trace.parquet").write_bytes(b"PAR1")
    with pytest.raises(SpecdecError, match="Cannot read the trace"):
        load_trace(tmp_path)


def test_an_answer_of_one_token_teaches_the_gate_nothing(target):
    trace, _ = trace_of(target, NgramDrafter(1))
    expected = replay(trace, CostGate(), TABLE).rounds
    first, *others = trace.outputs
    short = replace(first, prompt_id="short", tokens=first.tokens[:1], drafts=[])
    trace.outputs = [first, *[short] * 5, *others]
    found = [rounds for rounds in replay(trace, CostGate(), TABLE).rounds if rounds]
    assert list(map(shape, found)) == list(map(shape, expected))


def test_the_best_fixed_width_is_of_every_width(target):
    trace, _ = trace_of(target, SyntheticDrafter(0.9), max_tokens=24)
    costs = replace(TABLE, verify_ms={0: {1: 1e3, 7: 1.1e3, 8: 9e3, 9: 9e3}})
    speedups = [replay(trace, FixedGate(width), costs).speedup for width in range(9)]
    summary = replay(trace, FixedGate(1), costs).summary()
    assert summary["best_fixed_speedup"] == pytest.approx(max(speedups), rel=0.02)
    assert 3 < summary["best_fixed_width"] < 7

    options = {"config.costs": "c", "config.trace": "t", "config.gate.width": 1}
    replays = pd.DataFrame([summary | options])
    table = replay_table(replays)
    assert table.header[3:] == ["Best fixed", "fixed 1"]
    assert table.rows[0][3].startswith(f"{summary['best_fixed_speedup']:.2f} (")
    renamed = replay_table(replays, {"Synthetic": "Made up", "fixed 1": "One"})
    assert (renamed.rows[0][0], renamed.header[-1]) == ("Made up (not a real drafter)", "One")
    older = replays.drop(columns=["best_fixed_speedup", "best_fixed_width"])
    assert replay_table(older).header[3:] == ["fixed 1"]


def test_no_chain_beats_the_oracle_where_a_mix_spares_its_drafter(target, relative):
    mix = MixDrafter([NgramDrafter(1), ModelDrafter(relative)], enough=0.01)
    trace, _ = trace_of(target, mix)
    for output in trace.outputs:  # every draft is right, and was spared
        vars(output).pop("main_paths", None)  # a cache of the real drafts
        for anchor, draft in enumerate(output.drafts):
            tokens = output.tokens[anchor + 1 : anchor + 3]
            output.drafts[anchor] = type(draft)(tokens, {"spared": [1.0] * len(tokens)})
    dear = replace(TABLE, verify_ms={0: {1: 1e3, 32: 2e3}}, draft_ms={"any": {0: {1: 900, 8: 7e3}}})
    result = replay(trace, FixedGate(2), dear)
    assert 2 < result.speedup <= result.oracle_speedup


def test_a_gate_that_got_no_tree_is_named_for_its_chains(target):
    trace, _ = trace_of(target, SyntheticDrafter(0.5), max_tokens=6)
    assert replay(trace, FixedGate(3, nodes=9)).summary()["gate"] == "fixed 3, as chains"
