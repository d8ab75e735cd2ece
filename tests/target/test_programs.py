"""The generic path on the native kernels: traced programs, and what runs where tracing fails."""

import io
import re

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx_lm.models import gated_delta, olmo2, ssm
from support.architectures import GENERIC
from support.doubles import decode
from support.tiny import oracle_logits, random_tokens, write_checkpoint

from drafters import SyntheticDrafter
from specdec import FixedGate, Rows, load_target
from specdec.kernels import select_kernels
from specdec.target.generic import operators, symbols
from specdec.target.generic.programs import Programs


@pytest.fixture(scope="module")
def kernels(native_path):
    return select_kernels(native_path, 2)


def normal(*shape):
    return mx.array(np.random.default_rng(shape).normal(size=shape), mx.float32)


def nodes(x):
    """The names of the primitives that x waits for."""
    mx.export_to_dot(graph := io.StringIO(), x)
    return re.findall(r'label ="(\w+)"', graph.getvalue())


def check_drafts_change_no_bit(target):
    plain = decode(target, random_tokens(11), logprobs=1)
    drafted = decode(
        target, random_tokens(11), SyntheticDrafter(0.7), gate=FixedGate(4), logprobs=1
    )
    assert (drafted.tokens, drafted.logprobs) == (plain.tokens, plain.logprobs)
    assert any(0 < round.accepted < round.drafted for round in drafted.rounds)


@pytest.mark.parametrize("name", GENERIC)
def test_drafts_change_no_bit(tmp_path, native_path, name):
    target = load_target(write_checkpoint(tmp_path, GENERIC[name]), weights="q4")
    assert target.exact == (name != "deepseek_v3")  # which has other code for one row
    check_drafts_change_no_bit(target)


@pytest.mark.parametrize("name", ["gpt2", "olmo2", "cohere2", "gemma2"])
def test_a_whole_layer_is_one_node(tmp_path, native_path, name):
    target = load_target(write_checkpoint(tmp_path, GENERIC[name]))
    taps = target.forward([Rows(target.new_cache(), [1, 2, 3])], [1])[0].taps
    found = nodes(taps[1])
    assert found.count("Program") == 2 and "Projection" not in found


@pytest.mark.parametrize("name", ["cohere2", "gpt_oss"])
def test_mlx_lms_own_attention_is_exact_in_a_window(tmp_path, native_path, monkeypatch, name):
    monkeypatch.delitem(symbols.SUBSTITUTES, mx.fast.scaled_dot_product_attention)
    folder, tokens = write_checkpoint(tmp_path, GENERIC[name]), random_tokens(30)
    target = load_target(folder)
    assert target.exact
    np.testing.assert_allclose(target.logits(tokens), oracle_logits(folder, tokens), atol=1e-4)
    check_drafts_change_no_bit(target)


def test_a_model_that_reads_a_layers_keys_keeps_mlx_lms_caches(tmp_path, native_path, monkeypatch):
    call = olmo2.Model.__call__

    def with_keys(model, inputs, cache=None):
        logits = call(model, inputs, cache)
        return logits if cache is None else logits + 0 * cache[0].keys.sum()

    monkeypatch.setattr(olmo2.Model, "__call__", with_keys)
    folder, tokens = write_checkpoint(tmp_path, GENERIC["olmo2"]), random_tokens(9)
    np.testing.assert_allclose(
        load_target(folder).logits(tokens), oracle_logits(folder, tokens), atol=1e-4
    )


