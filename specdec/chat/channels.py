"""How each family of models sets its reasoning apart from its answer."""

from dataclasses import dataclass
from enum import Enum, auto


class Place(Enum):
    """Where a reply stands."""

    START = auto()  # reasoning may begin
    REASONING = auto()
    AFTER_REASONING = auto()  # the answer has yet to begin
    ANSWER = auto()


@dataclass(frozen=True)
class Channels:
    """Most models mark only their reasoning. Some give every message a header and an end."""

    reasoning_start: str
    reasoning_end: str
    answer_starts: tuple[str, ...] = ()  # forms, of which a grammar writes the first
    answer_ends: tuple[str, ...] = ()
    next_message: str = ""  # between one message's end and the next one's header
    call_start: str = ""  # a form, if a call's header is no part of its syntax

    @property
    def markup(self) -> list[str]:
        ends = [self.reasoning_start, self.reasoning_end, self.next_message]
        return [*ends, *self.answer_starts, *self.answer_ends]

    def place_after(self, prompt: str) -> Place:
        """Some templates open the reasoning for the model, and some close it at once."""
        prompt = prompt.rstrip()
        if prompt.endswith(self.reasoning_start):
            return Place.REASONING
        if prompt.endswith(self.answer_starts):
            return Place.ANSWER
        return Place.AFTER_REASONING if prompt.endswith(self.reasoning_end) else Place.START


HARMONY = Channels(
    "<|channel|>analysis<|message|>",
    "<|end|>",
    answer_starts=(
        "<|channel|>final<|message|>",
        "<|channel|>final <|constrain|>{name}<|message|>",
        "<|channel|>commentary<|message|>",
    ),
    answer_ends=("<|end|>", "<|return|>", "<|call|>"),
    next_message="<|start|>assistant",
)
MUSE = Channels(
    " to=self<|message|>",
    "<|eom|>",
    answer_starts=(" to=user<|message|>", " to={name}<|message|>"),
    answer_ends=("<|eom|>", "<|eot|>"),
    next_message="<|start|>assistant",
    call_start=" to={name}<|message|>",
)
KIMI_K3 = Channels(
    "<|open|>think<|sep|>",
    "<|close|>think<|sep|>",
    answer_starts=("<|open|>response<|sep|>",),
    answer_ends=("<|close|>response<|sep|>", "<|close|>message<|sep|>"),
)

# A model has the first whose markers are all in its vocabulary or its template.
KNOWN = [
    HARMONY,
    MUSE,
    KIMI_K3,
    Channels("<think>", "</think>"),
    Channels("<|channel>thought", "<channel|>"),
    Channels("[THINK]", "[/THINK]"),
    Channels("<seed:think>", "</seed:think>"),
    Channels("<longcat_think>", "</longcat_think>"),
    Channels("<|think:start|>", "<|think:end|>"),
    Channels(
        "<|START_THINKING|>",
        "<|END_THINKING|>",
        answer_starts=("<|START_RESPONSE|>", "<|START_TEXT|>"),
        answer_ends=("<|END_RESPONSE|>", "<|END_TEXT|>"),
    ),
]
