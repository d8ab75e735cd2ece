"""What the published layouts have in common around their layers."""

from collections.abc import Callable

import mlx.core as mx
import numpy as np

from specdec.learned import Head, Settings, Weights


def read_embedding(weights: Weights, hidden: int) -> Callable[[mx.array], mx.array]:
    """The drafter's own copy if it has one, and otherwise the target's."""
    if not weights.has("embed_tokens.weight"):
        if hidden != weights.target.hidden_size:
            raise weights.config.error("has a hidden size of its own, but no embed_tokens.weight")
        return weights.target.embed
    table = weights.table("embed_tokens.weight", weights.target.vocab_size, hidden)
    return weights.kernels.projection([table]).lookup


def read_head(weights: Weights, hidden: int) -> tuple[Head, int]:
    """The drafter's own head if it has one, with its row count before any draft_vocab.json."""
    weights.skip("t2d")  # the inverse of d2t, for training
    weights.skip("verifier_")
    full = weights.target.vocab_size
    size, ids = weights.config.integer("draft_vocab_size", full), None
    if size != full or weights.has("d2t"):  # it holds offsets, not ids
        ids = (np.arange(size) + np.asarray(weights.array("d2t", size), np.int64)).tolist()
    has_own = size != full or weights.has("lm_head.weight")
    return weights.head(weights.matrix("lm_head", size, hidden) if has_own else None, ids), size


def read_windows(config: Settings) -> list[int]:
    """For each layer, the tokens that a row sees; 0 is all."""
    depth = config.integer("num_hidden_layers", high=256)
    kinds = config.items("layer_types", str, ["full_attention"] * depth)
    if len(kinds) != depth or not set(kinds) <= {"full_attention", "sliding_attention"}:
        raise config.error(f"needs {depth} layer_types, each full_attention or sliding_attention")
    return [config.integer("sliding_window") if k == "sliding_attention" else 0 for k in kinds]


def check_kind(config: Settings, wanted: str) -> None:
    """Refuses a config.json that says it is of another kind."""
    named = f"{config.get('speculators_model_type')} {config.get('architectures')}".lower()
    named += str(config.within("dflash_config").get("projector_type"))
    found = next((k for k in ("dspark", "dflash2", "dflash", "eagle3") if k in named), wanted)
    if found != wanted:
        raise config.error(f"describes a drafter of the kind {found}", f"Use drafter={found}.")
