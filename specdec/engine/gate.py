"""What the engine asks of a gate. A gate never sees the clock, so runs are repeatable."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from specdec.errors import check_integer

MAX_WIDTH = 255

Features = Mapping[str, Sequence[float]]  # a drafter's named values for each token of its draft


class Prices(Protocol):
    """Milliseconds, for the target and the drafter in use."""

    def verify(self, rows: int, context: int) -> float: ...

    def draft(self, width: int, context: int, sequences: int = 1) -> float:
        """For that many sequences, drafted together."""


@dataclass(frozen=True)
class Candidate:
    """A sequence that could draft this round."""

    state: Any  # from `Gate.start`
    context: int  # tokens in the target's cache
    limit: int  # the widest draft allowed: the gate's cap, or less near the end


@dataclass(frozen=True)
class Situation:
    """What a gate knows when it plans a round."""

    candidates: Sequence[Candidate]
    prompt_rows: int = 0  # of other sequences, which share this round's pass
    prices: Prices | None = None  # set if the gate `needs_prices`
    drafter: str = ""  # its name


class Gate(ABC):
    """Keep all that belongs to a sequence in the state that `start` returns, never on `self`."""

    needs_prices = False

    def __init__(self, width: int) -> None:
        """`width` is the most tokens that a round may draft."""
        check_integer("The gate's width", width, 0, MAX_WIDTH)
        self.width = width

    @property
    def name(self) -> str:
        return type(self).__name__

    def start(self) -> Any:
        """Fresh state for a sequence."""
        return None

    @abstractmethod
    def plan(self, situation: Situation) -> list[int]:
        """A width for each candidate. 0 is a plain step."""

    def tree(self, state: Any) -> tuple[int, int]:
        """After `plan`: the most nodes that a tree may have, or 0 for a chain, and how many of them
        the drafter should continue at each depth. The width is then the tree's depth."""
        return 0, 1

    def goes_on(self, state: Any, features: Features) -> bool:
        """Whether a drafter that asks between its steps should take another."""
        return True

    def keep(self, state: Any, drafted: int, features: Features) -> int:
        """How many of the drafted tokens to verify. 0 makes the draft a probe with no rows.

        A tree's nodes come likeliest first, with the feature "parent": an earlier node, or -1.
        """
        return drafted

    def observe(self, state: Any, drafted: int, accepted: int) -> None:  # noqa: B027
        """Hears of every round's outcome, plain steps included: the depth that was verified, and
        the depth that was accepted."""

    def review(self, state: Any, tried: int, right: int) -> None:  # noqa: B027
        """Hears how the drafter's first choices fared, up to the first that was wrong. This also
        judges a token that was left out of the pass, against what the target then emitted."""

    def notes(self, state: Any) -> Mapping[str, float]:
        """Values to record with the round that has just ended, as the columns gate.NAME."""
        return {}
