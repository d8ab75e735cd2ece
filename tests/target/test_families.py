import mlx.core as mx
import numpy as np
import pytest
from support.architectures import TUNED
from support.doubles import decode, spy_on_passes
from support.rollback import check_rollback
from support.tiny import oracle_greedy, oracle_logits, random_tokens, write_checkpoint

from drafters import ModelDrafter, SyntheticDrafter
from specdec import FixedGate, Rows, load_target
from specdec.engine import Engine, Request

pytestmark = [pytest.mark.slow_on_stock, pytest.mark.slow_on_older_isas]


@pytest.fixture(scope="module")
def target(family, path):
    return load_target(family, weights="f32", kernels=path)


def tolerance(target):
    return 0.0 if target.exact else 2e-3


def test_logits_match_mlx_lm(family, kernels):
    target, tokens = load_target(family, weights="f32", kernels=kernels.name), random_tokens(70)
    assert target.network.tuned
    np.testing.assert_allclose(target.logits(tokens), oracle_logits(family, tokens), atol=3e-3)


@pytest.mark.parametrize("name", TUNED)
def test_a_bfloat16_checkpoint_runs_in_every_format(tmp_path, path, name):
    tokens = random_tokens(20)
    folder = write_checkpoint(tmp_path, TUNED[name], dtype=mx.bfloat16)
    exact = np.array(load_target(folder, weights="f32", kernels=path).logits(tokens))
    for weights, least in [("stored", 0.95), ("q8", 0.95), ("q4", 0.5)]:
        logits = np.array(load_target(folder, weights=weights, kernels=path).logits(tokens))
        assert np.corrcoef(logits.ravel(), exact.ravel())[0, 1] > least


@pytest.mark.parametrize(("prompt_length", "width", "passes"), [(3, 4, 1), (9, 12, 1), (260, 5, 3)])
def test_state_after_rollback_equals_a_fresh_run(target, prompt_length, width, passes):
    check_rollback(target, prompt_length, width, passes, tolerance(target))


@pytest.mark.parametrize("prompt_length", [3, 7, 8, 9, 20])
def test_rejecting_at_every_position_gives_mlx_lms_tokens(target, family, prompt_length):
    if prompt_length in (7, 8, 9) and target.config["model_type"] not in ("llama", "gemma4"):
        pytest.skip("these lengths are for the edge of a sliding window, which two families cover")
    prompt = random_tokens(prompt_length, seed=prompt_length)
    expected = oracle_greedy(family, prompt, 20)
    # The windows hold 8 tokens, so a width of 11 overruns them.
    for width, wrong_from in [(3, j) for j in range(4)] + [(11, 2), (11, 9)]:
        drafter = SyntheticDrafter(wrong_from=wrong_from)
        result = decode(target, prompt, drafter, width, max_tokens=20)
        assert result.tokens == expected
        assert result.rounds[-1].context + result.rounds[-1].emitted == prompt_length + 19


def test_a_rollback_makes_no_second_pass(target, monkeypatch):
    passes = spy_on_passes(monkeypatch, target)
    result = decode(target, [1, 2, 3], ModelDrafter(load_target(target.name, weights="q4")))
    assert any(r.accepted < r.drafted for r in result.rounds)
    assert passes == [[3]] + [[r.rows] for r in result.rounds]


def test_as_a_drafter_it_recovers_from_each_rejection(target, family, llama):
    class Checked(ModelDrafter):
        def propose_batch(self, states, widths):
            (draft,) = super().propose_batch(states, widths)
            guess = draft.tokens.tolist()
            assert guess == oracle_greedy(family, states[0].context.tokens, widths[0])
            spoilt.append(len(spoilt) % 4)
            return [type(draft)(guess[: spoilt[-1]] + [0] * 3)]

    spoilt = []
    result = decode(
        target,
        random_tokens(9),
        Checked(load_target(family, weights="f32", kernels=target.kernels.name)),
        3,
    )
    assert {r.accepted for r in result.rounds} >= {0, 1, 2, 3}


@pytest.mark.parametrize("weights", ["bf16", "q4"])
def test_native_rows_are_bit_identical_to_single_steps(family, native, weights):
    tokens = random_tokens(45)
    wide = load_target(family, weights=weights, kernels=native.name, threads=3)
    narrow = load_target(family, weights=weights, kernels=native.name, threads=1)
    cache = narrow.new_cache()
    steps = np.vstack([narrow.forward([Rows(cache, [token])])[0].logits for token in tokens])
    _, packed = wide.forward([Rows(wide.new_cache(), [5, 6]), Rows(wide.new_cache(), tokens)])
    np.testing.assert_array_equal(packed.logits, steps)


def test_a_long_prompt_in_chunks_gives_the_same_taps_and_tokens(target):
    class Listener(SyntheticDrafter):
        taps = (0, "final")

        def commit(self, state, tokens, taps):
            heard.append(taps)

    heard, prompt = [], random_tokens(600)
    request = Request(prompt, 12, end_tokens=[])
    (chunked,) = Engine(target, Listener(0.7), FixedGate(3), prefill_chunk=100).generate([request])
    (whole,) = Engine(target, prefill_chunk=600).generate([request])
    assert chunked.tokens == whole.tokens
    (output,) = target.forward([Rows(target.new_cache(), prompt)], Listener.taps)
    for tap in Listener.taps:
        np.testing.assert_allclose(
            heard[0][tap], output.taps[tap], atol=5 * tolerance(target), rtol=0
        )


def test_a_trees_rows_and_its_kept_path_equal_chains(target):
    cache = target.new_cache()
    tree = Rows(cache, [1, 2, 3, 4], parents=[-1, 0, 0, 2])
    logits = target.forward([tree])[0].logits
    chains = [target.logits([1, 2]), target.logits([1, 3, 4], 2)]
    np.testing.assert_allclose(logits, np.vstack(chains), atol=tolerance(target), rtol=0)
    cache.commit([0, 2, 3])
    (output,) = target.forward([Rows(cache, [5])])
    np.testing.assert_allclose(
        output.logits, target.logits([1, 3, 4, 5], 1), atol=tolerance(target)
    )


def test_the_context_is_read_from_a_nested_config(target):
    assert target.context_length == 1024
