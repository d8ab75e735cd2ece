"""Finds an output that has fallen into repeating itself."""

from collections.abc import Sequence

LOOP_TOKENS, LOOP_REPEATS = 24, 3  # an output that ends in at least this much repetition loops


def ends_in_loop(tokens: Sequence[int]) -> bool:
    return length_before_loop(tokens) < len(tokens)


def length_before_loop(tokens: Sequence[int]) -> int:
    """The length up to the end of a final loop's first cycle, or the whole length if no loop."""
    for period in range(1, len(tokens) // LOOP_REPEATS + 1):
        end = len(tokens)
        while end > period and tokens[end - 1] == tokens[end - 1 - period]:
            end -= 1
        if len(tokens) - end + period >= max(LOOP_TOKENS, LOOP_REPEATS * period):
            return end
    return len(tokens)
