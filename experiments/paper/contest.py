"""Trains every learned drafter on the same answers and budget, for `experiment=paper-contest`."""

import json
import shutil
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from experiments.benchmarks.common import run_module
from specdec.options.config import compose_config
from specdec.store.files import write_text

ANSWERS = Path(__file__).parents[1] / "drafters/answers/smollm2-360m"
SHARDS = [ANSWERS / f"{number:03}.parquet" for number in range(26, 33)]
READ_THE_LAST_STATE = ("medusa", "hydra", "mtp")
READ_THREE_LAYERS = ("eagle3", "peagle", "dflash", "dflash2", "dspark", "domino")


def prepare(data: str, tokenizer: Any, records: Path) -> None:
    """Leaves each drafter where the contest's config expects it, and its record in `records`."""
    budget = compose_config(["experiment=train-contest"]).train
    arms = compose_config(["experiment=paper-contest"]).also
    run_module("experiments.drafters.unpack", data, budget.answers, *SHARDS)
    _write_corpus(tokenizer, Path(arms["rest"]["corpus"]))
    records.mkdir(exist_ok=True)
    for name in (*READ_THE_LAST_STATE, *READ_THREE_LAYERS):
        folder = Path(arms[name]["path"])
        options = ["experiment=train-contest", f"drafter={name}", "target.threads=1"]
        if name in READ_THREE_LAYERS:
            options.append(f"++drafter.recipe.taps={budget.taps}")
        run_module("specdec", "train", *options, f"output_dir={folder}")
        shutil.copyfile(folder / "training.json", records / f"{name}.json")


def _write_corpus(tokenizer: Any, file: Path) -> None:
    """REST looks its drafts up in the answers that the others learn from."""
    answers = pq.read_table(SHARDS, columns=["tokens"])["tokens"].to_pylist()
    texts = (tokenizer.decode(tokens, skip_special_tokens=True) for tokens in answers)
    write_text(file, "".join(json.dumps({"prompt": text}) + "\n" for text in texts if text.strip()))
