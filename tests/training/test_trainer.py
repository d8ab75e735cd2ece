import json
import random

import pytest
from support.architectures import ALL
from support.doubles import decode
from support.tiny import random_tokens, write_checkpoint

import specdec
from drafters import (
    DFlash2Drafter,
    DFlashDrafter,
    DominoDrafter,
    DSparkDrafter,
    Eagle3Drafter,
    HydraDrafter,
    MedusaDrafter,
    ModelDrafter,
    MtpDrafter,
    NgramDrafter,
    PEagleDrafter,
    SkipDrafter,
)
from specdec import SpecdecError
from specdec.training import distillation

pytestmark = pytest.mark.slow_on_stock

PROMPTS = [random_tokens(4, seed=i) for i in range(5)]
HELD_OUT, *TRAINED = random.Random(0).sample(PROMPTS, len(PROMPTS))
BRIEF = {"max_tokens": 12, "epochs": 3, "evaluations": 1}
BASELINES = [
    pytest.param(kind, marks=pytest.mark.slow)
    for kind in (MedusaDrafter, HydraDrafter, PEagleDrafter, DominoDrafter)
]


@pytest.mark.parametrize(
    "kind", [MtpDrafter, Eagle3Drafter, DFlashDrafter, DFlash2Drafter, DSparkDrafter, *BASELINES]
)
def test_an_overfitted_drafter_is_accepted_live_after_a_reload(kind, teacher, tmp_path):
    options = {"max_tokens": 14, "epochs": 120, "learning_rate": 0.02, "temperature": 0.05}
    options["loss"] = "ce" if kind is HydraDrafter else "kl"  # or it misses two near-ties
    specdec.train(kind(), teacher, PROMPTS, tmp_path, weights="q8", evaluations=1, **options)
    results = [
        specdec.generate(
            teacher, p, drafter=kind(tmp_path), gate=specdec.FixedGate(3), max_tokens=14
        )
        for p in TRAINED
    ]
    rounds = [round for result in results for round in result.rounds]
    assert sum(r.accepted for r in rounds) > 0.85 * sum(r.drafted for r in rounds)


@pytest.mark.parametrize("kind", [MtpDrafter, DFlash2Drafter])
def test_held_out_acceptance_is_what_the_engine_gets(kind, teacher, tmp_path):
    prompts, drafter = [random_tokens(2, seed=i) for i in range(60)], kind()
    options = {"max_tokens": 16, "batch_tokens": 64, "learning_rate": 0.02, "evaluations": 2}
    report = specdec.train(drafter, teacher, prompts, tmp_path, **options)
    shuffled = random.Random(0).sample(prompts, len(prompts))
    results = [decode(teacher, p, drafter, max_tokens=16, end_tokens=None) for p in shuffled]
    held_out = [result for result in results if result.rounds][: report.data["held_out_prompts"]]
    rounds = [round for result in held_out for round in result.rounds]
    live = sum(r.emitted for r in rounds) / len(rounds)
    # The stored taps are rounded to bfloat16, which can flip a near-tie in a round or two.
    assert report.evaluations[-1]["tokens_per_round"] == pytest.approx(live, rel=2 / len(rounds))
    assert live > 1.1


@pytest.mark.parametrize("taps", [[], [1, "final"]], ids=["alone", "with taps"])
def test_a_small_model_learns_its_targets_answers(taps, teacher, tmp_path):
    def accepted(drafter):
        results = [decode(teacher, p, drafter, 3, max_tokens=14, end_tokens=None) for p in TRAINED]
        rounds = [round for result in results for round in result.rounds]
        return sum(r.accepted for r in rounds) / sum(r.drafted for r in rounds)

    small = write_checkpoint(tmp_path / "small", noise=0.3)
    options = {"max_tokens": 14, "epochs": 30, "learning_rate": 0.1, "loss": "ce", "evaluations": 1}
    drafter = ModelDrafter(small, recipe={"taps": taps, "anchors": 0.7})
    assert accepted(drafter) < 0.3
    specdec.train(drafter, teacher, PROMPTS, tmp_path / "out", vocabulary=32, **options)
    assert accepted(drafter) == accepted(ModelDrafter(tmp_path / "out")) > 0.8
    specdec.check_drafter(drafter, teacher)

    write_checkpoint(small, seed=9)
    with pytest.raises(SpecdecError, match="made from other weights"):
        ModelDrafter(tmp_path / "out").attach(teacher)