class Formula(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.formula = formula
        self.norm, self.gelu, self.tanh = nn.LayerNorm(10), nn.GELU(), nn.Tanh()
        self.norm.weight, self.norm.bias = normal(10), normal(1, 10)[0]

    def __call__(self, x):
        return self.formula(self, x)


FORMULAS = {
    "norms of heads": (lambda m, x: m.norm(x.reshape(*x.shape[:2], 2, 10)).flatten(2), True),
    "a gate": (lambda m, x: m.gelu(x[..., ::2]) * (2 - m.tanh(x[..., 1::2])) / 3, True),
    "a broadcast": (lambda m, x: x[..., :10] * x[..., -1:] + m.norm.bias, True),
    "mixes rows": (lambda m, x: x + x[:, ::-1], False),
    "moves rows": (lambda m, x: x[:, ::-1] * 2, False),
    "counts rows": (lambda m, x: x * mx.arange(x.shape[1])[:, None], False),
    "branches": (lambda m, x: x * 2 if x[0, 0, 0] == 0 else x * 3, False),
}


@pytest.mark.parametrize(("formula", "is_traced"), FORMULAS.values(), ids=FORMULAS)
def test_only_what_treats_rows_alike_becomes_a_program(kernels, formula, is_traced):
    module, x = Formula(formula), normal(2, 7, 20)
    mx.eval(module.parameters())
    found = Programs(kernels, half_cache=False).rebuild(module)(x)
    assert (nodes(found) == ["Program"]) == is_traced
    np.testing.assert_allclose(found, module(x), atol=1e-5)


def test_lowered_operators_match_mlx(kernels):
    def compute():
        q, k = normal(1, 6, 5, 12), normal(1, 37, 2, 12).swapaxes(1, 2)
        y = mx.fast.scaled_dot_product_attention(q, k, mx.tanh(k), scale=0.3, mask="causal")
        y = mx.erf(y[..., ::-1]) / mx.maximum(mx.sigmoid(y), 0.4) - mx.minimum(y, mx.array(0.1))
        return y @ normal(12, 40)

    kernels.lower([lowered := compute()])
    assert not {"Matmul", "Softmax", "Select", "Erf", "Divide"} & set(nodes(lowered))
    np.testing.assert_allclose(lowered, compute(), atol=1e-5)


def test_the_recurrences_match_mlx_lm(kernels):
    x, state, keys = normal(1, 9, 4, 6), normal(1, 4, 6, 11), normal(1, 9, 2, 11) / 4
    queries, rates = keys[..., ::-1], normal(1, 9, 4)
    given = x, normal(4), keys, queries, normal(4) + 1, rates, normal(4) / 2, state, (0.0, 1.5)
    pairs = [(operators.state_space(kernels, *given), ssm.ssm_attn(*given))]
    for decays in (mx.sigmoid(-rates), mx.sigmoid(normal(1, 9, 4, 11))):
        given = queries, keys, x, decays, mx.sigmoid(rates), state
        pairs.append((operators.delta_rule(kernels, *given), gated_delta.gated_delta_ops(*given)))
    for ours, theirs in pairs:
        for found, expected in zip(ours, theirs, strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("convolve", "x", "weight", "options"),
    [
        (mx.conv1d, (1, 9, 5), (5, 4, 1), {"groups": 5}),
        (mx.conv2d, (2, 8, 6, 3), (5, 4, 2, 3), {"stride": (4, 2)}),
        (mx.conv2d, (2, 8, 6, 3), (5, 2, 2, 3), {"stride": 2, "padding": 1}),
        (mx.conv3d, (3, 2, 4, 4, 3), (5, 2, 2, 2, 3), {"stride": 2}),
    ],
)
def test_convolutions_match_mlx(kernels, convolve, x, weight, options):
    given = normal(*x), normal(*weight)
    found = operators.convolve(kernels, convolve, *given, **options)
    np.testing.assert_allclose(found, convolve(*given, **options), atol=1e-5)


def test_gemma_2s_cap_on_the_scores_is_applied(tmp_path, native_path):
    changes = {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 16}
    folder, tokens = write_checkpoint(tmp_path, GENERIC["gemma2"], **changes), random_tokens(20)
    logits = load_target(folder, weights="f32").logits(tokens)
    np.testing.assert_allclose(logits, oracle_logits(folder, tokens), atol=1e-3)
