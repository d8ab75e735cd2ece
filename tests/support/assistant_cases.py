"""Tiny Gemma 4 assistants, and their drafts in transformers.

With the `oracles` extra, `PYTHONPATH=tests python -m support.assistant_cases` writes the logits.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from support.architectures import GEMMA4_TEXT
from support.tiny import random_tokens, write_checkpoint

FIXTURE = Path(__file__).parents[1] / "drafters/fixtures/assistant/logits.safetensors"
TOKENS, STEPS = random_tokens(21), 3  # more tokens than the window
TEXT = {
    **{k: GEMMA4_TEXT[k] for k in ("model_type", "vocab_size", "head_dim", "global_head_dim")},
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "sliding_window": 8,
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 0,
}
CASES = {
    "plain": {},
    "ordered": {
        "use_ordered_embeddings": True,
        "num_centroids": 8,
        "centroid_intermediate_top_k": 3,
    },
}


def write_target(folder):
    return write_checkpoint(folder, GEMMA4_TEXT)


def write_assistant(folder, case):
    shapes = {"pre_projection": (32, 128), "post_projection": (64, 32)}
    shapes |= {"model.embed_tokens": (64, 32), "model.norm": (32,)}
    for i, dim in enumerate((16, 16, 32)):
        layer = {"self_attn.q_proj": (2 * dim, 32), "self_attn.o_proj": (32, 2 * dim)}
        layer |= {"self_attn.q_norm": (dim,), "mlp.down_proj": (32, 64)}
        layer |= {f"mlp.{name}_proj": (64, 32) for name in ("gate", "up")}
        norms = "input", "post_attention", "pre_feedforward", "post_feedforward"
        layer |= {f"{name}_layernorm": (32,) for name in norms}
        shapes |= {f"model.layers.{i}.{name}": shape for name, shape in layer.items()}
    shapes |= {"masked_embedding.centroids": (8, 32)} if CASES[case] else {}
    shapes = {f"{name}.weight": shape for name, shape in shapes.items()}
    shapes |= {f"model.layers.{i}.layer_scalar": (1,) for i in range(3)}
    rng = np.random.default_rng(0)
    tensors = {
        name: np.float32(rng.normal(0, s[1] ** -0.5, s) if s[1:] else rng.normal(1, 0.2, s))
        for name, s in shapes.items()
    }
    tensors |= {"masked_embedding.token_ordering": rng.permutation(64)} if CASES[case] else {}
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = {"model_type": "gemma4_assistant", "backbone_hidden_size": 64, "text_config": TEXT}
    (folder / "config.json").write_text(json.dumps(config | CASES[case]))
    return folder


def logits_in_transformers(folder, case):
    """(steps, vocabulary), of a greedy draft after TOKENS."""
    import torch
    import transformers

    target = transformers.AutoModelForCausalLM.from_pretrained(write_target(folder / "target"))
    assistant = transformers.Gemma4AssistantForCausalLM.from_pretrained(
        write_assistant(folder / "assistant", case)
    )
    tokens, rows = torch.tensor([TOKENS]), []
    with torch.no_grad():
        seen = target.model(tokens[:, :-1], return_shared_kv_states=True, use_cache=False)
        token, state, shared = (
            tokens[:, -1:],
            seen.last_hidden_state[:, -1:],
            dict(seen.shared_kv_states),
        )
        # While decoding, the target's cache holds only its window.
        shared["sliding_attention"] = [x[:, :, -8:] for x in shared["sliding_attention"]]
        for _ in range(STEPS):
            step = assistant(
                inputs_embeds=torch.cat([target.get_input_embeddings()(token), state], -1),
                position_ids=torch.tensor([[len(TOKENS) - 1]]),
                shared_kv_states=shared,
            )
            token, state = step.logits.argmax(-1), step.last_hidden_state
            rows.append(step.logits[0, 0].numpy())
    return np.stack(rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        save_file({case: logits_in_transformers(Path(scratch), case) for case in CASES}, FIXTURE)
