"""What the drafters that specdec trains share: their recipes, and the checkpoints that ship."""

from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from specdec import Target
from specdec.learned import Settings, StepDrafter

# Training starts the gain before the head this low, so that the first guesses are nearly uniform.
FINAL_GAIN_START = 0.25
LAYER_SIZES = ("intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim")
# The recipe of MTP and EAGLE-3, from docs/training.md. None takes the size from the target.
STEP_RECIPE: dict[str, object] = {
    **dict.fromkeys(LAYER_SIZES),
    "window": 256,
    "depth": StepDrafter.unroll,
    "regression": StepDrafter.regression,
}


def shipped(kind: str) -> tuple[Path, ...]:
    """The trained drafters of this kind that come with the package."""
    return tuple(sorted(Path(__file__).with_name("checkpoints").glob(f"*-{kind}")))


def read_recipe(defaults: dict[str, object], given: dict[str, object] | None) -> Settings:
    """A drafter's settings for training: those given, over its defaults."""
    if not isinstance(given, dict | None):
        raise Settings("drafter.recipe").error("is no mapping", "Set drafter.recipe.NAME=VALUE.")
    recipe = Settings("drafter.recipe", given or {}, defaults)
    if unknown := (given or {}).keys() - defaults.keys():
        raise recipe.error(f"has no setting {min(unknown)!r}", f"Use: {', '.join(defaults)}.")
    return recipe


def settings_of(target: Target) -> Settings:
    return Settings(f"The config of {target.name}", target.config).within("text_config")


def layer_config(recipe: Settings, target: Target) -> dict[str, Any]:
    """A layer of the recipe's sizes, and otherwise of the target's."""
    theirs, hidden = settings_of(target), target.hidden_size
    heads = theirs.get("num_attention_heads", max(1, hidden // 64))
    sizes = {
        "intermediate_size": min(theirs.get("intermediate_size", 2 * hidden), 4 * hidden),
        "num_attention_heads": heads,
        "num_key_value_heads": theirs.get("num_key_value_heads", heads),
        "head_dim": theirs.get("head_dim", hidden // heads),
    }
    return {
        "hidden_size": hidden,
        "vocab_size": target.vocab_size,
        **{key: recipe.integer(key, size) for key, size in sizes.items()},
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e4,
    }


def embedding_size(target: Target) -> float:
    """The root mean square of its values."""
    sample = target.embed(mx.arange(0, target.vocab_size, max(1, target.vocab_size // 256)))
    return float(mx.sqrt(mx.square(sample.astype(mx.float32)).mean()))


def main_directions(target: Target, rank: int) -> mx.array:
    """(vocabulary, rank): the embeddings' principal components, so like tokens start alike."""
    rows = np.array(target.embed(mx.arange(target.vocab_size)).astype(mx.float32))
    rows -= rows.mean(axis=0)
    sample = rows[:: max(1, len(rows) // 4096)]
    _, directions = np.linalg.eigh(sample.T @ sample)
    components = rows @ directions[:, -1 - np.arange(rank) % len(directions)]
    return mx.array(components / (components.std(axis=0) + 1e-9))
