"""Saves the logits of others' Medusa, Hydra, P-EAGLE and Domino as fixtures.

The first two are their authors' code, as hemingkx/Spec-Bench has it. In the environment of
make_drafter_fixtures.py:

    pip install --no-deps specforge==0.2.0
    PYTHONPATH=tests:SPEC_BENCH_CHECKOUT python -m support.make_baseline_fixtures
"""

import copy
from types import SimpleNamespace
from unittest.mock import patch

import torch
import transformers
from model.hydra.hydra_heads import HydraMLP, HydraPrefixMLP
from model.medusa import medusa_model
from specforge.modeling.draft.dflash import extract_context_feature
from specforge.modeling.draft.domino import DominoDraftModel
from speculators import models as speculators
from support.drafter_cases import DEPTH, DRAFT_IDS, HEAD, HIDDEN, TOKENS, VOCABULARY, WIDTH
from support.make_drafter_fixtures import SIZES, STATES, embed, fill, greedily, save, target_head
from support.make_export_fixtures import peagle_logits

# The layer of the tests' target, which a published Hydra's prefix layer copies.
TARGET_LAYER = {
    "hidden_size": HIDDEN,
    "vocab_size": VOCABULARY,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-5,
}


def unshare(stacks):
    """Their code repeats one block in each head. Distinct ones would show a wrong order."""
    for stack in stacks:
        for i, block in enumerate(stack):
            stack[i] = copy.deepcopy(block)


def make_medusa():
    head = SimpleNamespace(weight=torch.tensor(HEAD))
    target = SimpleNamespace(config=None, lm_head=head, dtype=torch.float32, device="cpu")
    target.model = lambda **_: STATES[-1:]
    with patch.object(medusa_model, "AutoTokenizer"):
        model = medusa_model.MedusaModel(target, medusa_num_heads=WIDTH, medusa_num_layers=2)
    unshare(model.medusa_head)
    shapes = fill(model.medusa_head)
    logits = model(None)[:, 0]

    def draft_at(anchor):
        return {"logits": logits[:, anchor - 1], "tokens": logits[:, anchor - 1].argmax(-1)}

    # As the published configs do, this one understates the heads.
    save("medusa", "medusa", {"medusa_num_heads": 2, "medusa_num_layers": 2}, shapes, draft_at)


def make_hydra(form, kind):
    layer = transformers.LlamaConfig(**TARGET_LAYER)
    layer.rope_scaling, layer.rope_theta = None, 1e4
    model = kind(2, WIDTH, True, lambda ids: embed(ids[0].numpy()), layer)
    unshare(model.hydra_mlp)
    shapes = fill(model)

    def draft_at(anchor):
        def score(tokens):
            logits, _ = model(STATES[-1], torch.tensor(tokens)[None])
            return {"logits": torch.stack([of_head[0, anchor - 1] for of_head in logits])}

        return greedily(score, anchor)

    config = {"hydra_num_heads": WIDTH, "hydra_num_layers": 2, "hydra_head_arch": form}
    save(f"hydra-{form}", "hydra", config | {"grounded_heads": True}, shapes, draft_at)


def make_peagle(case, layers, **options):
    numbers, layers._attn_implementation = [1, 3, 7], "eager"
    options |= {"eagle_aux_hidden_state_layer_ids": numbers, "mask_token_id": 3}
    options["draft_vocab_size"] = len(DRAFT_IDS)
    config = speculators.PEagleSpeculatorConfig(transformer_layer_config=layers, **options)
    model = speculators.PEagleDraftModel(config)
    shapes = fill(model)

    def draft_at(anchor):
        return greedily(lambda _: {"logits": peagle_logits(model, anchor)}, anchor)

    options |= {"speculators_model_type": "peagle"}
    save(
        case,
        "peagle",
        options | {"transformer_layer_config": layers.to_diff_dict()},
        shapes,
        draft_at,
    )


def make_domino(case, **options):
    options |= {"mask_token_id": 3, "projector_type": "domino", "emb_dim": 8, "gru_hidden_dim": 16}
    config = transformers.Qwen3Config(
        **SIZES,
        num_hidden_layers=2,
        num_target_layers=DEPTH,
        block_size=WIDTH + 1,
        dflash_config=options,
        architectures=["DominoDraftModel"],
    )
    model = DominoDraftModel(config)
    shapes = fill(model)
    taps = extract_context_feature(STATES, model.target_layer_ids)
    slots = slice(0, WIDTH) if model.shift_label else slice(1, WIDTH + 1)

    def draft_at(anchor):
        block, positions = embed([TOKENS[anchor], *[3] * WIDTH]), torch.arange(anchor + WIDTH + 1)
        states = model(positions[None], noise_embedding=block, target_hidden=taps[:, :anchor])[None]

        def score(tokens):
            path = embed(tokens[anchor : anchor + WIDTH + 1])[None]
            logits = model.apply_logits_head(
                target_head(states), prev_token_embeddings=path, hidden_states=states
            )
            return {"logits": logits[0, 0, slots]}

        return greedily(score, anchor)

    save(case, "domino", config.to_diff_dict(), shapes, draft_at)


def main():
    make_medusa()
    make_hydra("mlp", HydraMLP)
    make_hydra("prefix-mlp", HydraPrefixMLP)
    make_peagle("peagle", transformers.Qwen3Config(**SIZES, num_hidden_layers=3))
    layers = transformers.LlamaConfig(**SIZES, num_hidden_layers=1)
    make_peagle("peagle-norms", layers, norm_before_residual=True, norm_before_fc=True)
    make_domino("domino", shift_label=True, pure_draft_prefix_len=1)
    make_domino("domino-unshifted", pure_draft_prefix_len=2)


if __name__ == "__main__":
    with torch.no_grad():
        main()
