"""tokens.parquet: each token beside its draft, with the target's view from an untimed pass."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
import pyarrow as pa

from specdec.engine import Generation
from specdec.target import Target

SCORED_ROWS = 256  # in one pass, which bounds the memory for its logits
TOKEN_COLUMNS = pa.schema(
    {"prompt_id": pa.string(), "turn": pa.int32(), "position": pa.int32()}
    | {"token": pa.int32(), "text": pa.string(), "kind": pa.string()}
    | dict.fromkeys(["round", "draft_depth", "draft_token"], pa.int32())
    | {"draft_text": pa.string(), "draft_confidence": pa.float64()}
    | dict.fromkeys(["target_entropy", "target_prob", "target_prob_of_draft"], pa.float64())
)


class Origin(NamedTuple):
    """Where a token came from. The draft's fields are None unless one was verified in its place."""

    round: int | None = None  # the first token comes from the prefill
    draft_depth: int | None = None
    draft_token: int | None = None
    draft_confidence: float | None = None


def find_origins(result: Generation) -> list[Origin]:
    origins = [Origin()]
    for number, round in enumerate(result.rounds):
        start = len(origins)
        drafts = [*result.tokens[start : start + round.accepted], *round.rejected[:1]]
        for place, kind in enumerate(result.kinds[start : start + round.emitted]):
            confidence = round.confidences[place] if place < len(round.confidences) else None
            draft = () if kind == "plain" else (place + 1, drafts[place], confidence)
            origins.append(Origin(number, *draft))
    return origins[: len(result.tokens)]


def token_rows(
    target: Target,
    prompt: list[int],
    outputs: Sequence[tuple[Mapping[str, Any], Sequence[Origin]]],
) -> list[pa.Table]:
    """A table for each of some arms' lines of generations.jsonl, which have the same tokens."""
    answer = outputs[0][0]["tokens"]
    rows: dict[int, list[dict[str, Any]]] = defaultdict(list)
    for position, (logprobs, entropy) in enumerate(_distributions(target, prompt, answer)):
        token = answer[position]
        for arm, (line, origins) in enumerate(outputs):
            pieces = line.get("pieces") or [(None, None)] * len(answer)  # release 0.1 kept none
            origin, (text, kind, *_) = origins[position], pieces[position]
            row = {"prompt_id": line["prompt_id"], "turn": line["turn"], "position": position}
            row |= {"token": token, "text": text, "kind": kind, **origin._asdict()}
            row |= {"target_entropy": entropy, "target_prob": np.exp(logprobs[token])}
            if (draft := origin.draft_token) is not None:
                before = answer[position - 1 : position]
                row["draft_text"] = (
                    text if draft == token else spell(target.tokenizer, before, [draft])
                )
                row["target_prob_of_draft"] = np.exp(logprobs[draft])
            rows[arm].append(row)
    return [pa.Table.from_pylist(rows[arm], TOKEN_COLUMNS) for arm in range(len(outputs))]


def spell(tokenizer: Any, before: Sequence[int], tokens: Sequence[int]) -> str:
    """The text of `tokens`. Without those `before` them, a leading space would be lost."""
    return str(tokenizer.decode([*before, *tokens])).removeprefix(tokenizer.decode(before))


def _distributions(
    target: Target, prompt: list[int], answer: list[int]
) -> Iterator[tuple[np.ndarray, float]]:
    """The (vocabulary,) log-probabilities from which each token came, and their entropy."""
    cache, fed = target.new_cache(), answer[:-1]
    chunks = (fed[start : start + SCORED_ROWS] for start in range(0, len(fed), SCORED_ROWS))
    passes = [(prompt, 1), *((chunk, len(chunk)) for chunk in chunks)] if answer else []
    for tokens, scored in passes:
        logits = target.prefill(cache, tokens, logits=scored).logits
        arrays = target.kernels.log_softmax(logits), target.kernels.entropy(logits)
        yield from zip(*(np.asarray(array.astype(mx.float32)) for array in arrays), strict=True)
