"""Every call to a drafter, for the engine, the tuner, traces, training and `check_drafter`."""

from collections.abc import Mapping, Sequence

import mlx.core as mx

from specdec.errors import SpecdecError
from specdec.sampling import DraftSampler
from specdec.speculation.draft import DraftTree
from specdec.speculation.protocols import Draft, DraftContext, Drafter, Verification
from specdec.target import Tap

Taps = Mapping[Tap, mx.array]  # (rows, hidden) each


class DraftCursor:
    """One sequence's drafter state, and the kept rows that the drafter has not yet heard of.

    They wait until a draft is wanted, so an idle drafter costs nothing.
    """

    def __init__(self, drafter: Drafter, context: DraftContext) -> None:
        self.drafter, self.context = drafter, context
        self._state = drafter.start(context)
        self._tokens: list[int] = []
        self._taps: list[Taps] = []

    def keep(self, tokens: Sequence[int], taps: Taps) -> None:
        """Notes rows that the target kept."""
        self._tokens += tokens
        if self.drafter.taps:
            self._taps.append(taps)

    def on_verify(self, verification: Verification) -> None:
        self.drafter.on_verify(self._state, verification)

    def catch_up(self) -> object:
        """Commits the rows that were noted, and returns the state to propose from."""
        if self._tokens:
            tokens, taps = self._tokens, join_taps(self._taps, self.drafter.taps)
            self._tokens, self._taps = [], []
            self.drafter.commit(self._state, tokens, taps)
        return self._state

    def read(self, draft: Draft, width: int, vocab_size: int) -> DraftTree:
        """Its draft as numbers, with their distributions if the acceptance rule needs them."""
        tree = DraftTree.read(draft, width, vocab_size)
        sampler = self.context.sampler
        if isinstance(sampler, DraftSampler):
            parents = tree.parents if tree.parents and tree.branches else None
            tree.probs = sampler.take_probs(tree.tokens if draft.drawn else [], parents, vocab_size)
        return tree


def propose(
    cursors: Sequence[DraftCursor], widths: Sequence[int], beams: Sequence[int] = ()
) -> list[Draft]:
    """An evaluated draft for each of one drafter's cursors: chains, or with `beams`, trees."""
    drafter = cursors[0].drafter
    states = [cursor.catch_up() for cursor in cursors]
    if beams:
        drafts = drafter.propose_trees(states, widths, beams)
    else:
        drafts = drafter.propose_batch(states, widths)
    if len(drafts) != len(cursors) or not all(isinstance(draft, Draft) for draft in drafts):
        raise SpecdecError(
            f"The drafter {drafter.name} must return a specdec.Draft for each sequence."
        )
    mx.eval([(draft.tokens, dict(draft.features)) for draft in drafts])
    return drafts


def join_taps(pieces: Sequence[Taps], taps: Sequence[Tap]) -> dict[Tap, mx.array]:
    if len(pieces) == 1:
        return {tap: pieces[0][tap] for tap in taps}
    return {tap: mx.concatenate([piece[tap] for piece in pieces]) for tap in taps}
