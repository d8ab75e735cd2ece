"""Has a target answer a balanced set of training prompts. The same command resumes it.

Every shard has the same mix of tasks, so any number of them is a balanced set. A shard holds the
answers' tokens. It holds a prompt only if the target wrote it, and otherwise its id and hash.
"""

import random
import tempfile
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

import specdec
from experiments.benchmarks.common import load, make_parser
from experiments.drafters.overlap import Sieve
from experiments.drafters.prompts import evaluation_texts
from experiments.drafters.tasks import SEEDS, PublicTasks
from experiments.drafters.writer import Chat, Writer, batched_engine, chat_of
from specdec.store.files import replacing

# Prompts of each category in a shard.
PUBLIC = {
    "question": 28,
    "translation": 32,
    "summary": 20,
    "rewrite": 10,
    "passage": 24,
    "maths": 40,
    "code": 32,
    "chat": 10,
    "short": 2,
}
WRITTEN = {"chat": 28, "writing": 16}
SECOND_TURNS = 14
MAX_TOKENS = 320
SCHEMA = pa.schema(
    {
        "id": pa.string(),
        "turns": pa.list_(pa.string()),  # of a model-written chat; the user speaks first
        "prompt_hash": pa.string(),  # of the prompt's tokens
        "tokens": pa.list_(pa.int32()),
    },
    metadata={"format_version": "1"},
)


class Answerer:
    def __init__(self, target: specdec.Target, data: Path, scratch: Path) -> None:
        self._target = target
        self._tasks = PublicTasks(data)
        self._sieve = Sieve(evaluation_texts(data))
        self._writer = Writer(target, scratch)
        self._engine = batched_engine(target)

    def shard(self, number: int) -> pa.Table:
        rng = random.Random(number)
        public = {
            prompt_id: chat_of(self._tasks.prompt(prompt_id))
            for category, count in PUBLIC.items()
            for prompt_id in _ids(category, count, number)
        }
        written = self._first_turns(number, rng)
        rows = self._answer(written | public)
        second_turns = self._second_turns(number, rng, written, rows)
        rows += self._answer(second_turns)
        for row in rows:
            if chat := (written | second_turns).get(row["id"]):
                row["turns"] = [message["content"] for message in chat]
        return pa.Table.from_pylist(rows, SCHEMA)

    def _first_turns(self, number: int, rng: random.Random) -> dict[str, Chat]:
        openings = {
            prompt_id: chat_of(rng.choice(SEEDS["openings"][category]))
            for category, count in WRITTEN.items()
            for prompt_id in _ids(f"written-{category}", count, number)
        }
        texts = self._writer.complete(list(openings.values()), 48)
        return dict(zip(openings, map(chat_of, texts), strict=True))

    def _second_turns(
        self, number: int, rng: random.Random, firsts: dict[str, Chat], rows: list[dict[str, Any]]
    ) -> dict[str, Chat]:
        answered = [row for row in rows if row["id"] in firsts][:SECOND_TURNS]
        histories = [
            (
                firsts[row["id"]][0]["content"],
                self._target.tokenizer.decode(row["tokens"], skip_special_tokens=True),
            )
            for row in answered
        ]
        openings = [chat_of(*history, rng.choice(SEEDS["follow_ups"])) for history in histories]
        turns = self._writer.complete(openings, 32)
        chats = [chat_of(*history, turn) for history, turn in zip(histories, turns, strict=True)]
        return dict(zip(_ids("second-turn", SECOND_TURNS, number), chats, strict=False))

    def _answer(self, chats: dict[str, Chat]) -> list[dict[str, Any]]:
        prompts = {
            prompt_id: self._target.encode(chat)
            for prompt_id, chat in chats.items()
            if self._sieve.keeps(chat)
        }
        requests = [specdec.Request(prompt, MAX_TOKENS) for prompt in prompts.values()]
        results = self._engine.generate(requests)
        return [
            {"id": prompt_id, "prompt_hash": prompt_hash(prompt), "tokens": result.tokens}
            for (prompt_id, prompt), result in zip(prompts.items(), results, strict=True)
        ]


def prompt_hash(tokens: list[int]) -> str:
    return xxhash.xxh32_hexdigest(" ".join(map(str, tokens)).encode())


def _ids(category: str, count: int, shard: int) -> list[str]:
    return [f"{category}/{i}" for i in range(shard * count, (shard + 1) * count)]


def main() -> None:
    parser = make_parser(__doc__, "360M", "q8a8")
    parser.add_argument("data", type=Path, help="the folder of public data")
    parser.add_argument("output", type=Path, help="gets 000.parquet, 001.parquet, ...")
    parser.add_argument("--tokens", type=int, default=2_000_000, help="of answers, in all")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        answerer = Answerer(load(args), args.data, Path(scratch))
        number = total = 0
        while total < args.tokens:
            file = args.output / f"{number:03}.parquet"
            if not file.exists():
                with replacing(file) as unfinished:
                    shard = answerer.shard(number)
                    pq.write_table(shard, unfinished, compression="zstd", compression_level=19)
            total += sum(map(len, pq.read_table(file)["tokens"].to_pylist()))
            number += 1
            print(f"{file.name}: {total:,} tokens", flush=True)


if __name__ == "__main__":
    main()
