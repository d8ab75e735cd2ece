"""A loaded drafter goes on training: by hand, between a run's prompts, and when interrupted."""

import itertools
import json
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from support.doubles import decode
from support.tiny import random_tokens

import specdec
from drafters import DFlashDrafter, MixDrafter, ModelDrafter, MtpDrafter, NgramDrafter
from specdec import Arm, FineTuner, FixedGate, OnlineDrafter, SpecdecError
from specdec.learned import Example
from specdec.runs.writer import RunWriter
from specdec.training import online, passages

PROMPTS = [random_tokens(4, seed=i) for i in range(5)]
EAGER = {"batch_tokens": 8, "learning_rate": 0.03, "temperature": 0.05}


@pytest.fixture(scope="module")
def untrained(teacher, tmp_path_factory):
    """A folder of each kind, which has learnt next to nothing."""
    folders = {kind: tmp_path_factory.mktemp("start") for kind in (MtpDrafter, DFlashDrafter)}
    for kind, folder in folders.items():
        options = {"max_tokens": 4, "epochs": 1, "evaluations": 1, "vocabulary": 60}
        specdec.train(kind(), teacher, PROMPTS, folder, weights="q8", **options)
    return folders


def rounds_for(target, drafter, prompt=PROMPTS[0]):
    return [r.accepted for r in decode(target, prompt, drafter, 3, max_tokens=14).rounds]


def examples_for(target, taps):
    results = specdec.Engine(target, taps=taps).generate(
        [specdec.Request(PROMPTS[0], 14, end_tokens=())]
    )
    return [Example(r.prompt_tokens + r.tokens, len(r.prompt_tokens), r.taps) for r in results]


def test_a_tuners_steps_reach_the_drafter_and_the_disk(untrained, teacher, tmp_path):
    drafter = MtpDrafter(untrained[MtpDrafter])
    tuner = FineTuner(drafter, teacher, learning_rate=0.03, temperature=0.05)
    before, key, examples = (
        rounds_for(teacher, drafter),
        drafter.cost_key,
        examples_for(teacher, tuner.taps),
    )
    losses = [tuner.step(examples) for _ in range(40)]
    assert losses[-1] < losses[0] / 2
    assert rounds_for(teacher, drafter) == before
    tuner.apply()
    for _ in range(2):
        tuner.save(tmp_path)
    after = rounds_for(teacher, drafter)
    assert len(after) < len(before) / 2
    assert (rounds_for(teacher, MtpDrafter(tmp_path)), drafter.cost_key) == (after, key)
    with pytest.raises(SpecdecError, match=r"other files|another kind"):
        tuner.save(untrained[MtpDrafter])
    (tmp_path / "draft_vocab.json").unlink()
    with pytest.raises(SpecdecError, match="missing or damaged"):
        MtpDrafter(tmp_path).attach(teacher)


def test_a_tuner_takes_the_step_that_train_takes(untrained, teacher, tmp_path):
    """Both start from one checkpoint, so they have the same first loss on the same answer."""
    init, prompts = untrained[MtpDrafter], [PROMPTS[0], PROMPTS[0][::-1]]
    options = {"max_tokens": 14, "epochs": 1, "evaluations": 1, "byte_products": False}
    report = specdec.train(
        MtpDrafter(recipe={"regression": 0}, draft_vocab=64),
        teacher,
        prompts,
        tmp_path,
        init=init,
        **options,
    )
    tuner = FineTuner(MtpDrafter(init, recipe={"regression": 0}, draft_vocab=64), teacher)
    first, start = [], tuner.state_dict()
    for r in specdec.Engine(teacher, taps=["final"]).generate(
        [specdec.Request(p, 14) for p in prompts]
    ):
        tuner.load_state_dict(dict(start, losses=[]))
        first.append(tuner.step([Example(r.prompt_tokens + r.tokens, 4, r.taps)]))
    assert pytest.approx(report.evaluations[0]["loss"], rel=0.01) in first  # one is held out


@pytest.mark.slow_on_stock
@pytest.mark.parametrize("kind", [MtpDrafter, pytest.param(DFlashDrafter, marks=pytest.mark.slow)])
def test_a_prompt_that_comes_again_takes_fewer_rounds(kind, untrained, target):
    drafter, plain = (
        OnlineDrafter(kind(untrained[kind]), **EAGER),
        decode(target, PROMPTS[0], max_tokens=14),
    )
    frozen = rounds_for(target, kind(untrained[kind]))
    assert rounds_for(target, drafter) == rounds_for(target, drafter) == frozen  # until it learns
    for _ in range(25):
        drafter.learn()
        result = decode(target, PROMPTS[0], drafter, 3, max_tokens=14)
        assert result.tokens == plain.tokens
    assert len(result.rounds) < 0.7 * len(frozen)


