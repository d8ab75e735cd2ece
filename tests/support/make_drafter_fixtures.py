"""Runs independent implementations of the drafters, and saves their logits as fixtures.

Every draft is computed from scratch, with no cache. In an environment of its own:

    pip install torch speculators==0.9.0 && pip install --no-deps dflash==0.1.0
    PYTHONPATH=tests python -m support.make_drafter_fixtures

make_baseline_fixtures.py makes those of Medusa, Hydra, P-EAGLE and Domino.
"""

import json

import numpy as np
import safetensors.numpy
import torch
import transformers
from dflash import model as zlab
from speculators import models as speculators
from speculators.models.dspark import core as dspark_core
from speculators.models.mtp import model_definitions as mtp
from support.drafter_cases import (
    ANCHORS,
    DEPTH,
    DRAFT_IDS,
    EMBEDDING,
    FIXTURES,
    HEAD,
    HIDDEN,
    HIDDEN_STATES,
    LENGTH,
    TOKENS,
    VOCABULARY,
    WIDTH,
    WINDOW,
    tensor,
)
from transformers.models.llama import modeling_llama as llama

STATES = [torch.tensor(states)[None] for states in HIDDEN_STATES]
SIZES = {
    "hidden_size": HIDDEN,
    "vocab_size": VOCABULARY,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 128,
}
SLIDING = {"sliding_window": WINDOW, "use_sliding_window": True}
SLIDING["layer_types"] = ["sliding_attention", "full_attention"]


def embed(tokens):
    return torch.tensor(EMBEDDING[tokens])[None]


def target_head(x):
    return x @ torch.tensor(HEAD).T


def fill(module, rename=lambda name: name, borrowed=(), less_one=False):
    """Seeds a module's tensors by their names on disk, and returns the shapes of those saved."""
    shapes = {}
    for name, value in module.eval().state_dict().items():
        if name in borrowed:
            value.copy_(torch.tensor(EMBEDDING if "embed" in name else HEAD))
        elif name.startswith("verifier_"):
            value.zero_()
        else:
            shapes[rename(name)] = list(value.shape)
            value.copy_(torch.tensor(tensor(rename(name), value.shape, less_one)))
    return shapes


def save(case, kind, config, shapes, draft_at, less_one=False):
    drafts = [draft_at(anchor) for anchor in ANCHORS]
    results = {key: np.stack([np.asarray(draft[key]) for draft in drafts]) for key in drafts[0]}
    about = {"kind": kind, "config": config, "shapes": shapes, "less_one": less_one}
    path = FIXTURES / f"{case}.safetensors"
    safetensors.numpy.save_file(results, path, {"about": json.dumps(about)})
    print(case)


def over_all_tokens(logits):
    """Moves a reduced vocabulary's logits to the target's columns."""
    if logits.shape[-1] == VOCABULARY:
        return logits
    spread = torch.full((*logits.shape[:-1], VOCABULARY), -torch.inf)
    spread[..., DRAFT_IDS] = logits
    return spread


def greedily(score, anchor):
    """`score(tokens)` gives the results of every draft position, given the tokens before it."""
    tokens = TOKENS.copy()
    for position in range(WIDTH):
        results = score(tokens)
        results["logits"] = over_all_tokens(results["logits"])
        tokens[anchor + 1 + position] = results["logits"][position].argmax()
    return results | {"tokens": tokens[anchor + 1 : anchor + 1 + WIDTH]}


