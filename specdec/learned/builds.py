"""The base of a drafter that fills in draft builders."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from specdec.learned.drafts import ChainBuilder, DraftBuilder
from specdec.learned.trees import tree_builder
from specdec.speculation import Draft, Drafter
from specdec.speculation.protocols import optional


class BuildsDrafts(Drafter):
    """Write `build_drafts`, and get chains, trees and batches. A state needs a `context`."""

    @abstractmethod
    def build_drafts(self, states: Sequence[Any], builders: Sequence[DraftBuilder]) -> None:
        """Adds to each sequence's builder, as far as it goes."""

    def propose(self, state: Any, width: int) -> Draft:
        return self.propose_batch([state], [width])[0]

    def propose_batch(self, states: Sequence[Any], widths: Sequence[int]) -> list[Draft]:
        contexts = [state.context for state in states]
        return self._drafts(states, list(map(ChainBuilder, contexts, widths)))

    @optional
    def propose_trees(
        self, states: Sequence[Any], depths: Sequence[int], beams: Sequence[int]
    ) -> list[Draft]:
        contexts = [state.context for state in states]
        return self._drafts(states, list(map(tree_builder, contexts, depths, beams)))

    def _drafts(self, states: Sequence[Any], builders: Sequence[DraftBuilder]) -> list[Draft]:
        self.build_drafts(states, builders)
        return [builder.given or builder.draft() for builder in builders]
