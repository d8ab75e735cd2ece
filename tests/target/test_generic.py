import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx_lm.models import cache as caches
from mlx_lm.models import olmo2
from support.architectures import GENERIC
from support.doubles import decode
from support.rollback import check_rollback
from support.tiny import (
    logits_on_cpu,
    oracle_greedy,
    oracle_logits,
    oracle_model,
    random_tokens,
    write_checkpoint,
)

from drafters import SyntheticDrafter
from specdec import FixedGate, Rows, SpecdecError, load_target
from specdec.costs.timers import VerifyTimer
from specdec.engine import Engine, Request

pytestmark = pytest.mark.slow_on_stock


@pytest.fixture(scope="module", params=GENERIC)
def folder(request, tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp(request.param), GENERIC[request.param])


@pytest.fixture(scope="module")
def target(folder, path):
    return load_target(folder, weights="f32", kernels=path)


def test_logits_match_mlx_lm(target, folder):
    tokens = random_tokens(40)
    assert not target.network.tuned
    np.testing.assert_allclose(target.logits(tokens), oracle_logits(folder, tokens), atol=2e-3)


def test_quantising_on_load_equals_mlx_lm_on_quantised_weights(folder, path):
    def eight_bits(_, module):
        if not hasattr(module, "to_quantized") or type(module).__name__ == "MultiLinear":
            return False
        sizes = [size for size in (64, 32) if module.weight.shape[-1] % size == 0]
        return bool(sizes) and {"bits": 8, "group_size": sizes[0]}

    tokens, model = random_tokens(12), oracle_model(folder)
    nn.quantize(model, class_predicate=eight_bits)
    target = load_target(folder, weights="q8", kernels=path)
    np.testing.assert_allclose(target.logits(tokens), logits_on_cpu(model, tokens), atol=0.02)
    assert target.network.nbytes < (folder / "model.safetensors").stat().st_size / 2


@pytest.mark.parametrize(("prompt_length", "width", "passes"), [(3, 10, 1), (20, 3, 3)])
def test_state_after_rollback_equals_a_fresh_run(target, prompt_length, width, passes):
    check_rollback(target, prompt_length, width, passes, atol=0 if target.exact else 2e-3)


def test_a_batch_with_rejections_gives_mlx_lms_tokens(target, folder):
    prompts = [random_tokens(length, seed=length) for length in (5, 11)]
    engine = Engine(target, SyntheticDrafter(0.6), FixedGate(3), batch_size=2)
    results = engine.generate([Request(prompt, 16, end_tokens=[]) for prompt in prompts])
    assert [r.tokens for r in results] == [oracle_greedy(folder, p, 16) for p in prompts]


def test_taps(target, folder, monkeypatch):
    tokens, model, seen = random_tokens(6), oracle_model(folder), []
    layer_class = type(model.layers[0])
    call = layer_class.__call__

    def spy(layer, x, *args, **kwargs):
        seen.append((x, call(layer, x, *args, **kwargs)))
        return seen[-1][1]

    with monkeypatch.context() as patch:
        patch.setattr(layer_class, "__call__", spy)
        model(mx.array([tokens]))
    (output,) = target.forward([Rows(target.new_cache(), tokens, logits=1)], [-1, 0, "final"])
    np.testing.assert_allclose(output.taps[-1], seen[0][0][0], atol=1e-4)
    np.testing.assert_allclose(output.taps[0], seen[0][1][0], atol=1e-3)
    assert output.taps["final"].shape == (6, target.network.hidden_size)
    assert output.logits.shape == (1, 64)


def test_it_can_be_timed_at_a_long_context(target):
    assert VerifyTimer(target)(150, 3) > 0


def test_mlx_lms_classes_are_left_alone(tmp_path):
    folder = write_checkpoint(tmp_path, GENERIC["cohere2"])
    before = oracle_greedy(folder, [1, 2], 12)
    classes = {type(module) for module in oracle_model(folder).modules()} | {caches.RotatingKVCache}
    members = {cls: dict(vars(cls)) for cls in classes}
    assert (
        decode(load_target(folder), [1, 2], SyntheticDrafter(0.5), max_tokens=12).tokens == before
    )
    assert members == {cls: dict(vars(cls)) for cls in classes}


def test_an_unknown_cache_is_refused_by_name(tmp_path, monkeypatch):
    class MysteryCache(caches.KVCache):
        pass

    monkeypatch.setattr(olmo2.Model, "make_cache", lambda _: [MysteryCache()] * 2, raising=False)
    with pytest.raises(SpecdecError, match="MysteryCache, cannot be rolled back"):
        load_target(write_checkpoint(tmp_path, GENERIC["olmo2"]))


def test_a_model_with_state_outside_its_cache_is_refused(tmp_path, monkeypatch):
    call, last = olmo2.Model.__call__, [mx.array(0)]

    def leaky(model, inputs, cache):
        last.append(inputs[0, -1])
        return call(model, inputs, cache) + last[-2]

    monkeypatch.setattr(olmo2.Model, "__call__", leaky)
    with pytest.raises(SpecdecError, match="rejected tokens leave a trace"):
        load_target(write_checkpoint(tmp_path, GENERIC["olmo2"]))


def test_bfloat16_experts_run(tmp_path, path):
    folder = write_checkpoint(tmp_path, GENERIC["gpt_oss"], dtype=mx.bfloat16)
    stored, exact = (load_target(folder, weights=w, kernels=path) for w in ("stored", "f32"))
    np.testing.assert_allclose(stored.logits([1, 2]), exact.logits([1, 2]), atol=0.2)
