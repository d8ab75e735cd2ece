"""Writes a target as a folder that a graph runtime runs."""

from pathlib import Path

import mlx.nn as nn

from specdec.checkpoints.adapter import adapted_digest, open_adapted
from specdec.checkpoints.checkpoint import GRAPH, find_checkpoint
from specdec.checkpoints.rotary import LongRotary, read_rope
from specdec.errors import SpecdecError
from specdec.kernels import Rope
from specdec.store.files import write_bytes, write_json
from specdec.store.job import hold
from specdec.store.record import ExportFolder
from specdec.target.families import FAMILIES, find_family, text_model_of
from specdec.target.graphs import Asked, find_runtime
from specdec.target.graphs.network import FORMAT, TABLES
from specdec.weights.converter import read_matrix
from specdec.weights.files import serialise

UNKEPT = ("quantization", "specdec", "_name_or_path", "vision_config")  # keys of config.json


def export_graph(
    path: str, runtime: str, folder: Path, adapter: str | None = None, asked: Asked | None = None
) -> str:
    """Returns how the weights were written, in words.

    config.json is written last, so an unfinished export cannot load.
    """
    found, checkpoint = find_runtime(runtime), find_checkpoint(path)
    whole, _, _ = open_adapted(checkpoint, adapter)
    rope, model = _one_rope(whole, checkpoint.name), text_model_of(whole)
    settings = found.settle(asked or Asked(), model, checkpoint.read_architecture().context_length)
    source = {"format": runtime, "target": adapted_digest(checkpoint, adapter)}
    with hold(job := ExportFolder(folder, source | settings)):
        job.start()
        keys = sum(len(layer.self_attn.k_proj.weight) for layer in model.layers)
        about = {"runtime": runtime, "layers": len(model.layers), **settings}
        about |= {"slot_bytes": 2 * found.DTYPE.size * keys}
        about |= {"rope_frequencies": rope.frequencies, "rope_scale": rope.scale}
        written = found.write(model, folder, settings)
        files = filter(Path.is_file, [*folder.glob("decoder.*"), *folder.glob("decoder.*/**/*")])
        about["file_bytes"] = {f.relative_to(folder).as_posix(): f.stat().st_size for f in files}
        modules = {"embedding": model.model.embed_tokens, "head": model.get("lm_head")}
        tables = {k: read_matrix(m).dense().astype(found.DTYPE) for k, m in modules.items() if m}
        write_bytes(folder / TABLES, serialise(tables, {"format": "mlx"}))
        checkpoint.copy_settings(folder)
        config = {k: v for k, v in checkpoint.read_config().items() if not k.startswith(UNKEPT)}
        write_json(folder / "config.json", config | {GRAPH: FORMAT.versioned(about)})
        job.finish()
    return written


def _one_rope(model: nn.Module, name: str) -> Rope:
    """A graph takes one mask, and one table of angles, for all its layers."""

    def refusal(cause: str) -> SpecdecError:
        return SpecdecError(
            f"{name} cannot be exported, since it {cause}. Export a Llama, Qwen2, Qwen3 or SmolLM3."
        )

    if find_family(model) != FAMILIES["llama"] or hasattr(text_model_of(model), "logits_scaling"):
        raise refusal("is of another architecture")
    layers = [layer.self_attn for layer in model.layers]
    if any(getattr(layer, "window", 0) for layer in layers):
        raise refusal("has a sliding window")
    if any(isinstance(layer.rope, LongRotary) for layer in layers):
        raise refusal("has longrope")
    ropes = {rope for layer in layers if (rope := read_rope(layer.rope)).frequencies}
    if len(ropes) != 1 or next(iter(ropes)).interleaved:
        raise refusal("has an unusual RoPE")
    return ropes.pop()
