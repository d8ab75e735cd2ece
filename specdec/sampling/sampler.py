"""The one way from logits to a token, for the target and for drafters."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass

import mlx.core as mx
import numpy as np

from specdec.errors import SpecdecError, check_integer, check_number
from specdec.kernels import Filters, Kernels, Penalties
from specdec.sampling.keys import Draws

# As in mlx-lm: (every token so far, logits of shape (1, vocabulary)) -> logits.
LogitsProcessor = Callable[[mx.array, mx.array], mx.array]
Paths = Sequence[Sequence[int]]  # for each row of a tree, the draft tokens that lead to it

COUNT_PENALTIES = ("presence_penalty", "frequency_penalty")


@dataclass(frozen=True)
class Sampling:
    """How tokens are drawn. By default, decoding is greedy.

    The steps are applied in this order: penalties, logits processors, temperature, top-k, top-p,
    min-p. `top_p` keeps the likeliest tokens that hold that much of the probability. `min_p` drops
    each token with less than that share of the likeliest one's probability.
    """

    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # on every token of the prompt and the output
    presence_penalty: float = 0.0  # taken from the logit of each token that the output has
    frequency_penalty: float = 0.0  # likewise, for each time that it has it

    def __post_init__(self) -> None:
        check_number("temperature", self.temperature, 0, 1e6)
        check_integer("top_k", self.top_k, 0, 2**31 - 1)
        check_number("top_p", self.top_p, 0, 1)
        if self.top_p == 0:
            raise SpecdecError("top_p=0 keeps no token. Use 1 to turn the filter off.")
        check_number("min_p", self.min_p, 0, 1)
        check_number("repetition_penalty", self.repetition_penalty, 0.001, 1e6)
        for name in COUNT_PENALTIES:
            check_number(name, getattr(self, name), -2, 2)

    def saved(self) -> dict[str, float]:
        """The count penalties are left out at 0, so that a job saved without them still matches."""
        values = asdict(self).items()
        return {name: value for name, value in values if value or name not in COUNT_PENALTIES}

    def penalties(self, prompt_length: int) -> Penalties | None:
        """None if all are off."""
        values = self.repetition_penalty, self.presence_penalty, self.frequency_penalty
        return None if values == (1, 0, 0) else Penalties(*values, prompt_length)

    @property
    def is_greedy(self) -> bool:
        # Below this the draw is greedy anyway, and 1 / temperature could overflow.
        return self.temperature <= 1e-30


class Sampler:
    """Draws for one sequence.

    A drafter that draws through it meets the noise that the target will meet at that position, so
    the two agree more often than independent draws would.
    """

    def __init__(
        self,
        kernels: Kernels,
        sampling: Sampling,
        draws: Draws,
        processors: Sequence[LogitsProcessor] = (),
        prompt_length: int = 0,
    ) -> None:
        self.draws, self.processors = draws, processors
        self._kernels, self._penalties = kernels, sampling.penalties(prompt_length)
        temperature = 0.0 if sampling.is_greedy else sampling.temperature
        self._filters = Filters(temperature, sampling.top_k, sampling.top_p, sampling.min_p)

    @property
    def is_greedy(self) -> bool:
        return not self._filters.temperature

    @property
    def takes_argmax(self) -> bool:
        return not self._filters.temperature and not self._penalties

    def as_greedy(self) -> "Sampler":
        return Sampler(self._kernels, Sampling(), self.draws)

    def draw(
        self, logits: mx.array, tokens: Sequence[int], draft: Sequence[int] | mx.array = ()
    ) -> mx.array:
        """A lazy token for each row, without the logits processors.

        The last row of `logits` follows `tokens + draft`, and each row before it one token less.
        """
        return self._sample(self._penalise(logits, tokens, draft), len(tokens) + len(draft))

    def draw_tree(
        self, logits: mx.array, tokens: Sequence[int], draft: Sequence[int], parents: Sequence[int]
    ) -> mx.array:
        """As `draw`, for the anchor's row and then a row for each node of a tree."""
        paths = tree_paths(draft, parents)
        keys = [self._key(len(tokens) + len(path)) for path in paths]
        return self._kernels.sample(
            self._penalise_paths(logits, tokens, paths), keys, self._filters
        )

    def draw_siblings(
        self, logits: mx.array, tokens: Sequence[int], paths: Paths, count: int
    ) -> list[list[int]]:
        """For each row, which follows `tokens` and that path: up to `count` tokens, drawn without
        replacement. They are ranked by the noise of `draw`, so the first is the one that it gives.
        """
        keys = [self._key(len(tokens) + len(path)) for path in paths]
        return self._race(self._penalise_paths(logits, tokens, paths), keys, self._filters, count)

    def probs(
        self, logits: mx.array, tokens: Sequence[int], draft: Sequence[int] | mx.array = ()
    ) -> mx.array:
        """For each row, the probabilities that `draw` draws from. If greedy, the plain softmax."""
        return self._filtered(self._penalise(logits, tokens, draft))

    def tree_probs(self, logits: mx.array, tokens: Sequence[int], paths: Paths) -> mx.array:
        """As `probs`, where each row follows `tokens` and that path."""
        return self._filtered(self._penalise_paths(logits, tokens, paths))

    def draw_processed(self, logits: mx.array, tokens: Sequence[int]) -> int:
        """The token after `tokens`, from (1, vocabulary) logits, with the logits processors."""
        shape, history = logits.shape, mx.array(list(tokens))
        logits = self._penalise(logits, tokens, ())
        for processor in self.processors:
            logits = processor(history, logits)
            if getattr(logits, "shape", None) != shape:
                raise SpecdecError(f"A logits processor must return an array of shape {shape}.")
        # A processor may force a token with +inf.
        logits = mx.minimum(logits.astype(mx.float32), mx.finfo(mx.float32).max)
        token, overflowed = self._sample(logits, len(tokens)), self._kernels.overflowed(logits)
        mx.eval(token, overflowed)
        if overflowed.item():
            raise SpecdecError(
                "A logits processor gave NaN, or left no token above -inf. Fix it, or leave it out."
            )
        return int(token)

    def _filtered(self, logits: mx.array) -> mx.array:
        if self.is_greedy:
            return self._kernels.softmax(logits)
        return self._kernels.probs(logits, self._filters)

    def _race(
        self, logits: mx.array, keys: list[int], filters: Filters, count: int
    ) -> list[list[int]]:
        ranked = np.asarray(self._kernels.race(logits, keys, filters, count)).tolist()
        return [[token for token in row if token >= 0] for row in ranked]

    def _penalise_paths(self, logits: mx.array, tokens: Sequence[int], paths: Paths) -> mx.array:
        if not self._penalties:
            return logits
        rows = [self._penalise(logits[i : i + 1], tokens, path) for i, path in enumerate(paths)]
        return mx.concatenate(rows)

    def _sample(self, logits: mx.array, last_position: int) -> mx.array:
        positions = range(last_position - len(logits) + 1, last_position + 1)
        return self._kernels.sample(logits, list(map(self._key, positions)), self._filters)

    def _key(self, position: int) -> int:
        return self.draws.key(position, "token") if self._filters.temperature else 0

    def _penalise(
        self, logits: mx.array, tokens: Sequence[int], draft: Sequence[int] | mx.array
    ) -> mx.array:
        if self._penalties is None:
            return logits
        return self._kernels.penalise(logits, tokens, draft, self._penalties)


def tree_paths(draft: Sequence[int], parents: Sequence[int]) -> list[tuple[int, ...]]:
    """The tokens from the anchor down to each row: the anchor's own, and then each node's."""
    paths: list[tuple[int, ...]] = [()]
    for token, parent in zip(draft, parents, strict=True):
        paths.append((*paths[parent + 1], token))
    return paths
