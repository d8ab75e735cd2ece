"""The passes that follow a run, off the clock: over some rejections, and over every token."""

import random
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from specdec.chat.images import IMAGES_KEY
from specdec.prompts.rows import Conversation
from specdec.runs.compare import LiveArm, prompt_of
from specdec.runs.rejections import can_ask_again, explain
from specdec.runs.tokens import token_rows
from specdec.runs.writer import RunWriter
from specdec.system.progress import progress_bar


def explain_sample(
    writers: Sequence[RunWriter],
    arms: Sequence[LiveArm],
    conversations: Sequence[Conversation],
    count: int,
) -> None:
    """Writes each arm's rejections.parquet, for a sample of `count` outputs.

    Arms with the same target and the same tokens share the target's pass. Prompts with images are
    left out, since they would need the vision tower again. So are arms with a grammar, under which
    the raw logits do not decide.
    """
    texts = {c.prompt_id: c for c in conversations if not any(IMAGES_KEY in m for m in c.opening)}
    answers, outputs = writers[0].answers, [writer.outputs for writer in writers]
    usable = [i for i, output in enumerate(outputs[0]) if output.prompt_id in texts]
    chosen = sorted(random.Random(0).sample(usable, min(count, len(usable))))
    rows: list[list[dict[str, Any]]] = [[] for _ in writers]
    drafters = [arm.engine.drafter for arm in arms]
    asked = [drafter if drafter and can_ask_again(drafter) else None for drafter in drafters]
    with progress_bar("Looking into rejections", "outputs") as progress:
        for done, i in enumerate(chosen, start=1):
            alike = defaultdict(list)
            for index, arm in enumerate(arms):
                if outputs[index][i].rejections and arm.settings.constraint is None:
                    alike[arm.engine.target, tuple(outputs[index][i].tokens)].append(index)
            id, turn, *_ = outputs[0][i]
            history = [answers[id, earlier] for earlier in range(turn)]
            for (target, _), indices in alike.items():
                prompt = prompt_of(texts[id], history, target.encode)
                found = explain(
                    target, prompt, [(asked[index], outputs[index][i]) for index in indices]
                )
                for index, explained in zip(indices, found, strict=True):
                    rows[index] += explained
            progress(done, len(chosen))
    for writer, explained in zip(writers, rows, strict=True):
        writer.write_rejections(explained)


def describe_tokens(
    writers: Sequence[RunWriter], arms: Sequence[LiveArm], conversations: Sequence[Conversation]
) -> None:
    """Writes each arm's tokens.parquet. Arms with the same target and tokens share its passes."""
    by_id = {conversation.prompt_id: conversation for conversation in conversations}
    answers, outputs = writers[0].answers, [writer.origins for writer in writers]
    tables: list[list[pa.Table]] = [[] for _ in writers]
    with progress_bar("Recording tokens", "outputs") as progress:
        for i, (id, turn) in enumerate(answers):
            alike = defaultdict(list)
            for index, arm in enumerate(arms):
                line, _ = outputs[index][i]
                alike[arm.engine.target, tuple(line["tokens"])].append(index)
            history = [answers[id, earlier] for earlier in range(turn)]
            for (target, _), indices in alike.items():
                prompt = prompt_of(by_id[id], history, target.encode)
                described = token_rows(target, prompt, [outputs[index][i] for index in indices])
                for index, table in zip(indices, described, strict=True):
                    tables[index].append(table)
            progress(i + 1, len(answers))
    for writer, parts in zip(writers, tables, strict=True):
        writer.write_tokens(pa.concat_tables(parts))
