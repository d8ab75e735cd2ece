"""Splits the public prompts, and writes those that the shipped drafters are measured on.

The folder of public data holds gsm8k/{train,test}.jsonl, spec_bench/question.jsonl,
humaneval/HumanEval.jsonl, self_instruct/seed_tasks.jsonl, and GPTeacher's files under gpteacher/.
"""

import argparse
import json
import random
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from specdec.store.files import write_text

HELD_OUT = 80  # evaluation prompts of each kind


def read_rows(path: Path) -> list[dict[str, Any]]:
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".json":
        return list(json.loads(text))
    return [json.loads(line) for line in text.split("\n") if line]


def instructions(path: Path) -> list[str]:
    """Shuffled, and each instruction only once, so that a split cannot share one."""
    by_instruction = {}
    for row in read_rows(path):
        given = (row.get("instances") or [row])[0].get("input") or ""
        by_instruction[plain(row["instruction"])] = f"{row['instruction']}\n\n{given}".strip()
    return shuffled(list(by_instruction.values()))


def training_prompts(data: Path) -> dict[str, list[str]]:
    """By category. Self-Instruct's tasks mostly have short answers."""
    return {
        "maths": _questions(data, "train"),
        "code": instructions(data / "gpteacher/codegen-instruct.json")[HELD_OUT:],
        "chat": instructions(next(data.glob("gpteacher/roleplay-*.json"))),
        "short": instructions(data / "self_instruct/seed_tasks.jsonl"),
    }


def tuning_prompts(data: Path, each: int) -> dict[str, list[str]]:
    """Prompts by category, to choose settings on, from the training sets alone.

    They have no long texts, so GPTeacher's roleplay answers are joined to make some.
    """
    roleplay = next(data.glob("gpteacher/roleplay-*.json"))
    stories = shuffled([row["response"] for row in read_rows(roleplay)])
    texts = ["\n\n".join(stories[5 * i : 5 * i + 5]) for i in range(each)]
    kinds = training_prompts(data) | {"long": [f"Summarize: {text}" for text in texts]}
    return {kind: prompts[:each] for kind, prompts in kinds.items()}


def held_out_prompts(data: Path) -> dict[str, list[str]]:
    spec_bench = [row["turns"][0] for row in read_rows(data / "spec_bench/question.jsonl")]
    return {
        "maths": _questions(data, "test")[:HELD_OUT],
        "code": instructions(data / "gpteacher/codegen-instruct.json")[:HELD_OUT],
        "chat": spec_bench[:HELD_OUT],  # MT-Bench's first turns
    }


def evaluation_texts(data: Path) -> list[str]:
    """Every prompt that anything here is measured on."""
    return [
        *(turn for row in read_rows(data / "spec_bench/question.jsonl") for turn in row["turns"]),
        *(row["prompt"] for row in read_rows(data / "humaneval/HumanEval.jsonl")),
        *_questions(data, "test"),
        *held_out_prompts(data)["code"],
    ]


def _questions(data: Path, split: str) -> list[str]:
    return shuffled([row["question"] for row in read_rows(data / f"gsm8k/{split}.jsonl")])


def plain(text: str) -> str:
    return " ".join(text.lower().split())


def shuffled(items: list[str]) -> list[str]:
    return random.Random(0).sample(items, len(items))


def write(path: Path, by_category: Mapping[str, Sequence[Any]]) -> None:
    """A prompt is text, or a list of chat messages."""
    rows = [
        {"category": category, "prompt" if isinstance(prompt, str) else "messages": prompt}
        for category, prompts in by_category.items()
        for prompt in prompts
    ]
    write_text(path, "".join(json.dumps(row) + "\n" for row in rows))
    print(path, {category: len(prompts) for category, prompts in by_category.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of public data")
    parser.add_argument("output", type=Path, help="gets tuning.jsonl and test.jsonl")
    args = parser.parse_args()
    write(args.output / "test.jsonl", held_out_prompts(args.data))
    write(args.output / "tuning.jsonl", tuning_prompts(args.data, 4))


if __name__ == "__main__":
    main()
