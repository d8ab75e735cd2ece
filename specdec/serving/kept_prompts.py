"""The prompts in a server's records, for training."""

import random
from pathlib import Path

from specdec.errors import SpecdecError
from specdec.options.schema import DataConfig
from specdec.report.traffic import read_answers
from specdec.store.kinds import REQUESTS, SERVED


def read_kept_prompts(data: DataConfig) -> list[str] | None:
    """Each different one, as its chat template wrote it. None if `data.path` is no server's folder,
    nor that of one start, nor its requests.jsonl."""
    path = Path(data.path or "").expanduser()
    folder = path.parent if path.name == REQUESTS else path
    if not data.path or not (starts := sorted([*folder.glob(SERVED), *folder.glob(f"*/{SERVED}")])):
        return None
    if data != DataConfig(data.path, data.limit, seed=data.seed):
        raise SpecdecError(
            "Served traffic takes only data.limit and data.seed. Leave the rest out."
        )
    answers = (answer for start in starts for answer in read_answers(start.with_name(REQUESTS)))
    kept = (answer.get("prompt") for answer in answers)
    prompts = list(dict.fromkeys(prompt for prompt in kept if prompt and isinstance(prompt, str)))
    if not prompts:
        raise SpecdecError(f"{data.path} holds no prompts. Serve with serve.keep_text=true.")
    if data.limit is None or data.limit >= len(prompts):
        return prompts
    return random.Random(data.seed).sample(prompts, data.limit)
