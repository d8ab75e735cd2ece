"""Training must teach the very function that decoding runs."""

from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest
from mlx.optimizers import Adam
from scipy.special import log_softmax
from support.architectures import TUNED
from support.drafter_files import record_draws
from support.tiny import LLAMA, random_tokens, write_checkpoint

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
    PEagleDrafter,
)
from specdec import Rows
from specdec.kernels.gradients import with_gradients
from specdec.learned import Batch, Head
from specdec.learned.batch import Example
from specdec.learned.losses import find_loss
from specdec.learned.stored import Stored, target_fingerprint
from specdec.speculation.forcing import TeacherForcing
from specdec.training.frozen import Frozen
from specdec.training.optimizer import Optimizer, rate_at
from specdec.training.parameters import Parameters

BLOCK = {"window": 6, "anchors": 1.0, "gamma": 1e6, "head_dim": 16}  # every slot of every anchor
DRAFTERS = {
    "mtp": lambda: MtpDrafter(recipe={"window": 6}),
    "dflash": lambda: DFlashDrafter(recipe=BLOCK),
    "dflash2": lambda: DFlash2Drafter(recipe=BLOCK),
    "eagle3": lambda: Eagle3Drafter(recipe={"window": 6}),
    "dspark": lambda: DSparkDrafter(recipe=BLOCK),
    "dspark-rnn": lambda: DSparkDrafter(recipe=BLOCK | {"markov_head_type": "rnn"}),
    "domino": lambda: DominoDrafter(recipe=BLOCK | {"gru_size": 16, "rank": 8}),
    "peagle": lambda: PEagleDrafter(recipe={"window": 6, "depth": 4}),
    "medusa": lambda: MedusaDrafter(recipe={"layers": 2}),
    "medusa-own-heads": lambda: MedusaDrafter(recipe={"own_heads": True}),
    "hydra": lambda: HydraDrafter(recipe={"window": 6, "layers": 2}),
}
IDS = list(range(1, 64, 4))  # no more than the selector's candidates, so that it scores them all


def example(length, prompt_length, seed):
    rng = np.random.default_rng(seed)
    taps = {t: mx.array(rng.normal(size=(length - 1, 64)), mx.float32) for t in (0, 1, "final")}
    return Example(rng.choice(IDS, length).tolist(), prompt_length, taps)


def random_model(drafter, target):
    """With every tensor random, and saved as a checkpoint would be."""
    rng = np.random.default_rng(0)
    sizes = {tap: mx.array(rng.uniform(0.5, 2, 64), mx.float32) for tap in (0, 1, "final")}
    config = drafter.new_config(target) | {"specdec": target_fingerprint(target)}
    frozen = Frozen(target, with_gradients(target.kernels, False), config, 0, IDS, sizes)
    parameters = Parameters(frozen, {})
    drafter.build(parameters)
    for name, value in parameters.values.items():
        parameters.values[name] = value + mx.array(rng.normal(0, 0.1, value.shape), mx.float32)
    drafter.attach_stored(Stored("random", config, parameters.export("f32"), IDS), target)
    return frozen, parameters.values


def training_logits(drafter, frozen, values, examples, monkeypatch):
    """{(anchor, how many guesses came before): log-probabilities}"""
    batch, calls = Batch(examples, frozen.kernels, frozen.head, 1.0, np.random.default_rng(0)), []
    monkeypatch.setattr(batch, "hits", lambda _, rows: np.ones(len(rows), bool))
    monkeypatch.setattr(batch, "draw_for_anchors", lambda: np.zeros(len(batch.anchors)))
    distil = batch.distil
    monkeypatch.setattr(batch, "distil", lambda x, rows: calls.append((x, rows)) or distil(x, rows))
    drafter.loss(drafter.build(Parameters(frozen, values)), batch)
    if drafter.name in ("mtp", "eagle3", "dspark", "domino", "medusa", "hydra"):
        steps = [
            (x, row, depth)
            for depth, call in enumerate(calls)
            for x, row in zip(*call, strict=True)
        ]
    elif drafter.recipe_name in ("model", "peagle"):
        deepest = 4 if drafter.name == "peagle" else np.inf
        later = [np.arange(1, min(room, deepest)) for room in batch.room[batch.anchors]]
        steps = zip(*calls[-1], np.concatenate([0 * batch.anchors, *later]), strict=True)
    else:
        depths = np.concatenate([np.arange(min(4, room)) for room in batch.room[batch.anchors]])
        steps = zip(*calls[-1], depths, strict=True)
    return {(row - depth, depth): log_softmax(np.array(x)) for x, row, depth in steps}


@pytest.mark.parametrize("kind", DRAFTERS)
def test_training_and_decoding_give_the_same_logits(kind, target, monkeypatch):
    assert_trains_what_it_decodes(DRAFTERS[kind](), target, monkeypatch)


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_so_they_do_for_a_small_model_with_taps(family, target, tmp_path, monkeypatch):
    small = write_checkpoint(tmp_path, TUNED.get(family, LLAMA), seed=3)
    recipe = {"rank": 4, "taps": [0, "final"], "anchors": 1.0, "gamma": 1e6}
    drafter = ModelDrafter(small, "f32", prompt_tokens=3, recipe=recipe)
    assert_trains_what_it_decodes(drafter, target, monkeypatch)


