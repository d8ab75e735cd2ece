"""What the engine asks of a drafter."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx
import numpy as np

from specdec.engine.gate import Features
from specdec.engine.proposal import Proposal
from specdec.errors import SpecdecError
from specdec.sampling import Sampler
from specdec.target import Tap, Target


@dataclass(frozen=True)
class DraftContext:
    """A drafter's view of one sequence."""

    # The prompt and the output so far. The engine appends to it; never change it. Its last token,
    # the anchor, has not been through the target yet, and a draft continues from there.
    tokens: Sequence[int]
    prompt_length: int
    sampler: Sampler
    continuation: Sequence[int] = ()  # plain decoding's output, if `needs_continuation`
    # Set if the gate may end a draft early. A drafter that works a step at a time can call it with
    # the features so far, and stop if it says no.
    goes_on: Callable[[Features], bool] | None = None
    features: tuple[str, ...] = ()  # that the gate asks for beside "confidence", as "entropy"


@dataclass(frozen=True)
class Draft:
    """Proposed tokens: a chain, unless they have `parents`. Any past the width are dropped."""

    tokens: Sequence[int] | mx.array = ()
    # Named values for the gate, one for each token. "confidence" is the chance that the token is
    # accepted if those before it are.
    features: Mapping[str, Sequence[float] | mx.array] = field(default_factory=dict)
    # For `propose_trees`: each token's parent, an earlier token or -1. List a first choice first.
    parents: Sequence[int] | None = None
    # Promises that each token is what `context.sampler.draw` gave, and that none was dropped for
    # its value. `ratio` and `block` can then use its law, and accept it more often.
    drawn: bool = False


def as_floats(feature: Any) -> Any:
    """As Python numbers. NumPy cannot read the bfloat16 that a Mac computes in."""
    return feature.tolist() if hasattr(feature, "tolist") else [float(value) for value in feature]


class Drafter(ABC):
    """Keep all that belongs to a sequence in the state that `start` returns, never on `self`."""

    taps: tuple[Tap, ...] = ()  # the target's hidden states that `commit` is to receive
    needs_continuation = False  # asks for the target's own output, which is made off the clock

    @property
    def name(self) -> str:
        """Labels results."""
        return type(self).__name__

    @property
    def cost_key(self) -> str:
        """Keys the cost table, once attached. Drafters of unlike speed need unlike keys."""
        return self.name

    def attach(self, target: Target) -> None:  # noqa: B027
        """Called before any use with a target. Raises SpecdecError if the two do not fit."""

    def start(self, context: DraftContext) -> Any:
        """Fresh state for a sequence."""
        return context

    def commit(self, state: Any, tokens: Sequence[int], taps: dict[Tap, mx.array]) -> None:  # noqa: B027
        """Hears of the rows that the target kept, with their (rows, hidden) taps.

        Called just before `propose`, with every row since the last call: the prompt's at first,
        and those of any rounds in which the gate skipped the drafter.
        """

    @abstractmethod
    def propose(self, state: Any, width: int) -> Draft:
        """Up to `width` tokens to follow the anchor, where `width` is at least 1."""

    def propose_batch(self, states: Sequence[Any], widths: Sequence[int]) -> list[Draft]:
        """Override this to share passes between sequences."""
        return [self.propose(state, width) for state, width in zip(states, widths, strict=True)]

    def propose_trees(
        self, states: Sequence[Any], depths: Sequence[int], beams: Sequence[int]
    ) -> list[Draft]:
        """Override this to offer other choices too, each with its confidence, and to continue the
        best `beam` nodes of each depth. The engine keeps the likeliest nodes."""
        return self.propose_batch(states, depths)


def read_draft(draft: Draft, width: int, vocab_size: int) -> Proposal:
    """An evaluated draft, as far as the width, and up to any id that the target cannot emit."""
    tokens = np.asarray(draft.tokens, np.int64).tolist()
    features = {name: as_floats(values) for name, values in draft.features.items()}
    parents = list(range(-1, len(tokens) - 1)) if draft.parents is None else list(draft.parents)
    if any(len(values) != len(tokens) for values in [parents, *features.values()]) or not all(
        -1 <= parent < node for node, parent in enumerate(parents)
    ):
        raise SpecdecError(
            "A draft needs one value of each feature for each token, and parents that come before "
            "their children. Try specdec.check_drafter."
        )
    depths, children = {-1: 0}, set()  # of the nodes that stay
    for node, child in enumerate(zip(parents, tokens, strict=True)):
        parent, token = child
        if depths.get(parent, width) < width and 0 <= token < vocab_size and child not in children:
            depths[node] = depths[parent] + 1
            children.add(child)
    whole = Proposal(tokens, features, None if draft.parents is None else parents)
    return whole if len(depths) > len(tokens) else whole.take(list(depths)[1:])