def make_mtp(case, config, layer_class, rotary_class, less_one, window=LENGTH):
    def rename(name):
        outer = {"input_proj": "fc", "final_layernorm": "norm"}
        outer |= {"token_layernorm": "pre_fc_norm_embedding"}
        outer |= {"hidden_layernorm": "pre_fc_norm_hidden"}
        module = name.partition(".")[0]
        return f"mtp.{outer[module]}.weight" if module in outer else f"mtp.layers.0.{name}"

    saved = config.to_diff_dict()
    config._attn_implementation = config._experts_implementation = "eager"
    layer, rotary = layer_class(config), rotary_class(config)
    shapes = fill(layer, rename, less_one=less_one)

    def draft_at(anchor):
        states, tokens, logits = STATES[-1][:, :anchor], TOKENS[1 : anchor + 1].tolist(), []
        for _ in range(WIDTH):
            positions = torch.arange(len(tokens))[None]
            back = positions.T - positions
            mask = torch.where((back >= 0) & (back < window), 0, -torch.inf)[None, None]
            turns = rotary(states, positions.expand(3, 1, -1) if less_one else positions)
            last = layer(states, embed(tokens), mask, positions, turns)[:, -1:]
            logits.append(target_head(last)[0, 0])
            states = torch.cat([states, last], dim=1)
            tokens.append(int(logits[-1].argmax()))
        return {"logits": torch.stack(logits), "tokens": tokens[-WIDTH:]}

    saved = {"text_config": saved} if less_one else saved | {"mtp_sliding_window": window}
    save(case, "mtp", saved, shapes, draft_at, less_one)


def make_zlab(case, kind, own, **changes):
    own = {"block_size": 6, "mask_token_id": 3} | own
    name = {"dflash": "DFlashDraftModel", "dflash2": "DFlash2DraftModel"}[kind]
    config = transformers.Qwen3Config(
        **SIZES | SLIDING | changes,
        num_hidden_layers=2,
        num_target_layers=DEPTH,
        dflash_config=own,
        architectures=[name],
    )
    model = getattr(zlab, name)(config)
    shapes = fill(model, lambda name: name.replace("codebook.weight", "codebook"))
    taps = zlab.extract_context_feature(STATES, model.target_layer_ids)

    def draft_at(anchor):
        block = embed([TOKENS[anchor], *[3] * 5]) * own.get("input_embedding_scale", 1)
        positions = torch.arange(anchor + 6)[None]
        states = model(positions, noise_embedding=block, target_hidden=taps[:, :anchor])
        states = states[:, 1 : 1 + WIDTH]
        logits = model.compute_logits(states, target_head)[0]
        if kind == "dflash":
            return {"logits": logits, "tokens": logits.argmax(-1)}
        # At a temperature of 1 the selector shows its distribution. Its draws are made greedy.
        zlab._sample_probs = lambda probs: probs.argmax(-1)
        tokens, ids, probs = model.propose(states, torch.tensor(TOKENS[[anchor]]), target_head, 1.0)
        scores = torch.full_like(logits, -torch.inf).scatter(1, ids[0], probs[0].log())
        return {"logits": scores, "tokens": tokens[0]}

    save(case, kind, config.to_diff_dict(), shapes, draft_at)


def speculator(kind, layers, draft_vocab_size, **options):
    layers._attn_implementation = "eager"
    config = getattr(speculators, f"{kind}SpeculatorConfig")(
        transformer_layer_config=layers, draft_vocab_size=draft_vocab_size, **options
    )
    model = getattr(speculators, f"{kind}DraftModel")(config)
    saved = {
        "speculators_model_type": kind.lower(),
        "draft_vocab_size": draft_vocab_size,
        **options,
    }
    return model, saved | {"transformer_layer_config": layers.to_diff_dict()}