def assert_trains_what_it_decodes(drafter, target, monkeypatch):
    examples = [example(9, 3, seed=1), example(20, 4, seed=2)]
    frozen, values = random_model(drafter, target)
    trained = training_logits(drafter, frozen, values, examples, monkeypatch)

    seen, e = record_draws(monkeypatch), examples[1]
    answer = TeacherForcing(drafter, target, e.tokens, e.prompt_length, e.taps)
    draw = Head.draw

    def forced(head, logits, context, draft=(), ids=None):  # training feeds the true tokens
        return mx.array([answer.future[len(draft)]]), draw(head, logits, context, draft, ids)[1]

    monkeypatch.setattr(Head, "draw", forced)
    for anchor, step in [(4, 1), (5, 9), (14, 0)]:
        drafter.propose(answer.cursor.catch_up(), 4)
        for depth, logits in enumerate(seen[-4:]):
            np.testing.assert_allclose(
                log_softmax(logits[IDS]), trained[9 + anchor, depth], atol=2e-3
            )
        answer.advance(step)


@pytest.mark.parametrize("kind", DRAFTERS)
def test_a_draft_sees_neither_its_future_nor_other_sequences(kind, teacher, monkeypatch):
    drafter, ours, other, anchor = DRAFTERS[kind](), example(20, 4, 2), example(20, 4, 3), 10
    frozen, values = random_model(drafter, teacher)
    taps = {t: mx.concatenate([x[:anchor], other.taps[t][anchor:]]) for t, x in ours.taps.items()}
    changed = replace(ours, tokens=ours.tokens[:12] + random_tokens(8), taps=taps)
    before, after = (
        training_logits(drafter, frozen, values, examples, monkeypatch)
        for examples in ([example(9, 3, 0), ours], [example(9, 3, 1), changed])
    )
    for depth in (0, 1):
        np.testing.assert_allclose(before[9 + anchor, depth], after[9 + anchor, depth], atol=1e-5)
    assert np.abs(before[10 + anchor, 0] - after[10 + anchor, 0]).max() > 1e-2


def by_formula(loss, guess, p, labels):
    logq = log_softmax(guess, axis=1)
    kl, overlap = (p * (np.log(p) - logq)).sum(axis=1), np.minimum(p, np.exp(logq)).sum(axis=1)
    share = np.exp(-3 * overlap)
    terms = {"kl": kl, "ce": -logq[range(len(p)), labels]}
    terms["lk"] = share * kl + (1 - share) * (1 - overlap)
    return sum(weight * terms[name] for name, weight in loss.items())


@pytest.mark.parametrize("loss", [{"kl": 1}, {"ce": 1}, {"lk": 1}, {"ce": 0.1, "kl": 2}], ids=str)
def test_the_loss_is_against_the_targets_distribution_after_that_row(target, loss):
    text, tokens = example(6, 2, 0), random_tokens(6)
    (output,) = target.forward([Rows(target.new_cache(), tokens[:-1])], ["final"])
    frozen = Frozen(target, with_gradients(target.kernels, False), {}, 0)
    examples = [replace(text, tokens=tokens, taps=output.taps)]
    batch = Batch(examples, frozen.kernels, frozen.head, 0.5, None, find_loss(loss))
    guess = np.random.default_rng(0).normal(size=(3, 64)).astype(np.float32)
    probs = np.exp(log_softmax(2 * np.array(output.logits)[2:], axis=1))
    found = np.array(batch.distil(mx.array(guess), batch.anchors))
    np.testing.assert_allclose(found, by_formula(loss, guess, probs, tokens[3:]), rtol=1e-3)
    with pytest.raises(ValueError, match="anchors"):
        batch.distil(mx.array(guess), batch.anchors - 1)


@pytest.mark.parametrize("shape", [(40, 90), (90, 40)])
@pytest.mark.parametrize("size", [1e-4, 1e3])
def test_muon_steps_along_the_gradients_singular_vectors(teacher, shape, size):
    gradient = size * np.random.default_rng(0).standard_normal(shape, np.float32)
    optimizer = Optimizer(with_gradients(teacher.kernels, False), {"w"}, weight_decay=0.0)
    moved = optimizer.update({"w": mx.zeros(shape)}, {"w": mx.array(gradient)}, 0, 1.0)["w"]
    u, _, vt = np.linalg.svd(gradient, full_matrices=False)
    along = -u.T @ np.array(moved) @ vt.T / (0.2 * 90**0.5)
    assert 0.6 < np.diag(along).min() < np.diag(along).max() < 1.25
    assert np.abs(along - np.diag(np.diag(along))).max() < 1e-3


def test_adam_equals_mlxs(teacher):
    optimizer = Optimizer(with_gradients(teacher.kernels), set(), weight_decay=0.0)
    theirs, rng = Adam(0.02, (0.9, 0.99), bias_correction=True), np.random.default_rng(0)
    ours = expected = {"w": mx.ones(5)}
    for step in range(4):
        gradients = {"w": mx.array(rng.normal(size=5), mx.float32)}
        ours = optimizer.update(ours, gradients, step, 0.01)
        expected = theirs.apply_gradients(gradients, expected)
    assert mx.allclose(ours["w"], expected["w"], atol=1e-5)


def test_the_rate_rises_to_its_peak_and_falls_to_nearly_nothing():
    rates = [rate_at(step, 500) for step in range(500)]
    assert 0 < rates[0] < 0.1
    assert max(rates) == 1
    assert 0 < rates[-1] < 0.01
