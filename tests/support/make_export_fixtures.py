"""Has speculators load what `specdec export` wrote, and saves its logits as fixtures.

PYTHONPATH=tests python -m support.export_cases FOLDER
OTHER/bin/pip install torch speculators==0.9.0
PYTHONPATH=tests OTHER/bin/python -m support.make_export_fixtures FOLDER
"""

import json
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import safetensors.numpy
import torch
from speculators import SpeculatorModel, SpeculatorModelConfig
from speculators.models.dspark import core as dspark
from speculators.models.peagle import core as peagle
from support.drafter_cases import (
    ANCHORS,
    EMBEDDING,
    EXPORT_FIXTURES,
    HIDDEN_STATES,
    LENGTH,
    TOKENS,
    VOCABULARY,
    WIDTH,
    describe_export,
)

STATES = [torch.tensor(states)[None] for states in HIDDEN_STATES]


def load(folder):
    config = SpeculatorModelConfig.from_pretrained(folder)
    config.transformer_layer_config._attn_implementation = "eager"
    model = SpeculatorModel.from_pretrained(folder, config=config).eval()
    theirs, ours = model.state_dict(), safetensors.numpy.load_file(folder / "model.safetensors")
    assert all(np.array_equal(theirs[name], tensor) for name, tensor in ours.items())
    borrowed = {"embed_tokens", "lm_head", "verifier_lm_head", "verifier_norm"}
    assert np.array_equal(theirs["embed_tokens.weight"], EMBEDDING)
    assert {name.partition(".")[0] for name in theirs.keys() - ours.keys()} <= borrowed
    return model


def peagle_logits(model, anchor):
    """Its forward pass is for training, so it is told which draft to sample."""
    rows, depths = torch.arange(LENGTH - 1), torch.arange(1, WIDTH)
    sampled = torch.cat([rows, 0 * depths + anchor - 1]), torch.cat([0 * rows, depths])
    taps = torch.cat([STATES[i] for i in model.target_layer_ids], dim=-1)[:, :-1]
    following = torch.tensor(TOKENS[1:])[None]
    with (
        patch.object(peagle, "generate_cod_sample_indices", lambda **_: sampled),
        patch.object(peagle, "compute_metrics", lambda logits, **_: (logits, None)),
    ):
        _, logits, _ = model(taps, following, 0 * following, verifier_last_hidden_states=STATES[-1])
    return torch.cat([logits[0, anchor - 1 : anchor], logits[0, len(rows) :]])


def draft_logits(model, tokens, anchor):
    """(WIDTH, its vocabulary), each given the `tokens` before it."""
    kind, ids = model.config.speculators_model_type, torch.tensor(tokens)[None]
    taps = torch.cat([STATES[i] for i in model.target_layer_ids], dim=-1)
    if kind == "peagle":
        return peagle_logits(model, anchor)
    if kind == "eagle3":
        steps = []
        with model.lm_head.register_forward_hook(lambda _, __, y: steps.append(y[0, anchor - 1])):
            model(taps[:, :-1], ids[:, 1:], 0 * ids[:, 1:], ttt_steps=WIDTH)
        return torch.stack(steps)
    inputs = taps, ids, (torch.arange(LENGTH) == anchor)[None], STATES[-1], 0 * ids
    slots = slice(0, WIDTH) if model.config.sample_from_anchor else slice(1, WIDTH + 1)
    if kind == "dspark":  # its forward pass is for training, and hands its logits to the loss
        dspark.compute_metrics = lambda logits, *_, **__: (logits, None)
        return model(*inputs, max_anchors=1)[1][0, slots]
    states, logits, *_ = model._backbone_forward(*inputs, max_anchors=1)
    if kind == "dflash":
        return logits[0, slots]
    before = ids[:, anchor : anchor + WIDTH]
    best, scores = model.candidate_selector.select(logits[:, slots], states[:, slots], before)
    return torch.full((WIDTH, VOCABULARY), -torch.inf).scatter(1, best[0], scores[0])


def greedy_draft(model, anchor):
    tokens, logits = TOKENS.copy(), torch.full((WIDTH, VOCABULARY), -torch.inf)
    ids = slice(None) if model.d2t is None else torch.arange(len(model.d2t)) + model.d2t
    for position in range(WIDTH):
        logits[:, ids] = draft_logits(model, tokens, anchor)
        tokens[anchor + 1 + position] = logits[position].argmax()
    return logits.numpy()


if __name__ == "__main__":
    EXPORT_FIXTURES.mkdir(exist_ok=True)
    for folder in sorted(Path(sys.argv[1], "exports").iterdir()):
        with torch.no_grad():
            model = load(folder)
            logits = np.stack([greedy_draft(model, anchor) for anchor in ANCHORS])
        about = {"export": json.dumps(describe_export(folder))}
        safetensors.numpy.save_file(
            {"logits": logits}, EXPORT_FIXTURES / f"{folder.name}.safetensors", about
        )
        print(folder.name)