def make_eagle3(case, layers, original=False, **options):
    numbers = [2, DEPTH // 2, DEPTH - 3] if original else [1, 3, 7]
    model, config = speculator(
        "Eagle3", layers, len(DRAFT_IDS), eagle_aux_hidden_state_layer_ids=numbers, **options
    )
    if original:
        shapes = fill(model, lambda n: n.replace("layers.0", "midlayer"), ["embed_tokens.weight"])
        config = layers.to_diff_dict() | {"draft_vocab_size": len(DRAFT_IDS)}
    else:
        shapes = fill(model)
    taps, steps = torch.cat([STATES[i] for i in numbers], dim=-1)[:, :-1], []
    model.lm_head.register_forward_hook(lambda _, __, logits: steps.append(logits[0]))

    def draft_at(anchor):
        def score(tokens):
            following = torch.tensor(tokens[1:])[None]
            model(taps, following, torch.zeros_like(following), ttt_steps=WIDTH)
            return {"logits": torch.stack([logits[anchor - 1] for logits in steps[-WIDTH:]])}

        return greedily(score, anchor)

    save(case, "eagle3", config, shapes, draft_at)


def make_dspark(case, deepspec=False, **options):
    layers, numbers = transformers.Qwen3Config(**SIZES, num_hidden_layers=2), [0, 3, 6]
    options |= {"block_size": 5, "mask_token_id": 3, "markov_rank": 8}
    size = VOCABULARY if deepspec else len(DRAFT_IDS)
    model, config = speculator(
        "DSpark", layers, size, aux_hidden_state_layer_ids=numbers, **options
    )
    shapes = fill(model, borrowed=[] if deepspec else ["embed_tokens.weight"])
    if deepspec:
        config = layers.to_diff_dict() | options | {"architectures": ["Qwen3DSparkModel"]}
        config |= {"target_layer_ids": [i - 1 for i in numbers], "enable_confidence_head": True}
    # Its forward pass is for training, and hands its logits to the loss.
    dspark_core.compute_metrics = lambda logits, _, confidence, *a, **k: (logits, confidence)
    taps = torch.cat([STATES[i] for i in numbers], dim=-1)
    slots = slice(0, WIDTH) if model.config.sample_from_anchor else slice(1, WIDTH + 1)

    def draft_at(anchor):
        def score(tokens):
            ids, only = torch.tensor(tokens)[None], (torch.arange(LENGTH) == anchor)[None]
            _, logits, odds = model(taps, ids, only, STATES[-1], 0 * ids, max_anchors=1)
            return {"logits": logits[0, slots], "confidence": odds[0, slots].sigmoid()}

        return greedily(score, anchor)

    save(case, "dspark", config, shapes, draft_at)


def main():
    rope = {"rope_type": "default", "rope_theta": 500.0}
    hybrid = SIZES | {"num_hidden_layers": 4, "mtp_num_hidden_layers": 1}
    hybrid["rope_parameters"] = rope | {"partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]}
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    experts["shared_expert_intermediate_size"] = 48
    for case, config in [
        ("mtp-qwen", transformers.Qwen3_5TextConfig(**hybrid)),
        ("mtp-qwen-experts", transformers.Qwen3_5MoeTextConfig(**hybrid, **experts)),
    ]:
        parts = mtp.mtp_model_classes[config.model_type]
        make_mtp(case, config, parts.first_layer_class, parts.rotary_emb_class, less_one=True)
    layer = mtp._create_mtp_layer_class("Llama", llama.LlamaDecoderLayer, llama.LlamaRMSNorm)
    config = transformers.LlamaConfig(**SIZES, rope_parameters=rope)
    make_mtp("mtp-llama", config, layer, llama.LlamaRotaryEmbedding, False, WINDOW)

    make_zlab("dflash", "dflash", {})
    own = {"target_layer_ids": [5, 0, 2], "input_embedding_scale": 3.0, "output_multiplier": 2.0}
    yarn = rope | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
    own["final_logit_softcapping"] = 3.0
    make_zlab("dflash-scaled", "dflash", own, is_causal=False, rope_parameters=yarn)
    own = {"conv_kernel_size": 3, "conv_group_size": 16, "selector_rank": 8, "selector_top_k": 6}
    make_zlab("dflash2", "dflash2", own, is_causal=False)
    make_zlab("dflash2-causal", "dflash2", own, is_causal=True, attention_bias=True)

    make_eagle3("eagle3-original", transformers.LlamaConfig(**SIZES, num_hidden_layers=1), True)
    layers = transformers.LlamaConfig(**SIZES, num_hidden_layers=1, rope_parameters=rope)
    make_eagle3("eagle3-speculators", layers, norm_before_residual=True, norm_before_fc=True)
    layers = transformers.Qwen3Config(**SIZES, num_hidden_layers=2)
    make_eagle3("eagle3.1-qwen", layers, fc_norm=True, norm_output=True)

    make_dspark("dspark-deepspec", deepspec=True)
    make_dspark("dspark-gated", markov_head_type="gated", confidence_head_with_markov=False)
    make_dspark("dspark-rnn", markov_head_type="rnn")


if __name__ == "__main__":
    with torch.no_grad():
        main()
