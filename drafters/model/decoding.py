"""The rounds of a small model."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import mlx.core as mx

from drafters.model.guessing import SIZES, GuessedChain
from drafters.model.prompts import PromptCaches
from drafters.model.student import FromTaps, skipped
from drafters.model.unread import Unread
from drafters.ngram import Index
from specdec import Cache, DraftContext, Rows, Target
from specdec.learned import PREFILL_CHUNK, DraftBuilder, Head, Tap


@dataclass
class ModelState:
    context: DraftContext
    cache: Cache
    head: Head
    index: Index
    unread: Unread | None  # set if it copies from a part of the prompt that it skips
    last: DraftBuilder | GuessedChain | None = None  # the last draft, whose rows are still pending
    unseen: list[dict[Tap, mx.array]] = field(default_factory=list)  # the target's taps

    def add(self, builder: DraftBuilder, logits: mx.array) -> None:
        if self.unread:
            logits = self.unread.correct(self.head, logits, builder.paths)
        builder.add(self.head, logits)


class Decoder:
    """`cut` is a head over a draft vocabulary. Without one, the model's own logits serve."""

    def __init__(
        self,
        target: Target,
        model: Target,
        prompt_tokens: int | None,
        cut: Head | None,
        from_taps: FromTaps | None,
        copies: bool,
        guesses: int,
    ) -> None:
        self._copies, self._guesses = copies, guesses if model.takes_trees else 0
        self._model, self._prompt_tokens, self._from_taps = model, prompt_tokens, from_taps
        self._prompts, self._is_cut = PromptCaches(model), cut is not None
        # Either vocabulary may be padded. Only the ids that both have are drafted.
        self._shared_ids = shared = min(model.vocab_size, target.vocab_size)
        self._head = cut or Head(target, lambda x: x[:, :shared] if shared < x.shape[1] else x)

    def start(self, context: DraftContext) -> ModelState:
        head, index = self._head.for_sequence(context), Index(context.tokens, SIZES)
        gap = self._gap(context)
        unread = Unread(context.tokens, gap) if gap and self._copies else None
        return ModelState(context, self._model.new_cache(), head, index, unread)

    def build_drafts(self, states: Sequence[ModelState], builders: Sequence[DraftBuilder]) -> None:
        model, live, scored = self._model, [], 0 if self._is_cut else None
        for state, builder in zip(states, builders, strict=True):
            tokens = self._read(state)
            builder.limit = min(builder.limit, model.context_length - len(tokens))
            builder.beam = builder.beam if model.takes_trees else 1
            if builder.limit > 0:
                live.append((state, builder, self._catch_up(state, tokens)))
                state.last = builder
        if self._guesses and len(live) == 1 and live[0][1].beam == 1:  # others fill a step's rows
            state, builder, rows = live.pop()
            state.last = GuessedChain(model, rows, state.index, self._guesses)
            state.last.build(builder, partial(self._logits, state.head), state.add)
        while live:
            outputs = model.forward([rows for *_, rows in live], ["final"] if self._is_cut else [])
            for (state, builder, _), output in zip(live, outputs, strict=True):
                x = output.taps["final"] if self._is_cut else output.logits
                if not builder.depth:
                    state.cache.commit()  # these rows were real tokens
                    x = x[-1:] if len(x) > 1 else x
                state.add(builder, state.head(x))
            live = [
                (s, b, Rows(s.cache, b.tips, scored, b.parents)) for s, b, _ in live if b.goes_on()
            ]

    def rewind(self, state: ModelState, length: int) -> None:
        """Forgets all but the first `length` tokens of the context, whose later ones changed."""
        gap, cache = self._gap(state.context), state.cache
        if (length := max(0, length - len(gap))) < cache.length:
            cache.rollback()
            state.cache = cache.fork(length) if cache.is_trimmable else self._model.new_cache()
            state.last = None

    def _logits(self, head: Head, rows: Rows, scored: int) -> mx.array:
        """Of the last `scored` rows."""
        if not self._is_cut:
            return head(self._model.forward([replace(rows, logits=scored)])[0].logits)
        x = self._model.forward([replace(rows, logits=0)], ["final"])[0].taps["final"]
        return head(x if len(x) == scored else x[-scored:])

    def _gap(self, context: DraftContext) -> range:
        return skipped(context.prompt_length, self._prompt_tokens)

    def _read(self, state: ModelState) -> Sequence[int]:
        """The text as this model sees it."""
        tokens, gap = state.context.tokens, self._gap(state.context)
        return [*tokens[: gap.start], *tokens[gap.stop :]] if gap else tokens

    def _catch_up(self, state: ModelState, tokens: Sequence[int]) -> Rows:
        """Feeds what it has missed, but for a last chunk, which goes in the draft's first pass."""
        context = state.context
        answered = len(context.tokens) - context.prompt_length
        if not (state.cache.length or state.cache.pending):
            prompt = self._known(tokens[:-answered])
            if context.reuses_prefixes:
                state.cache = self._prompts.with_prefix(prompt, context.prefix_scope)
            else:
                state.cache = self._prompts.with_opening(prompt) or state.cache
        # Accepted rows stay, unless they are now to be fed again with their taps.
        cache, last = state.cache, state.last
        if last and not self._from_taps:
            cache.commit(last.rows_of(tokens[cache.length : -1]))
        else:
            cache.commit(last.real_rows if isinstance(last, GuessedChain) else 0)
        state.head.catch_up()
        unseen = self._known(tokens[cache.length :])
        x = self._embeddings(state, unseen, min(answered, len(unseen)))
        for first in range(0, len(unseen), PREFILL_CHUNK):
            chunk, is_last = (
                slice(first, first + PREFILL_CHUNK),
                first + PREFILL_CHUNK >= len(unseen),
            )
            embeddings = x if x is None or len(x) <= PREFILL_CHUNK else x[chunk]
            rows = Rows(
                cache, unseen[chunk], int(is_last and not self._is_cut), embeddings=embeddings
            )
            if not is_last:
                self._model.forward([rows])
                cache.commit()
                mx.async_eval(cache.state)
        return rows

    def _embeddings(self, state: ModelState, tokens: list[int], answered: int) -> mx.array | None:
        """The last `answered` tokens each get the taps of the row before them."""
        if not self._from_taps:
            return None
        unseen, state.unseen = state.unseen, []
        taps = {
            tap: mx.concatenate([committed[tap] for committed in unseen])[-answered:]
            for tap in unseen[0]
        }
        x = self._model.embed(tokens)
        added = self._from_taps(taps).astype(x.dtype)
        return x + (
            added if answered == len(x) else mx.pad(added, [(len(x) - answered, 0), (0, 0)])
        )

    def _known(self, tokens: Sequence[int]) -> list[int]:
        """A padding id that this model lacks has no text, so any token can stand in for it."""
        return [token if token < self._shared_ids else 0 for token in tokens]
