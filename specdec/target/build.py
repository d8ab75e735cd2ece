"""From a checkpoint to a `Target`."""

import logging
import os
from functools import partial
from typing import Any, Protocol

import mlx.nn as nn
from mlx_lm.utils import maybe_set_recommended_wired_limit

from specdec.chat.encoding import Encoder, encode_prompt
from specdec.checkpoints.adapter import Adapter, adapted_digest, open_adapted
from specdec.checkpoints.checkpoint import GRAPH, Checkpoint, find_checkpoint
from specdec.checkpoints.rotary import rope_axes
from specdec.errors import SpecdecError, first_line
from specdec.kernels import Kernels
from specdec.system.memory import memory_size, release_memory
from specdec.system.progress import progress_bar
from specdec.target.families import Builder, find_family, text_model_of
from specdec.target.fixed_rows import FixedRows
from specdec.target.generic import GenericNetwork
from specdec.target.graphs.network import GraphNetwork
from specdec.target.model import Target
from specdec.target.network import Network
from specdec.target.rotation import RotatedNetwork, read_rotation
from specdec.target.vision import Vision
from specdec.weights import Converter

log = logging.getLogger(__name__)


class Calibration(Protocol):
    digest: str  # takes the place of the model's

    def apply(self, model: nn.Module, converter: Converter) -> None:
        """Called after `converter.meet(model)`, and before any matrix is converted."""


def open_target(
    checkpoint: Checkpoint,
    adapter: Adapter | None,
    kernels: Kernels,
    converter: Converter,
    kv_bits: int | None = None,
    calibration: Calibration | None = None,
    rows: tuple[int, ...] = (),
) -> Target:
    architecture, tokenizer = checkpoint.read_architecture(), checkpoint.open_tokenizer()
    if GRAPH in architecture.config:
        if adapter or kv_bits or converter.name not in ("stored", "f32"):
            raise SpecdecError(
                f"{checkpoint.name} is an exported graph, which runs as it is. "
                "Leave weights, kv_bits and adapter out."
            )
        network: Network = GraphNetwork(checkpoint, kernels)
        config, revision = architecture.config, f"graph-{checkpoint.digest[:16]}"
    else:
        model, config, revision = open_adapted(checkpoint, adapter)
        converter.meet(model)
        _check_expansion(model, kernels, converter, checkpoint.name)
        if calibration:
            calibration.apply(model, converter)
        axes = rope_axes(architecture.rope("full_attention"), architecture.kind or "")
        with progress_bar(f"Loading {checkpoint.name}", "parts") as progress:
            builder = Builder(kernels, converter, progress, kv_bits or 0, axes)
            network = _build(model, builder, checkpoint.name)
        del model, builder
    if rotation := read_rotation(checkpoint, network.hidden_size):
        network = RotatedNetwork(network, rotation)
    if rows:
        network = FixedRows(network, rows, architecture.context_length)
    release_memory()  # the original weights and their conversion took it
    maybe_set_recommended_wired_limit()  # on a Mac, keeps the weights from being paged out
    return Target(
        name=checkpoint.name,
        source=checkpoint.source,
        revision=revision,
        digest=calibration.digest if calibration else adapted_digest(checkpoint, adapter),
        weights=converter.name,
        context_length=architecture.context_length,
        end_tokens=_end_tokens(config, tokenizer),
        tokenizer=tokenizer,
        network=network,
        vision=Vision(checkpoint, kernels, quantised=converter.quantises),
        config=config,
        rows=rows,
        kv_bits=kv_bits,
        expanded=converter.is_expanded_on(kernels),
    )


def encoder_threads(kernels: Kernels, asked: int | None) -> int:
    """Threads for encoding a slow format. That runs outside MLX, so stock kernels get many too."""
    return kernels.threads if kernels.native else asked or os.cpu_count() or 1


def prompt_encoder(path: str | os.PathLike[str]) -> Encoder:
    """`Target.encode` without the weights, so that a bad prompt is refused before they load."""
    checkpoint = find_checkpoint(path)
    context_length = checkpoint.read_architecture().context_length
    tokenizer, vision = checkpoint.open_tokenizer(), Vision(checkpoint)
    return partial(encode_prompt, tokenizer, vision.encode, context_length=context_length)


def _check_expansion(model: nn.Module, kernels: Kernels, converter: Converter, name: str) -> None:
    """Refuses stored codes that the kernels would expand past the machine's memory."""
    coded = [module for module in model.modules() if hasattr(module, "coded")]
    size = sum(m.weight.nbytes for m in coded if kernels.expands(m.coded.mode, False))
    if converter.name == "stored" and size > memory_size():
        raise SpecdecError(
            f"Stock MLX would expand the codes of {name} to {size / 1e9:.0f} GB, which is more "
            "than this machine's memory. On a Mac, target.kernels=metal keeps them packed."
        )


def _build(model: nn.Module, builder: Builder, name: str) -> Network:
    build = find_family(model)
    if builder.kv_bits and not build:
        raise SpecdecError(
            f"{name} takes the generic path, which has no quantised cache. Leave kv_bits out."
        )
    try:
        if build:
            return build(text_model_of(model), builder)
        network = GenericNetwork(model, builder).with_both_ropes()
    except Exception as error:  # this reads a config that mlx-lm does not check, or runs its code
        if build and isinstance(error, SpecdecError):
            raise
        raise SpecdecError(
            f"Cannot speculate on {name}: {first_line(error).rstrip('.')}. "
            "Check its config.json, and docs/targets.md for the architectures that work."
        ) from error
    limits = "it verifies no trees"
    if not network.exact and builder.kernels.native:
        limits += ", and a draft only a row at a time, so a drafter cannot speed it up"
    elif not network.exact:
        limits += ", and a drafter may flip a near-tie"
    log.warning("%s takes the generic path: %s. See docs/targets.md.", name, limits)
    return network


def _end_tokens(config: dict[str, Any], tokenizer: Any) -> frozenset[int]:
    listed = config.get("eos_token_id")
    if listed is None:
        listed = (config.get("text_config") or {}).get("eos_token_id")
    ids = [listed] if isinstance(listed, int) else listed or []
    return frozenset(ids) | tokenizer.eos_token_ids