@pytest.mark.cpu_only("a GPU adds gradients in no fixed order")
def test_a_stopped_run_resumes_to_the_same_weights(teacher, tmp_path, monkeypatch):
    options = BRIEF | {"batch_tokens": 10, "checkpoint_seconds": 0}
    whole = specdec.train(DFlash2Drafter(), teacher, PROMPTS, tmp_path / "whole", **options)
    steps, rate_at = [], distillation.rate_at

    def stop_once(step, total):
        steps.append(step)
        if len(steps) == 5:
            raise KeyboardInterrupt
        return rate_at(step, total)

    monkeypatch.setattr(distillation, "rate_at", stop_once)
    with pytest.raises(KeyboardInterrupt):
        specdec.train(DFlash2Drafter(), teacher, PROMPTS, tmp_path / "cut", **options)
    with pytest.raises(SpecdecError, match=r"train\.width=4 there, and 2 here"):
        specdec.train(DFlash2Drafter(), teacher, PROMPTS, tmp_path / "cut", **options, width=2)
    for _ in range(2):  # the second finds it finished
        specdec.train(DFlash2Drafter(), teacher, PROMPTS, tmp_path / "cut", **options)
    assert steps == [*range(5), *range(4, whole.steps)]
    files = [(tmp_path / run / "model.safetensors").read_bytes() for run in ("whole", "cut")]
    assert files[0] == files[1]
    assert not (tmp_path / "cut/checkpoint.safetensors").exists()


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4", "gpt2"])
@pytest.mark.parametrize("kind", [MtpDrafter, DFlash2Drafter])
def test_it_trains_on_other_families_and_on_both_paths(name, kind, path, tmp_path):
    config = ALL[name]
    target = specdec.load_target(write_checkpoint(tmp_path / "m", config), kernels=path)
    options = BRIEF | {"epochs": 6, "evaluations": 6, "learning_rate": 0.01, "vocabulary": 32}
    report = specdec.train(drafter := kind(), target, PROMPTS, tmp_path / "out", **options)
    assert report.evaluations[-1]["loss"] < report.evaluations[0]["loss"]
    assert decode(target, HELD_OUT, drafter, max_tokens=8).rounds[0].drafted == 4


def test_what_it_writes_belongs_to_its_target(teacher, llama, tmp_path):
    specdec.train(
        MtpDrafter(), teacher, PROMPTS, tmp_path / "out", categories=["a|_b"] * 5, **BRIEF
    )
    assert r"| a\|\_b |" in (tmp_path / "out/README.md").read_text()
    assert json.loads((tmp_path / "out/training.json").read_text())["format_version"] == 1
    MtpDrafter(tmp_path / "out").attach(specdec.load_target(llama, weights="q4"))
    other = specdec.load_target(write_checkpoint(tmp_path / "other", seed=7))
    with pytest.raises(SpecdecError, match=f"made for {llama.name}.*embeddings differ"):
        MtpDrafter(tmp_path / "out").attach(other)


def test_a_given_vocabulary_is_trained_and_saved(teacher, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "ids.json").write_text('{"ids": [9, 4, 30]}')
    drafter = DFlashDrafter(draft_vocab="~/ids.json", recipe={"attention_bias": False})
    specdec.train(drafter, teacher, PROMPTS, "~/out", **BRIEF)
    assert json.loads((tmp_path / "out/draft_vocab.json").read_text()) == {"ids": [4, 9, 30]}


def test_bad_requests_are_refused_and_nothing_is_overwritten(teacher, tmp_path):
    (tmp_path / "README.md").write_text("mine")
    for drafter, prompts, folder, options, cause in [
        (MtpDrafter(), PROMPTS, "", {}, "holds other files"),
        (NgramDrafter(), PROMPTS, "a", {}, "defines no loss"),
        (SkipDrafter(), PROMPTS, "a", {}, "defines no loss"),
        (MtpDrafter(), PROMPTS, "a", {"loss": "l2"}, "Choose from ce, kl, lk"),
        (MtpDrafter(), PROMPTS, "a", {"loss": {"kl": -1}}, "train.loss.kl"),
        (MtpDrafter("some/head"), PROMPTS, "b", {}, "from scratch"),
        (MtpDrafter(), PROMPTS[:1], "c", {}, "two or more"),
        (MtpDrafter(), PROMPTS, "d", {"epochs": 0}, "train.epochs"),
        (MtpDrafter(), PROMPTS, "e", {"answers": tmp_path}, "holds other files"),
        (MtpDrafter(), PROMPTS, "d", {"max_tokens": 0}, "max_tokens"),
        (MtpDrafter(norm_offset=True), PROMPTS, "d", {}, "norm_offset"),
        (MtpDrafter(weights="q4"), PROMPTS, "d", {}, "train.weights"),
        (DFlashDrafter(recipe={"taps": [9]}), PROMPTS, "g", {}, "no tap 9"),
    ]:
        with pytest.raises(SpecdecError, match=cause):
            specdec.train(drafter, teacher, prompts, tmp_path / folder, **BRIEF | options)
    with pytest.raises(SpecdecError, match="depth=0"):
        MtpDrafter(recipe={"depth": 0})
    assert (tmp_path / "README.md").read_text() == "mine"


def test_stored_answers_alone_give_the_same_weights(teacher, tmp_path):
    specdec.train(MtpDrafter(), teacher, PROMPTS, tmp_path / "first", **BRIEF)
    options = BRIEF | {"answers": tmp_path / "first/answers"}
    specdec.train(MtpDrafter(), teacher, [], tmp_path / "second", **options)
    files = [(tmp_path / run / "mtp.safetensors").read_bytes() for run in ("first", "second")]
    assert files[0] == files[1]
