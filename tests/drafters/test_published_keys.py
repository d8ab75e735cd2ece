"""A key that vLLM, SGLang or speculators would obey is obeyed here too, or is refused by name."""

import mlx.core as mx
import numpy as np
import pytest
from scipy.special import log_softmax
from support import drafter_cases as cases
from support.drafter_files import CLASSES, draft_along_the_text, write_drafter

from specdec import SpecdecError
from specdec.learned import Settings


@pytest.fixture
def logits(any_deep, tmp_path_factory, monkeypatch):
    def find(case, changes=(), tensors=lambda own: own, target=any_deep):
        kind, config, own, _ = cases.read_fixture(case)
        config |= dict(changes)
        folder = write_drafter(tmp_path_factory.mktemp("drafter"), config, tensors(own))
        with monkeypatch.context() as patch:
            found = draft_along_the_text(CLASSES[kind](folder), target, patch)["logits"]
        return log_softmax(found, axis=-1)

    return find


def oracle(case):
    return log_softmax(cases.read_fixture(case)[3]["logits"], axis=-1)


def in_pairs(tensors):
    """Within each head of 32, from RoPE's two halves to neighbours."""
    order = np.arange(128).reshape(4, 2, 16).swapaxes(1, 2).ravel()
    return {n: x[order[: len(x)]] if ".q_" in n or ".k_" in n else x for n, x in tensors.items()}


@pytest.mark.parametrize("key", ["rope_is_neox_style", "is_neox_style"])
@pytest.mark.parametrize("case", ["dflash", "eagle3.1-qwen"])
def test_rope_on_neighbours(logits, case, key):
    np.testing.assert_allclose(logits(case, {key: False}, in_pairs), oracle(case), atol=2e-3)


@pytest.mark.parametrize(
    ("case", "old", "new"),
    [
        ("dflash2", "_codebook", "_codebook.weight"),
        ("dflash", "hidden_norm", "encoder.output_norm_enc"),
        ("dflash", "layers.", "model.layers."),
        ("eagle3.1-qwen", "fc_norm.1", "aux_norm_mid"),
    ],
)
def test_other_names_of_tensors(logits, case, old, new):
    found = logits(case, tensors=lambda own: {n.replace(old, new): x for n, x in own.items()})
    np.testing.assert_allclose(found, oracle(case), atol=2e-3)


def test_vllms_taps_are_the_layers_that_the_states_enter(logits):
    key = "eagle_aux_hidden_state_layer_ids"
    for changes in ({key: [2, 4, 5]}, {"eagle_config": {key: [1, 3, 4]}}):
        found = logits("eagle3-original", changes)
        np.testing.assert_allclose(found, oracle("eagle3-original"), atol=2e-3)
    own = cases.read_fixture("dflash-scaled")[1]["dflash_config"] | {"target_layer_ids": None}
    found = logits("dflash-scaled", {"dflash_config": own, key: [6, 1, 3]})
    np.testing.assert_allclose(found, oracle("dflash-scaled"), atol=2e-3)


def test_mlx_vlms_key_makes_a_block_causal(logits):
    key, own = "dflash_query_causal", cases.read_fixture("dflash-scaled")[1]["dflash_config"]
    for causal in (True, False):
        expected = logits("dflash-scaled", {"is_causal": causal})
        unstated = {"is_causal": None, "dflash_config": own | {"causal": None}}
        np.testing.assert_array_equal(logits("dflash-scaled", unstated | {key: causal}), expected)


def test_an_early_dspark_leaves_slot_0_out(logits):
    expected = logits("dspark-rnn", {"sample_from_anchor": False})
    listed = {"speculators_config": {"proposal_methods": [{"speculative_tokens": 4}]}}
    for changes in (listed, {"dspark_bonus_anchor": True}):
        np.testing.assert_array_equal(logits("dspark-rnn", changes), expected)
    assert not np.allclose(expected, oracle("dspark-rnn"), atol=0.1)


def test_yarns_own_keys_are_read():
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
    usual, own = (
        Settings("", {"rope_parameters": yarn | more}).rope(32)
        for more in ({}, {"attention_factor": 1.5, "truncate": False})
    )
    assert (usual.scale, own.scale) == (pytest.approx(1 + 0.1 * np.log(4)), 1.5)
    assert usual.frequencies != own.frequencies


@pytest.mark.parametrize(
    ("case", "key", "value"),
    [
        ("dflash", "logit_scale", 0.5),
        ("dflash", "use_aux_hidden_state", False),
        ("dflash", "partial_rotary_factor", 0.5),
        ("dflash", "use_fope", True),
        ("dflash-scaled", "original_max_position_embeddings", 64),
        ("dflash-scaled", "eagle_aux_hidden_state_layer_ids", [1, 2, 3]),
        ("dspark-deepspec", "dspark_draft_topk", 8),
        ("dspark-deepspec", "dspark_block_size", 3),
        ("dspark-rnn", "is_causal", True),
        ("eagle3-original", "is_causal", False),
        ("eagle3-original", "logit_scale", 2),
        ("mtp-llama", "dual_chunk_attention_config", {"chunk_size": 8}),
    ],
)
def test_what_we_lack_is_refused_by_name(logits, case, key, value):
    with pytest.raises(SpecdecError, match=key):
        logits(case, {key: value})


@pytest.mark.parametrize(
    ("mode", "group", "bits"), [("mxfp4", 32, 4), ("nvfp4", 16, 4), ("mxfp8", 32, 8)]
)
def test_mlxs_float_modes_load(logits, deep, mode, group, bits):
    def quantised(tensors, expands):
        for name in [name for name, x in tensors.items() if x.ndim == 2]:
            codes, scales = mx.quantize(mx.array(tensors[name]), group, bits, mode)
            floats = mx.dequantize(codes, scales, None, group, bits, mode).astype(mx.float32)
            tensors |= (
                {name: floats}
                if expands
                else {name: codes, name.replace("weight", "scales"): scales}
            )
        return tensors

    packed, floats = (
        logits("mtp-llama", tensors=lambda own, e=e: quantised(own, e), target=deep) for e in (0, 1)
    )
    np.testing.assert_allclose(packed[:, 0], floats[:, 0], atol=0.02)


@pytest.mark.parametrize(
    ("file", "advice"),
    [("pytorch_model.bin", "docs/drafters.md"), ("mask_embedding.pt", "mask token")],
)
def test_a_pickle_is_named_and_not_read(any_deep, tmp_path, file, advice):
    (tmp_path / file).write_bytes(b"not a pickle")
    with pytest.raises(SpecdecError, match=advice):
        CLASSES["dflash"](tmp_path).attach(any_deep)
