"""Drafts with a smaller model that has the same tokenizer."""

import os
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from specdec import Cache, Draft, DraftContext, PrefixCache, Rows, SpecdecError, Target, load_target
from specdec.learned import PREFILL_CHUNK, BuildsDrafts, DraftBuilder, Head

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PREFIX_BYTES = 2**28  # for its own caches of prompts, where the engine reuses the target's


@dataclass
class ModelState:
    context: DraftContext
    cache: Cache
    builder: DraftBuilder | None = None  # of the last draft, whose rows are still pending


class ModelDrafter(BuildsDrafts):
    """`path` is a hub name, a folder, or a model from `load_target`.

    A name is loaded when the drafter first meets a target, on that target's kernels.
    With `prompt_tokens`, it reads only so many of a longer prompt: a quarter from its start, and
    the rest from its end. That spares it most of a long prefill.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | Target = DEFAULT_MODEL,
        weights: str = "q8",
        prompt_tokens: int | None = None,
    ) -> None:
        if prompt_tokens is not None and not (isinstance(prompt_tokens, int) and prompt_tokens > 0):
            raise SpecdecError(f"prompt_tokens must be 1 or more, or null, not {prompt_tokens!r}.")
        if path is None:
            raise SpecdecError(
                "This target names no small model. Set drafter.path, or use drafter=ngram."
            )
        self._source, self._weights, self._prompt_tokens = path, weights, prompt_tokens
        self._model = path if isinstance(path, Target) else None
        self._target: Callable[[], Target | None] = lambda: None  # the one that it is attached to

    @property
    def model(self) -> Target:
        if self._model is None:
            raise SpecdecError("This drafter has no model yet. Call attach(target) first.")
        return self._model

    @property
    def name(self) -> str:
        source = self._source
        path, weights = (
            (source.name, source.weights) if isinstance(source, Target) else (source, self._weights)
        )
        reads = f", reading {self._prompt_tokens}" if self._prompt_tokens else ""
        return f"{os.path.basename(os.path.normpath(path))} {weights}{reads}"

    @property
    def cost_key(self) -> str:
        return f"{self.name} on {self.model.kernels.name}, {self.model.revision}"

    def load_model(self, target: Target) -> Target:
        """Override this to make the model from the target."""
        if isinstance(self._source, Target):
            return self._source
        kernels = target.kernels
        if self._model is not None and self._model.kernels is kernels:
            return self._model
        return load_target(
            self._source, weights=self._weights, kernels=kernels.name, threads=kernels.threads
        )

    def attach(self, target: Target) -> None:
        if self._target() is not target:
            self._attach(target)
            self._target = weakref.ref(target)

    def _attach(self, target: Target) -> None:
        self._model = self.load_model(target)
        self.expanded, self._prefixes = self.model.expanded, PrefixCache(self.model, PREFIX_BYTES)
        if self.model.tokenizer is not target.tokenizer:
            _check_same_tokens(self.model, target)
        # Either vocabulary may be padded. Only the ids that both have are drafted.
        self._shared_ids = shared = min(self.model.vocab_size, target.vocab_size)
        self._head = Head(target, lambda logits: logits[:, :shared])

    def start(self, context: DraftContext) -> ModelState:
        return ModelState(context, self.model.new_cache())

    def propose_trees(
        self, states: Sequence[ModelState], depths: Sequence[int], beams: Sequence[int]
    ) -> list[Draft]:
        beams = beams if self.model.takes_trees else [1] * len(states)
        return super().propose_trees(states, depths, beams)

    def build_drafts(self, states: Sequence[ModelState], builders: Sequence[DraftBuilder]) -> None:
        live, padded = [], self._shared_ids < self.model.vocab_size
        for state, builder in zip(states, builders, strict=True):
            builder.limit = min(builder.limit, self.model.context_length - len(self._read(state)))
            if builder.limit > 0:
                unseen = self._catch_up(state)
                live.append((builder, Rows(state.cache, unseen, logits=1)))
                state.builder = builder
        while live:
            outputs = self.model.forward([rows for _, rows in live])
            for (builder, rows), output in zip(live, outputs, strict=True):
                if not builder.depth:
                    rows.cache.commit()  # these rows were real tokens
                builder.add(self._head, self._head(output.logits) if padded else output.logits)
            live = [(b, Rows(r.cache, b.tips, parents=b.parents)) for b, r in live if b.goes_on()]

    def _read(self, state: ModelState) -> Sequence[int]:
        """The text as this model sees it."""
        tokens, most = state.context.tokens, self._prompt_tokens
        if most and (excess := state.context.prompt_length - most) > 0:
            return [*tokens[: most // 4], *tokens[most // 4 + excess :]]
        return tokens

    def _catch_up(self, state: ModelState) -> list[int]:
        """Keeps the drafted rows that were accepted, and returns the tokens still to be fed."""
        tokens = self._read(state)
        if state.context.reuses_prefixes and not state.builder:
            answered = len(state.context.tokens) - state.context.prompt_length
            state.cache = self._prompt_cache(self._known(tokens[:-answered]))
        cache = state.cache
        cache.commit(state.builder.rows_of(tokens[cache.length : -1]) if state.builder else 0)
        unseen = self._known(tokens[cache.length :])
        # The last chunk, whole or not, goes in the draft's first pass.
        fed = (len(unseen) - 1) // PREFILL_CHUNK * PREFILL_CHUNK
        if fed > 0:
            self.model.prefill(cache, unseen[:fed])
        return unseen[fed:]

    def _prompt_cache(self, prompt: list[int]) -> Cache:
        cache, _ = self._prefixes.fetch(prompt) or (self.model.new_cache(), {})
        # Where rounding depends on a pass's rows, only whole chunks are worth keeping.
        whole = len(prompt) // PREFILL_CHUNK * PREFILL_CHUNK
        self.model.prefill(cache, prompt[cache.length : len(prompt) if self.model.exact else whole])
        self._prefixes.store(prompt, cache, {}, len(prompt))
        return cache

    def _known(self, tokens: Sequence[int]) -> list[int]:
        """A padding id that this model lacks has no text, so any token can stand in for it."""
        return [token if token < self._shared_ids else 0 for token in tokens]


def _check_same_tokens(model: Target, target: Target) -> None:
    """One side may have extra tokens at the end, as fine-tunes with added markers do."""
    ours, theirs = ({i: s for s, i in m.tokenizer.get_vocab().items()} for m in (model, target))
    for i in range(min(max(ours), max(theirs)) + 1):
        if ours.get(i) != theirs.get(i):
            raise SpecdecError(
                f"{model.name} cannot draft for {target.name}: token {i} is {ours.get(i)!r} in the "
                f"drafter and {theirs.get(i)!r} in the target. "
                "Use a model with the same tokenizer, or drafter=ngram."
            )
