"""Gemma 4's assistant: a few layers with no cache of their own, which attend to the target's."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx

from specdec import Cache, DraftContext, LearnedDrafter, SpecdecError
from specdec.learned import (
    BuildsDrafts,
    DraftBuilder,
    Head,
    Layout,
    Settings,
    Tap,
    TargetAttention,
    Weights,
)

ROPES = {  # transformers' defaults
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    "full_attention": {
        "rope_type": "proportional",
        "rope_theta": 1e6,
        "partial_rotary_factor": 0.25,
    },
}
NORMS = ("input", "post_attention", "pre_feedforward", "post_feedforward")


class AssistantLayer:
    def __init__(self, weights: Weights, config: Settings, name: str, kind: str) -> None:
        self._kernels = kernels = weights.kernels
        hidden, size = config.integer("hidden_size"), config.integer("intermediate_size")
        heads, eps = config.integer("num_attention_heads"), config.number("rms_norm_eps", 1e-6)
        before, self._after_attention, middle, self._after_mlp = (
            weights.norm(f"{name}.{place}_layernorm", hidden, eps) for place in NORMS
        )
        self._attend = TargetAttention(weights.target, sliding=kind == "sliding_attention")
        dim, attention = self._attend.spec.head_dim, f"{name}.self_attn"
        if heads % self._attend.spec.kv_heads:
            raise config.error(f"has {heads} heads, which do not fit the target's keys")
        section = config.within("rope_parameters").get(kind, ROPES[kind])
        rope = Settings(config.source, {"rope_parameters": section}).rope(dim)
        norm = weights.norm(f"{attention}.q_norm", dim, eps)
        self._attend.ask_with(heads=heads, scale=1.0, rope=rope, query_norm=norm)
        self._q = kernels.projection(
            [weights.matrix(f"{attention}.q_proj", heads * dim, hidden)], before
        )
        self._out = weights.projection(f"{attention}.o_proj", hidden, heads * dim)
        halves = [weights.matrix(f"{name}.mlp.{x}_proj", size, hidden) for x in ("gate", "up")]
        self._gate_up = kernels.projection(halves, middle, "gelu")
        self._down = weights.projection(f"{name}.mlp.down_proj", hidden, size)
        self._scale = float(weights.array(f"{name}.layer_scalar", 1))

    def __call__(self, x: mx.array, layout: Layout, caches: Sequence[Cache]) -> mx.array:
        add_normed = self._kernels.rms_norm
        x = add_normed(
            self._out(self._attend(self._q(x), layout, caches)), self._after_attention, x
        )
        return add_normed(self._down(self._gate_up(x)), self._after_mlp, x, self._scale)


class Assistant:
    def __init__(self, weights: Weights) -> None:
        self.target, self._kernels = target, kernels = weights.target, weights.kernels
        config = weights.config.within("text_config")
        if not config.get("backbone_hidden_size"):
            raise config.error("describes no Gemma assistant", "Name its kind as drafter=.")
        config.require(hidden_activation="gelu_pytorch_tanh", attention_bias=False)
        hidden, kinds = config.integer("hidden_size"), config.items("layer_types", str)
        if not set(kinds) <= ROPES.keys():
            raise config.error("needs layer_types, each full_attention or sliding_attention")
        self._pre = weights.projection("pre_projection", hidden, 2 * target.hidden_size)
        self.post = weights.projection("post_projection", target.hidden_size, hidden)
        self._layers = [
            AssistantLayer(weights, config, f"model.layers.{i}", kind)
            for i, kind in enumerate(kinds)
        ]
        self._norm = weights.norm("model.norm", hidden, config.number("rms_norm_eps", 1e-6))
        name = "lm_head" if weights.has("lm_head.weight") else "model.embed_tokens"
        weights.skip("model.embed_tokens")
        table, self._clusters = weights.matrix(name, target.vocab_size, hidden), None
        if not config.flag("use_ordered_embeddings"):
            self.head = weights.head(table)
            return
        count = config.integer("num_centroids", 2048, high=target.vocab_size)
        if target.vocab_size % count:
            raise config.error(f"has {count} centroids, which do not divide the vocabulary")
        self._chosen = config.integer("centroid_intermediate_top_k", 32, high=count)
        self._centroids = weights.projection("masked_embedding.centroids", count, hidden)
        ordering = weights.array("masked_embedding.token_ordering", target.vocab_size)
        self._clusters = ordering.astype(mx.int32).reshape(count, -1)
        self._table = kernels.projection([table])
        self.head = Head(target, self._table)

    def step(
        self, tokens: mx.array, states: mx.array, layout: Layout, caches: Sequence[Cache]
    ) -> mx.array:
        """`states` are in the target's space: its last hidden states, or `post` of a step."""
        embedded = self.target.embed(tokens) * self.target.hidden_size**0.5
        x = self._pre(mx.concatenate([embedded, states], axis=1))
        for layer in self._layers:
            x = layer(x, layout, caches)
        return self._kernels.rms_norm(x, self._norm)

    def score(self, x: mx.array) -> tuple[mx.array, mx.array | None]:
        """One row's logits, and their tokens if they are only those of the nearest clusters."""
        if self._clusters is None:
            return self.head(x), None
        ids = self._clusters[self._kernels.top_k(self._centroids(x), self._chosen)[0]].flatten()
        return self._kernels.dot_rows(x, self._table.lookup(ids)), ids


@dataclass
class AssistantState:
    context: DraftContext
    last: mx.array | None = None  # (1, hidden): the target's state that gave the anchor


class AssistantDrafter(BuildsDrafts, LearnedDrafter[Assistant]):
    """All of a draft's queries take the same position: the anchor's, as in transformers, or with
    `ahead=0` the one before it."""

    name, taps, reads_cache = "assistant", ("final",), True

    def __init__(
        self, path: str | os.PathLike[str] | None = None, weights: str = "stored", ahead: int = 1
    ) -> None:
        if ahead not in (0, 1):
            raise SpecdecError(f"drafter.ahead must be 0 or 1, not {ahead!r}.")
        if path is None:
            raise SpecdecError("This target names no assistant. Set drafter.path.")
        super().__init__(path, weights)
        self._ahead = int(ahead)

    def build(self, weights: Weights) -> Assistant:
        return Assistant(weights)

    def start(self, context: DraftContext) -> AssistantState:
        return AssistantState(context)

    def commit(
        self, state: AssistantState, tokens: Sequence[int], taps: dict[Tap, mx.array]
    ) -> None:
        state.last = taps["final"][-1:]

    def build_drafts(
        self, states: Sequence[AssistantState], builders: Sequence[DraftBuilder]
    ) -> None:
        model = self.model
        live = [(b, s.context.cache, s.last) for s, b in zip(states, builders, strict=True)]
        while live:
            live_builders, caches, lasts = zip(*live, strict=True)
            layout = TargetAttention.layout(model.target, caches, self._ahead)
            tokens = mx.concatenate([builder.tips for builder in live_builders])
            x = model.step(tokens, mx.concatenate(list(lasts)), layout, caches)
            for row, builder in enumerate(live_builders):
                builder.beam = 1  # a cache takes one query a pass
                builder.add(model.head, *model.score(x[row : row + 1]))
            posts = mx.split(model.post(x), len(live_builders))
            live = [
                entry
                for entry in zip(live_builders, caches, posts, strict=True)
                if entry[0].goes_on()
            ]
