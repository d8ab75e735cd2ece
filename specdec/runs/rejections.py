"""Why drafts were rejected. It is a pass of its own, made once everything is timed."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
import pyarrow as pa

from specdec.engine import Generation
from specdec.speculation import Drafter, traits_of
from specdec.speculation.cursor import Taps, propose
from specdec.speculation.forcing import TeacherForcing
from specdec.target import Target

MAX_TOKENS = 256  # only so much of an answer is explained, to bound its logits' memory
REJECTION_COLUMNS = pa.schema(
    {"prompt_id": pa.string(), "turn": pa.int32(), "position": pa.int32()}
    | {"logit_gap": pa.float32(), "entropy": pa.float32()}
    | {"in_vocabulary": pa.bool_(), "second_choice": pa.bool_()}
)


class Rejection(NamedTuple):
    position: int  # where in the answer the target gave another token
    accepted: int  # tokens of the same draft before it
    tokens: Sequence[int]  # the rest of the draft


class Output(NamedTuple):
    prompt_id: str
    turn: int
    tokens: list[int]
    rejections: list[Rejection]


def find_rejections(result: Generation) -> list[Rejection]:
    found, position = [], 0
    for round in result.rounds:
        position += round.emitted
        if round.rejected:
            found.append(Rejection(position, round.accepted, round.rejected))
    return found


def explain(
    target: Target, prompt: list[int], outputs: Sequence[tuple[Drafter | None, Output]]
) -> list[list[dict[str, Any]]]:
    """Rows of rejections.parquet for each of some outputs with the same tokens. The drafter that
    comes with one, if any, is asked for its other choices."""
    answer = outputs[0][1].tokens[:MAX_TOKENS]
    taps = dict.fromkeys(tap for drafter, _ in outputs if drafter for tap in drafter.taps)
    whole = prompt + answer
    seen = target.prefill(target.new_cache(), whole[:-1], tuple(taps), logits=len(answer))
    logits = np.asarray(seen.logits.astype(mx.float32))  # (answer, vocabulary)
    entropies = np.asarray(target.kernels.entropy(seen.logits).astype(mx.float32))
    explained = []
    for drafter, output in outputs:
        early = [rejection for rejection in output.rejections if rejection.position < len(answer)]
        rows = [
            {"prompt_id": output.prompt_id, "turn": output.turn, "position": at}
            | {
                "logit_gap": logits[at, answer[at]] - logits[at, tokens[0]],
                "entropy": entropies[at],
            }
            for at, _, tokens in early
        ]
        if drafter is not None and early:
            asked = _ask_again(drafter, target, whole, len(prompt), seen.taps, early)
            rows = [row | answers for row, answers in zip(rows, asked, strict=True)]
        explained.append(rows)
    return explained


def can_ask_again(drafter: Drafter) -> bool:
    """Whether the drafter can be asked for its second choices after the run.

    One that learns online has seen the answer by then, and one that drafts only chains has none.
    """
    traits = traits_of(drafter)
    return traits.branches and not traits.learns


def _ask_again(
    drafter: Drafter,
    target: Target,
    tokens: list[int],
    prompt_length: int,
    taps: Taps,
    rejections: Sequence[Rejection],
) -> Iterator[dict[str, bool | None]]:
    """Drafts a tree from each rejected draft's anchor, to see if it has the target's token."""
    forced, answer = (
        TeacherForcing(drafter, target, tokens, prompt_length, taps),
        tokens[prompt_length:],
    )
    for position, accepted, rejected in rejections:
        forced.advance(len(forced.future) - (len(answer) - position + accepted))
        cursor, depth = forced.cursor, accepted + 1
        tree = cursor.read(propose([cursor], [depth], [1])[0], depth, target.vocab_size)
        path = [-1, *tree.path(forced.future[:accepted])]
        offered = [
            t for t, up in zip(tree.tokens, tree.parent_nodes, strict=True) if up == path[-1]
        ]
        # A drafter that sampled, or a gate that pruned, may have given another draft.
        is_same = len(path) == depth and offered[:1] == [rejected[0]]
        yield {
            "in_vocabulary": drafter.in_vocabulary(cursor.catch_up(), answer[position]),
            "second_choice": offered[1:2] == [answer[position]] if is_same else None,
        }
