"""Finds the fastest of some set-ups in a given time, and then measures that one afresh."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from time import monotonic
from typing import Any

from specdec.analysis.metrics import summarise
from specdec.prompts.rows import Conversation
from specdec.runs.compare import Setup, compare, prompt_of, warm_up
from specdec.runs.writer import generation_line, round_rows
from specdec.speculation import restoring

FIRST_CUT = 2  # prompts before any set-up is dropped
MARGIN = 0.25  # a set-up is dropped once it trails the leader by MARGIN / sqrt(prompts)


def race(
    setups: Sequence[Setup], conversations: Sequence[Conversation], deadline: float
) -> dict[Setup, float]:
    """Each one's speed over the leader's when it last ran, with the winner first.

    They take turns on each prompt. Only prompts that all have decoded count, and nothing that they
    learn is kept.
    """
    tokens, seconds = dict.fromkeys(setups, 0), dict.fromkeys(setups, 0.0)
    left, shares = list(setups), dict.fromkeys(setups, 1.0)
    with ExitStack() as stack:
        for setup in setups:
            stack.enter_context(restoring(setup.engine.drafter, setup.engine.gate))
            warm_up(setup, conversations[0])
        for count, conversation in enumerate(conversations, start=1):
            if len(left) == 1 or not (timed := _decode(left, conversation, deadline)):
                break
            for setup, (own_tokens, own_seconds) in timed.items():
                tokens[setup] += own_tokens
                seconds[setup] += own_seconds
            rates = {own: tokens[own] / seconds[own] if seconds[own] else 1.0 for own in left}
            shares |= {own: rate / max(rates.values()) for own, rate in rates.items()}
            least = 1 - MARGIN / count**0.5 if count >= FIRST_CUT else 0
            left = [own for own in [*left[1:], left[0]] if shares[own] >= least]
    return dict(sorted(shares.items(), key=lambda own: (own[0] not in left, -own[1])))


def measure(setup: Setup, conversations: Sequence[Conversation], deadline: float) -> dict[str, Any]:
    """Its summary against plain decoding, on as many prompts as are likely to end in time."""
    lines, rounds, last, longest = [], [], monotonic(), 0.0
    for (pair,) in compare([setup], conversations):
        lines.append(generation_line(pair))
        rounds += round_rows(pair.conversation.prompt_id, pair.turn, pair.drafted.rounds)
        longest, last = max(longest, monotonic() - last), monotonic()
        if last + longest > deadline:
            break
    return summarise(lines, rounds)


def _decode(
    setups: Sequence[Setup], conversation: Conversation, deadline: float
) -> dict[Setup, tuple[int, float]]:
    """Each one's tokens and seconds, or nothing if the time runs out."""
    prompt, timed = prompt_of(conversation, [], setups[0].engine.target.encode), {}
    for setup in setups:
        chunks: Any = setup.engine.stream([replace(setup.settings, prompt=prompt)])
        with closing(chunks):  # which cancels it
            for chunk in chunks:
                if monotonic() > deadline:
                    return {}
                if result := chunk.result:
                    timed[setup] = len(result.tokens[1:]), result.decode_seconds
    return timed
