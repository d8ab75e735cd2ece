"""The rounds of a block drafter."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any, ClassVar

import mlx.core as mx
import numpy as np

from drafters.block.body import BlockBody, slots_of
from drafters.block.config import BlockConfig
from drafters.published import cannot_export, exported_layers
from specdec import DraftContext, LearnedDrafter, Target
from specdec.learned import (
    BuildsDrafts,
    DraftBuilder,
    DraftState,
    LayerCaches,
    Layout,
    Tap,
    Weights,
)


class BlockDrafter(BuildsDrafts, LearnedDrafter[BlockBody]):
    """Drafts a block in one pass. Only a causal block can be cut short to the round's width."""

    kind: str
    follows_text = True
    other_names: ClassVar = {
        r"^model\.": "",
        r"^logit_head\.": "",
        r"^midlayer\.": "layers.0.",
        r"^encoder\.fc\.": "fc.",
        r"^encoder\.output_norm_enc\.": "hidden_norm.",
        r"(?<=_codebook)\.weight$": "",
    }

    @property
    def name(self) -> str:
        return self.kind

    def build(self, weights: Weights) -> BlockBody:
        config = BlockConfig.read(weights, self.kind)
        self.taps = tuple(dict.fromkeys(config.taps))
        return self._body(weights, config)

    @abstractmethod
    def _body(self, weights: Weights, config: BlockConfig) -> BlockBody: ...

    def start(self, context: DraftContext) -> DraftState:
        return self.model.new_state(context)

    def commit(self, state: DraftState, tokens: Sequence[int], taps: dict[Tap, mx.array]) -> None:
        state.unseen.append(taps)

    def build_drafts(self, states: Sequence[DraftState], builders: Sequence[DraftBuilder]) -> None:
        model, config = self.model, self.model.config
        counts = [min(builder.limit, config.block_size - config.first_slot) for builder in builders]
        sizes = [n + config.first_slot if config.is_causal else config.block_size for n in counts]
        self._catch_up(states)
        caches = [state.cache for state in states]
        anchors = np.array([state.context.tokens[-1] for state in states])
        filled = model.fill(anchors, slots_of(sizes), *model.add_rows(caches, sizes))
        for cache in caches:
            cache.rollback()

        firsts = accumulate(sizes, initial=config.first_slot)
        drafted = [filled[first : first + n] for first, n in zip(firsts, counts, strict=False)]
        shared = model.head(mx.concatenate(drafted))
        mx.async_eval(shared)  # the device works while the choices are built
        ends = pairwise(accumulate(counts, initial=0))
        for state, builder, slots, rows in zip(states, builders, drafted, ends, strict=True):
            state.head.catch_up()
            logits = model.scaled(state.head.extend(shared[slice(*rows)], slots))
            model.choose(state, slots, logits, builder)

    def export(self, target: Target, tensors: dict[str, mx.array]) -> dict[str, Any]:
        config, settings = self.model.config, self.model.config.settings
        if settings.number("output_multiplier", 1.0) != 1 or settings.get(
            "final_logit_softcapping"
        ):
            raise cannot_export(settings, "a multiplier or a soft cap on its logits")
        # speculators' full layers are bidirectional, so a causal one gets a window it never fills.
        specs = [
            spec
            if spec.attention.bidirectional
            else spec.with_window(spec.attention.window or target.context_length)
            for spec in config.layers
        ]
        ahead = {spec.attention.bidirectional for spec in specs if spec.attention.window}
        if len(ahead) > 1:
            raise cannot_export(settings, "sliding layers that differ in whether they are causal")
        # speculators loads the target's embedding and full head over these, so they must match.
        theirs = {"embed_tokens": target.network.embedding, "lm_head": target.network.head}
        for name, table in theirs.items():
            is_whole = len(tensors.get(f"{name}.weight", ())) == target.vocab_size
            if is_whole and not _is_copy(tensors.pop(f"{name}.weight"), table.lookup):
                raise cannot_export(settings, f"an {name} that is not its target's")
        # speculators has no input scale. Norms ignore scale, so divide the layers' outputs instead.
        for name in tensors:
            if ".o_proj." in name or ".down_proj." in name:
                tensors[name] = tensors[name] / self.model.input_scale
        layers = exported_layers(settings, specs, target)
        if len({spec.attention.bidirectional for spec in specs}) == 1:
            layers["is_causal"] = config.is_causal  # vLLM reads it
        return {
            "speculators_model_type": self.kind,
            "transformer_layer_config": layers,
            "aux_hidden_state_layer_ids": [tap + 1 for tap in config.taps],
            "block_size": config.block_size,
            "mask_token_id": config.mask_token,
            "sample_from_anchor": config.first_slot == 0,
            "sliding_window_non_causal": any(ahead),
            "speculative_tokens": config.block_size - config.first_slot,
        }

    def _catch_up(self, states: Sequence[DraftState]) -> None:
        def write(arrays: list[mx.array], layout: Layout, caches: LayerCaches) -> None:
            self.model.remember(dict(zip(self.taps, arrays, strict=True)), layout, caches)

        behind = [state for state in states if state.unseen]
        # Every layer's keys come straight from a row's taps, so rows can be skipped.
        unseen = [self.model.take_unseen(state, skip=True) for state in behind]
        inputs = [[taps[tap] for tap in self.taps] for taps in unseen]
        self.model.prefill([state.cache for state in behind], inputs, write)


def _is_copy(table: mx.array, lookup: Callable[[mx.array], mx.array]) -> bool:
    """Compares a sample of rows, loosely, since the target may be quantised."""
    ids = mx.arange(0, len(table), max(1, len(table) // 64))
    return bool(mx.linalg.norm(table[ids] - lookup(ids)) < 0.25 * mx.linalg.norm(table[ids]))
