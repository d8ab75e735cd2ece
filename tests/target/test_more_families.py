import logging

import mlx.core as mx
import numpy as np
import pytest
from support.architectures import GENERIC, MORE_TUNED
from support.config_cases import CASES, TOKENS, write_case
from support.doubles import decode
from support.rollback import check_rollback
from support.tiny import oracle_logits, oracle_model, random_tokens, write_checkpoint

from drafters import ModelDrafter
from specdec import FixedGate, Rows, load_target
from specdec.costs.timers import VerifyTimer
from specdec.prompts import read_prompts

pytestmark = pytest.mark.slow_on_stock

CONFIGS = MORE_TUNED | {
    "partly dense": MORE_TUNED["qwen3_moe"] | {"mlp_only_layers": [0], "norm_topk_prob": False}
}


@pytest.fixture(scope="module", params=CONFIGS)
def folder(request, tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("family"), CONFIGS[request.param])


def test_logits_match_mlx_lm_and_survive_a_rollback(folder, path):
    target, tokens = load_target(folder, weights="f32", kernels=path), random_tokens(70)
    assert target.network.tuned
    np.testing.assert_allclose(target.logits(tokens), oracle_logits(folder, tokens), atol=3e-3)
    check_rollback(target, 9, 12, 1, 0.0 if target.exact else 2e-3)


@pytest.mark.parametrize("weights", ["q4", "lut4"])
def test_a_tree_of_drafts_gives_plain_decodings_bits(folder, native_path, weights):
    target = load_target(folder, weights=weights, threads=2)
    drafter, options = ModelDrafter(folder, "q8"), {"logprobs": 1, "temperature": 0.8}
    plain = decode(target, random_tokens(50), **options)
    drafted = decode(target, random_tokens(50), drafter, gate=FixedGate(3, nodes=7), **options)
    assert (drafted.tokens, drafted.logprobs) == (plain.tokens, plain.logprobs)
    assert any(0 < round.accepted < round.drafted for round in drafted.rounds)


@pytest.mark.parametrize("weights", ["lut4", "trellis4", "q4-calibrated"])
@pytest.mark.parametrize("name", ["phi3", "granitemoe", "gemma3_text"])
def test_a_format_stays_near_the_original(tmp_path, native_path, name, weights):
    folder, tokens = write_checkpoint(tmp_path, CONFIGS[name]), random_tokens(30)
    logits = np.array(load_target(folder, weights=weights).logits(tokens))
    assert np.corrcoef(logits.ravel(), np.ravel(oracle_logits(folder, tokens)))[0, 1] > 0.8


def test_granites_taps_are_not_divided_by_its_residual_multiplier(tmp_path, path):
    folder, tokens = write_checkpoint(tmp_path, CONFIGS["granite"]), random_tokens(6)
    target, body = load_target(folder, kernels=path, weights="f32"), oracle_model(folder).model
    taps = target.prefill(target.new_cache(), tokens, [-1, 0, "final"]).taps
    first = body.embed_tokens(mx.array([tokens])) * 3.0
    expected = {-1: first, 0: body.layers[0](first, "causal"), "final": body(mx.array([tokens]))}
    for tap, state in expected.items():
        np.testing.assert_allclose(taps[tap], state[0], atol=1e-3)


def test_a_mixture_counts_only_its_active_weights(tmp_path, path):
    def size(chosen):
        folder = write_checkpoint(tmp_path, CONFIGS["granitemoe"], num_experts_per_tok=chosen)
        return load_target(folder, weights="f32", kernels=path).network.nbytes

    assert size(3) - size(2) == 2 * 3 * 64 * 128 * 4  # an expert in each of two layers


def test_a_mixture_is_timed_on_real_text(tmp_path, monkeypatch):
    target, seen = load_target(write_checkpoint(tmp_path, CONFIGS["granitemoe"])), []
    forward = target.forward
    monkeypatch.setattr(target, "forward", lambda b, *a: seen.append(b[0]) or forward(b, *a))
    VerifyTimer(target)(300, 24)
    text = target.tokenizer.encode("\n\n".join(own.turns[0] for own in read_prompts()))
    assert [*seen[0].tokens, *seen[1].tokens] == text[:300]
    assert seen[-1].tokens == text[301:325]  # after one row to warm up


def test_a_tree_across_longropes_switch_gives_each_path_a_fresh_passs_logits(tmp_path, path):
    folder = write_case(tmp_path, *CASES["phi3 longrope in a window"])
    target = load_target(folder, weights="f32", kernels=path)
    target.prefill(cache := target.new_cache(), TOKENS[:14])
    tree = Rows(cache, [1, 2, 3, 4, 5], parents=[-1, 0, 0, 2, 3])
    logits = target.forward([Rows(target.new_cache(), [7]), tree])[1].logits
    for row, tokens in enumerate([[1], [1, 2], [1, 3], [1, 3, 4], [1, 3, 4, 5]]):
        np.testing.assert_allclose(logits[row], target.logits(TOKENS[:14] + tokens)[-1], atol=1e-3)
    cache.commit([0, 2])
    after = target.prefill(cache, [6, 7], logits=1).logits
    np.testing.assert_allclose(after, target.logits([*TOKENS[:14], 1, 3, 6, 7], 1), atol=1e-3)


@pytest.mark.parametrize("config", [GENERIC["olmo2"], CONFIGS["smollm3"]], ids=["generic", "tuned"])
def test_only_the_generic_path_warns_of_its_limits(tmp_path, caplog, config):
    with caplog.at_level(logging.WARNING):
        target = load_target(write_checkpoint(tmp_path, config))
    assert ("takes the generic path" in caplog.text) != target.network.tuned


def test_threads_that_take_whole_experts_give_the_same_bits(tmp_path, native_path):
    folder = write_checkpoint(tmp_path, CONFIGS["granitemoe"], num_local_experts=12)
    tokens = random_tokens(40)
    one, two = (load_target(folder, weights="f32", threads=n).logits(tokens) for n in (1, 2))
    np.testing.assert_array_equal(one, two)
    np.testing.assert_allclose(two, oracle_logits(folder, tokens), atol=3e-3)
