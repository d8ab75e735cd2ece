"""Writes a drafter in the layout of vLLM's speculators library."""

from pathlib import Path

import mlx.core as mx
import numpy as np

from specdec.checkpoints.checkpoint import GRAPH, find_checkpoint
from specdec.checkpoints.saved_model import MARK
from specdec.errors import SpecdecError
from specdec.kernels import Matrix
from specdec.learned.drafter import LearnedDrafter
from specdec.learned.loading import StoredWeights
from specdec.learned.pretrained import Pretrained
from specdec.learned.stored import Stored
from specdec.store.home import short_path
from specdec.store.job import hold
from specdec.store.record import ExportFolder
from specdec.target import Target

SPECULATORS_VERSION = "0.9.0"  # the layout is checked against its loader and forward pass
BY_DRAFT_ID = ("lm_head.weight", "markov_head.markov_w2.weight")  # a row for each


class Collector(StoredWeights):
    """Keeps each tensor that is asked for, unquantised."""

    def __init__(self, stored: Stored, target: Target) -> None:
        super().__init__(stored, target)
        self.tensors: dict[str, mx.array] = {}

    def array(self, name: str, *shape: int) -> mx.array:
        self.tensors[name] = self.dense(name, *shape)
        return super().array(name, *shape)

    def table(self, name: str, *shape: int) -> Matrix:
        matrix = super().table(name, *shape)
        self.tensors[name] = matrix.dense().astype(mx.float32)
        return matrix


def export_drafter(
    drafter: LearnedDrafter, target: Target, folder: Path, verifier: str | None = None
) -> Stored:
    """The tensors are bfloat16, unless the checkpoint's own are all float32.

    `verifier` is the model that vLLM is to load, if that is not the target's own checkpoint.
    """
    _check_target(target, verifier)
    drafter.attach(target)
    stored = drafter.loader.open(target, drafter.name)
    stored = drafter.loader.with_options(stored, target, drafter.follows_text)
    collector = Collector(stored, target)
    drafter.build(collector)
    tensors = collector.tensors
    config = drafter.export(target, tensors)
    is_full = config.get("draft_vocab_size") == target.vocab_size
    config["draft_vocab_size"] = _cut_vocabulary(
        tensors, None if is_full else stored.vocabulary, target
    )
    dtype = mx.float32 if stored.is_float32 else mx.bfloat16
    tensors = {name: x.astype(dtype) if x.dtype == mx.float32 else x for name, x in tensors.items()}
    proposal = {"proposal_type": "greedy", "speculative_tokens": config.pop("speculative_tokens")}
    config |= {
        "dtype": "float32" if stored.is_float32 else "bfloat16",
        "speculators_version": SPECULATORS_VERSION,
        "speculators_config": {
            "algorithm": config["speculators_model_type"],
            "default_proposal_method": "greedy",
            "proposal_methods": [proposal],
            "verifier": {
                "name_or_path": verifier or short_path(target.name),
                "architectures": target.config.get("architectures") or [],
            },
        },
    }
    exported = Stored(stored.name, config, tensors)
    source = {
        "format": "speculators",
        "drafter": drafter.checkpoint_digest,
        "target": target.revision,
    }
    with hold(job := ExportFolder(folder, source), threads=target.kernels.cpu_threads):
        job.start()
        exported.save(folder, "model.safetensors")
        job.finish()
    return exported


def _check_target(target: Target, verifier: str | None) -> None:
    checkpoint = find_checkpoint(target.source)
    if checkpoint.is_rotated:
        raise SpecdecError(
            f"vLLM would feed it rotated states from {target.name}. Use the original."
        )
    if verifier is None and checkpoint.read_config().keys() & {"quantization", MARK, GRAPH}:
        raise SpecdecError(
            f"vLLM cannot load {target.name}, which is a converted copy. "
            "Name the original model as export.verifier=."
        )


def _cut_vocabulary(tensors: dict[str, mx.array], wanted: list[int] | None, target: Target) -> int:
    """Gives a draft vocabulary as speculators does: by a head of its own, `d2t` and `t2d`."""
    size, offsets = target.vocab_size, tensors.pop("d2t", None)
    ids = np.arange(size) if offsets is None else np.arange(len(offsets)) + np.asarray(offsets)
    rows = np.argsort(ids)  # `t2d` can only describe rising ids
    rows = rows if wanted is None else rows[np.isin(ids[rows], wanted)]
    if len(rows) == size:
        return size
    picks = mx.array(rows)
    for name in tensors.keys() & BY_DRAFT_ID:
        tensors[name] = tensors[name][picks]
    if "lm_head.weight" not in tensors:  # from the checkpoint, since the loaded head is rounded
        model = Pretrained(target.source)
        tensors["lm_head.weight"] = model.matrix(model.head).take(picks).dense().astype(mx.float32)
    tensors["d2t"] = mx.array(ids[rows] - np.arange(len(rows)), mx.int64)
    tensors["t2d"] = mx.array(np.isin(np.arange(size), ids[rows]).tolist())
    return len(rows)
