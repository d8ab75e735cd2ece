"""Splits the answers, deals them into batches, and takes their statistics."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import compress, count

import mlx.core as mx
import numpy as np

from specdec.errors import SpecdecError
from specdec.learned.batch import Example
from specdec.target import Tap
from specdec.training.shards import StoredAnswers

SAMPLED = 32  # examples from which the taps' sizes are taken


class Corpus:
    """The first prompts are held out, but never more than a fifth of the different ones.

    No answer to a held-out prompt is trained on, however often the prompt occurs.
    """

    def __init__(
        self, answers: StoredAnswers, held_out: int, begun: Mapping[str, int] | None = None
    ) -> None:
        """`begun` is the `sizes` of a training that is being resumed."""
        self._answers, self._texts = answers, answers.without_taps
        self._anchors = np.array([example.anchors for example in self._texts])
        usable = np.flatnonzero(self._anchors > 0)
        prompts = [tuple(self._texts[i].tokens[: self._texts[i].prompt_length]) for i in usable]
        first_answers: dict[tuple[int, ...], int] = {}
        for prompt, index in zip(prompts, usable.tolist(), strict=True):
            first_answers.setdefault(prompt, index)
        distinct, repeats = list(first_answers), len(prompts) - len(first_answers)

        # A run resumed from release 0.1 keeps that release's split, which is by index alone.
        self.splits_by_place = bool(repeats and begun and "repeats" not in begun)
        self._repeats = {"repeats": repeats} if repeats and not self.splits_by_place else {}
        if self.splits_by_place:
            is_trained = np.arange(len(prompts)) >= _share(held_out, len(prompts))
        elif len(distinct) > 1:
            held = set(distinct[: _share(held_out, len(distinct))])
            is_trained = np.array([prompt not in held for prompt in prompts])
        else:
            raise SpecdecError(
                "Training needs two or more different prompts, with answers of two or more "
                "tokens. Give more prompts, or raise max_tokens."
            )
        seen = set(compress(prompts, is_trained))
        self._trained = usable[is_trained]
        self._held_out = [i for prompt, i in first_answers.items() if prompt not in seen]

    @property
    def sizes(self) -> dict[str, int]:
        return {
            "prompts": len(self._trained),
            "tokens": sum(len(self._texts[i].tokens) for i in self._trained),
            "answer_tokens": int((self._anchors[self._trained] + 1).sum()),
            "held_out_prompts": len(self._held_out),
            **self._repeats,
        }

    def held_out(self) -> list[Example]:
        return self.read(self._held_out)

    def read(self, indices: Sequence[int]) -> list[Example]:
        return [self._answers[index] for index in indices]

    def texts(self, indices: Sequence[int]) -> list[Example]:
        """Without their taps."""
        return [self._texts[index] for index in indices]

    def batches(self, batch_tokens: int, epochs: float, seed: int) -> list[list[int]]:
        """Each batch takes whole examples until it has `batch_tokens` anchors, or an epoch's."""
        epoch = int(self._anchors[self._trained].sum())
        batches: list[list[int]] = []
        left, room = epochs * epoch, 0
        for index in self._shuffled(seed):
            if room <= 0:
                if left <= 0:
                    break
                batches.append([])
                room = min(batch_tokens, epoch)
            batches[-1].append(index)
            room, left = room - self._anchors[index], left - self._anchors[index]
        return batches

    def vocabulary(self, size: int | None, vocab_size: int) -> list[int] | None:
        """The tokens that the most answers use. Counting answers, not uses, discounts loops."""
        if size is None or size >= vocab_size:
            return None
        counts = np.zeros(vocab_size, int)
        for example in (self._texts[i] for i in self._trained):
            counts[list(set(example.tokens[example.prompt_length :]))] += 1
        return sorted(np.argsort(-counts, kind="stable")[:size].tolist())

    def tap_sizes(self) -> dict[Tap, mx.array]:
        return tap_sizes(self.read(self._trained[:SAMPLED].tolist()))

    def _shuffled(self, seed: int) -> Iterator[int]:
        for epoch in count():
            yield from np.random.default_rng([seed, epoch]).permutation(self._trained).tolist()


def tap_sizes(examples: Sequence[Example]) -> dict[Tap, mx.array]:
    """Each dimension's root mean square. A text's first rows are outliers, and are left out."""
    sizes = {}
    for tap in examples[0].taps:
        rows = mx.concatenate([e.taps[tap][e.prompt_length - 1 :] for e in examples])
        squares = mx.square(rows.astype(mx.float32)).mean(axis=0)
        sizes[tap] = mx.sqrt(squares + 1e-6 * squares.mean() + 1e-20)
    mx.eval(sizes)
    return sizes


def _share(held_out: int, total: int) -> int:
    return max(1, min(held_out, total // 5))
