"""Teacher forcing: runs a drafter along a finished answer, with the calls of the engine."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from specdec.sampling import Draws, Sampler, Sampling
from specdec.speculation.cursor import DraftCursor, Taps
from specdec.speculation.protocols import DraftContext, Drafter, Verification
from specdec.speculation.traits import traits_of
from specdec.target import Target


class TeacherForcing:
    """`tokens` is a prompt and its answer, and `taps` has a row for each but the last.

    `options` replace fields of the drafter's context, whose sampler is otherwise greedy.
    """

    def __init__(
        self,
        drafter: Drafter,
        target: Target,
        tokens: Sequence[int],
        prompt_length: int,
        taps: Taps,
        **options: object,
    ) -> None:
        self._whole, self._taps, self._prompt_length = tokens, taps, prompt_length
        self._known = prompt_length + 1
        self._tokens = list(tokens[: self._known])
        answer = tokens[prompt_length:]
        # The logits take a pass of their own, so only a drafter that may read them gets them.
        learns = traits_of(drafter).learns
        self._logits = target.logits(tokens[:-1], len(answer)) if learns else None
        draws = Draws.for_sequence(0, None, tokens[:prompt_length])
        sampler = Sampler(target.kernels, Sampling(), draws)
        self._all_choices = self._top_choices(target, drafter.top_choices)
        self._choices: list[list[int]] = []
        self._target = target
        self._cache = target.new_cache() if drafter.reads_cache else None
        if self._cache:  # as in the engine, it has the prompt before the drafter starts
            target.prefill(self._cache, tokens[:prompt_length])
        context = DraftContext(
            self._tokens, prompt_length, sampler, answer, choices=self._choices, cache=self._cache
        )
        self.cursor = DraftCursor(drafter, replace(context, **options))  # type: ignore[arg-type]
        self._report(0)

    @property
    def future(self) -> Sequence[int]:
        return self._whole[self._known :]

    @property
    def is_intact(self) -> bool:
        """Whether the drafter has left its context's tokens alone."""
        return self._tokens == list(self._whole[: self._known])

    def advance(self, count: int) -> None:
        """Acts as a round that emits the next `count` tokens and rejects none."""
        anchor = self._known - 1
        emitted = self.future[:count]
        self._tokens += emitted
        self._known += len(emitted)
        if emitted:
            self._report(anchor)

    def _top_choices(self, target: Target, count: int) -> list[list[int]]:
        if not count:
            return []
        logits = self._logits
        if logits is None and "final" in self._taps:
            logits = target.network.head(self._taps["final"][self._prompt_length - 1 :])
        elif logits is None:
            logits = target.logits(self._whole[:-1], len(self._whole) - self._prompt_length)
        return np.sort(target.kernels.top_k(logits, min(count, logits.shape[1]))).tolist()

    def _report(self, first: int) -> None:
        """Tells the drafter of the rows from `first` up to the new anchor."""
        self._choices += self._all_choices[len(self._choices) : self._known - self._prompt_length]
        end, taps = self._known - 1, self.cursor.drafter.taps
        if self._cache:
            self._target.prefill(self._cache, self._whole[self._cache.length : end])
        self.cursor.keep(self._whole[first:end], {t: self._taps[t][first:end] for t in taps})
        if self._logits is not None:
            unscored = self._prompt_length - 1
            rows = slice(max(first, unscored), end)
            logits = self._logits[rows.start - unscored : end - unscored]
            states = {tap: self._taps[tap][rows] for tap in taps}
            path = list(range(len(logits)))
            parents = [row - 1 for row in path]
            self.cursor.on_verify(Verification(self._whole[rows], parents, logits, states, path))
