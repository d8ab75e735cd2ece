"""Finds the fastest of some arms in a given time, and then measures that one afresh."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from time import monotonic
from typing import Any

from specdec.analysis.metrics import summarise
from specdec.prompts.rows import Conversation
from specdec.runs.compare import LiveArm, compare, prompt_of, warm_up
from specdec.runs.writer import generation_line, round_rows
from specdec.speculation import restoring

FIRST_CUT = 2  # prompts before any arm is dropped
MARGIN = 0.25  # an arm is dropped once it trails the leader by MARGIN / sqrt(prompts)


def race(
    arms: Sequence[LiveArm], conversations: Sequence[Conversation], deadline: float
) -> dict[LiveArm, float | None]:
    """Each one's speed over the winner's, on the prompts that both decoded. The winner is first.

    They take turns on each prompt. Only prompts that all have decoded count, and nothing that they
    learn is kept. If there was time for none, no arm has a figure.
    """
    tokens, seconds = dict.fromkeys(arms, 0), dict.fromkeys(arms, 0.0)
    left = list(arms)
    last_rates: dict[LiveArm, dict[LiveArm, float]] = {}  # of all that ran when each last did
    with ExitStack() as stack:
        for arm in arms:
            stack.enter_context(restoring(arm.engine.drafter, arm.engine.gate))
            warm_up(arm, conversations[0])
        for count, conversation in enumerate(conversations, start=1):
            if len(left) == 1 or not (timed := _decode(left, conversation, deadline)):
                break
            for arm, (new_tokens, new_seconds) in timed.items():
                tokens[arm] += new_tokens
                seconds[arm] += new_seconds
            if not all(tokens[arm] for arm in left):  # an answer of one token has no rate
                continue
            rates = {arm: tokens[arm] / seconds[arm] for arm in left}
            last_rates |= dict.fromkeys(left, rates)
            floor = max(rates.values()) * (1 - MARGIN / count**0.5 if count >= FIRST_CUT else 0)
            left = [arm for arm in [*left[1:], left[0]] if rates[arm] >= floor]
    if not last_rates:
        return dict.fromkeys(arms)
    winner = max(left, key=lambda arm: last_rates[arm][arm])
    shares = {arm: rates[arm] / rates[winner] for arm, rates in last_rates.items()}
    return dict(sorted(shares.items(), key=lambda item: -item[1]))


def measure(arm: LiveArm, conversations: Sequence[Conversation], deadline: float) -> dict[str, Any]:
    """Its summary against plain decoding, on as many prompts as are likely to end in time."""
    lines, rounds, last, longest = [], [], monotonic(), 0.0
    for (pair,) in compare([arm], conversations):
        lines.append(generation_line(pair))
        rounds += round_rows(pair.conversation.prompt_id, pair.turn, pair.drafted.rounds)
        longest, last = max(longest, monotonic() - last), monotonic()
        if last + longest > deadline:
            break
    return summarise(lines, rounds)


def _decode(
    arms: Sequence[LiveArm], conversation: Conversation, deadline: float
) -> dict[LiveArm, tuple[int, float]]:
    """Each one's tokens and seconds, or nothing if the time runs out."""
    prompt, timed = prompt_of(conversation, [], arms[0].engine.target.encode), {}
    for arm in arms:
        chunks: Any = arm.engine.stream([replace(arm.settings, prompt=prompt)])
        with closing(chunks):  # closing it cancels the request
            for chunk in chunks:
                if monotonic() > deadline:
                    return {}
                if result := chunk.result:
                    timed[arm] = len(result.tokens[1:]), result.decode_seconds
    return timed
