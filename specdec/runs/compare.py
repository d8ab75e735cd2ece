"""Decodes each prompt plainly and with each drafter, interleaved."""

import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from specdec.engine import Engine, Generation, Request
from specdec.errors import SpecdecError
from specdec.progress import progress_bar
from specdec.prompts.rows import Conversation, Unusable, sequence_id
from specdec.runs.baseline import plain_engine
from specdec.speculation import restoring
from specdec.target import Target
from specdec.target.chat import FIXED_DAY
from specdec.target.text import Encoder

log = logging.getLogger(__name__)

WARM_UP_TOKENS = 8
BATCHES_IN_A_GROUP = 4

Answers = Mapping[tuple[str, int], str]  # plain decoding's text, by prompt id and turn


@dataclass(frozen=True)
class Pair:
    """One turn, decoded both ways."""

    conversation: Conversation
    turn: int
    plain: Generation
    drafted: Generation
    divergence: dict[str, float] | None  # where the two first differ, if they do
    comparable: bool  # whether they should be the same text, and not only of the same distribution
    ends_batch: bool  # whether the engines have decoded no turn that is still to come
    timed_group: int  # numbers the conversations that were decoded together, and so share noise


def compare(
    engines: Sequence[Engine],
    conversations: Sequence[Conversation],
    settings: Request,
    earlier: Answers | None = None,
) -> Iterator[list[Pair]]:
    """Yields a pair for each engine and each turn that is not among the `earlier` ones.

    All the engines share one plain decoding.
    """
    target, batch_size, earlier = engines[0].target, engines[0].batch_size, earlier or {}
    arms = [plain_engine(target, batch_size), *engines]
    warm_up = _encode(conversations[0], [], target.encode)[-32:]
    for arm in arms:
        with restoring(arm.drafter, arm.gate):
            arm.generate([replace(settings, prompt=warm_up, max_tokens=WARM_UP_TOKENS)])

    # A batch needs a queue to refill from, so there the arms alternate on groups of prompts.
    size = 1 if batch_size == 1 else BATCHES_IN_A_GROUP * batch_size
    firsts = itertools.cycle(range(len(arms)))
    done, total = len(earlier), sum(len(conversation.turns) for conversation in conversations)
    with progress_bar("Decoding", "prompts") as progress:
        for start in range(0, len(conversations), size):
            group = conversations[start : start + size]
            for pairs in _compare_group(arms, group, start // size, settings, firsts, earlier):
                yield pairs
                done += 1
                progress(done, total)


def _compare_group(
    arms: list[Engine],
    group: Sequence[Conversation],
    index: int,
    settings: Request,
    firsts: Iterator[int],
    earlier: Answers,
) -> Iterator[list[Pair]]:
    target = arms[0].target
    comparable = not arms[-1].rule.compares_probs(greedy=not settings.sampling.temperature)
    answers = {
        c: [earlier[key] for turn in range(len(c.turns)) if (key := (c.prompt_id, turn)) in earlier]
        for c in group
    }
    for turn in range(max(len(conversation.turns) for conversation in group)):
        prompts = next_prompts(answers, turn, target)
        requests = [
            replace(settings, prompt=prompt, sequence_id=sequence_id(c.prompt_id, turn))
            for c, prompt in prompts.items()
        ]
        # The arms take turns at going first, so that drift favours none of them.
        first = next(firsts)
        results = {arm: arm.generate(requests) for arm in arms[first:] + arms[:first]}
        rows = zip(prompts, *map(results.__getitem__, arms), strict=True)
        for number, (conversation, plain, *drafted) in enumerate(rows, start=1):
            answers[conversation].append(plain.text)  # every arm continues from the same history
            forks = [find_divergence(target, plain, own) if comparable else None for own in drafted]
            yield [
                Pair(
                    conversation, turn, plain, own, fork, comparable, number == len(prompts), index
                )
                for own, fork in zip(drafted, forks, strict=True)
            ]


def next_prompts(
    answers: Mapping[Conversation, list[str]], turn: int, target: Target
) -> dict[Conversation, list[int]]:
    """Of the conversations that have reached this turn, and go on."""
    prompts = {c: _next_prompt(c, own, target) for c, own in answers.items() if len(own) == turn}
    return {conversation: prompt for conversation, prompt in prompts.items() if prompt}


def _next_prompt(conversation: Conversation, answers: list[str], target: Target) -> list[int]:
    """Empty if the conversation is over, or if its answers have filled the context."""
    if len(answers) == len(conversation.turns):
        return []
    try:
        return _encode(conversation, answers, target.encode)
    except SpecdecError:
        if not answers:
            raise
        log.warning(
            "Prompt %r ends after turn %d: with the answers so far, the next would not fit.",
            conversation.prompt_id,
            len(answers),
        )
        return []


def check_lengths(
    conversations: Sequence[Conversation], encode: Encoder, skip: bool = False
) -> list[Conversation]:
    """Refuses or skips those that the template cannot write, or that would not fit the context
    even with empty answers."""
    usable, unusable = [], Unusable()
    for conversation in conversations:
        try:
            _encode(conversation, [""] * (len(conversation.turns) - 1), encode)
            usable.append(conversation)
        except SpecdecError as error:
            unusable.add(repr(conversation.prompt_id), error)
    unusable.settle(len(usable), skip)
    return usable


def find_divergence(
    target: Target, plain: Generation, other: Generation
) -> dict[str, float] | None:
    """The first position where the tokens differ, and how far apart the two tokens' logits are."""
    for position, (ours, theirs) in enumerate(zip(plain.tokens, other.tokens, strict=False)):
        if ours != theirs:
            logits = target.logits(plain.prompt_tokens + plain.tokens[:position], last=1)[0]
            return {"position": position, "logit_gap": float(logits[ours] - logits[theirs])}
    return None


def _encode(conversation: Conversation, answers: list[str], encode: Encoder) -> list[int]:
    try:
        return encode(conversation.prompt(answers), FIXED_DAY)
    except SpecdecError as error:
        raise SpecdecError(f"Prompt {conversation.prompt_id!r}: {error}") from error