@pytest.mark.slow_on_stock
def test_an_interruption_anywhere_changes_nothing(untrained, target):
    drafter = OnlineDrafter(MtpDrafter(untrained[MtpDrafter]), **EAGER)
    rounds_for(target, drafter)
    waiting, asked = drafter.state_dict(), []
    drafter.learn(lambda: asked.append(0))
    expected = drafter.tuner.parameters, rounds_for(target, drafter, PROMPTS[1])
    assert len(asked) > 50
    for stop in range(0, len(asked), len(asked) // 7):
        drafter.load_state_dict(waiting | {"tuner": dict(waiting["tuner"], losses=[])})
        calls = itertools.count()
        drafter.learn(lambda: next(calls) >= stop)  # noqa: B023
        assert next(calls) == stop + 1  # it asked no more
        drafter.learn()
        assert all(mx.array_equal(x, expected[0][n]) for n, x in drafter.tuner.parameters.items())
        assert rounds_for(target, drafter, PROMPTS[1]) == expected[1]


@pytest.mark.parametrize("seed", range(5))
def test_passages_hold_each_anchor_once_with_its_own_rows(seed, monkeypatch):
    monkeypatch.setattr(passages, "ANCHORS", 5)
    monkeypatch.setattr(passages, "CONTEXT", 7)
    rng, text = np.random.default_rng(seed), list(range(60))
    prompt_length = int(rng.integers(1, 20))
    cuts = sorted({0, 59, *rng.integers(prompt_length, 59, 12).tolist()})
    made = [passages.Passage(prompt_length)]
    for first, end in itertools.pairwise(cuts):
        made += list(made[-1].extend(text[: end + 1], {0: mx.arange(first, end)[:, None] * 1.0}))
    examples = [passage.example() for passage in made]
    assert [t for e in examples for t in e.tokens[e.prompt_length : -1]] == text[prompt_length:-1]
    for e in examples:
        assert e.taps[0][:, 0].tolist() == e.tokens[:-1]
        assert e.prompt_length == min(7, e.tokens[e.prompt_length]) and e.anchors <= 5


def test_what_it_keeps_is_bounded(untrained, teacher, monkeypatch):
    monkeypatch.setattr(online, "WAITING", 3)
    monkeypatch.setattr(online, "REPLAY_BYTES", 3000)
    drafter = OnlineDrafter(MtpDrafter(untrained[MtpDrafter]), **EAGER)
    for prompt in PROMPTS:
        rounds_for(teacher, drafter, prompt)
    assert [e["tokens"][:4] for e in drafter.state_dict()["waiting"]] == PROMPTS[2:]
    drafter.learn()
    assert [e["tokens"][:4] for e in drafter.state_dict()["replay"]] == PROMPTS[4:]


def test_it_keeps_the_contract_alone_and_in_a_mix(untrained, teacher, monkeypatch):
    monkeypatch.setattr("specdec.checks.drafter.NEW_TOKENS", 8)
    drafter = OnlineDrafter(DFlashDrafter(untrained[DFlashDrafter]), **EAGER)
    specdec.check_drafter(drafter, teacher)
    rounds_for(teacher, mix := MixDrafter([NgramDrafter(), drafter]))
    mix.learn()
    assert drafter.tuner.applied == 1


@pytest.mark.slow
def test_a_run_scores_each_prompt_before_learning_and_resumes(
    untrained, teacher, tmp_path, monkeypatch
):
    def run(name):
        frozen, learning = (MtpDrafter(untrained[MtpDrafter]) for _ in range(2))
        arms = [
            Arm(d, FixedGate(3), costs="m4-pro") for d in (frozen, OnlineDrafter(learning, **EAGER))
        ]
        prompts = [specdec.prompts.Conversation(str(i), "", ("abc",)) for i in range(12)]
        records = specdec.run_experiment(
            teacher, prompts, arms, tmp_path / name, max_tokens=14, explain=0
        )
        return [rounds.groupby("prompt_id").size() for _, rounds in records.rounds.groupby("run")]

    add, calls = RunWriter.add, itertools.count()
    monkeypatch.setattr(RunWriter, "add", lambda *given: 1 / (next(calls) - 9) and add(*given))
    with pytest.raises(ZeroDivisionError):
        run("stopped")
    frozen, learning = run("whole")
    assert learning["0"] == frozen["0"] == frozen["11"] > learning["11"]
    assert run("stopped")[1].equals(learning)
    saved = [
        (tmp_path / r / "1/online-drafter/mtp.safetensors").read_bytes()
        for r in ("stopped", "whole")
    ]
    assert saved[0] == saved[1]
    assert not list(tmp_path.rglob("earlier-*"))


def test_the_command_saves_a_drafter_that_exports(cli, untrained):
    words = ["drafter=dflash", "gate=fixed", "costs=m4-pro", "data.limit=3", "output_dir=run"]
    words += [f"drafter.path={untrained[DFlashDrafter]}"]
    assert "online dflash" in cli("run", *words, "drafter.online.batch_tokens=8").out
    assert json.loads(Path("run/online-drafter/fine-tuning.json").read_text())["losses"]
    assert cli("export", "drafter=dflash", "drafter.path=run/online-drafter").status == 0
    assert cli("run", "run/config.yaml", "output_dir=run", defaults=False).status == 0
    assert Path("run/earlier-1/online-drafter/model.safetensors").exists()
    both = cli(
        "run", "--compare", *words[:-2], words[-1], "drafter.online=false,true", "output_dir=both"
    )
    assert both.status == 0
    assert list(Path("both").glob("*/online-drafter")) == [Path("both/1/online-drafter")]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["drafter=ngram", "drafter.online=true"], "defines no loss"),
        (["drafter=mtp", "drafter.online=3"], "true or false"),
        (["drafter=mtp", "drafter.online.epochs=0"], "drafter.online.epochs"),
        (["drafter=mtp", "drafter.online.rate=1"], "'rate'"),
        (["drafter=mtp", "drafter.online=true", "drafter.weights=lut4"], "loads too slowly"),
    ],
)
def test_bad_options_are_refused(cli, words, cause):
    done = cli("run", *words)
    assert (done.status, done.err.count("\n"), cause in done.err) == (1, 1, True)


def test_a_whole_model_is_not_trained_between_prompts(relative):
    with pytest.raises(SpecdecError, match="loads too slowly"):
        OnlineDrafter(ModelDrafter(relative))
