"""Decodes each prompt plainly and with each arm, interleaved."""

import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from specdec.analysis.speedups import unit_size
from specdec.chat.encoding import Encoder
from specdec.chat.template import FIXED_DAY
from specdec.checks.machine import find_divergence
from specdec.engine import Engine, Generation, Request
from specdec.errors import SpecdecError
from specdec.prompts.rows import Conversation, Unusable, sequence_id
from specdec.runs.arrivals import Timed, Traffic, decode_in_turns, poisson_arrivals, timeline
from specdec.runs.baseline import plain_engine
from specdec.speculation import restoring
from specdec.system.progress import progress_bar
from specdec.target import Target

log = logging.getLogger(__name__)

WARM_UP_TOKENS = 8

Answers = Mapping[tuple[str, int], str]  # plain decoding's text, by prompt id and turn


@dataclass(frozen=True, eq=False)
class LiveArm:
    """An arm whose engine is ready."""

    engine: Engine
    settings: Request  # everything but the prompt
    rate: float | None = None  # arrivals a second; by default all are there from the start

    @property
    def plain(self) -> tuple[object, ...]:
        """All that its plain decoding depends on."""
        grammar, rest = self.settings.constraint, replace(self.settings, constraint=None)
        return self.engine.target, self.engine.batch_size, self.rate, rest, grammar and grammar.name

    @property
    def is_comparable(self) -> bool:
        """Whether it should give plain decoding's text, and not only its distribution."""
        return not self.engine.rule.compares_probs(greedy=not self.settings.sampling.temperature)

    def requests(self, prompts: Mapping[str, list[int]]) -> list[Request]:
        """`prompts` is by sequence id."""
        return [replace(self.settings, prompt=p, sequence_id=id) for id, p in prompts.items()]

    def decode(self, prompts: Mapping[str, list[int]]) -> list[Timed]:
        return [Timed(result) for result in self.engine.generate(self.requests(prompts))]


@dataclass(frozen=True)
class Pair:
    """One turn, decoded both ways."""

    conversation: Conversation
    turn: int
    plain: Generation
    drafted: Generation
    divergence: dict[str, float] | None  # where the two first differ, if they do
    comparable: bool  # see `LiveArm.is_comparable`
    ends_batch: bool  # whether it is the last of those decoded together, so state can be saved
    timed_group: int  # numbers the conversations that were decoded together, and so share noise
    timeline: Mapping[str, object]  # under load: its arrival, and when each arm's tokens came


