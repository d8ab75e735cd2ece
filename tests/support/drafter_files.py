"""Puts the parity fixtures on disk as published checkpoints, and runs a drafter over their text."""

import json

import mlx.core as mx
import numpy as np
import safetensors.numpy
from support import drafter_cases as cases
from support.tiny import write_checkpoint

import drafters
from specdec import DraftContext
from specdec.learned import Head
from specdec.sampling import Draws, Sampler, Sampling

CASES = sorted(path.stem for path in cases.FIXTURES.glob("*.safetensors"))
CLASSES = {
    "mtp": drafters.MtpDrafter,
    "dflash": drafters.DFlashDrafter,
    "dflash2": drafters.DFlash2Drafter,
    "dspark": drafters.DSparkDrafter,
    "eagle3": drafters.Eagle3Drafter,
    "peagle": drafters.PEagleDrafter,
    "domino": drafters.DominoDrafter,
    "medusa": drafters.MedusaDrafter,
    "hydra": drafters.HydraDrafter,
}


def write_target(folder):
    """With the embedding and the head that the oracles were given."""
    file = write_checkpoint(folder, num_hidden_layers=cases.DEPTH) / "model.safetensors"
    shared = {"model.embed_tokens.weight": cases.EMBEDDING, "lm_head.weight": cases.HEAD}
    safetensors.numpy.save_file(safetensors.numpy.load_file(file) | shared, file)
    return folder


def write_drafter(folder, config, tensors, file="model.safetensors"):
    (folder / file).parent.mkdir(parents=True, exist_ok=True)
    mx.save_safetensors(str(folder / file), {name: mx.array(t) for name, t in tensors.items()})
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def load_case(case, folder, **options):
    kind, config, tensors, _ = cases.read_fixture(case)
    return CLASSES[kind](write_drafter(folder, config, tensors), **options)


def record_draws(monkeypatch):
    """Returns a list that gets the logits of each draw, in the target's columns."""
    seen, draw = [], Head.draw

    def spy(head, logits, context, draft=(), ids=None):
        columns = head.ids if ids is None else ids
        row = np.full(cases.VOCABULARY, -np.inf)
        row[slice(None) if columns is None else np.array(columns)] = np.array(logits[0])
        seen.append(row)
        return draw(head, logits, context, draft, ids)

    monkeypatch.setattr(Head, "draw", spy)
    return seen


def draft_along_the_text(drafter, target, monkeypatch):
    """The logits, tokens and confidence at each of the fixtures' anchors, from one sequence."""
    drafter.attach(target)
    tokens, seen, drafts, reported = [], record_draws(monkeypatch), [], 0
    sampler = Sampler(target.kernels, Sampling(), Draws(0, ""))
    state = drafter.start(DraftContext(tokens, cases.ANCHORS[0], sampler))
    for anchor in cases.ANCHORS:
        tokens[:] = cases.TOKENS[: anchor + 1].tolist()
        states = mx.array(cases.HIDDEN_STATES[:, reported:anchor])
        taps = {tap: states[-1 if tap == "final" else tap + 1] for tap in drafter.taps}
        drafter.commit(state, tokens[reported:anchor], taps)
        drafts.append(drafter.propose(state, cases.WIDTH))
        reported = anchor
    return {
        "logits": np.reshape(seen, (len(drafts), cases.WIDTH, -1)),
        "tokens": np.array([np.array(draft.tokens) for draft in drafts]),
        "confidence": np.array([np.array(draft.features["confidence"]) for draft in drafts]),
    }
