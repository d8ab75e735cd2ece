"""A traced output as a sequence for the speculator, and as its source of drafts."""

from collections.abc import Mapping

from specdec.errors import SpecdecError
from specdec.report.replays import NO_BEAM
from specdec.speculation import DraftTree
from specdec.speculation.protocols import GoesOn
from specdec.speculation.speculator import DraftSize
from specdec.traces.store import TracedOutput, TraceInfo

TOO_OLD = "The gate reads {}, which this trace lacks. Trace again, with that gate."


class TracedSequence:
    goes_on: GoesOn | None  # the gate's

    def __init__(self, output: TracedOutput, about: TraceInfo) -> None:
        self._output, self._about = output, about
        self.chains_only = "" if about.takes_trees else "The traced target"
        self.anchor = 0  # among the output's tokens
        self.steps = 0  # the drafter's steps in the latest draft, which the replay charges for

    @property
    def cache_length(self) -> int:
        return self._output.prompt_length + self.anchor

    @property
    def max_width(self) -> int:
        return self._output.max_width(self.anchor)

    def read_tokens(self) -> list[int]:
        if self._output.prompt is None:
            raise SpecdecError(TOO_OLD.format("the prompt"))
        return self._output.prompt + self._output.tokens[: self.anchor + 1]

    def read_entropy(self) -> float:
        if self._output.entropy is None:
            raise SpecdecError(TOO_OLD.format("the target's entropy"))
        return self._output.entropy[self.anchor]

    def fail(self, error: BaseException) -> None:
        raise error

    def propose(self, width: int, beam: int | None) -> DraftTree:
        if (beam or 1) > 1 and (self._about.branches or self._about.takes_beam):
            raise SpecdecError(
                f"The gate asks for a beam of {beam}, but {NO_BEAM}. "
                "Give gate.beam=1, or use `run`."
            )
        draft, chain = self._output.drafts[self.anchor], self._output.main_paths[self.anchor]
        if self._about.asks and not chain.is_spared and (goes_on := self.goes_on):
            asked = range(1, min(width, len(chain.tokens)))
            width = next((n for n in asked if not goes_on(chain.head(n).features)), width)
        self.steps = 0 if chain.is_spared else width
        if beam is None or draft.parents is None:
            return chain.head(width)
        return draft.within(width)


def traced_drafts(sizes: Mapping[TracedSequence, DraftSize]) -> dict[TracedSequence, DraftTree]:
    return {sequence: sequence.propose(*size) for sequence, size in sizes.items()}
