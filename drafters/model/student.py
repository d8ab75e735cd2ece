"""A small model under training: low-rank updates to its matrices, and a way in for the taps.

As in PARD-2 (arXiv 2605.08632), an answer's token enters with a projection of the target's states
from which it came. A drafted token has none yet, and a prompt's gets none.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace

import mlx.core as mx
import numpy as np

from specdec.learned import (
    Batch,
    CachedModel,
    Layer,
    LayerCaches,
    LayerSpec,
    LowRankWeights,
    Mlp,
    Places,
    Pretrained,
    SelfAttention,
    Settings,
    Tap,
    Weights,
)

FAMILIES = ("llama", "qwen2", "qwen3")
# Scales the taps' projection, and so its steps. Larger ones drown the token's own embedding.
TAP_STEP = 0.04

FromTaps = Callable[[Mapping[Tap, mx.array]], mx.array]


class Student(CachedModel):
    layers: list[Layer]

    def __init__(self, base: Pretrained, weights: Weights) -> None:
        config, ours = base.config, weights.config
        if (kind := config.get("model_type")) not in FAMILIES or config.flag("use_sliding_window"):
            advice = f"Train one of these, with no sliding window: {', '.join(FAMILIES)}."
            raise config.error(f"describes a model of the type {kind}", advice)
        self.kernels = weights.kernels
        self.weights = adapted = LowRankWeights(base, weights, ours.integer("rank"))
        first = "model.layers.0.self_attn"
        spec = LayerSpec.read(adapted, config, adapted.has(f"{first}.q_norm.weight"))
        spec = replace(spec, bias=adapted.has(f"{first}.q_proj.bias"))
        size = config.integer("intermediate_size")
        names = [f"model.layers.{i}" for i in range(config.integer("num_hidden_layers"))]
        self.layers = [
            Layer(self.kernels, SelfAttention(adapted, name, spec), Mlp(adapted, name, spec, size))
            for name in names
        ]
        self._embedding = adapted.table("model.embed_tokens.weight").weight
        self._norm, self.head = spec.norm(adapted, "model.norm"), adapted.head()
        self.taps = read_taps(ours)
        unit = TAP_STEP * float(base.size("model.embed_tokens.weight"))
        self._from_taps = tap_projection(weights, spec.hidden, unit)

    def loss(self, batch: Batch, prompt_tokens: int | None, share: float, gamma: float) -> mx.array:
        """Scores every anchor. A drafted token enters without taps, unlike the same token in the
        text, so a sample of drafts is run and scored as well."""
        caches = [[layer] for layer in self.new_cache().layers]
        rows, position = _rows_read(batch, prompt_tokens)
        x, anchors = self._embed(batch.tokens[rows]), mx.array(np.searchsorted(rows, batch.anchors))
        if self._from_taps:
            taps = {tap: batch.tap(tap, batch.anchors - 1) for tap in self.taps}
            x = x.at[anchors].add(self._from_taps(taps))
        x, scored = (
            self._run(x, Places(batch.sequence[rows], position[rows]), caches)[anchors],
            batch.anchors,
        )
        if self._from_taps and share:
            starts, lengths = batch.sample_drafts(share, gamma)
            start = np.repeat(starts, lengths - 1)
            if len(start):
                rows = start + np.concatenate([np.arange(1, length) for length in lengths])
                places = Places(batch.sequence[rows], position[rows], position[start] + 1)
                x = mx.concatenate([x, self._run(self._embed(batch.tokens[rows]), places, caches)])
                scored = np.concatenate([scored, rows])
        return batch.distil(self.head(self.kernels.rms_norm(x, self._norm)), scored).mean()

    def _embed(self, tokens: np.ndarray) -> mx.array:
        return self._embedding[mx.array(np.where(tokens < len(self._embedding), tokens, 0))]

    def _run(self, x: mx.array, places: Places, caches: LayerCaches) -> mx.array:
        for layer, cache in zip(self.layers, caches, strict=True):
            x = layer.run(x, places, cache)
        return x


def read_taps(config: Settings) -> list[Tap]:
    taps = config.get("taps", [])
    if not isinstance(taps, list) or not all(type(t) is int or t == "final" for t in taps):
        raise config.error(f"has taps={str(taps)[:40]}", "It must be a list, as in [20,final].")
    return list(dict.fromkeys(taps))


def tap_projection(weights: Weights, hidden: int, unit: float = 1.0) -> FromTaps | None:
    taps = read_taps(weights.config)
    return weights.tap_projection("target_proj", hidden, taps, start=0, unit=unit) if taps else None


def skipped(prompt_length: int, prompt_tokens: int | None) -> range:
    """The positions of a prompt that the model does not read."""
    first, excess = (prompt_tokens or 0) // 4, prompt_length - (prompt_tokens or prompt_length)
    return range(first, first + max(0, excess))


def _rows_read(batch: Batch, prompt_tokens: int | None) -> tuple[np.ndarray, np.ndarray]:
    """The rows that the model reads, and every row's position once the skipped ones are gone."""
    is_read, position = batch.room > 0, batch.position.copy()
    for first in np.flatnonzero(batch.position == 0):
        gap, end = skipped(batch.prompt_length[first], prompt_tokens), first + batch.room[first] + 1
        is_read[first + gap.start : first + gap.stop] = False
        position[first + gap.stop : end] -= len(gap)
    return np.flatnonzero(is_read), position
