"""The target drafting over a few of its own keys."""

import numpy as np
import pytest
from scipy.special import logit, softmax
from support.architectures import GENERIC, TUNED
from support.doubles import ScriptedGate, decode
from support.tiny import LLAMA, oracle_logits, random_tokens, write_checkpoint

import specdec
from drafters import MixDrafter, NgramDrafter, SparseDrafter
from specdec import DraftContext, FixedGate, Rows, SpecdecError, check_drafter, load_target
from specdec.speculation.forcing import TeacherForcing

PROMPT, TREE = random_tokens(230), FixedGate(3, nodes=7, beam=2)
GATE = FixedGate(4)
FAMILIES = {"llama": LLAMA} | {name: TUNED[name] for name in ("qwen3_5", "gemma4")}


@pytest.mark.slow_on_stock
def test_it_conforms(target, monkeypatch):
    monkeypatch.setattr("specdec.checks.drafter.NEW_TOKENS", 10)
    check_drafter(SparseDrafter(128), target, [PROMPT, PROMPT[:190]])


@pytest.mark.parametrize(
    "name", ["llama", *(pytest.param(n, marks=pytest.mark.slow_on_stock) for n in [*FAMILIES][1:])]
)
def test_the_output_is_identical_and_with_every_key_each_draft_stands(tmp_path, path, name):
    target = load_target(write_checkpoint(tmp_path, FAMILIES[name]), weights="f32", kernels=path)
    plain = decode(target, PROMPT).tokens
    whole = decode(target, PROMPT, SparseDrafter(256))
    assert whole.tokens == plain
    assert all(r.accepted == r.drafted > 0 for r in whole.rounds[:-1])
    for gate in (TREE, ScriptedGate([0, 0, 3, 0, 2])):
        sparse = decode(target, PROMPT, SparseDrafter(96), gate=gate)
        assert sparse.tokens == plain
        assert any(r.accepted < r.drafted for r in sparse.rounds)


@pytest.mark.parametrize("options", [{"kv_bits": 8}, {"rows": [1, 8]}], ids=str)
def test_in_a_mix_and_a_batch_sampling_gives_plain_decodings_text(llama, native_path, options):
    target = load_target(llama, kernels=native_path, **options)
    prompts, given = [PROMPT, PROMPT[:9]], {"max_tokens": 16, "temperature": 0.7}
    plain = specdec.generate_batch(target, prompts, **given)
    for drafter in (SparseDrafter(128), MixDrafter([NgramDrafter(), SparseDrafter(128)])):
        drafted = specdec.generate_batch(target, prompts, drafter=drafter, gate=TREE, **given)
        assert [result.tokens for result in drafted] == [result.tokens for result in plain]


@pytest.mark.slow
def test_a_trace_has_the_drafts_of_a_live_run(llama, native_path, tmp_path):
    target = load_target(llama, kernels=native_path)
    text = target.tokenizer.decode(PROMPT)
    specdec.record_trace(target, [text], SparseDrafter(192), tmp_path / "trace", max_tokens=24)
    live = specdec.generate(target, text, drafter=SparseDrafter(192), gate=GATE, max_tokens=24)
    (replayed,) = specdec.replay(specdec.load_trace(tmp_path / "trace"), GATE).rounds
    assert [r.accepted for r in replayed] == [r.accepted for r in live.rounds]
    assert len({r.accepted for r in replayed}) > 1


def test_each_head_gets_the_first_chunk_the_latest_and_those_it_attended_to(target):
    (drafter := SparseDrafter(170)).attach(target)
    cache, views = target.new_cache(), []
    state = drafter.start(DraftContext([*PROMPT, 1], 230, None, cache=cache))
    target.prefill(cache, PROMPT)
    for layer, weights in zip(drafter._choose(state.cache), cache.attention(), strict=True):
        for positions, shares in zip(layer, np.array(weights), strict=True):
            chunks = {0, 6, 7, *(1 + np.argsort(-shares[1:6])[:2])}
            assert set(positions) == {p for p in range(230) if p // 32 in chunks}
            views.append(tuple(sorted(chunks)))
    assert len(set(views)) > 1


def test_its_confidence_has_ten_times_the_odds_of_its_token(target, llama):
    (drafter := SparseDrafter()).attach(target)
    draft = drafter.propose(TeacherForcing(drafter, target, PROMPT, 20, {}).cursor.catch_up(), 3)
    logits = oracle_logits(llama, PROMPT[:21] + draft.tokens.tolist())[20:-1]
    expected = logit(softmax(logits, axis=1).max(axis=1)) + np.log(10)
    np.testing.assert_allclose(logit(np.array(draft.features["confidence"])), expected, atol=2e-3)


def test_a_view_of_the_latest_tokens_is_a_sliding_window(target, tmp_path, path):
    """That holds in the first layer, whose keys do not depend on what earlier rows saw."""
    folder = write_checkpoint(tmp_path, TUNED["sliding llama"])
    sliding = load_target(folder, weights="f32", kernels=path)
    target.prefill(cache := target.new_cache(), PROMPT[:-1])
    with cache.view(range(222, 229)):
        (viewed,) = target.forward([Rows(cache, PROMPT[-1:])], taps=[0])
    expected = sliding.prefill(sliding.new_cache(), PROMPT, taps=[0]).taps[0][-1:]
    np.testing.assert_allclose(viewed.taps[0], expected, atol=1e-4)


def test_what_cannot_work_is_refused_by_name(tmp_path):
    for budget in (95, 512.0, "all", None):
        with pytest.raises(SpecdecError, match=r"drafter\.budget must be 96"):
            SparseDrafter(budget)
    generic = load_target(write_checkpoint(tmp_path, GENERIC["gpt2"]))
    with pytest.raises(SpecdecError, match="cannot be viewed, as drafter=sparse needs"):
        SparseDrafter().attach(generic)
    with pytest.raises(SpecdecError, match="cannot be viewed"), generic.new_cache().view([]):
        pass
