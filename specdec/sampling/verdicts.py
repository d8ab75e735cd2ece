"""Which tokens a pass emits. A verdict is made lazily, and read once its `work` is evaluated."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import count, zip_longest
from numbers import Integral
from typing import Any, Protocol

import mlx.core as mx
import numpy as np

from specdec.errors import SpecdecError
from specdec.sampling.keys import Draws
from specdec.sampling.rejection import AcceptRule, Rng
from specdec.sampling.sampler import Sampler, tree_paths
from specdec.sampling.trees import TreeRule, drawn_from, grow


class Verdict(Protocol):
    """Its `logits` have a row for the last of `tokens`, and one for each draft token."""

    work: Any
    notes: dict[str, float]

    def __iter__(self) -> Iterator[int]:
        """The accepted draft tokens, then one more."""


class MatchVerdict:
    """Every emitted token is the target's own draw, so the text does not depend on the drafter."""

    def __init__(
        self,
        sampler: Sampler,
        logits: mx.array,
        tokens: Sequence[int],
        draft: Sequence[int],
        parents: Sequence[int] | None,
        unread: mx.array | None = None,
    ) -> None:
        """A plain step's anchor may still be `unread`, and so not yet among `tokens`."""
        self._sampler, self._history = sampler, list(tokens) if sampler.processors else []
        self._rows: dict[tuple[int, int], int] = {}  # by a row's parent row, and its token
        if draft:
            parent_rows = [parent + 1 for parent in parents] if parents else range(len(draft))
            self._rows = dict(zip(zip(parent_rows, draft, strict=True), count(1)))
        self.notes: dict[str, float] = {}
        if sampler.processors:
            self.work = logits
        elif parents:
            self.work = sampler.draw_tree(logits, tokens, draft, parents)
        else:
            self.work = sampler.draw(logits, tokens, draft if unread is None else unread)

    def __iter__(self) -> Iterator[int]:
        drawn: Any = None if self._sampler.processors else self.work.tolist()
        row: int | None = 0
        while row is not None:
            # Processors may keep state, so they go a row at a time and never see a rejected one.
            if drawn is None:
                token = self._sampler.draw_processed(self.work[row : row + 1], self._history)
                self._history.append(token)
            else:
                token = drawn[row]
            yield token
            row = self._rows.get((row, token))


class RuleVerdict:
    """Applies a rule that compares probabilities."""

    def __init__(
        self,
        rule: AcceptRule,
        sampler: Sampler,
        logits: mx.array,
        tokens: Sequence[int],
        draft: Sequence[int],
        parents: Sequence[int] | None,
        draft_probs: Sequence[mx.array | None],
    ) -> None:
        self._rule, self._draft, self._parents = rule, draft, parents
        self._rng = KeyedRng(sampler.draws, len(tokens), sampler.is_greedy)
        if parents:
            p = sampler.tree_probs(logits, tokens, tree_paths(draft, parents))
        else:
            p = sampler.probs(logits, tokens, draft)
        self.work: Any = p, draft_probs
        self.notes: dict[str, float] = {}

    def __iter__(self) -> Iterator[int]:
        p = np.asarray(self.work[0])
        # No token is taken from a row that has overflowed, so any distribution can stand for it.
        if (overflowed := np.isnan(p[:, :1])).any():
            p = np.where(overflowed, np.float32(1 / p.shape[1]), p)
        emitted, notes = apply_rule(
            self._rule, p, self._draft, self._parents, self.work[1], self._rng
        )
        self.notes = {name: float(value) for name, value in notes.items()}
        return iter(emitted)


def apply_rule(
    rule: AcceptRule,
    p: np.ndarray,
    draft: Sequence[int],
    parents: Sequence[int] | None,
    draft_probs: Sequence[Any],
    rng: Rng,
) -> tuple[list[int], Mapping[str, float]]:
    """The tokens to emit, and the rule's notes. A token with no `draft_probs` counts as certain."""
    if isinstance(rule, TreeRule):
        root = grow(p, draft, parents, draft_probs)
        emitted = list(rule.accept_tree(root, rng))
        is_path = tuple(emitted[:-1]) in tree_paths(draft, parents or range(-1, len(draft) - 1))
        emitted = _checked(rule, emitted, is_path, draft, p.shape[1])
        return emitted, rule.tree_notes(root, emitted)
    assert parents is None
    q = np.zeros_like(p[1:])
    for row, token, probs in zip_longest(q, draft, draft_probs):
        drawn_from(row, token, probs)
    emitted = list(rule.accept(p, q, list(draft), rng))
    is_path = emitted[:-1] == list(draft[: len(emitted) - 1])
    emitted = _checked(rule, emitted, is_path, draft, p.shape[1])
    return emitted, rule.notes(p, q, emitted)


def _checked(
    rule: AcceptRule, emitted: list[int], is_path: bool, draft: Sequence[int], vocab_size: int
) -> list[int]:
    is_token = emitted and isinstance(emitted[-1], Integral) and 0 <= emitted[-1] < vocab_size
    if not (is_token and is_path):
        raise SpecdecError(
            f"The rule {rule.name} gave {emitted} for the draft {list(draft)}. "
            "Return a start of the draft, and then one more token."
        )
    return list(map(int, emitted))


class KeyedRng:
    def __init__(self, draws: Draws, position: int, greedy: bool = False) -> None:
        self._draws, self._position, self._greedy, self._used = draws, position, greedy, 0

    def passes(self, probability: float) -> bool:
        return self._uniform() < probability

    def pick(self, weights: np.ndarray) -> int:
        if self._greedy:
            return int(np.argmax(weights))
        tokens = np.flatnonzero(weights)
        sums = np.cumsum(weights[tokens], dtype=np.float64)
        return int(tokens[np.searchsorted(sums, self._uniform() * sums[-1])])

    def _uniform(self) -> float:
        self._used += 1
        return self._draws.uniform(self._position, f"accept {self._used}")
