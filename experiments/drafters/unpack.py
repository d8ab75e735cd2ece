"""Turns the shards that answer.py wrote into a folder for `specdec train train.answers=`.

It writes only tokens. Training reads the taps that it needs, and keeps them in that folder.
"""

from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

import specdec
from experiments.benchmarks.common import load, make_parser
from experiments.drafters.answer import MAX_TOKENS, prompt_hash
from experiments.drafters.tasks import PublicTasks
from experiments.drafters.writer import chat_of
from specdec.learned import Example
from specdec.store.job import hold
from specdec.training.answers import describe_origin
from specdec.training.shards import AnswersFolder


def example_of(row: dict[str, Any], tasks: PublicTasks, target: specdec.Target) -> Example:
    prompt = target.encode(chat_of(*row["turns"] or [tasks.prompt(row["id"])]))
    if prompt_hash(prompt) != row["prompt_hash"]:
        raise SystemExit(
            f"The prompt {row['id']} is not the one that was answered. "
            "Check the public data against experiments/README.md."
        )
    category = row["id"].partition("/")[0].removeprefix("written-")
    return Example(prompt + row["tokens"], len(prompt), {}, category)


def main() -> None:
    parser = make_parser(__doc__, "360M", "q8a8")
    parser.add_argument("data", type=Path, help="the folder of public data")
    parser.add_argument("output", type=Path)
    parser.add_argument("shards", type=Path, nargs="+", help="files such as 000.parquet")
    args = parser.parse_args()
    target, tasks = load(args), PublicTasks(args.data)
    # The shards' names stand for their prompts, so a folder of other shards is refused.
    names = [("", file.stem) for file in args.shards]
    origin = describe_origin(target, names, specdec.Request([], MAX_TOKENS))
    folder = AnswersFolder(args.output, origin)
    with hold(folder):
        folder.prepare()
        for shard, file in zip(folder.shards(len(args.shards)), args.shards, strict=True):
            if not shard.exists:
                rows = pq.read_table(file).to_pylist()
                shard.write([example_of(row, tasks, target) for row in rows])
                folder.record(shard)


if __name__ == "__main__":
    main()
