"""DSpark (DeepSeek, 2026): the DFlash body, a previous-token bias, and a confidence head."""

from typing import Any, ClassVar

import mlx.core as mx
import numpy as np

from drafters.block.body import BIAS_START, BlockBody, LogitBias, by_depth, for_tips
from drafters.block.config import BlockConfig
from drafters.block.dflash import DFlashDrafter
from drafters.trained import main_directions
from specdec import Target
from specdec.learned import Batch, DraftBuilder, DraftState, Weights


class Markov:
    """A low-rank bias on the logits. Its `gated` and `rnn` types also read the slot's state."""

    def __init__(self, weights: Weights, body: BlockBody, rank: int) -> None:
        name, hidden, kernels = "markov_head", body.config.layers[0].hidden, weights.kernels
        table = weights.table(f"{name}.markov_w1.weight", weights.target.vocab_size, rank)
        self.embed = kernels.projection([table]).lookup
        self.bias = LogitBias(weights, f"{name}.markov_w2", body, rank)
        self.type = body.config.settings.choice(
            "markov_head_type", ["vanilla", "gated", "rnn"], "vanilla"
        )
        if self.type == "gated":
            self._mix = weights.projection(f"{name}.gate_proj", rank, hidden + rank, bias=True)
        if self.type == "rnn":
            self._mix = weights.projection(
                f"{name}.joint_proj", 3 * rank, hidden + 2 * rank, bias=True
            )

    def step(
        self, state: mx.array, embedded: mx.array, memory: mx.array | None
    ) -> tuple[mx.array, mx.array | None]:
        """What `bias` takes, and the memory for the next slot."""
        if self.type == "vanilla":
            return embedded, None
        if self.type == "gated":
            return embedded * mx.sigmoid(self._mix(mx.concatenate([state, embedded], axis=1))), None
        memory = mx.zeros_like(embedded) if memory is None else memory
        mixed = self._mix(mx.concatenate([memory, embedded, state], axis=1))
        keep, fresh, out = mx.split(mixed, 3, axis=1)
        keep = mx.sigmoid(keep)
        return mx.tanh(out), keep * memory + (1 - keep) * mx.tanh(fresh)


class DSparkBody(BlockBody):
    def __init__(self, weights: Weights, config: BlockConfig) -> None:
        super().__init__(weights, config)
        settings, hidden = config.settings, config.layers[0].hidden
        rank = settings.integer("markov_rank", 256, low=0)
        self._markov = Markov(weights, self, rank) if rank else None
        self._reads_token = bool(rank) and settings.flag("confidence_head_with_markov", True)
        self._confidence = None
        if settings.flag("enable_confidence_head", weights.has("confidence_head.proj.weight")):
            inputs = hidden + rank if self._reads_token else hidden
            name = "confidence_head.proj"
            self._confidence = weights.projection(name, 1, inputs, bias=True, start=BIAS_START)
        self.heads = {
            "markov_rank": rank,
            "markov_head_type": self._markov.type if self._markov else "vanilla",
            "enable_confidence_head": self._confidence is not None,
            "confidence_head_with_markov": self._reads_token,
        }

    def choose(
        self, sequence: DraftState, states: mx.array, logits: mx.array, builder: DraftBuilder
    ) -> None:
        memory, add_bias = None, self._markov and self._markov.bias.for_head(sequence.head)
        for slot in range(len(logits)):
            tips = builder.tips
            state, scores = (for_tips(x[slot : slot + 1], tips) for x in (states, logits))
            scores, odds, memory = self._link(state, scores, tips, memory, add_bias)
            confidence = None if odds is None else mx.sigmoid(odds)
            builder.add(sequence.head, scores, confidence=confidence)
            memory = None if memory is None else builder.carry(memory)

    def slot_losses(
        self, batch: Batch, states: mx.array, rows: np.ndarray, depths: np.ndarray
    ) -> mx.array:
        """The confidence head learns whether the slot's best guess is the answer's token."""
        losses, memory = [], None
        for slots, parents in by_depth(depths):
            memory = None if memory is None else memory[parents]
            slot_rows, state = rows[slots], states[mx.array(slots)]
            logits, previous = self.scaled(self.head(state)), mx.array(batch.tokens[slot_rows])
            add_bias = self._markov and self._markov.bias.add
            logits, odds, memory = self._link(state, logits, previous, memory, add_bias)
            losses.append(batch.distil(logits, slot_rows))
            if odds is not None:
                losses[-1] += mx.logaddexp(0, odds) - odds * mx.array(batch.hits(logits, slot_rows))
        return mx.concatenate(losses)

    def _link(
        self,
        state: mx.array,
        logits: mx.array,
        previous: mx.array,
        memory: mx.array | None,
        add_bias: Any,
    ) -> tuple[mx.array, mx.array | None, mx.array | None]:
        """One depth's logits after `previous`, the log-odds of acceptance, and the next memory."""
        if self._markov:
            embedded = self._markov.embed(previous)
            source, memory = self._markov.step(state, embedded, memory)
            logits = add_bias(source, logits)
            state = mx.concatenate([state, embedded], axis=1) if self._reads_token else state
        odds = self._confidence(state).astype(mx.float32)[:, 0] if self._confidence else None
        return logits, odds, memory


class DSparkDrafter(DFlashDrafter):
    """DFlash, with each slot corrected by the token before it."""

    kind = "dspark"
    architecture = "DSparkDraftModel"
    default_recipe: ClassVar[dict[str, object]] = DFlashDrafter.default_recipe | {
        "block_size": 4,
        "markov_rank": 32,
        "markov_head_type": "vanilla",
    }

    def new_config(self, target: Target) -> dict[str, Any]:
        config, recipe = super().new_config(target), self._recipe
        config["dflash_config"] |= {
            "projector_type": "dspark",
            "markov_rank": recipe.integer("markov_rank", low=0),
            "markov_head_type": recipe.get("markov_head_type"),
            "enable_confidence_head": True,
        }
        return config

    def starting_values(self, weights: Weights) -> dict[str, mx.array | float]:
        values = super().starting_values(weights)
        if rank := self._recipe.integer("markov_rank", low=0):
            values["markov_head.markov_w1.weight"] = main_directions(weights.target, rank)
        return values

    def export(self, target: Target, tensors: dict[str, mx.array]) -> dict[str, Any]:
        assert isinstance(self.model, DSparkBody)
        heads = self.model.heads
        if heads["markov_head_type"] != "vanilla" or not heads["markov_rank"]:
            bias = f"the {heads['markov_head_type']} bias" if heads["markov_rank"] else "no bias"
            raise self.model.config.settings.error(
                f"has {bias} from the previous token, and vLLM loads only the vanilla one",
                "Train one with that, which is the default.",
            )
        return super().export(target, tensors) | heads

    def _body(self, weights: Weights, config: BlockConfig) -> BlockBody:
        return DSparkBody(weights, config)
