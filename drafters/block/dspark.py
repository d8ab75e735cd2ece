"""DSpark (DeepSeek, 2026): the DFlash body, a previous-token bias, and a confidence head."""

import mlx.core as mx

from drafters.block.body import BlockBody, for_tips
from drafters.block.config import BlockConfig
from drafters.block.drafter import BlockDrafter
from specdec.learned import DraftBuilder, Weights


class Markov:
    """A low-rank bias on the logits. Its `gated` and `rnn` types also read the slot's state."""

    def __init__(self, weights: Weights, body: BlockBody, rank: int) -> None:
        name, hidden, kernels = "markov_head", body.config.layers[0].hidden, weights.kernels
        table = weights.table(f"{name}.markov_w1.weight", weights.target.vocab_size, rank)
        self.embed = kernels.projection([table]).lookup
        out, rows = weights.matrix(f"{name}.markov_w2", body.head_rows, rank), body.head.rows
        self.add_bias = kernels.projection([out if rows is None else out.take(rows)])
        self._type = body.config.settings.choice(
            "markov_head_type", ["vanilla", "gated", "rnn"], "vanilla"
        )
        if self._type == "gated":
            self._mix = weights.projection(f"{name}.gate_proj", rank, hidden + rank, bias=True)
        if self._type == "rnn":
            self._mix = weights.projection(
                f"{name}.joint_proj", 3 * rank, hidden + 2 * rank, bias=True
            )

    def step(
        self, state: mx.array, embedded: mx.array, memory: mx.array | None
    ) -> tuple[mx.array, mx.array | None]:
        """What `add_bias` takes, and the memory for the next slot."""
        if self._type == "vanilla":
            return embedded, None
        if self._type == "gated":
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
            self._confidence = weights.projection("confidence_head.proj", 1, inputs, bias=True)

    def choose(self, states: mx.array, logits: mx.array, builder: DraftBuilder) -> None:
        memory = confidence = None
        for slot in range(len(logits)):
            tips = builder.tips
            state, scores = (for_tips(x[slot : slot + 1], tips) for x in (states, logits))
            if self._markov:
                embedded = self._markov.embed(tips)
                source, memory = self._markov.step(state, embedded, memory)
                scores = self._markov.add_bias(source, scores)
                state = mx.concatenate([state, embedded], axis=1) if self._reads_token else state
            if self._confidence:
                confidence = mx.sigmoid(self._confidence(state).astype(mx.float32))[:, 0]
            builder.add(self.head, scores, confidence=confidence)
            memory = None if memory is None else builder.carry(memory)


class DSparkDrafter(BlockDrafter):
    kind = "dspark"

    def _body(self, weights: Weights, config: BlockConfig) -> BlockBody:
        return DSparkBody(weights, config)