def compare(
    arms: Sequence[LiveArm], conversations: Sequence[Conversation], earlier: Answers | None = None
) -> Iterator[list[Pair]]:
    """Yields a pair for each arm and each turn that is not among the `earlier` ones.

    Arms share their plain decoding where they can. All go on from the first one's plain answers.
    """
    plains: dict[LiveArm, LiveArm] = {}
    for arm in arms:
        alike = (plain for other, plain in plains.items() if other.plain == arm.plain)
        target, batch_size = arm.engine.target, arm.engine.batch_size
        plains[arm] = next(alike, None) or replace(arm, engine=plain_engine(target, batch_size))
    for arm in _with_baselines(plains):
        warm_up(arm, conversations[0])

    widest = max(arm.engine.batch_size for arm in arms)
    size = unit_size(widest, any(arm.rate is not None for arm in arms))
    firsts, earlier = itertools.cycle(range(len(_with_baselines(plains)))), earlier or {}
    done, total = len(earlier), sum(len(conversation.turns) for conversation in conversations)
    with progress_bar("Decoding", "prompts") as progress:
        for start in range(0, len(conversations), size):
            group = conversations[start : start + size]
            for pairs in _compare_group(plains, group, start // size, firsts, earlier):
                yield pairs
                done += 1
                progress(done, total)


def warm_up(arm: LiveArm, conversation: Conversation) -> None:
    engine, prompt = arm.engine, prompt_of(conversation, [], arm.engine.target.encode)[-32:]
    with restoring(engine.drafter, engine.gate):
        engine.generate([replace(arm.settings, prompt=prompt, max_tokens=WARM_UP_TOKENS)])


def _with_baselines(plains: Mapping[LiveArm, LiveArm]) -> list[LiveArm]:
    return [*dict.fromkeys(plains.values()), *plains]


def _compare_group(
    plains: Mapping[LiveArm, LiveArm],
    group: Sequence[Conversation],
    index: int,
    firsts: Iterator[int],
    earlier: Answers,
) -> Iterator[list[Pair]]:
    arms = _with_baselines(plains)
    answers = {
        c: [earlier[key] for turn in range(len(c.turns)) if (key := (c.prompt_id, turn)) in earlier]
        for c in group
    }
    for turn in range(max(len(conversation.turns) for conversation in group)):
        prompts = next_prompts(answers, turn, arms[0].engine.target)
        by_id = {sequence_id(c.prompt_id, turn): prompt for c, prompt in prompts.items()}
        # The arms take turns at going first, so that drift favours none of them.
        first = next(firsts)
        results = _decode(arms[first:] + arms[:first], by_id, index)
        for drafter in filter(None, (arm.engine.drafter for arm in plains)):
            drafter.learn()
        for row, conversation in enumerate(prompts):
            answers[conversation].append(results[arms[0]][row].result.text)
            pairs, is_last = [], row == len(prompts) - 1
            for arm, plain_arm in plains.items():
                plain, drafted = results[plain_arm][row], results[arm][row]
                both, same = (plain.result, drafted.result), arm.is_comparable
                divergence = find_divergence(arm.engine.target, *both) if same else None
                times = timeline(plain, drafted)
                pair = Pair(conversation, turn, *both, divergence, same, is_last, index, times)
                pairs.append(pair)
            yield pairs


def _decode(
    arms: Sequence[LiveArm], prompts: Mapping[str, list[int]], group: int
) -> dict[LiveArm, list[Timed]]:
    """Under load a group takes long, so arms that share their plain decoding take short turns."""
    results: dict[LiveArm, list[Timed]] = {}
    for arm in arms:
        if arm.rate is None:
            results[arm] = arm.decode(prompts)
        elif arm not in results:
            alike = [other for other in arms if other.plain == arm.plain]
            arrivals = poisson_arrivals(len(prompts), arm.rate, [arm.settings.seed, group])
            loads = {o.engine: Traffic(o.engine, o.requests(prompts), arrivals) for o in alike}
            decode_in_turns(loads)
            results |= {other: loads[other.engine].results for other in alike}
    return results


def next_prompts(
    answers: Mapping[Conversation, list[str]], turn: int, target: Target
) -> dict[Conversation, list[int]]:
    """The prompt for this turn of each conversation that has reached it and is not over."""
    prompts = {
        c: _next_prompt(c, texts, target) for c, texts in answers.items() if len(texts) == turn
    }
    return {conversation: prompt for conversation, prompt in prompts.items() if prompt}


def _next_prompt(conversation: Conversation, answers: list[str], target: Target) -> list[int]:
    """Empty if the conversation is over, or if its answers have filled the context."""
    if len(answers) == len(conversation.turns):
        return []
    try:
        return prompt_of(conversation, answers, target.encode)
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
            prompt_of(conversation, [""] * (len(conversation.turns) - 1), encode)
            usable.append(conversation)
        except SpecdecError as error:
            unusable.add(repr(conversation.prompt_id), error)
    unusable.settle(len(usable), skip)
    return usable


def prompt_of(conversation: Conversation, answers: list[str], encode: Encoder) -> list[int]:
    try:
        return encode(conversation.prompt(answers), FIXED_DAY)
    except SpecdecError as error:
        raise SpecdecError(f"Prompt {conversation.prompt_id!r}: {error}") from error
