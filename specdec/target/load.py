"""From a name to a `Target`."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx
from mlx_lm.models import llama

from specdec.errors import SpecdecError
from specdec.kernels import select_kernels
from specdec.progress import progress_bar
from specdec.target.checkpoint import find_checkpoint
from specdec.target.llama import build_llama
from specdec.target.model import Target
from specdec.target.text import Prompt, encode_prompt
from specdec.weights import Converter

NO_CONTEXT_LIMIT = 1 << 24


def load_target(
    path: str | os.PathLike[str],
    *,
    weights: str = "stored",
    kernels: str = "auto",
    threads: int | None = None,
) -> Target:
    """Loads a model from the Hugging Face hub or a folder.

    Args:
        weights: `stored` (as the checkpoint has them), `f32`, `bf16`, `q8` or `q4`.
        kernels: `auto`, `stock`, or an instruction set: `avx512`, `avx2`, `portable`.
        threads: for the native kernels; by default, every CPU that the process may use.
    """
    chosen = select_kernels(kernels, threads)
    converter = Converter(weights, chosen.threads)
    checkpoint = find_checkpoint(path)
    model, config = checkpoint.open_model()
    if not isinstance(model, llama.Model):
        raise SpecdecError(
            f"{checkpoint.name} is a {config['model_type']} model. Use one of the Llama family."
        )
    tokenizer = checkpoint.open_tokenizer()
    with progress_bar(f"Loading {checkpoint.name}", "layers") as progress:
        network = build_llama(model, chosen, converter, progress)
    del model
    mx.clear_cache()  # or MLX would keep the original weights' buffers for reuse
    return Target(
        name=checkpoint.name,
        revision=checkpoint.revision,
        weights=weights,
        context_length=_context_length(config),
        end_tokens=_end_tokens(config, tokenizer),
        tokenizer=tokenizer,
        network=network,
    )


def prompt_encoder(path: str | os.PathLike[str]) -> Callable[[Prompt], list[int]]:
    """`Target.encode` without the weights, so that a bad prompt is refused before they load."""
    checkpoint = find_checkpoint(path)
    context_length = _context_length(checkpoint.read_config())
    return partial(encode_prompt, checkpoint.open_tokenizer(), context_length=context_length)


def _context_length(config: dict[str, Any]) -> int:
    return config.get("max_position_embeddings") or NO_CONTEXT_LIMIT


def _end_tokens(config: dict[str, Any], tokenizer: Any) -> frozenset[int]:
    listed = config.get("eos_token_id")
    return (
        frozenset([listed] if isinstance(listed, int) else listed or []) | tokenizer.eos_token_ids
    )
