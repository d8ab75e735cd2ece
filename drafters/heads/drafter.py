"""What Medusa and Hydra share: head k guesses the k-th token after the anchor.

Every head starts from h, the target's final state at the row that gave the anchor.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from drafters.heads.tree import StaticTreeBuilder, read_shape
from drafters.trained import read_recipe
from specdec import Draft, DraftContext, LearnedDrafter, SpecdecError, Target
from specdec.learned import (
    Batch,
    BuildsDrafts,
    CachedModel,
    DraftBuilder,
    DraftState,
    Head,
    Tap,
    Weights,
    split_rows,
)

MAX_HEADS = MAX_BLOCKS = 64

Block = Callable[[mx.array], mx.array]


@dataclass
class HeadsState(DraftState):
    heads: list[Head] = field(default_factory=list)
    hidden: mx.array = field(init=False)  # (1, hidden): what the heads start from


class HeadsModel(CachedModel, ABC):
    """Head k's logits are `heads[k]` of its input, after each of `blocks[k]` in turn."""

    layers: Sequence[Any] = ()
    blocks: list[list[Block]]
    heads: list[Head]

    @abstractmethod
    def with_token(self, x: mx.array, tokens: mx.array) -> mx.array:
        """A head's input, from that of the head before and the token between them."""

    def last_state(self, state: DraftState) -> mx.array:
        """(1, hidden), from a sequence's unseen rows."""
        return self.take_unseen(state)["final"][-1:]

    def anchor_states(self, batch: Batch) -> mx.array:
        """The same in training, for each anchor."""
        return batch.tap("final", batch.anchors - 1)

    def run_blocks(self, k: int, x: mx.array) -> mx.array:
        for block in self.blocks[k]:
            x = block(x)
        return x


def residual_block(
    weights: Weights, name: str, unit: mx.array, bias: bool = True, shortcut: Block | None = None
) -> Block:
    """x + SiLU(W x + b), with W and b starting at 0. `unit` has W's shape, and guides training."""
    matrix = weights.matrix(name, *unit.shape, bias=bias, start=0.0, unit=unit)
    linear = weights.kernels.projection([matrix])
    return lambda x: (shortcut(x) if shortcut else x) + nn.silu(linear(x))


def read_heads(weights: Weights, name: str, count: int, bias: bool = False) -> list[Head]:
    """Each has a matrix of its own, `name`.K, or else all share the target's head."""
    if not (weights.config.flag("own_heads") or weights.has(f"{name}.0.weight")):
        return [weights.head()] * count
    sizes = weights.target.vocab_size, weights.target.hidden_size
    return [weights.head(weights.matrix(f"{name}.{k}", *sizes, bias=bias)) for k in range(count)]


class HeadsDrafter(BuildsDrafts, LearnedDrafter[HeadsModel]):
    """`tree` is a static tree, as paths of ranks or `paper`. By default the gate shapes drafts."""

    kind: str
    head_name: str  # it names the tensors of `read_heads`
    default_recipe: ClassVar[dict[str, object]]
    taps = ("final",)
    follows_text = True

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        weights: str = "stored",
        draft_vocab: str | os.PathLike[str] | int | None = None,
        recipe: dict[str, object] | None = None,
        text_vocab: int | None = None,
        tree: str | Sequence[Sequence[int]] | None = None,
    ) -> None:
        super().__init__(path, weights, draft_vocab, text_vocab)
        self.recipe = read_recipe(self.default_recipe, recipe)
        self._shape = None if tree is None else read_shape(tree)

    @property
    def name(self) -> str:
        nodes = sum(map(len, self._shape.values())) if self._shape else 0
        return f"{self.kind}, tree of {nodes}" if nodes else self.kind

    @property
    def recipe_name(self) -> str:
        return self.kind

    def attach(self, target: Target) -> None:
        super().attach(target)
        if self._shape and (depth := 1 + max(map(len, self._shape))) > len(self.model.heads):
            raise SpecdecError(
                f"drafter.tree is {depth} deep, but the drafter has {len(self.model.heads)} heads. "
                "Give a shallower one."
            )

    def new_config(self, target: Target) -> dict[str, Any]:
        return {
            "hidden_size": target.hidden_size,
            "vocab_size": target.vocab_size,
            "own_heads": self.recipe.flag("own_heads"),
            "recipe": {"decay": self.recipe.number("decay")},
        }

    def starting_values(self, weights: Weights) -> dict[str, mx.array | float]:
        if not self.recipe.flag("own_heads"):
            return {}
        rows = weights.target.network.head.lookup(mx.arange(weights.target.vocab_size))
        return {f"{self.head_name}.{k}.weight": rows for k in range(self.recipe.integer("heads"))}

    def loss(self, model: HeadsModel, batch: Batch) -> mx.array:
        """Every head is given the true path, and weighs `decay` times as much as the one before."""
        rows, x, losses = batch.anchors, model.anchor_states(batch), []
        for k, head in enumerate(model.heads):
            x = model.with_token(x, mx.array(batch.tokens[rows]))
            logits = head(model.run_blocks(k, x))
            losses.append(self.recipe.number("decay") ** k * batch.distil(logits, rows))
            if not len(going := np.flatnonzero(batch.room[rows] > 1)):
                break
            rows, x = rows[going] + 1, x[mx.array(going)]
        return mx.concatenate(losses).mean()

    def start(self, context: DraftContext) -> HeadsState:
        state = HeadsState(context, self.model.new_cache())
        for_text = {head: head.for_sequence(context) for head in set(self.model.heads)}
        state.heads = [for_text[head] for head in self.model.heads]
        state.head = state.heads[0]
        return state

    def commit(self, state: HeadsState, tokens: Sequence[int], taps: dict[Tap, mx.array]) -> None:
        state.unseen.append(taps)
        state.hidden = self.model.last_state(state)

    def build_drafts(self, states: Sequence[HeadsState], builders: Sequence[DraftBuilder]) -> None:
        model = self.model
        live = [(s, b, s.hidden) for s, b in zip(states, builders, strict=True)]
        for k, shared in enumerate(model.heads):
            live = [(s, b, model.with_token(x, b.tips)) for s, b, x in live]
            scored = model.run_blocks(k, mx.concatenate([x for *_, x in live]))
            each = (split_rows(y, [len(x) for *_, x in live]) for y in (shared(scored), scored))
            for (state, builder, _), logits, y in zip(live, *each, strict=True):
                (head := state.heads[k]).catch_up()
                builder.limit = min(builder.limit, len(model.heads))
                builder.add(head, head.extend(logits, y))
            if not (live := [(s, b, b.carry(x)) for s, b, x in live if b.goes_on()]):
                break

    def propose_batch(self, states: Sequence[HeadsState], widths: Sequence[int]) -> list[Draft]:
        if self._shape is None:
            return super().propose_batch(states, widths)
        pairs = zip(states, widths, strict=True)
        builders = [StaticTreeBuilder(state.context, width, self._shape) for state, width in pairs]
        self.build_drafts(states, builders)
        return [builder.draft() for builder in builders]

    def propose_trees(
        self, states: Sequence[HeadsState], depths: Sequence[int], beams: Sequence[int]
    ) -> list[Draft]:
        if self._shape is None:
            return super().propose_trees(states, depths, beams)
        return self.propose_batch(states, depths)
