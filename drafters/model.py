"""Drafts with a smaller model that has the same tokenizer."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field

import mlx.core as mx
import numpy as np

from specdec import Cache, Draft, DraftContext, Drafter, Rows, SpecdecError, Target, load_target

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CATCH_UP_CHUNK = 256


@dataclass
class State:
    context: DraftContext
    cache: Cache
    draft: mx.array = field(default_factory=lambda: mx.array([], mx.int32))  # the latest


class ModelDrafter(Drafter):
    """`path` is a hub name, a folder, or a model from `load_target`.

    A name is loaded when the drafter first meets a target, on that target's kernels.
    """

    def __init__(
        self, path: str | os.PathLike[str] | Target = DEFAULT_MODEL, weights: str = "q8"
    ) -> None:
        if path is None:
            raise SpecdecError(
                "This target names no small model. Set drafter.path, or use drafter=ngram."
            )
        self._source, self._weights = path, weights
        self._model = path if isinstance(path, Target) else None
        self._checked: tuple[str, object] | None = None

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
        return f"{os.path.basename(os.path.normpath(path))} {weights}"

    @property
    def cost_key(self) -> str:
        return f"{self.name} on {self.model.kernels.name}, {self.model.revision}"

    def attach(self, target: Target) -> None:
        kernels = target.kernels
        if not isinstance(self._source, Target) and (
            self._model is None or self._model.kernels is not kernels
        ):
            self._model = load_target(
                self._source, weights=self._weights, kernels=kernels.name, threads=kernels.threads
            )
        if self._checked != (target.name, target.revision):
            _check_same_tokens(self.model, target)
            self._checked = target.name, target.revision
        # Either vocabulary may be padded. Only the ids that both have are drafted.
        self._shared_ids = min(self.model.vocab_size, target.vocab_size)

    def start(self, context: DraftContext) -> State:
        return State(context, self.model.new_cache())

    def propose(self, state: State, width: int) -> Draft:
        return self.propose_batch([state], [width])[0]

    def propose_batch(self, states: Sequence[State], widths: Sequence[int]) -> list[Draft]:
        """The steps are chained lazily, so the whole draft costs one wait for the device."""
        room = [self.model.context_length - len(state.context.tokens) for state in states]
        live = [(s, min(w, r)) for s, w, r in zip(states, widths, room, strict=True) if r > 0]
        feeds = [Rows(state.cache, self._catch_up(state), logits=1) for state, _ in live]
        for step in range(max(widths)):
            if not live:
                break
            outputs, feeds = self.model.forward(feeds), []
            for (state, width), output in zip(live, outputs, strict=True):
                logits = output.logits
                if self._shared_ids < self.model.vocab_size:
                    logits = logits[:, : self._shared_ids]
                if step == 0:
                    state.cache.commit()  # these rows were real tokens
                    state.draft = token = state.context.sampler.draw(logits, state.context.tokens)
                else:
                    token = state.context.sampler.draw(logits, state.context.tokens, state.draft)
                    state.draft = mx.concatenate([state.draft, token])
                mx.async_eval(state.draft)  # the device works while the next step is built
                if step + 1 < width:
                    feeds.append(Rows(state.cache, token))
            live = [(state, width) for state, width in live if step + 1 < width]
        return [Draft(s.draft if r > 0 else ()) for s, r in zip(states, room, strict=True)]

    def _catch_up(self, state: State) -> list[int]:
        """Keeps the drafted rows that came true, and returns the tokens still to be fed."""
        tokens, cache = state.context.tokens, state.cache
        guesses = np.asarray(state.draft).tolist()[: cache.pending] if cache.pending else []
        pairs = list(zip(guesses, tokens[cache.length : -1], strict=False))
        cache.commit(
            next((i for i, (guess, real) in enumerate(pairs) if guess != real), len(pairs))
        )

        # A padding id that this model lacks has no text, so any token can stand in for it.
        unseen = [token if token < self._shared_ids else 0 for token in tokens[cache.length :]]
        while len(unseen) > CATCH_UP_CHUNK:
            self.model.forward([Rows(cache, unseen[:CATCH_UP_CHUNK], logits=0)])
            cache.commit()
            mx.async_eval(cache.state)
            del unseen[:CATCH_UP_CHUNK]
        return unseen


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
