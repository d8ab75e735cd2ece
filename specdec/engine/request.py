"""What a caller asks the engine for."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

from specdec.engine.text import AnswerFinder
from specdec.errors import SpecdecError, check_integer
from specdec.sampling import LogitsProcessor, Sampling
from specdec.speculation import Constraint
from specdec.target import Prompt

MAX_SAMPLES = 1024
MAX_LOGPROBS = 256


@dataclass(frozen=True)
class Request:
    """What `Engine.add` takes.

    `sampling` holds the temperature, the filters and the penalties. Any field that is not described
    here is the option of that name in `specdec.stream`.
    """

    prompt: Prompt
    max_tokens: int = 256
    sampling: Sampling = field(default_factory=Sampling)
    seed: int = 0
    sequence_id: str | None = None  # this keys the draws; by default the prompt's tokens do
    stop: str | Sequence[str] = ()
    end_tokens: Collection[int] | None = None  # by default the model's
    logits_processors: Sequence[LogitsProcessor] = ()
    constraint: Constraint | None = None  # such as a `Grammar`
    logprobs: int | None = None
    n: int = 1
    template_kwargs: Mapping[str, Any] | None = None
    prompt_logprobs: int | None = None  # as `logprobs`, for the prompt's tokens after its first
    # Makes an `AnswerFinder` for each sample. Stop strings count only from the answer's start.
    answer_finder: Callable[[], AnswerFinder] | None = None
    prefix_scope: str = ""  # only requests of one scope reuse each other's caches
    first_sample: int = 0  # keys the draws of its first sample, so that `n` can be asked in parts

    def __post_init__(self) -> None:
        check_integer("max_tokens", self.max_tokens, 0)
        check_integer("seed", self.seed, 0)
        check_integer("first_sample", self.first_sample, 0)
        check_integer("n", self.n, 1, MAX_SAMPLES)
        for name in ("logprobs", "prompt_logprobs"):
            if (count := getattr(self, name)) is not None:
                check_integer(name, count, 0, MAX_LOGPROBS)
        if not isinstance(self.sampling, Sampling):
            raise SpecdecError("sampling must be a specdec.Sampling.")
        if not isinstance(self.constraint, Constraint | None):
            raise SpecdecError("constraint must be a specdec.Grammar, or a specdec.Constraint.")
        if self.end_tokens is not None and not _holds(self.end_tokens, Integral):
            raise SpecdecError("end_tokens must be a list of token ids.")
        if not _holds(self.logits_processors or (), Callable):
            raise SpecdecError("logits_processors must be a list of functions.")
        if not _holds(self.stop or (), str) or not all(self.stops):
            raise SpecdecError("Each stop string must be text, and not empty.")

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else list(self.stop or ())


def _holds(items: object, kind: Any) -> bool:
    return isinstance(items, Collection) and all(isinstance(item, kind) for item in items)
